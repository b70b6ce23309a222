"""Sweeps, through the command."""

import csv
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest

import polymt as api
from polymt.core.config.load import Settings
from tests.support import assert_same_training, long_test, metrics, polymt, refusal, saved_as, small_job, wait_for

GRID = ["stages.main.lr=0.0001,0.003,0.01", "seed=1,2"]


@pytest.fixture
def config(toy_recipe, tmp_path):
    recipe = Settings("recipe").read(toy_recipe) | {"root": str(toy_recipe.parent)}
    recipe["corpora"] = [recipe["corpora"][0] | {"lines": "1-500"}]
    job = small_job("", tmp_path / "unused", train={"checkpoint_every": 3}) | {"data": recipe}
    job["stages"] = {
        "first": {"kind": "train", "tasks": {"denoise": 1}, "steps": 3},
        "main": {"kind": "train", "steps": 9},
    }
    return saved_as(tmp_path / "job.yaml", job)


def table_of(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_six_trials_prepare_once_survive_a_kill_and_train_as_they_do_alone(config, start, tmp_path):
    out = tmp_path / "sweep"
    process = start("sweep", config, *GRID, "--out", out)
    wait_for(lambda: (out / "lr-0.003_seed-1/main/checkpoints").exists(), pause=0.005)
    process.kill()
    process.wait()
    assert "not yet" in polymt("status", out).stdout
    done = polymt("sweep", config, *GRID, "--out", out)
    said = process.log.read_text() + done.stderr
    assert said.count("Training a bpe tokenizer") == 1 and said.count("first: training") == 2

    for rate, seed in (("0.003", 1), ("0.01", 2)):
        alone = api.run(config, [f"stages.main.lr={rate}", f"seed={seed}", f"run_dir={tmp_path / rate}"])
        assert_same_training(out / f"lr-{rate}_seed-{seed}", alone, 0)
    rows = table_of(out)
    assert [row["stages.main.lr"] for row in rows] == ["0.01", "0.003", "0.0001"]
    losses = [metrics(out / f"lr-0.01_seed-{seed}", "valid_loss")[-1]["valid_loss"] for seed in (1, 2)]
    assert [float(rows[0][key]) for key in ("validation loss", "sd")] == pytest.approx(
        [fmean(losses), stdev(losses)], abs=1e-4
    )
    assert len(ElementTree.parse(out / "validation.svg").findall("{*}polyline")) == 3

    status = polymt("status", out / "lr-0.01_seed-1").stdout
    assert "main/checkpoints/step-000000009" in status and f"loss {losses[0]:.3f}" in status


def test_a_trial_that_falls_behind_is_stopped_and_ranked_last(config, tmp_path):
    polymt(
        "sweep",
        config,
        "stages.main.lr=0.005,0.01,0.00001",
        "stages.first=null",
        "--stop-early",
        "--out",
        tmp_path / "out",
    )
    assert [row["unfinished"] for row in table_of(tmp_path / "out")] == ["", "", "stopped at step 3"]
    assert "Training has 0:00:0" in polymt("status", tmp_path / "out/lr-0.00001").stdout


@long_test
def test_trials_run_side_by_side_on_ray(config, tmp_path):
    polymt(
        "sweep",
        config,
        "stages.main.tasks={translate: 1},{translate: 1, denoise: 1}",
        "--workers",
        2,
        "--out",
        tmp_path / "out",
    )
    (row,) = [row for row in table_of(tmp_path / "out") if "denoise" not in row["stages.main.tasks"]]
    assert_same_training(tmp_path / "out" / row["run"], api.run(config), 0)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["train.lr=0.1"], "this has 1"),
        (["train.lr=0.1,,0.2"], "is not KEY=VALUE,VALUE"),
        (["train.lr=0.1,-1"], "train.lr=-1"),
        (["data.tokenizer.vocab_size=600,700"], "valid_metric=chrf"),
        (["seed=1,2", "data.valid=[]"], "validation set"),
    ],
)
def test_a_bad_grid_is_refused_before_any_trial_runs(config, grid, message, tmp_path):
    assert message in refusal("sweep", config, *grid, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
