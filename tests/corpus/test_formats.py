"""Every format, however it was saved, gives the examples of the clean text or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from polymt.config.entries import CorpusEntry
from polymt.corpus.cleaning import normalized
from polymt.corpus.formats.file import MALFORMED
from polymt.corpus.rows import Reader
from polymt.errors import PolymtError

PAIRS = [('Er sagte "ja", und ging; weg', '"Yes," he said <b> & left'), ("Grüße, Tschüss", "NA"), ("007", "=1+1")]
BOTH = {"languages": ["en", "de"]}
LETTERS = st.characters(codec="utf-8", exclude_categories=["Cc", "Cn"], exclude_characters="\ufeff")
TEXT = st.text(LETTERS | st.sampled_from('",;\\<&\u2028'), min_size=1).map(lambda text: f"x {text}")
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".XZ": lzma.compress, ".bz2": bz2.compress, ".zst": zstd.compress}


def read(files, /, **entry):
    """The rows that hold any text, with languages in alphabetical order."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).parent.mkdir(exist_ok=True)
            (Path(folder) / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (text_set,) = CorpusEntry(**entry).sets(folder)
        runs = Reader([text_set], Path(folder) / "work").runs(text_set)
        return [row for run in runs for row in map(tuple, map(normalized, run.rows)) if any(row)]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_tmx(pairs, codes=("de", "en")):
    units = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{c}"><seg>{escape(t)}</seg></tuv>' for c, t in zip(codes, pair, strict=True))
        + "</tu>\n"
        for pair in pairs
    )
    return f'<tmx version="1.4"><header/><body>\n{units}</body></tmx>\n'


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def records(pairs):
    return [{"id": n, "en": en, "de": de} for n, (de, en) in enumerate(pairs)]


WRITERS = {
    "tsv": lambda pairs: "".join(f"{en}\t{de}\n" for de, en in [("de", "en"), *pairs]),
    "csv": lambda pairs: as_csv([("DE", "English"), *pairs]),
    "jsonl": lambda pairs: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records(pairs)),
    "json": lambda pairs: "".join(json.dumps({"translation": record}) + "\n" for record in records(pairs)),
    "tmx": lambda pairs: as_tmx(pairs, ("DE-de", "en-US")),
}


@pytest.mark.parametrize("suffix", WRITERS)
@given(
    st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=40),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from([0, 2]),
)
def test_any_text_survives_each_format_however_it_is_saved(suffix, pairs, end, encoding, compression, blank_lines):
    text = (WRITERS[suffix](pairs) + "\n" * blank_lines).replace("\n", end)
    name = f"corpus.{suffix.upper() if blank_lines else suffix}{compression}"
    found = read({name: COMPRESSORS[compression](text.encode(encoding))}, file=name, **BOTH)
    assert found == [tuple(normalized(pair)) for pair in pairs]


@pytest.mark.parametrize("suffix", [*WRITERS, "parquet", "sgm", "txt.zst", "zip", "tar.gz"])
@given(st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(suffix, data):
    binary = {
        "parquet": lambda: as_parquet(records(PAIRS)),
        "sgm": lambda: b'<doc>\n<seg id="1">one</seg>\n</doc>\n',
        "txt.zst": lambda: zstd.compress(b"one\ntwo\n"),
        "zip": lambda: as_zip({"a": b"one\n" * 20}),
        "tar.gz": lambda: as_tar({"a": b"one\n" * 20}),
    }
    content = binary[suffix]() if suffix in binary else WRITERS[suffix](PAIRS).encode()
    at = data.draw(st.integers(0, len(content)))
    content = content[:at] + data.draw(st.binary(max_size=3)) + content[at + data.draw(st.sampled_from([1, 9999])) :]
    name = f"a.{suffix}" + "::a" * (suffix in ("zip", "tar.gz"))
    try:
        rows = read(
            {f"a.{suffix}": content}, file=name, languages=["en", "de"][: 1 + (suffix in (*WRITERS, "parquet"))]
        )
    except PolymtError as error:
        assert f"a.{suffix}" in str(error)
    else:
        assert all("\0" not in side and side.encode() is not None for row in rows for side in row)


@pytest.mark.parametrize(
    ("name", "content", "entry"),
    [
        ("a.csv", as_csv([("de", "en"), *PAIRS], delimiter=";"), BOTH),
        ("a.csv", "sep=;\n" + as_csv([(" deu_Latn", "ENG "), *PAIRS], delimiter=";", quoting=csv.QUOTE_ALL), BOTH),
        ("a.csv", "My corpus,,\n,,\n" + as_csv([("", "de", "en"), *(("1", *p) for p in PAIRS), ("", "", "")]), BOTH),
        ("a.csv", as_csv([("Source", "Target"), *PAIRS]), {"columns": {"de": "source", "en": "target"}}),
        ("a.csv", as_csv(PAIRS), {"columns": {"de": 1, "en": 2}}),
        ("a.csv", as_csv([("de", "en"), *PAIRS]), {"columns": {"de": 1, "en": 2}}),
        ("a.csv", as_csv([("de", "en"), *PAIRS]).replace("Grüße, ", "Grüße,\r\n"), BOTH),
        ("a.csv", as_csv([("de", "en"), *PAIRS]).encode("cp1252"), BOTH | {"encoding": "cp1252"}),
        ("a.txt", WRITERS["tsv"](PAIRS).encode("utf-16"), BOTH | {"format": "tsv", "encoding": "utf-16"}),
        (
            "a.txt",
            "".join(f"{d}|{e}\n" for d, e in PAIRS),
            {"columns": {"de": 1, "en": 2}, "format": "tsv", "delimiter": "|"},
        ),
        ("a.tmx", ('<?xml version="1.0" encoding="UTF-16"?>' + as_tmx(PAIRS)).encode("utf-16"), BOTH),
        ("a.tmx", as_tmx(PAIRS).replace("Tschüss", "<bpt>&lt;i></bpt><hi>Tsch</hi>üss<ept>&lt;/i></ept>"), BOTH),
        ("a.parquet", as_parquet(records(PAIRS)), BOTH),
        ("a.parquet", as_parquet([{"translation": record} for record in records(PAIRS)]), BOTH),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_files_as_people_and_spreadsheets_save_them(name, content, entry):
    assert read({name: content}, file=name, **entry) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "one\teins\n", r"a.tsv:1: found no de or en among 'one', 'eins'.*columns: {de: COLUMN, en: COLUMN}"),
        ("a.tsv", "en\tde\none\teins\nt\two\tzwei\n", "a.tsv:3: the row has 3 columns"),
        ("a.tsv", "en\tde\tDE\n", "both 'de' and 'DE'"),
        ("a.csv", 'en,de\n"one,eins\ntwo,zwei\n', "a.csv:2: not valid CSV"),
        ("a.csv", "en,de\none,Grüße\n".encode("cp1252"), "a.csv:2: this is not UTF-8.*`encoding`"),
        ("a.json", '[\n{"en": "a", "de": "b"}\n]', "a.json:1: not JSON Lines"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": ["a"], "de": "b"}', "a.jsonl:2: a field holds something other"),
        ("a.jsonl", '{"en": "\\ud800", "de": "b"}', "a.jsonl:1: a field holds something other"),
        ("a.jsonl", '{"en": "a", "fr": "b"}', "found no de among 'en', 'fr'"),
        ("a.tmx", as_tmx(PAIRS, ("de-CH", "en")), "found no de among 'de-CH', 'en'"),
        ("a.tmx", as_tmx(PAIRS).replace("&amp;", "&"), "a.tmx:2: not valid XML"),
        ("a.parquet", as_parquet([{"source": "a", "en": "b"}]), "found no de among 'source', 'en'"),
        ("a.txt", "one\teins\n", "set `format`"),
        ("a.zip", b"", "is an archive"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_what_is_wrong_or_ambiguous_is_named(name, content, message):
    with pytest.raises(PolymtError, match=message):
        read({name: content}, file=name, **BOTH)


def test_malformed_rows_can_be_dropped_instead():
    rows = read({"a.tsv": "en\tde\na\tb\tc\none\teins\n"}, file="a.tsv", clean={"malformed": True}, **BOTH)
    assert [row for row in rows if not row[0].startswith(MALFORMED)] == [("eins", "one")]


def test_one_language_comes_from_the_text_field():
    assert read({"a.jsonl": '{"id": "7", "text": "Halo"}'}, files={"id": "a.jsonl"}) == [("Halo",)]


def as_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def as_tar(members, compress=lambda content: gzip.compress(content, mtime=0)):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return compress(file.getvalue())


@pytest.mark.parametrize(
    ("name", "pack"), [("a.zip", as_zip), ("a.tgz", as_tar), ("a.tar.zst", lambda m: as_tar(m, zstd.compress))]
)
def test_members_of_archives_are_found_by_name_or_pattern(name, pack):
    members = {"./d/1.en": b"one\n", "./d/2.en": b"two\n", "./d/._1.en": b"\0", "../../out.en": b"out\n"}
    files = {name: pack(members | {"./d/2.de.gz": gzip.compress(b"zwei\n"), "./d/1.de.gz": gzip.compress(b"eins\n")})}
    assert read(files, files={"en": f"{name}::d/*.en", "de": f"{name}::d/*.de.gz"}) == [
        ("eins", "one"),
        ("zwei", "two"),
    ]
    assert read(files, files={"en": f"{name}::../../out.en"}) == [("out",)]
    with pytest.raises(PolymtError, match=r"has no member 1.en; did you mean 'd/1.en'"):
        read(files, files={"en": f"{name}::1.en"})


def test_patterns_pair_files_by_what_their_stars_match():
    files = {"a[1]/x.en": "one", "a[1]/x.de": "eins", "b/y.en": "two", "b/y.de": "zwei"}
    assert read(files, files="**/*.{lang}", **BOTH) == [("eins", "one"), ("zwei", "two")]
    assert read(files, files="a[1]/*.{lang}", **BOTH) == [("eins", "one")]
    with pytest.raises(PolymtError, match=r"z.de has no counterpart"):
        read(files | {"b/w.en": "three", "b/z.de": "vier"}, files="b/*.{lang}", **BOTH)
