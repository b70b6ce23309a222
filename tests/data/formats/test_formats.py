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

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.config.recipe import CorpusEntry
from polymt.core.errors import PolymtError
from polymt.data.formats.base import MARK, reason_and_text
from polymt.data.prepare.cleaning import normalized
from polymt.data.prepare.rows import Reader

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


def as_xliff(pairs):
    units = "".join(
        f'<group><trans-unit id="{n}"><source>{escape(en)}</source><target>{escape(de)}</target>'
        "<alt-trans><target>other</target></alt-trans></trans-unit></group>\n"
        for n, (de, en) in enumerate(pairs)
    )
    opening = '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en-US" target-language="de">'
    return f"{opening}<body>\n{units}</body></file></xliff>\n"


def as_xliff_2(pairs):
    segments = (f"<segment><source>{escape(en)}</source><target>{escape(de)}</target></segment>" for de, en in pairs)
    units = "".join(f"<unit>{segment}<ignorable><source> </source></ignorable></unit>\n" for segment in segments)
    return (
        f'<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"><file>\n{units}</file></xliff>'
    )


def as_wmt(pairs):
    documents = "".join(
        f'<doc><src lang="en"><p><seg id="1">{escape(en)}</seg></p></src>'
        '<hyp lang="de" system="S"><p><seg id="1">x</seg></p></hyp>'
        f'<ref lang="de" translator="A"><p><seg id="1">{escape(de)}</seg></p></ref></doc>\n'
        for de, en in pairs
    )
    return f"<dataset><collection>\n{documents}</collection></dataset>\n"


def as_po(pairs, header="Language: de_DE"):
    entries = (
        f"#: a.c:{n}\nmsgid {json.dumps(en, ensure_ascii=False)}\nmsgstr {json.dumps(de, ensure_ascii=False)}\n\n"
        for n, (de, en) in enumerate(pairs)
    )
    return f'# A title\n#, fuzzy\nmsgid ""\nmsgstr ""\n"PO-Revision-Date: \\n"\n"{header}\\n"\n\n' + "".join(entries)


def as_xlsx(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(file)
    return file.getvalue()


WORKBOOK = as_xlsx(a=[("de", "en"), *PAIRS])
WRITERS = {
    "xlf": as_xliff,
    "xliff": as_xliff_2,
    "xml": as_wmt,
    "po": as_po,
    "pandas.tsv": lambda pairs: as_csv([("de", "en"), *pairs], delimiter="\t"),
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


@pytest.mark.parametrize("suffix", [*WRITERS, "parquet", "xlsx", "sgm", "txt.zst", "zip", "tar.gz"])
@given(st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(suffix, data):
    binary = {
        "parquet": lambda: as_parquet(records(PAIRS)),
        "xlsx": lambda: WORKBOOK,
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
        assert all(side.encode() is not None and reason_and_text(side)[0] != "malformed" for r in rows for side in r)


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
        ("a.tmx", as_tmx(PAIRS).encode("cp1252"), BOTH | {"encoding": "cp1252"}),
        ("a.xlf", as_xliff(PAIRS).encode("gb18030"), BOTH | {"encoding": "gb18030"}),
        ("a.xml", as_tmx(PAIRS).encode("utf-16"), BOTH),
        ("a.xlf", as_xliff(PAIRS).replace(' target-language="de"', "").replace("007", '<g id="1">007</g><x/>'), BOTH),
        ("a.po", as_po(PAIRS, "Language: ").encode("cp1252"), BOTH | {"encoding": "cp1252"}),
        ("a.po", as_po(PAIRS).replace("\n\n", "\n").replace("Grüße", 'Grü"\n"ße'), BOTH),
        ("a.tsv", as_csv([("de", "en"), *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL), BOTH),
        ("a.tsv", as_csv([("de", "en"), *PAIRS], delimiter="\t").replace("Grüße, Tschüss", '"Grüße,\nTschüss"'), BOTH),
        ("a.csv", as_csv([("Deutsch", "English"), *PAIRS]), BOTH | {"lines": "2-"}),
        ("a.csv", as_csv([("de", "en"), *PAIRS]), {"columns": {"de": 1, "en": 2}, "lines": "2-4"}),
        ("a.csv", as_csv([("Source", "Target"), *PAIRS]), {"columns": {"de": 1, "en": 2}, "lines": "2-"}),
        ("a.xlsx", as_xlsx(a=[("A title",), (), (None, "de", "en"), *((1, *p, "note") for p in PAIRS)]), BOTH),
        ("a.xlsx", as_xlsx(a=[("de", "en"), PAIRS[0]], b=[("Notes",)], c=[("DE", "EN"), *PAIRS[1:]]), BOTH),
        ("a.xlsx", as_xlsx(a=PAIRS), {"columns": {"de": 1, "en": 2}}),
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
        ("a.tmx", as_tmx(PAIRS, ("nl", "en")), "found no de among 'nl', 'en'"),
        ("a.tmx", as_tmx(PAIRS).replace("&amp;", "&"), "a.tmx:2: not valid XML"),
        ("a.parquet", as_parquet([{"source": "a", "en": "b"}]), "found no de among 'source', 'en'"),
        ("a.txt", "one\teins\n", "set `format`"),
        ("a.zip", b"", "is an archive"),
        ("a.ods", b"", "unsupported format .ods"),
        ("a.txt", b"%PDF-1.4\n", "unsupported format: this is a PDF"),
        ("a.tsv", as_xlsx(a=PAIRS), "unsupported format: this is a zip archive or an Office document"),
        ("a.xml", "<resources><string>one</string></resources>", "unsupported format"),
        ("a.txt", as_tmx(PAIRS), "a.txt:1: this is markup.*`format: seg`"),
        ("a.xlsx", b"de,en", "cannot be read as an xlsx"),
        ("a.po", as_po(PAIRS).replace('"007"', '"007'), "a.po:16: not a valid PO entry"),
        ("a.po", as_po(PAIRS, "Language: fr"), "found no de among 'en', 'fr'"),
        ("a.tmx", '<?xml version="1.0" encoding="Shift_JIS"?>' + as_tmx(PAIRS), "its encoding.*`encoding`"),
        ("a.csv", "de-AT,de-CH,en\n", "both 'de-AT' and 'de-CH'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_what_is_wrong_or_ambiguous_is_named(name, content, message):
    with pytest.raises(PolymtError, match=message):
        read({name: content}, file=name, **BOTH)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("flaw", [b"\xff", b"\0"])
def test_a_malformed_row_can_be_dropped_in_every_format_and_loses_no_other(suffix, flaw):
    pairs = [(f"Satz {n}", f"sentence {n}") for n in range(5)]
    content = WRITERS[suffix](pairs).encode().replace(b"Satz 0", b"Satz" + flaw).replace(b"Satz 3", b"Satz" + flaw)
    with pytest.raises(PolymtError, match=rf"a.{suffix}:\d+: "):
        read({f"a.{suffix}": content}, file=f"a.{suffix}", **BOTH)
    rows = read({f"a.{suffix}": content}, file=f"a.{suffix}", clean={"malformed": True}, **BOTH)
    assert [reason_and_text(row[0])[0] or row for row in rows] == ["malformed", *pairs[1:3], "malformed", pairs[4]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "en\tde\na\tb\tc\none\teins\n"),
        ("a.csv", 'en,de\n"never closed,nie\none,eins\n'),
        ("a.tmx", as_tmx([("a <b>", "x"), ("eins", "one")]).replace("&lt;", "<").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 6 else "",
)
def test_a_row_of_the_wrong_structure_can_be_dropped(name, content):
    first, second = read({name: content}, file=name, clean={"malformed": True}, **BOTH)
    assert MARK in first[0] and second == ("eins", "one")


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hallo."', '"Hello."'), ("ja", "yes")],
        [('"Es begann', '"It began'), ('und endete."', 'and ended."')],
        [('"Es begann', "It began"), ('und endete."', "and ended.")],
        [('"Hallo', 'Hello"'), ('5" lang', '5" long')],
    ],
)
def test_quotes_that_no_spreadsheet_wrote_are_text_in_tsv(pairs):
    assert read({"a.tsv": WRITERS["tsv"](pairs)}, file="a.tsv", **BOTH) == pairs


def test_quoting_is_found_late_in_a_file_and_a_doubt_is_told(capsys):
    pairs = [("ja", "yes")] * 5000 + [('ein "Ja"', "a yes")]
    assert read({"a.tsv": WRITERS["pandas.tsv"](pairs)}, file="a.tsv", **BOTH) == pairs
    assert read({"a.tsv": 'de\ten\n"ja, gut"\tyes\n'}, file="a.tsv", **BOTH) == [('"ja, gut"', "yes")]
    assert "from line 2 on, some cells stand in quotes" in (said := capsys.readouterr().err) and "format: csv" in said


@pytest.mark.parametrize("code", ["id", "no"])
@pytest.mark.parametrize("key", ["{}", "s-00{}", "menu.item_{}"])
def test_a_field_of_keys_is_no_language_whatever_its_name(code, key):
    rows = [{code: key.format(n), "en": f"a word {n}", "target": f"kata {n}"} for n in range(5)]
    name = {"id": "Indonesian", "no": "Norsk"}[code]
    for suffix, write in {
        "csv": lambda rows: as_csv([rows[0], *map(dict.values, rows)]),
        "jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
        "parquet": as_parquet,
        "xlsx": lambda rows: as_xlsx(a=[list(rows[0]), *(list(row.values()) for row in rows)]),
    }.items():
        with pytest.raises(PolymtError, match=f"'{code}' holds numbers or keys.*columns"):
            read({f"a.{suffix}": write(rows)}, file=f"a.{suffix}", languages=["en", code])
        named = [{name if label == "target" else label: text for label, text in row.items()} for row in rows]
        assert read({f"a.{suffix}": write(named)}, file=f"a.{suffix}", languages=["en", code])[0] == (
            "a word 0",
            "kata 0",
        )


def test_a_row_that_names_the_languages_is_no_header_below_data():
    pairs = [("eins", "one"), ("Deutsch", "English"), ("zwei", "two")]
    assert read({"a.csv": as_csv(pairs)}, file="a.csv", columns={"de": 1, "en": 2}) == pairs


def reasons(name, content, **entry):
    rows = read({name: content}, file=name, **(entry or BOTH))
    return [next(filter(None, (reason_and_text(side)[0] for side in row)), row) for row in rows]


def test_what_cannot_be_used_has_its_true_reason():
    catalog = as_po([("eins", "one"), ("", "two")]) + (
        '#, c-format, fuzzy\nmsgid "three"\nmsgstr "vier"\n\n'
        'msgctxt "n"\nmsgid "a day"\nmsgid_plural "days"\nmsgstr[0] "ein Tag"\nmsgstr[1] "Tage"\n\n'
        '#~ msgid "old"\n#~ msgstr "alt"\n'
    )
    plural = [("ein Tag", "a day"), ("Tage", "days")]
    assert reasons("a.po", catalog) == [("eins", "one"), "untranslated", "fuzzy", *plural, "obsolete"]
    memory = as_xliff([("one", "one"), ("", "two")]).replace("<target>one", '<target state="new">one')
    assert reasons("a.xlf", memory) == ["untranslated"] * 2
    memory = as_tmx([("a", "b"), ("c", "d")]).replace('"de"><seg>c', '"fr"><seg>c')
    assert reasons("a.tmx", memory) == [("a", "b"), "missing_language"]
    assert reasons("a.xlsx", as_xlsx(a=[("de", "en"), ("#N/A", "one"), (3, "three")])) == ["not_text", ("3", "three")]


def test_regions_that_are_asked_for_stay_apart():
    memory = as_tmx([("colour", "color"), ("lift", "elevator")], ("en-GB", "en")).replace('"en"><seg>ele', '"fr"><seg>')
    assert reasons("a.tmx", memory, languages=["en", "en-GB"]) == [("color", "colour"), "missing_language"]


def test_segments_within_an_xliff_unit_and_a_second_reference_can_be_read():
    source, target = ("".join(f'<mrk mtype="seg" mid="{n}">{x}</mrk> ' for n, x in enumerate(t)) for t in ("AB", "ab"))
    unit = f"<trans-unit><source>A B</source><seg-source>{source}</seg-source><target>{target}</target></trans-unit>"
    assert reasons("a.sdlxliff", as_xliff([]).replace("<body>", f"<body>{unit}")) == [("a", "A"), ("b", "B")]
    two = as_wmt([("eins", "one")]).replace("<ref", '<ref lang="de" translator="B"><seg id="1">ein</seg></ref><ref')
    assert reasons("a.xml", two) == [("eins", "one")]
    assert reasons("a.xml", two, columns={"de": "ref B"}, **BOTH) == [("ein", "one")]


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
