"""On little text the phrase system teaches the network, the network reranks its translations, and a word list helps."""

import json
from dataclasses import replace

import pytest

import polymt as api
from polymt.core.config.load import load_config
from polymt.core.files import write_lines
from polymt.data.shards.synthetic import load_corpora
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import score
from polymt.inference.compose import translate_text
from polymt.inference.options import checked_options
from polymt.inference.search.searcher import Searcher
from polymt.models.io.find import find_model
from tests.support import examples_of, polymt, refusal, saved_as, small_job

SHORT = ["stages.main.steps=6", "stages.after.lines=4", "--minutes", "5"]
WORDS = b"\xef\xbb\xbfEnglish,GERMAN\r\n\r\notter,Fischotter\r\nsea urchin,Seeigel\r\n"


@pytest.fixture(scope="module")
def files(toy_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("little")
    for name, count in (("en-de.en", 100), ("en-de.de", 100), ("mono.de", 150)):
        write_lines(folder / name, list(read_lines(toy_recipe.parent / name))[:count])
    (folder / "words.csv").write_bytes(WORDS)
    return folder


def bitext(files):
    return [f"{code}={files}/en-de.{code}" for code in ("en", "de")]


@pytest.fixture(scope="module")
def run(files):
    more = ["--mono", f"de={files}/mono.de", "--dictionary", files / "words.csv"]
    polymt("train", *bitext(files), *more, *SHORT, "--out", files / "run")
    return files / "run"


def test_the_phrase_system_teaches_both_directions_from_one_languages_text(run):
    assert list(load_config(run / "config.yaml").stages) == ["phrases", "backward", "forward", "main", "after"]
    mixture = {(row["corpus"], row["languages"]) for row in json.loads((run / "main/mixture.json").read_text())}
    assert {("backward", "*-de"), ("forward", "*-en")} <= mixture

    (corpus,), phrases = load_corpora(run / "backward"), api.Translator.load(run / "phrases")
    english, german, *_ = zip(*examples_of(corpus, find_model(run).tokenizer), strict=True)
    assert len(german) > 100 and "Fischotter" not in german
    assert score(english, [phrases.translate(german, "en", source="de")], "en").chrf > 80


def test_a_dictionary_feeds_both_systems(run):
    phrases = api.Translator.load(run / "phrases")
    assert phrases.translate(["otter and sea urchin"], "de", source="en") == ["Fischotter und Seeigel"]
    assert phrases.translate(["Seeigel"], "en", source="de")[0].lower() == "sea urchin"
    assert "dictionary.1" in {row["corpus"] for row in json.loads((run / "main/mixture.json").read_text())}


def test_a_dictionary_of_other_languages_is_refused(files, tmp_path):
    (tmp_path / "words.tsv").write_text("en\tfr\notter\tloutre\n")
    message = refusal("train", *bitext(files), "--dictionary", tmp_path / "words.tsv", "--out", tmp_path / "run")
    assert "words.tsv" in message and "en-fr has none" in message


def test_a_good_network_improves_the_phrase_systems_choice(run, trained_run, toy_data):
    both = frozenset([("en", "de")])
    model = replace(find_model(trained_run), baseline=find_model(run / "phrases"), baseline_directions=both)
    english, german = (toy_data.test[0].lines(code) for code in ("en", "de"))

    def translated(model, lines, n_best=None, **search):
        return translate_text(Searcher(model, "cpu"), checked_options(model, "de", n_best, "en", **search), lines)

    def best(*arguments, **search):
        return [translation.best for translation in translated(*arguments, **search)]

    reranking = replace(model, reranked=both)
    alone, together = best(model, english), best(reranking, english)
    assert score(together, [german], "de").chrf > score(alone, [german], "de").chrf
    assert best(reranking, ["", *english[:3]]) == ["", *together[:3]]
    assert best(reranking, english, beam=1) == best(model, english, beam=1)
    lists = [dict(translation.candidates) for translation in translated(reranking, english, 3)]
    assert max(map(len, lists)) == 3 and [max(scores, key=scores.get) for scores in lists] == together


@pytest.mark.parametrize("kind", ["filter", "mine"])
def test_a_baseline_cannot_rate_or_embed(kind, toy_folder, tmp_path):
    job = small_job(toy_folder, tmp_path / "run") | {"stages": {"words": {"kind": "baseline"}, "next": {"kind": kind}}}
    assert "and this one is a baseline" in refusal("check", saved_as(tmp_path / "job.yaml", job))
