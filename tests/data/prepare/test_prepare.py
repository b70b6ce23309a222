import gzip
import io
import itertools
import json
import random

import numpy as np
import pytest
import webdataset

from polymt.core.config.recipe import Recipe
from polymt.core.errors import PolymtError
from polymt.data.prepare import parts, repeats, sharding, spill
from polymt.data.prepare.folder import existing_data, prepare
from polymt.data.prepare.report import print_report
from polymt.data.shards.manifest import CorpusReader
from tests.support import examples_of, polymt, prepare_files

EN = [f"the dog number {n} sleeps" for n in range(700)]
DE = [f"der Hund Nummer {n} schläft" for n in range(700)]
PAIR = [{"files": {"en": "en", "de": "de"}}]


def files_of(folder):
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}
    return files | {"manifest.json": json.loads(files["manifest.json"]) | {"inputs": None}}


def test_pairs_stay_together_and_every_drop_is_counted(tmp_path):
    junk = [("", "leer"), (EN[0], DE[0]), ("same text", "same text"), ("a", "b" * 200), ("x" * 3000, "y" * 3000)]
    leaked = [("A test sentence", "etwas"), ("something", "EIN TESTSATZ")]
    english, german = zip(*zip(EN, DE, strict=True), *junk, *leaked, strict=True)
    files = {"en": english, "de": german, "t.en": ["a test sentence"], "t.de": ["ein Testsatz"]}
    data = prepare_files(tmp_path, files, corpora=PAIR, test=[{"files": {"en": "t.en", "de": "t.de"}}])
    (corpus,) = data.corpora
    assert examples_of(corpus, data.tokenizer) == sorted(zip(DE, EN, strict=True))
    assert (corpus.report["read"], corpus.report["kept"]) == (707, 700)
    assert corpus.report["dropped"] == {
        "empty": 1,
        "duplicate": 1,
        "copy": 1,
        "length_ratio": 1,
        "too_long": 1,
        "held_out": 2,
    }


def test_a_gzipped_windows_file_gives_the_same_bytes(tmp_path):
    clean = prepare_files(tmp_path / "a", {"en": EN, "de": DE}, corpora=PAIR)
    windows = gzip.compress(("\r\n".join(DE) + "\r\n\r\n").encode("utf-8-sig"))
    other = prepare_files(
        tmp_path / "b", {"en": EN, "de.gz": windows}, corpora=[{"files": {"en": "en", "de": "de.gz"}}]
    )
    assert files_of(other.folder) == files_of(clean.folder)


def test_ray_workers_give_the_same_bytes(toy_recipe, toy_folder, tmp_path):
    polymt("prepare", toy_recipe, tmp_path, "--workers", 2)
    assert files_of(tmp_path) == files_of(toy_folder)


def test_many_chunks_and_shards_hold_each_example_once_and_resume_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "CHUNK_ROWS", 100)
    monkeypatch.setattr(spill, "CHUNKS_PER_GROUP", 3)
    monkeypatch.setattr(sharding, "_MIN_SHARD_TEXT", 10_000)
    whole = prepare_files(tmp_path, {"en": EN * 2, "de": DE * 2}, corpora=PAIR)
    assert len(whole.corpora[0].shards) > 4
    assert examples_of(whole.corpora[0], whole.tokenizer) == sorted(zip(DE, EN, strict=True))

    def failing_map(function, chunks):
        for chunk in chunks:
            if next(calls) in (2, 6, 14, 24):
                raise InterruptedError
            yield function(chunk)
            assert len(list((tmp_path / "again/work").glob("spill/*/chunks-*/*"))) <= 6

    calls, recipe = itertools.count(), Recipe(root=str(tmp_path), corpora=PAIR, tokenizer={"vocab_size": 600})
    for _ in range(4):
        with pytest.raises(InterruptedError):
            prepare(recipe, tmp_path / "again", failing_map)
    assert files_of(prepare(recipe, tmp_path / "again", failing_map).folder) == files_of(whole.folder)


@pytest.fixture
def in_parts(monkeypatch):
    """Small files are divided as large ones are."""
    for name, value in {"_LEAST_BYTES": 0, "PART_LINES": 64, "_BLOCK_BYTES": 100, "_PART_BYTES": 5000}.items():
        monkeypatch.setattr(parts, name, value)


@pytest.mark.parametrize("seed", range(4))
def test_workers_read_each_line_of_a_divided_file_once(tmp_path, request, seed):
    rng = random.Random(seed)
    english = [f"{line} {'so ' * rng.choice([0, 0, 0, 9])}" * (rng.random() > 0.05) for line in EN[: 640 + seed // 2]]
    german = "\r\n".join(DE[: len(english)]) + ["", "\r\n", "\r\n\r\n \r\n", ""][seed]
    files = {"en": english, "de.gz": gzip.compress(german.encode("utf-8-sig"))}
    corpora = [{"files": {"en": "en", "de": "de.gz"}}, {"files": {"de": "de.gz"}}]
    whole = prepare_files(tmp_path / "whole", files, corpora=corpora)
    request.getfixturevalue("in_parts")
    assert files_of(prepare_files(tmp_path / "parts", files, corpora=corpora).folder) == files_of(whole.folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("de", "\n".join(DE).replace("500", "\udcff").encode(errors="surrogateescape"), "de:501: this is not UTF-8"),
        ("de", "\n".join(DE[1:]).encode(), "de has 699, .*en has 700"),
        ("de", b"", "de has 0, .*en has 700"),
        ("de.gz", gzip.compress("\n".join(DE).encode())[:-99], "de.gz:.* cut short"),
    ],
    ids=["bytes", "shorter", "empty", "cut"],
)
def test_a_fault_in_a_divided_file_is_named_with_its_line(tmp_path, in_parts, name, content, message):
    with pytest.raises(PolymtError, match=message):
        prepare_files(tmp_path, {"en": EN, name: content}, corpora=[{"files": {"en": "en", "de": name}}])


def test_the_smallest_corpus_keeps_what_several_have(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "_TEXT_PER_JOB", 9000)
    monkeypatch.setattr(sharding, "_MIN_SHARD_TEXT", 7000)
    ranges = {"large": "1-600", "small": "551-650", "middle": "501-700"}
    corpora = [PAIR[0] | {"name": name, "lines": lines} for name, lines in ranges.items()]
    corpora += [PAIR[0] | {"name": "apart", "clean": {"duplicates": False}}, {"files": {"de": "de"}}]
    data = prepare_files(tmp_path, {"en": EN, "de": DE}, corpora=corpora)
    assert [corpus.examples for corpus in data.corpora] == [500, 100, 100, 700, 700]
    assert data.corpora[0].report["dropped"] == {"in_other_corpus": 100}
    kept = [row for corpus in data.corpora[:3] for row in examples_of(corpus, data.tokenizer)]
    assert sorted(kept) == sorted(zip(DE, EN, strict=True))
    with pytest.raises(PolymtError, match=r"'again' lost every line.*duplicates: false"):
        prepare_files(tmp_path / "twice", {"en": EN, "de": DE}, corpora=[*PAIR, PAIR[0] | {"name": "again"}])


@pytest.mark.parametrize("kind", ["bpe", "unigram", "character"])
def test_encoding_by_words_gives_the_same_pieces(tmp_path, kind):
    tokenizer = prepare_files(
        tmp_path, {"en": EN, "de": DE}, corpora=PAIR, tokenizer={"type": kind, "vocab_size": 600}
    ).tokenizer
    rng, signs = random.Random(0), [*"der Hund 12\t\u00a0中文😀", " ", "</s>", "sleeps"]
    lines = ["".join(rng.choices(signs, k=rng.randrange(20))) for _ in range(2000)]
    assert tokenizer.encode_in_bulk(lines, "de").tolist() == tokenizer.encode_normalized(lines)


def test_unequal_files_stop_the_run_even_outside_the_range_used(tmp_path):
    with pytest.raises(PolymtError, match=r"de has 699, .*en has 700"):
        prepare_files(tmp_path, {"en": EN, "de": DE[1:]}, corpora=[PAIR[0] | {"lines": "1-10"}])
    data = prepare_files(tmp_path, {"de": DE}, corpora=[PAIR[0] | {"lines": "691-"}])
    assert examples_of(data.corpora[0], data.tokenizer) == sorted(zip(DE[690:], EN[690:], strict=True))


def test_a_range_past_the_end_is_refused(tmp_path):
    with pytest.raises(PolymtError, match=r"lines 1-701, but .* has 700"):
        prepare_files(tmp_path, {"en": EN, "de": DE}, corpora=[PAIR[0] | {"lines": "1-701"}])


def test_held_out_lines_leave_every_corpus(tmp_path):
    corpora = [*PAIR, {"files": {"de": "de"}}]
    data = prepare_files(tmp_path, {"en": EN, "de": DE}, corpora=corpora, valid={"holdout": 20})
    held = {line for valid in data.valid for line in valid.lines("de")}
    assert [len(valid.lines("de")) for valid in data.valid] == [20, 20]
    for corpus in data.corpora:
        assert {row[0] for row in examples_of(corpus, data.tokenizer)} == set(DE) - held


def test_the_tokenizers_sample_is_balanced_by_temperature(tmp_path):
    greek = [f"{a}{b} λέξη{b}{a}" for a in "αβγδεζηθ" for b in "ικλμνξοπ"]
    english = [f"{a}{b}{c} word{c}{a}" for a in "abcdefghijklmnop" for b in "abcdefghijklmnop" for c in "qrstuvwxyz"]
    corpora, tokens = [{"files": {"el": "el"}}, {"files": {"en": "en"}}], []
    for temperature in (1, 100):
        spec = {"vocab_size": 520, "temperature": temperature}
        data = prepare_files(tmp_path / str(temperature), {"el": greek, "en": english}, corpora=corpora, tokenizer=spec)
        tokens.append(data.corpora[0].count(0)[1])
    assert tokens[1] < 0.8 * tokens[0]


def test_webdataset_reads_the_shards(toy_data):
    corpus = toy_data.corpora[0]
    records = list(webdataset.WebDataset([str(corpus.folder / s.file) for s in corpus.shards], shardshuffle=False))
    lengths = np.concatenate([np.load(io.BytesIO(record["lengths.npy"])) for record in records], axis=1)
    assert lengths.shape == (2, corpus.examples)
    assert sum(len(np.load(io.BytesIO(record["tokens.npy"]))) for record in records) == lengths.sum()


def test_a_cut_or_altered_shard_is_named(tmp_path):
    (corpus,) = prepare_files(tmp_path, {"en": EN, "de": DE}, corpora=PAIR).corpora
    path = corpus.folder / corpus.shards[0].file
    content = path.read_bytes()
    path.write_bytes(content[:3000] + bytes([content[3000] ^ 1]) + content[3001:])
    with pytest.raises(PolymtError, match=f"{path} is damaged"):
        CorpusReader(corpus, ()).read(0, corpus.examples)
    path.write_bytes(content[:-512])
    with pytest.raises(PolymtError, match=f"{path} is damaged"):
        corpus.check_shards()


def test_changed_text_or_settings_are_named_but_a_touched_or_deleted_file_is_no_change(tmp_path):
    folder = prepare_files(tmp_path, {"en": EN, "de": DE}, corpora=PAIR).folder
    recipe = {"root": str(tmp_path), "corpora": PAIR, "tokenizer": {"vocab_size": 600}}
    (tmp_path / "en").touch()
    (tmp_path / "de").unlink()
    assert existing_data(Recipe(**recipe), folder)
    with pytest.raises(PolymtError, match=r"tokenizer.vocab_size was 600 and is now 700"):
        existing_data(Recipe(**recipe | {"tokenizer": {"vocab_size": 700}}), folder)
    (tmp_path / "en").write_text("other\n")
    with pytest.raises(PolymtError, match=r"the content of .*en has changed"):
        existing_data(Recipe(**recipe), folder)


def test_a_folder_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "out/corpora/en-de").mkdir(parents=True)
    with pytest.raises(PolymtError, match="polymt did not make it"):
        prepare_files(tmp_path, {"en": EN, "de": DE}, corpora=PAIR)


def test_a_corpus_is_added_when_the_tokenizer_is_given_and_nothing_else_is_touched(tmp_path):
    first = prepare_files(tmp_path, {"en": EN, "de": DE, "more": ["Noch ein Satz."]}, corpora=PAIR)
    shard = first.corpora[0].folder / "00000.tar"
    written, corpora = shard.stat().st_mtime_ns, [*PAIR, {"files": {"de": "more"}}]
    (tmp_path / "en").unlink()
    with pytest.raises(PolymtError, match=f"without 'de'.*tokenizer.path={first.folder}"):
        prepare_files(tmp_path, {}, corpora=corpora)
    given = {"path": str(first.folder)}
    with pytest.raises(PolymtError, match="no tag for fr"):
        prepare_files(tmp_path, {}, corpora=[*PAIR, {"files": {"fr": "more"}}], tokenizer=given)
    data = prepare_files(tmp_path, {}, corpora=corpora, tokenizer=given)
    assert examples_of(data.corpora[1], data.tokenizer) == [("Noch ein Satz.",)]
    assert (data.corpora[0], shard.stat().st_mtime_ns) == (first.corpora[0], written)
    elsewhere = prepare_files(tmp_path / "b", {"more": ["Noch ein Satz."]}, corpora=corpora[1:], tokenizer=given)
    assert elsewhere.corpora[0].shards == data.corpora[1].shards


def test_a_later_test_set_and_an_uncleaned_corpus_are_searched_for_overlap(tmp_path, capsys):
    files = {"en": EN, "de": DE, "t.en": [EN[3].upper(), "new", "newer"], "t.de": ["neu", DE[9], "neuer"]}
    test = [{"name": "late", "files": "t.{lang}", "languages": ["en", "de"]}]
    before = prepare_files(tmp_path, files, corpora=PAIR)
    later = prepare_files(tmp_path, {}, corpora=PAIR, test=test)
    uncleaned = prepare_files(tmp_path / "b", files, corpora=[PAIR[0] | {"clean": False}], test=test)
    for data in (later, uncleaned):
        assert data.overlap(data.test[0]) == {"en-de": 2}
        assert data.corpora[0].examples == 700
    assert later.corpora[0].shards == before.corpora[0].shards
    print_report(later)
    assert "test set 'late' occur in the training data" in capsys.readouterr().err


def has_no_digit(example):
    return not any(map(str.isdigit, example["de"]))


def test_a_recipe_can_name_the_users_own_filter(tmp_path):
    files = {"en": ["one dog", "2 cats", "a bird"], "de": ["ein Hund", "2 Katzen", "ein Vogel"]}

    def prepared(folder, function):
        entry = {"files": {"en": "en", "de": "de"}, "clean": {"function": function}}
        return prepare_files(tmp_path / folder, files, corpora=[entry]).corpora[0].report

    assert prepared("a", f"{__name__}:has_no_digit")["dropped"] == {"function": 1}
    for at, (function, message) in enumerate(
        [("nowhere:f", "PYTHONPATH"), ("os:getcwd", "failed on"), ("builtins:len", "True or")]
    ):
        with pytest.raises(PolymtError, match=message):
            prepared(str(at), function)
