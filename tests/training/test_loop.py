import math
import os
import resource
import shutil
import signal
import socket
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
from wandb.proto.wandb_internal_pb2 import Record

import polymt as api
from polymt.core.config.stages import TrainStage
from polymt.core.files import checkpoint_folders
from polymt.models.io.tensors import write_tensors
from polymt.training import loop, worker
from polymt.training.logging.metrics import MetricsLog
from polymt.training.optim.base import learning_rate
from polymt.training.validation import validation_metrics
from polymt.training.worker import launch_here
from tests.support import (
    POLYMT,
    assert_same_training,
    metrics,
    polymt,
    refusal,
    saved_as,
    small_job,
    small_train_job,
    wait_for,
    weights,
)

STEPS = 120


def job(data, run_dir, **train):
    train = {"log_every": 7, "checkpoint_every": 25, "micro_batch_tokens": 200} | train
    return small_job(data, run_dir, model={"dropout": 0.2}, train=train, stages={"main": {"steps": STEPS}})


def steps_kept(run):
    return [int(folder.name[5:]) for folder in checkpoint_folders(run / "main")]


@pytest.fixture(scope="session")
def unbroken(once, toy_folder):
    return once("unbroken", lambda folder: api.run(job(toy_folder, folder)))


@pytest.fixture
def unfinished(unbroken, tmp_path):
    """A copy of the run, as if it had been killed just after its last checkpoint."""
    run = shutil.copytree(unbroken, tmp_path / "run", symlinks=True)
    record = run / "main/stage.json"
    record.write_text(record.read_text().partition('"result": {')[0] + '"result": null}')
    return run


def test_rows_have_their_keys_and_the_loss_falls(unbroken):
    rows, validations = metrics(unbroken), metrics(unbroken, "valid_loss")
    assert [row["step"] for row in rows] == [*range(7, STEPS, 7), STEPS]
    assert rows[-1]["tokens"] == pytest.approx(300 * STEPS, rel=0.02)
    assert rows[-1]["loss"] < rows[0]["loss"] - 1
    assert {"stage", "grad_norm", "lr", "loss/denoise", "loss/translate"} <= rows[0].keys()
    assert {key for key in validations[-1] if "/" in key} == {
        *(f"valid_perplexity/{direction}" for direction in ("en-de", "de-en", "en-fr", "fr-en")),
        *(f"valid_denoise_loss/{language}" for language in ("en", "de", "fr")),
    }
    assert steps_kept(unbroken) == [75, 100, 120]


def test_a_run_stopped_by_ctrl_c_and_then_killed_equals_an_unbroken_one_bit_for_bit(
    toy_folder, unbroken, tmp_path, start
):
    run = tmp_path / "run"
    config = saved_as(tmp_path / "job.yaml", job(toy_folder, run))
    process = start("run", config)
    wait_for(lambda: metrics(run))
    process.send_signal(signal.SIGSTOP)
    assert "is busy" in refusal("run", config)
    assert "running" in polymt("status", run).stdout
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 130
    assert "Traceback" not in process.log.read_text()
    assert steps_kept(run)[-1] >= metrics(run)[-1]["step"]
    assert "stopped" in polymt("status", run).stdout

    process = start("run", config)
    wait_for(lambda: metrics(run)[-1]["step"] > 56)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "main", "st')
    polymt("run", config)
    assert_same_training(run, unbroken, tolerance=0)
    assert steps_kept(run) == steps_kept(unbroken)


@pytest.mark.parametrize("file", ["optimizer-00000.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(toy_folder, unbroken, unfinished, file, capsys):
    path = checkpoint_folders(unfinished / "main")[-1] / file
    path.write_bytes(path.read_bytes().replace(b"120", b"119", 1)[:-1] + b" ")
    api.run(job(toy_folder, unfinished))
    assert f"{path} is damaged" in capsys.readouterr().err
    assert_same_training(unfinished, unbroken, tolerance=0)


def test_a_checkpoint_is_committed_before_its_validation_which_a_restart_makes_up(
    toy_folder, unbroken, tmp_path, monkeypatch
):
    def killed_at(step, *given):
        if steps_kept(tmp_path)[-1] == step:
            raise InterruptedError
        return validation_metrics(*given)

    for step in (50, STEPS):
        monkeypatch.setattr(loop, "validation_metrics", partial(killed_at, step))
        with pytest.raises(InterruptedError):
            api.run(job(toy_folder, tmp_path))
        assert steps_kept(tmp_path)[-1] == step > metrics(tmp_path, "valid_loss")[-1]["step"]
    monkeypatch.undo()
    assert_same_training(api.run(job(toy_folder, tmp_path)), unbroken, tolerance=0)
    assert steps_kept(tmp_path) == steps_kept(unbroken)


def test_training_goes_on_while_a_checkpoint_is_written(toy_data, tmp_path, monkeypatch):
    def on_a_slow_disk(path, tensors):
        wait_for(lambda: metrics(tmp_path)[-1]["step"] > 10, seconds=30)
        return write_tensors(path, tensors)

    training = replace(small_train_job(toy_data, steps=16, checkpoint_every=8), valid=[])
    (tmp_path / "waiting").mkdir()
    loop.train(training, tmp_path / "waiting", partial(launch_here, device="cpu"), MetricsLog(tmp_path / "waiting"))
    monkeypatch.setattr(worker, "write_tensors", on_a_slow_disk)
    loop.train(training, tmp_path, partial(launch_here, device="cpu"), MetricsLog(tmp_path))
    found, expected = (list(map(weights, checkpoint_folders(each))) for each in (tmp_path, tmp_path / "waiting"))
    assert len(found) == 2
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_failed_write_gives_one_error_and_spares_the_last_checkpoint(toy_folder, unbroken, unfinished, tmp_path):
    shutil.rmtree(checkpoint_folders(unfinished / "main")[-1])
    config = saved_as(tmp_path / "job.yaml", job(toy_folder, unfinished))
    error = refusal("run", config, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert "cannot write" in error
    assert sorted(path.name for path in (unfinished / "main/checkpoints").iterdir()) == [
        "step-000000075",
        "step-000000100",
    ]
    polymt("run", config)
    assert_same_training(unfinished, unbroken, tolerance=0)


def test_a_really_full_disk_gives_one_error(toy_folder, tmp_path):
    (tmp_path / "disk").mkdir()
    on_small_disk = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1500k none disk && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"], cwd=tmp_path).returncode:
        pytest.skip("cannot mount a small file system here")
    config = saved_as(tmp_path / "job.yaml", job(toy_folder, tmp_path / "disk", checkpoint_every=2))
    done = subprocess.run([*on_small_disk, *POLYMT, "run", config], cwd=tmp_path, capture_output=True, text=True)
    assert "No space left" in done.stderr.splitlines()[-1]
    assert (done.returncode, done.stderr.count("error:"), done.stderr.count("Traceback")) == (1, 1, 0)


def test_the_result_can_be_the_average_or_the_best(toy_folder, tmp_path):
    settings = {"checkpoint_every": 2, "keep_checkpoints": 2}
    run = api.run(small_job(toy_folder, tmp_path / "a", train=settings | {"result": "average"}))
    last = [weights(folder) for folder in checkpoint_folders(run / "main")]
    torch.testing.assert_close(weights(run), {name: (last[0][name] + last[1][name]) / 2 for name in last[0]})

    diverging = {"result": "best", "lr": 0.5, "warmup": 8, "checkpoint_every": 1}
    run = api.run(small_job(toy_folder, tmp_path / "b", train=settings | diverging))
    best = min(metrics(run, "valid_loss"), key=lambda row: row["valid_loss"])["step"]
    assert steps_kept(run) == [best, 7, 8]
    torch.testing.assert_close(weights(run), weights(checkpoint_folders(run / "main")[0]))


def test_dropout_can_change_within_a_stage(toy_folder, tmp_path):
    plain = metrics(api.run(small_job(toy_folder, tmp_path / "a")))
    changed = metrics(api.run(small_job(toy_folder, tmp_path / "b", stages={"main": {"dropout_after": {3: 0.5}}})))
    assert [a == b for a, b in zip(plain, changed, strict=True)] == [True] * 3 + [False] * 5


def test_bf16_trains_like_fp32(toy_folder, tmp_path):
    full, half = (
        metrics(api.run(small_job(toy_folder, tmp_path / p, train={"precision": p}))) for p in ("fp32", "bf16")
    )
    assert half != full
    assert [row["loss"] for row in half] == pytest.approx([row["loss"] for row in full], rel=0.01)


@pytest.mark.parametrize(
    ("decay", "halfway", "last"),
    [("linear", 0.5, 1 / 80), ("cosine", 0.5, 0), ("inverse_sqrt", math.sqrt(20 / 61), math.sqrt(0.2)), ("none", 1, 1)],
)
def test_the_rate_warms_up_and_decays(decay, halfway, last):
    for warmup in (0.2, 20):
        stage = TrainStage(kind="train", steps=100, lr=1, warmup=warmup, decay=decay)
        assert [learning_rate(stage, step) for step in (1, 20, 61, 100)] == pytest.approx(
            [0.05, 1, halfway, last], abs=1e-3
        )


def run_record(log):
    """The log has a header of 7 bytes, and so has each record: a checksum, its length and its kind."""
    content, at, record = log.read_bytes(), 7, Record()
    while not record.HasField("run"):
        length = int.from_bytes(content[at + 4 : at + 6], "little")
        record, at = Record.FromString(content[at + 7 : at + 7 + length]), at + 7 + length
    return record.run


def test_wandb_keeps_one_run_across_restarts_and_an_unreachable_server(toy_folder, tmp_path):
    config = saved_as(tmp_path / "job.yaml", small_job(toy_folder, tmp_path / "run"))
    environment = os.environ | {"HOME": str(tmp_path), "WANDB_API_KEY": "0" * 40}
    polymt("run", config, "wandb.mode=offline", env=environment)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment["WANDB_BASE_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        done = polymt("run", config, "wandb.mode=online", "stages.main.steps=12", env=environment)
    assert "logs offline" in done.stderr
    logs = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name
    assert all(b"main/grad_norm" in log.read_bytes() for log in logs)
    for log in logs:  # or syncing the second would replace the first
        assert run_record(log).resume
