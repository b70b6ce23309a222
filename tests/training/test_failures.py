"""Runs that notice their own failure."""

import shutil

import pytest

import polymt as api
from polymt.core.files import checkpoint_folders
from polymt.data.shards.manifest import PreparedData
from tests.support import assert_same_training, metrics, polymt, prepare_files, refusal, saved_as, small_job, weights


@pytest.mark.parametrize("lr", [30, 1e4, 1e30])
@pytest.mark.parametrize("validates", [True, False])
def test_a_diverged_stage_fails_and_then_takes_a_lower_rate(toy_folder, tmp_path, lr, validates):
    data = PreparedData.load(shutil.copytree(toy_folder, tmp_path / "data"))
    data.valid[:] = data.valid * validates
    data.save()
    config = saved_as(tmp_path / "job.yaml", small_job(data.folder, tmp_path / "run", train={"lr": lr}))
    error = refusal("run", config)
    assert "main diverged" in error and "stages.main.lr=0.003" in error
    assert "norm" not in error and "bf16" not in error, "the advice is only what is not set"
    assert "diverged" in polymt("status", tmp_path / "run").stdout
    polymt("run", config, "stages.main.lr=0.003")
    assert [row["step"] for row in metrics(tmp_path / "run")] == list(range(1, 9))
    assert "has changed" in refusal("run", config, "stages.main.lr=0.001")


def test_a_lower_rate_continues_from_the_last_good_checkpoint(toy_folder, tmp_path):
    train = {"lr": 300, "warmup": 3000, "checkpoint_every": 2, "keep_checkpoints": 2, "clip_norm": 0}
    job = small_job(toy_folder, tmp_path, train=train, stages={"main": {"steps": 60}})
    with pytest.raises(api.PolymtError, match=r"clip_norm=1\. It then continues from step-"):
        api.run(job)
    step = int(checkpoint_folders(tmp_path / "main")[-1].name[5:])
    before = metrics(tmp_path)[:step]
    with pytest.raises(api.PolymtError, match="batch_tokens was 300"):
        api.run(job, ["train.batch_tokens=200"])
    api.run(job, ["train.lr=0.01", "train.warmup=0", "train.checkpoint_every=100"])
    assert step >= 2 and metrics(tmp_path)[:step] == before and len(metrics(tmp_path)) == 60
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.parametrize("aligned", [True, False])
def test_a_model_that_ignores_its_source_is_reported(toy_recipe, tmp_path, capsys, aligned):
    english, german = ((toy_recipe.parent / f"en-de.{code}").read_text().split("\n")[:2200] for code in ("en", "de"))
    files = {"en": english, "de": german if aligned else german[1:] + german[:1]}
    entry = {"files": {"en": "en", "de": "de"}}
    data = prepare_files(tmp_path, files, corpora=[entry | {"lines": "201-"}], valid=[entry | {"lines": "1-200"}])
    train = {"lr": 0.01, "micro_batch_tokens": 1000}
    api.run(
        small_job(
            data.folder, tmp_path / "run", train=train, stages={"main": {"tasks": {"translate": 1}, "steps": 150}}
        )
    )
    assert ("the model ignores its source" in capsys.readouterr().err) != aligned


@pytest.fixture(scope="session")
def finished(once, toy_folder):
    stages = {"main": {"checkpoint_every": 5, "directions": ["en-de"]}, "scores": {"kind": "evaluate", "lines": 2}}
    stages["scores"] |= {"directions": ["en-de"], "search": {"beam": 1}}
    return once("finished", lambda folder: api.run(small_job(toy_folder, folder, stages=stages)))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "pattern",
    ["main/*/*8/weights*", "main/*/*8/optimizer*", "main/*/*8/model.json", "main/*/*/weights*", "scores/scores.json"],
)
def test_a_finished_stage_that_is_damaged_is_redone_in_a_copy_that_leaves_the_original_alone(
    finished, tmp_path, pattern
):
    copy = shutil.copytree(finished, tmp_path / "copy", symlinks=True)
    stamps = {path: path.stat().st_mtime_ns for path in finished.rglob("*")}
    for path in copy.glob(pattern):
        cut(path)
    assert "will be done again" in polymt("run", copy / "config.yaml").stderr
    assert_same_training(copy, finished, tolerance=0)
    assert (copy / "scores/scores.json").read_bytes() == (finished / "scores/scores.json").read_bytes()
    assert {path: path.stat().st_mtime_ns for path in finished.rglob("*")} == stamps


def test_a_run_dir_that_was_edited_in_the_saved_config_holds(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy", symlinks=True)
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace(str(finished), str(tmp_path / "new")))
    assert api.run(config, only="data") == tmp_path / "new"


@pytest.mark.parametrize("file", ["scores/scores.json", "scores/resamples.npy", "config.yaml"])
@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_a_cut_file_of_a_run_is_named_or_done_without(finished, tmp_path, file, share):
    copy = shutil.copytree(finished, tmp_path / "copy", symlinks=True)
    (copy / file).write_bytes((copy / file).read_bytes()[: int(share * (copy / file).stat().st_size)])
    assert file in refusal("compare", finished, copy)
    done = polymt("status", copy, check=False)
    assert done.returncode == 0 or file in done.stderr


def test_a_language_that_was_never_a_target_is_no_pivot_either(finished):
    assert "by way of fr" in refusal("translate", finished, "--to", "de", "--pivot", "fr", stdin=b"May\n")
