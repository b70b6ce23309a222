"""Rating, filtering, mining, ensembles and distillation."""

import shutil

import numpy as np
import pytest

import polymt as api
from polymt.core.files import write_lines
from polymt.data.shards.synthetic import load_corpora
from polymt.data.text.lines import read_lines
from polymt.pipeline.evaluation.results import saved_scores
from polymt.pipeline.stages import mine
from tests.support import examples_of, polymt, prepare_files, refusal, saved_as, small_job


@pytest.fixture(scope="module")
def unseen(toy_recipe):
    """Pairs that `trained_run` was not trained on."""
    return [list(read_lines(toy_recipe.parent / f"en-de.{code}"))[4000:] for code in ("en", "de")]


def test_a_true_pair_rates_above_a_misaligned_cut_or_copied_one(trained_run, unseen, tmp_path):
    english, german = (lines[:100] for lines in unseen)
    write_lines(tmp_path / "en", [*english * 4, "May"])
    write_lines(tmp_path / "de", [*german, *german[::-1], *(line[: len(line) // 2] for line in german), *english, ""])
    *rated, blank = map(float, polymt("rate", trained_run, f"en={tmp_path}/en", f"de={tmp_path}/de").stdout.split())
    true, *wrong = np.reshape(rated, (4, -1))
    assert all(np.mean(true > each) > 0.95 for each in wrong) and blank == -np.inf
    assert api.Translator.load(trained_run).rate(english, german, "de", source="en") == pytest.approx(true, abs=1e-3)


def test_vectors_have_the_length_1_whatever_their_batch(trained_run, unseen):
    translator = api.Translator.load(trained_run)
    vectors = translator.embed(unseen[0][:50], source="en")
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(translator.embed(unseen[0][7:8]), vectors[7:8], atol=1e-5)


def test_mining_finds_hidden_pairs(trained_run, unseen, tmp_path):
    english, german = unseen
    write_lines(tmp_path / "en", english[:300] * 2)
    write_lines(tmp_path / "de", german[200:500][::-1])
    rows = [
        row.split("\t")
        for row in polymt("mine", trained_run, f"en={tmp_path}/en", f"de={tmp_path}/de").stdout.splitlines()
    ]
    assert [float(row[0]) for row in rows] == sorted((float(row[0]) for row in rows), reverse=True)
    right = {(a, b) for _, a, b in rows} & set(zip(english, german, strict=True))
    assert len(right) > 70 and len(right) > 0.6 * len(rows)


def test_the_graph_of_neighbours_finds_what_comparing_all_does(monkeypatch):
    rng = np.random.default_rng(0)
    first = rng.normal(size=(500, 24)).astype(np.float32)
    sides = [side / np.linalg.norm(side, axis=1, keepdims=True) for side in (first, first[::-1] + np.float32(0.1))]
    exact = mine.best_pairs(mine.near_pairs(*sides), 1.1)
    monkeypatch.setattr(mine, "_MOST_COMPARED_IN_FULL", 0)
    assert len(exact.first) == 500 == sum(mine.best_pairs(mine.near_pairs(*sides), 1.1).second == exact.second)


def test_a_teacher_with_another_tokenizer_filters_mines_distills_and_back_translates(trained_run, unseen, tmp_path):
    english, german = unseen
    files = {
        "a.en": english[:400],
        "a.de": german[:300] + german[300:400][::-1],
        "b.en": english[500:800],
        "b.de": german[700:1000],
    }
    corpora = [
        {"name": "noisy", "files": {"en": "a.en", "de": "a.de"}, "clean": False},
        {"files": {"en": "b.en"}},
        {"files": {"de": "b.de"}},
    ]
    data, teacher = (
        prepare_files(tmp_path, files, corpora=corpora),
        shutil.copytree(trained_run / "final", tmp_path / "teacher"),
    )
    stages = {
        "sifted": {"kind": "filter", "keep": 0.75},
        "mined": {"kind": "mine"},
        "taught": {"kind": "distill", "directions": ["en-de"], "corpora": ["en"], "lines": 200},
        "back": {"kind": "backtranslate", "lines": 100, "corpora": ["de"]},
    }
    job = small_job(data.folder, tmp_path / "run")
    job["stages"] = {name: stage | {"teacher": "teacher"} for name, stage in stages.items()} | job["stages"]
    polymt("check", config := saved_as(tmp_path / "job.yaml", job))
    assert "kept 300 of the 400 pairs" in polymt("run", config).stderr

    true = {frozenset(pair) for pair in zip(english, german, strict=True)}
    for name, least_true in (("sifted", 0.97), ("mined", 0.6), ("taught", 0.5), ("back", 0.5)):
        (corpus,) = load_corpora(tmp_path / "run" / name)
        assert np.mean([frozenset(row[:2]) in true for row in examples_of(corpus, data.tokenizer)]) > least_true
        assert f'"corpus": "{corpus.name}"' in (tmp_path / "run/main/mixture.json").read_text()
    shutil.rmtree(teacher)
    assert polymt("run", config).stderr.count("already finished") == 5


def test_an_ensemble_has_the_mean_of_its_members_probabilities(trained_run, untrained_run, unseen):
    lines, alone = unseen[0][:20], api.Translator.load(trained_run)
    assert api.Translator.load(trained_run, trained_run).translate(lines, "de") == alone.translate(lines, "de")
    ((text, score),) = alone.n_best(["in 12 days"], "de", 1, beam=1)[0]
    ((same, halved),) = api.Translator.load(untrained_run, trained_run).n_best(["in 12 days"], "de", 1, beam=1)[0]
    assert same == text and halved == pytest.approx(score - np.log(2), abs=0.03)


def test_an_ensemble_is_evaluated_and_needs_one_tokenizer(trained_run, untrained_run, toy_recipe, tmp_path):
    tests = [f"{code}={toy_recipe.parent}/valid.{code}" for code in ("en", "de")]
    polymt("evaluate", untrained_run, "--with", trained_run, "--test", *tests, "--out", tmp_path / "scores")
    assert all(row["chrf"] > 70 for row in saved_scores(tmp_path / "scores"))
    data = prepare_files(
        tmp_path, {"a.en": ["a b"], "a.de": ["c d"]}, corpora=[{"files": {"en": "a.en", "de": "a.de"}}]
    )
    other = api.run(small_job(data.folder, tmp_path / "other", stages={"main": {"steps": 1}}))
    assert "one tokenizer" in refusal("translate", trained_run, "--with", other, "--to", "de")


@pytest.mark.parametrize("beam", [1, 3])
def test_a_vote_lets_the_pivot_mend_a_direction_without_bitext(trained_run, toy_data, beam):
    translator, (test,) = api.Translator.load(trained_run / "bitext"), toy_data.test

    def right(**options):
        return sum(
            np.array(translator.translate(test.lines("de"), "fr", source="de", beam=beam, **options))
            == test.lines("fr")
        )

    assert right(vote=True) > right(direct=True)
    lines = test.lines("en")
    assert translator.translate(lines, "de", source="en", vote=True) == translator.translate(lines, "de")
