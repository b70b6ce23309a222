"""Documents, cleaning and diagnosis on NTREX's news and Multi30k's captions."""

from itertools import groupby

import pytest

from polymt.core.config.languages import canonical
from polymt.data.objectives.noise import pack_instances
from polymt.data.prepare.report import print_report
from polymt.data.shards.manifest import CorpusReader
from polymt.data.text.lines import normalize, read_lines
from tests.support import examples_of, prepare_files, shared


def news(code):
    return list(read_lines(shared(f"data/ntrex/newstest2019.{code}.txt.gz")))


def documents(lines):
    ids = read_lines(shared("data/ntrex/DOCUMENT_IDS.tsv"))
    return [[line for _, line in rows] for _, rows in groupby(zip(ids, lines, strict=True), key=lambda row: row[0])]


def unspaced(text):
    return "".join(normalize(text).split())


def test_all_of_ntrex_prepares_as_bitext_and_as_documents_and_survives_the_tokenizer(tmp_path):
    codes = [path.name.split(".")[1] for path in shared("data/ntrex").glob("*.gz")]
    texts = {canonical(code): news(code) for code in codes}
    files = {f"docs.{code}": ["\n".join(lines) + "\n" for lines in documents(news(code))] for code in codes}
    bitext = {"root": str(shared("data/ntrex")), "files": "newstest2019.{lang}.txt.gz"}
    corpora = [
        bitext | {"each_pair": [f"eng-{code}" for code in codes if code != "eng"]},
        {"files": "docs.{lang}", "each_language": codes, "documents": "blank_lines"},
    ]
    data = prepare_files(tmp_path, files, corpora=corpora, tokenizer={"vocab_size": 8000, "sample_lines": 12_000})
    assert (len(texts), len(data.corpora)) == (24, 47)
    for lines in texts.values():
        assert data.tokenizer.decode_all(data.tokenizer.encode(lines)) == list(map(normalize, lines))
    for corpus in data.corpora:
        report, found = corpus.report, examples_of(corpus, data.tokenizer)
        assert report["read"] == report["kept"] + sum(report["dropped"].values())
        assert not [finding for finding in report["findings"] if "looks like" in finding]
        if corpus.kind == "parallel":
            assert len(found) == report["kept"] > 0.985 * 1997, "the rules are fair to every script"
            assert set(found) <= set(
                zip(*([normalize(x.strip()) for x in texts[c]] for c in corpus.languages), strict=True)
            )
        else:
            whole = sorted(unspaced("".join(lines)) for lines in documents(texts[corpus.languages[0]]))
            assert sorted(unspaced(text) for (text,) in found) == whole
            assert corpus.sentences >= 1997


def test_instances_hold_whole_documents_text_and_never_cross_documents(tmp_path):
    texts = [" ".join(lines) for lines in documents(news("eng"))]
    data = prepare_files(tmp_path, {"en": texts}, corpora=[{"files": {"en": "en"}}], tokenizer={"vocab_size": 2000})
    (column,) = CorpusReader(data.corpora[0], ()).read(0, 123)
    instances = pack_instances(column, 100).joined()
    parts, whole = list(map(unspaced, data.tokenizer.decode_all(instances.tolist()))), list(map(unspaced, texts))
    assert instances.lengths.max() <= 100 and instances.lengths.mean() > 60
    assert all(any(part in text for text in whole) for part in parts)
    assert sum(map(len, parts)) == sum(map(len, whole))


def test_a_test_sentence_leaves_a_document_and_takes_its_pair_out_of_a_bitext(tmp_path):
    secret, own = "The minister resigned on Tuesday after the vote.", "Nobody had expected that. Yes."
    files = {
        "t.en": [f"{secret} Yes."],
        "t.de": ["Der Minister trat zurück."],
        "docs": [f"{secret.upper()} {own}"],
        "en": [f"{own} {secret}", own],
        "de": ["Niemand hatte das erwartet. Er ging am Dienstag.", "Niemand hatte das erwartet. Ja."],
    }
    corpora = [{"files": {"en": "docs"}}, {"files": "{lang}", "languages": ["en", "de"]}]
    data = prepare_files(tmp_path, files, corpora=corpora, test=[{"files": "t.{lang}", "languages": ["en", "de"]}])
    assert [[row[-1] for row in examples_of(corpus, data.tokenizer)] for corpus in data.corpora] == [[own], [own]]
    assert data.corpora[0].report["removed_sentences"] == data.corpora[1].report["dropped"]["held_out"] == 1


def findings(folder, files, **entry):
    corpora = [{"files": {code: code for code in files}} | entry]
    return (
        prepare_files(folder, files, corpora=corpora, tokenizer={"vocab_size": 4000, "type": "character"})
        .corpora[0]
        .report
    )


@pytest.mark.parametrize(("code", "at", "by"), [("deu", 700, 1), ("zho-CN", 1333, 1), ("hin", 410, 300), ("fra", 0, 2)])
def test_a_slipped_bitext_is_named_with_its_line(tmp_path, code, at, by):
    english, other = news("eng"), news(code)
    (finding,) = findings(tmp_path, {"en": english[:-by], code: other[:at] + other[at + by :]})["findings"]
    assert int(finding.split("about line ")[1].split(", where")[0].replace(",", "")) == pytest.approx(at, abs=75)


def test_an_aligned_bitext_draws_no_warning_even_sorted_by_length(tmp_path):
    pairs = list(zip(*(read_lines(shared(f"data/multi30k/train.{code}.gz")) for code in ("en", "cs")), strict=True))
    for name, rows in (("as-is", pairs), ("sorted", sorted(pairs, key=lambda pair: len(pair[0])))):
        assert not findings(tmp_path / name, dict(zip(("en", "cs"), zip(*rows, strict=True), strict=True)))["findings"]


def test_swapped_and_mislabelled_files_are_named(tmp_path):
    swapped = findings(tmp_path / "a", {"en": news("deu"), "de": news("eng")})["findings"]
    assert swapped[0].endswith("a/de is given as de, but looks like en. The two seem to be swapped.")
    (mislabelled,) = findings(tmp_path / "b", {"en": news("eng"), "de": news("fin")})["findings"]
    assert mislabelled.endswith("b/de is given as de, but looks like fi.")


def test_the_language_filter_drops_strays_and_skips_what_the_identifier_does_not_know(tmp_path, capsys):
    files = {"de": news("deu")[:300] + news("spa")[300:340], "qaa": news("fin")[:340]}
    corpora = [{"files": "{lang}", "languages": list(files), "clean": {"language": True}}]
    data = prepare_files(tmp_path, files, corpora=corpora)
    assert 38 <= data.corpora[0].report["dropped"]["language"] <= 44
    print_report(data)
    shown = capsys.readouterr()
    assert "does not know qaa" in shown.err
    assert "pieces per word" in shown.out and news("spa")[300][:40] in shown.out
