import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import sacrebleu

from polymt import Translator
from polymt.core.config.stages import Search
from polymt.core.errors import PolymtError
from polymt.core.ragged import Ragged
from polymt.inference.search.beam import Hypothesis
from polymt.inference.search.searcher import Searcher, by_expected_chrf
from polymt.models.io.find import find_model
from tests.support import polymt, refusal


@pytest.fixture(scope="module")
def translator(trained_run):
    return Translator.load(trained_run)


def test_the_command_and_the_class_give_one_line_for_each(trained_run, translator):
    lines = ["Germany and France", "", "  ", "odd\u2028breaks\x0b</s> <2fr>", "Japan and Italy"]
    output = polymt("translate", trained_run, "--to", "DEU", stdin="\r\n".join(lines).encode("utf-8-sig")).stdout
    assert output.split("\n")[:-1] == translator.translate(lines, to="de")
    assert [bool(line.strip()) for line in output.split("\n")] == [True, False, False, True, True, False]
    assert output.startswith("Deutschland und Frankreich\n")


def test_a_line_longer_than_the_model_is_translated_in_parts(translator):
    (whole,) = translator.translate(["Germany and France! " * 30], to="de", source="en")
    (part,) = translator.translate(["Germany and France!"], to="de")
    assert whole == f"{part} " * 30


def test_sampling_follows_its_seed(translator):
    def drawn(seed):
        return translator.translate(["May 3, 2020"] * 20, to="fr", sample=True, temperature=1.5, seed=seed)

    assert drawn(1) == drawn(1) != drawn(2)


def test_wrong_requests_are_refused(trained_run, translator, tmp_path):
    assert "The known ones are: de, en, fr" in refusal("translate", trained_run, "--to", "ru")
    with pytest.raises(PolymtError, match="list of lines"):
        translator.translate("one line", to="de")
    with pytest.raises(PolymtError, match="only apply with `sample`"):
        translator.translate([], to="de", top_k=5)
    with pytest.raises(PolymtError, match="not a run folder"):
        Translator.load(tmp_path)


def test_a_lines_sentences_are_translated_one_by_one(translator):
    first, second = "Germany and France!", "In 3 days"
    assert translator.translate([f"{first} {second}"], "de") == [" ".join(translator.translate([first, second], "de"))]
    assert translator.translate([f"{first} {second}"], "de", split=False) != translator.translate(
        [f"{first} {second}"], "de"
    )
    dates = ["Montag, 3. März 2025", "1. Mai 2022"]  # their language is not given
    assert translator.translate(dates, "en") == translator.translate(dates, "en", split=False)


def test_n_best_lists_are_ranked_and_scored_alike_by_every_search(trained_run, translator):
    lines = ["May 3, 2020", "", "Germany and France! In 3 days"]
    printed = polymt("translate", trained_run, "--to", "de", "--n-best", 3, stdin="\n".join(lines).encode()).stdout
    records = [json.loads(line) for line in printed.splitlines()]
    assert [record["source"] for record in records] == lines
    assert [record["translation"] for record in records] == translator.translate(lines, "de")
    assert [len(record["n_best"]) for record in records] == [3, 1, 3]
    for scores in ([each["score"] for each in record["n_best"]] for record in records):
        assert scores == sorted(scores, reverse=True)
    [[(text, score)]] = translator.n_best(lines[:1], "de", 1, beam=1)
    assert score == pytest.approx({x["translation"]: x["score"] for x in records[0]["n_best"]}[text], abs=1e-4)


def test_mbr_ranks_samples_by_their_mean_chrf_against_all(toy_data):
    texts = ["3 May 2020", "3 May 2021", "3 May 2021", "in 5 hours", "13 May 2021"]
    samples = [Hypothesis(ids, False, 0) for ids in toy_data.tokenizer.encode(texts)]
    ranked = {toy_data.tokenizer.decode(h.tokens): h.score for h in by_expected_chrf(samples, toy_data.tokenizer)}
    expected = {text: fmean(sacrebleu.sentence_chrf(text, [other]).score for other in texts) for text in texts}
    assert ranked == pytest.approx(expected, abs=0.01)
    assert list(ranked) == sorted(expected, key=expected.get, reverse=True)


def test_int8_and_a_shortlist_translate_nearly_alike(trained_run, translator, toy_data, tmp_path):
    lines = toy_data.test[0].lines("en")
    plain = translator.n_best(lines, "de", 1)
    for options in ({"int8": True}, {"shortlist": True}, {"int8": True, "shortlist": True}):
        found = translator.n_best(lines, "de", 1, **options)
        assert found != plain and sum(a[0][0] == b[0][0] for a, b in zip(found, plain, strict=True)) >= 46
    piped = polymt("translate", trained_run, "--to", "de", "--int8", "--shortlist", stdin="\n".join(lines).encode())
    assert piped.stdout.splitlines() == [best[0][0] for best in found]
    assert translator.n_best(lines, "de", 1) == plain
    elsewhere = shutil.copytree(find_model(trained_run).folder, tmp_path / "model")
    assert "made from the training data" in refusal("translate", elsewhere, "--to", "de", "--shortlist")


def test_mbr_contrast_and_a_pivot_translate(trained_run, toy_data):
    translator, (german, french) = Translator.load(trained_run), map(toy_data.test[0].lines, ("de", "fr"))
    for options in ({"mbr": 6}, {"contrast": 0.1, "source": "de"}):
        found = translator.translate([*german, ""], "fr", **options)
        assert found.pop() == "" and sacrebleu.corpus_chrf(found, [french]).score > 75
    with pytest.raises(PolymtError, match="needs the input's language"):
        translator.translate(german, "en", contrast=0.1)
    piped = polymt("translate", trained_run, "--to", "fr", "--pivot", "EN", stdin="\n".join(german).encode()).stdout
    assert piped.splitlines() == translator.translate(translator.translate(german, "en"), "fr")


def test_equal_sentences_of_a_line_are_sampled_apart(untrained_run):
    searcher, texts = Searcher(find_model(untrained_run), "cpu"), Ragged.of([[500, 501]] * 2)
    first, second = searcher.translate(texts, "en", "de", Search(sample=True), numbers=np.array([7, 7]))
    assert first[0].tokens != second[0].tokens
