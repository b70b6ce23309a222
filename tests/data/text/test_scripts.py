"""Every script is handled as Latin is."""

import json
from itertools import accumulate, pairwise

import pytest

import polymt as api
from polymt.core.config.languages import canonical, known_language
from polymt.data.text.identify import off_target_percent
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import score
from polymt.data.text.words import sentence_separator, split_sentences
from tests.support import metrics, polymt, prepare_files, saved_as, shared, small_job

CODES = "amh arb ces deu ell eng fas fin fra heb hin jpn kat kor ron rus spa swa tam tha tur vie yor zho-CN"
NTREX = CODES.split()


def case(name):
    return shared(f"cases/languages/{name}")


def news(code, count=300):
    return [line.strip() for line in read_lines(shared(f"data/ntrex/newstest2019.{code}.txt.gz"))][:count]


@pytest.mark.parametrize(("name", "count"), [("two-sentences.el", 2), ("two-sentences.am", 2), ("one-sentence.tr", 1)])
def test_sentences_end_where_the_text_says_whatever_its_code(name, count):
    (line,) = read_lines(case(name))
    assert [len(split_sentences(line, code)) for code in (name[-2:], "qaa")] == [count, count]


def test_the_end_of_a_line_of_news_is_found_in_every_script_that_marks_it():
    shares = {}
    for code in set(NTREX) - {"tha"}:
        language, pairs = canonical(code), list(pairwise(news(code)))
        gap = sentence_separator(language)
        ends = [accumulate(map(len, split_sentences(first + gap + second, language))) for first, second in pairs]
        shares[code] = sum(len(first + gap) in own for (first, _), own in zip(pairs, ends, strict=True)) / len(pairs)
    assert {code: share for code, share in shares.items() if share < 0.7} == {}  # a headline has no stop


def test_the_texts_script_chooses_bleus_tokenizer():
    done = polymt("score", case("hyp.th"), case("ref.th"), "--lang", "tts", "--json")
    assert json.loads(done.stdout)["bleu"] == pytest.approx(91.48, abs=0.005)
    usual = {"jpn": "tok:ja-mecab", "kor": "tok:ko-mecab", "tha": "tok:char", "zho-CN": "tok:zh"}
    for code in NTREX:
        lines = news(code, 20)
        assert usual.get(code, "tok:13a") in score(lines, [lines], "qaa").bleu_signature


def test_a_line_in_another_script_is_off_target_despite_its_latin_names():
    assert off_target_percent(["Председник је посетио Microsoft и Google у понедељак."], "sr-Latn") == 100
    assert off_target_percent(news("rus", 2000), "qaa-Latn") > 99.5
    assert all(off_target_percent(news(code), canonical(code)) < 3 for code in NTREX)


@pytest.mark.parametrize(("name", "to"), [("acronyms.tsv", "de"), ("dotted-i.tsv", "tr")])
def test_phrases_write_capitals_as_they_were_trained(name, to, tmp_path):
    recipe = {"corpora": [{"file": str(case(name)), "languages": ["en", to]}], "tokenizer": {"vocab_size": 500}}
    run = api.run({"run_dir": tmp_path, "data": recipe, "stages": {"phrases": {"kind": "baseline"}}})
    sources, targets = zip(*(line.split("\t") for line in list(read_lines(case(name)))[1:]), strict=True)
    assert api.Translator.load(run).translate(sources, to) == list(targets)


def test_capitals_follow_the_languages_own_rules():
    from polymt.data.text.words import capitalized, lower, upper

    assert [upper("iyi ılık", code) for code in ("tr", "qaa")] == ["İYİ ILIK"] * 2 and upper(
        "in İzmir", "en"
    ) == "IN İZMIR"
    assert (lower("IŞIK İYİ", "az"), lower("IN", "en"), upper("Πού είσαι", "el")) == ("ışık iyi", "in", "ΠΟΥ ΕΙΣΑΙ")
    assert (capitalized("ǆep"), capitalized("კარგი", "ka")) == ("ǅep", "კარგი")


def test_bleu_can_choose_a_checkpoint_on_lines_of_two_words(tmp_path):
    table = {"file": str(case("terms.tsv")), "languages": ["en", "de"]}
    recipe = {
        "corpora": [table | {"clean": False}],
        "valid": [table | {"lines": "1-20"}],
        "tokenizer": {"vocab_size": 500},
    }
    main = {"steps": 120, "checkpoint_every": 60, "tasks": {"translate": 1}, "valid_metric": "bleu", "lr": 0.01}
    run = api.run(small_job("", tmp_path, stages={"main": main}) | {"data": recipe})
    assert metrics(run, "valid_bleu")[-1]["valid_bleu"] > 30


def test_a_script_without_spaces_is_aligned_letter_by_letter():
    links = polymt("align", f"en={case('align.en')}", f"zh={case('align.zh')}").stdout
    assert links.splitlines() == ["0-0 1-1 2-2"] * 4


def test_phrases_learn_from_long_lines_without_spaces(tmp_path):
    files = {"en": news("eng", 60), "th": news("tha", 60)}
    data = prepare_files(tmp_path / "text", files, corpora=[{"files": {"en": "en", "th": "th"}}])
    job = {
        "run_dir": str(tmp_path / "run"),
        "data": str(data.folder),
        "stages": {"words": {"kind": "baseline", "method": "words"}},
    }
    assert "skipping" not in polymt("run", saved_as(tmp_path / "job.yaml", job)).stderr


def test_a_letter_of_no_script_joins_pieces_as_any_other_does(tmp_path):
    (line,), counts = read_lines(case("okina.haw")), []
    for at, text in enumerate([line, line.replace("\u02bb", "q")]):
        tokenizer = prepare_files(tmp_path / str(at), {"haw": [text]}, corpora=[{"files": {"haw": "haw"}}]).tokenizer
        (ids,) = tokenizer.encode([text])
        assert tokenizer.decode(ids) == text
        counts.append(len(ids))
    assert counts == [7, 7]


def test_a_region_that_a_model_lacks_is_ignored_and_a_script_is_not():
    assert [known_language("pt-BR", known) for known in (["pt", "en"], ["pt", "pt-BR"])] == ["pt", "pt-BR"]
    with pytest.raises(api.PolymtError):
        known_language("sr-Latn", ["sr"])
