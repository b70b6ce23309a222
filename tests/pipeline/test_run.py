import json
import re
import shutil

import pytest

import polymt as api
from polymt.core.config.load import load_recipe
from polymt.core.errors import PolymtError
from polymt.pipeline.evaluation.results import saved_scores
from tests.support import metrics, polymt, saved_as, small_job

SCORES = {"scores": {"kind": "evaluate", "directions": ["en-de"], "search": {"beam": 1}}}


@pytest.fixture
def job(toy_folder, tmp_path):
    job = small_job(toy_folder, tmp_path / "run", stages=SCORES)
    api.run(job)
    return job


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.parent != folder}


def test_finished_stages_are_skipped_whatever_the_layout_logging_or_path(job, tmp_path):
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    before = stamps(moved)
    api.run(job, [f"run_dir={moved}", "cluster.workers=64", "train.log_every=3", "train.micro_batch_tokens=9"])
    api.run(moved / "config.yaml")
    assert stamps(moved) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=0.5", "'main' has changed .* lr was 0.002 and is now 0.5"),
        ("model.width=32", "model.width was 30 and is now 32"),
        ("seed=2", "seed was 1"),
        ("stages.main.steps=7", "shorter"),
        ("stages.scores.search.beam=2", "'scores' has changed .* search.beam was 1"),
    ],
)
def test_a_changed_setting_is_named_and_nothing_is_overwritten(job, tmp_path, override, message):
    before, config = stamps(tmp_path / "run"), (tmp_path / "run/config.yaml").read_text()
    with pytest.raises(PolymtError, match=message):
        api.run(job, [override])
    assert (stamps(tmp_path / "run"), (tmp_path / "run/config.yaml").read_text()) == (before, config)


def test_other_data_or_starting_weights_are_named(job, toy_recipe, tmp_path):
    polymt("prepare", toy_recipe, tmp_path / "other", "corpora.0.lines=1-2000")
    with pytest.raises(PolymtError, match="another tokenizer; it had another corpus 'en-de'"):
        api.run(job, [f"data={tmp_path / 'other'}"])
    assert (tmp_path / "run/data").resolve() != tmp_path / "other"
    shutil.rmtree(tmp_path / "run/main")
    with pytest.raises(PolymtError, match=r"'scores' has changed .* another starting model"):
        api.run(job, ["train.lr=0.1"])


def test_a_longer_budget_continues_and_keeps_the_results_that_it_outdates(job, tmp_path):
    rows, scores = metrics(tmp_path / "run"), (tmp_path / "run/scores/scores.json").read_text()
    run = api.run(job, ["stages.main.steps=12"])
    assert metrics(run)[:8] == rows and len(metrics(run)) == 12
    assert (run / "scores.old-1/scores.json").read_text() == scores
    assert (run / "scores/scores.json").exists()
    api.run(job, ["stages.main.steps=13", "stages.scores=null"])
    assert (run / "scores.old-2").exists() and not (run / "scores").exists()


def test_check_warns_of_a_warmup_or_a_holdout_that_is_too_long(toy_recipe, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(toy_recipe, tmp_path / "run"))
    assert "That is an estimate" in polymt("check", config, "cluster.device=cuda").stdout
    warned = polymt("check", config, "train.warmup=4000", "data.valid={holdout: 1_000_000}").stderr
    assert "never reaches `lr`" in warned and "refuses to hold out over half" in warned


def test_only_runs_one_stage_and_needs_those_before_it(toy_recipe, tmp_path):
    job = small_job(toy_recipe, tmp_path, stages=SCORES)
    with pytest.raises(PolymtError, match="cannot run before 'main'"):
        api.run(job, only="scores")
    api.run(job, only="main")
    assert (tmp_path / "data/manifest.json").exists() and not (tmp_path / "scores").exists()


def test_a_bad_last_stage_is_found_before_the_first_trains(toy_folder, tmp_path):
    with pytest.raises(PolymtError, match=r"stages.last: there is no corpus 'en-ed'; did you mean 'en-de'"):
        api.run(small_job(toy_folder, tmp_path, stages={"last": {"kind": "train", "steps": 1, "corpora": ["en-ed"]}}))
    assert not (tmp_path / "main").exists()


def test_files_of_the_user_or_of_a_newer_polymt_are_left_alone(toy_folder, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(PolymtError, match="polymt did not make it"):
        api.run(small_job(toy_folder, tmp_path))
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(PolymtError, match="Upgrade polymt"):
        api.run(small_job(toy_folder, tmp_path))


def test_a_run_keeps_its_corpora_when_shared_data_grows_and_scores_a_new_test_set(toy_recipe, tmp_path, capsys):
    data, recipe = tmp_path / "data", load_recipe(toy_recipe).model_dump()
    polymt("prepare", toy_recipe, data)
    job = small_job(data, tmp_path / "run", stages=SCORES)
    before = stamps(api.run(job) / "main")
    recipe["corpora"].append({"name": "more", "files": {"de": "mono.de"}, "lines": "2001-2100"})
    recipe["test"].append({"name": "late", "files": {"en": "en-de.en", "de": "en-de.de"}, "lines": "1-5"})
    polymt("prepare", saved_as(tmp_path / "more.yaml", recipe), data, f"tokenizer.path={data}")
    assert stamps(api.run(job) / "main") == before
    assert {row["test"] for row in saved_scores(tmp_path / "run/scores")} == {"cldr", "late"}
    assert re.search("main began before more joined.*flatters its scores: 5 in 'en-de'", capsys.readouterr().err, re.S)
