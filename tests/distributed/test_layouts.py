"""Every layout computes what one process computes, on real Ray and DeepSpeed."""

import shutil

import pytest
import torch

import polymt as api
from polymt.core.config.schema import Cluster
from polymt.core.files import checkpoint_folders
from polymt.core.registry import TEXT_TASKS
from polymt.distributed.workers import workers_for
from polymt.training.checkpoint import Checkpoint
from polymt.training.optim.base import Optimization
from tests.support import (
    LONG,
    assert_same_training,
    metrics,
    polymt,
    saved_as,
    slow,
    small_job,
    small_train_job,
    weights,
)

STEPS = 14
MIXTURE = {task: 1 for task in TEXT_TASKS if task != "btmlm"} | {"translate": 4}
LAYOUTS = {
    "zero0": {"workers": 2, "zero": 0},
    "zero1": {"workers": 2, "zero": 1},
    "zero2": {"workers": 2, "zero": 2},
    "zero3": {"workers": 2, "zero": 3},
    "two-stages": {"workers": 2, "pipeline_stages": 2},
    "four-stages": {"workers": 4, "pipeline_stages": 4},
    "two-stages-two-ranks": {"workers": 4, "pipeline_stages": 2, "zero": 1},
}


def run(data, folder, cluster, steps=STEPS, tasks=MIXTURE, **train):
    # A key's bias has no true gradient, and Adam's default epsilon would blow its rounding errors up to full steps.
    train = {
        "checkpoint_every": 2,
        "keep_checkpoints": 99,
        "epsilon": 1e-6,
        "warmup": 2,
        "consistency": 0.25,
        "decay": "inverse_sqrt",
    } | train
    job = small_job(
        data, folder / "run", cluster=cluster, train=train, stages={"main": {"steps": steps, "tasks": tasks}}
    )
    return api.run(job)


@pytest.fixture
def layouts(ray_address):
    return {name: layout | {"address": ray_address} for name, layout in LAYOUTS.items()}


@pytest.fixture(scope="session")
def one_process(once, toy_folder):
    reference = once("one-process", lambda folder: run(toy_folder, folder, {})) / "run"
    norms = [row["grad_norm"] for row in metrics(reference)]
    assert min(norms) > 0.5, "the comparison must cover clipping"
    return reference


# The run that changes its layout covers the others in less time.
@pytest.mark.parametrize("layout", LAYOUTS if LONG else ["zero1", "two-stages", pytest.param("zero2", marks=slow)])
def test_a_layout_trains_like_one_process(layout, layouts, toy_folder, one_process, tmp_path):
    assert_same_training(run(toy_folder, tmp_path, layouts[layout]), one_process, 1e-4)


@slow
def test_a_run_may_change_its_layout_at_every_restart(layouts, toy_folder, one_process, tmp_path):
    order = ["zero3", "two-stages-two-ranks", "zero0", "four-stages"]
    layouts = [{}, *(layouts[name] for name in order), {}]
    for leg, cluster in enumerate(layouts, 1):
        folder = run(
            toy_folder,
            tmp_path,
            cluster,
            steps=STEPS if leg == len(layouts) else 2 * leg,
            activation_checkpointing=leg > 1,
        )
    assert_same_training(folder, one_process, 1e-4)
    for written in (1, 3):  # under ZeRO-3 and ZeRO-0
        for kind in ("weights", "optimizer"):
            sizes = [path.stat().st_size for path in checkpoint_folders(folder / "main")[written].glob(f"{kind}-*")]
            assert len(sizes) == 2 and max(sizes) < 0.6 * sum(sizes), "each rank writes only its share"


@slow
@pytest.mark.parametrize(
    ("missing", "tasks"), [("encoder", ["lm", "prefix_lm"]), ("decoder", ["tlm", "span_boundary"])]
)
def test_one_stack_trains_in_a_pipeline(missing, tasks, layouts, toy_folder, tmp_path):
    for name, cluster in (("alone", {}), ("stages", layouts["two-stages"])):
        changes = {"model": {f"{missing}_layers": 0}, "stages": {"main": {"tasks": dict.fromkeys(tasks, 1)}}}
        job = small_job(toy_folder, tmp_path / name, cluster=cluster, train={"epsilon": 1e-6}, **changes)
        polymt("run", saved_as(tmp_path / "job.yaml", job))
    assert_same_training(tmp_path / "stages", tmp_path / "alone", 1e-4)


@slow
@pytest.mark.parametrize("layout", ["zero2", "zero3"] if LONG else ["zero3"])
def test_weights_that_are_gathered_in_bf16_train_alike_and_are_saved_whole(layout, layouts, toy_folder, tmp_path):
    alone, together = (
        run(toy_folder, tmp_path / name, cluster, steps=6, precision="bf16")
        for name, cluster in (("alone", {}), (layout, layouts[layout]))
    )
    found, expected = ([row["loss"] for row in metrics(each)] for each in (together, alone))
    assert found[0] == pytest.approx(expected[0], rel=1e-5) and found == pytest.approx(expected, rel=2e-3)
    assert all((weight != weight.bfloat16()).any() for weight in weights(together).values() if weight.dim() == 2)


def step_without_compiling(rank):
    rank.engine.train_module.with_checked_kernels = lambda: torch.compiler.set_stance("fail_on_recompile")
    rank.train(range(1, 3))
    return rank.engine.train_module.model.kernel_options.compiled


@slow
@pytest.mark.parametrize("layout", ["zero1", "two-stages"] if LONG else ["zero1"])
def test_a_layout_uses_what_the_check_at_start_up_compiled(layout, layouts, toy_data):
    job = small_train_job(toy_data, dropout=0.1, compile=True, precision="bf16")
    with workers_for(Cluster(threads=1, **layouts[layout])) as workers, workers.launch(job) as worker_group:
        assert all(worker_group.start(step_without_compiling).wait())


@slow
def test_minimum_risk_and_validation_scores_work_under_zero2(layouts, toy_folder, tmp_path):
    stages = {"main": {"tasks": {"translate": 1}, "steps": 2, "minimum_risk": {"samples": 2}, "valid_metric": "bleu"}}
    job = small_job(toy_folder, tmp_path / "run", cluster=layouts["zero2"], stages=stages)
    polymt("run", saved_as(tmp_path / "job.yaml", job))
    assert all(row["grad_norm"] > 0 for row in metrics(tmp_path / "run"))
    assert sum(key.startswith("valid_bleu/") for key in metrics(tmp_path / "run", "valid_bleu")[0]) == 4


@slow
@pytest.mark.parametrize("layout", ["zero3", "two-stages"])
def test_fp16_skips_overflows_like_one_process(layout, layouts, toy_folder, tmp_path):
    """It resumes with a loss scale that overflows. With one sentence a step, some micro-batches are empty."""
    settings, runs = {"precision": "fp16", "batch_tokens": 8, "checkpoint_every": 99, "tasks": {"translate": 1}}, []
    for name, cluster in (("alone", {}), (layout, layouts[layout])):
        (tmp_path / name).mkdir()
        (folder,) = checkpoint_folders(run(toy_folder, tmp_path / name, {}, steps=1, **settings) / "main")
        saved = Checkpoint.open(folder)
        saved.progress.optimization = Optimization(updates=1, loss_scale=2.0**22)
        saved.save_metadata()
        runs.append(metrics(run(toy_folder, tmp_path / name, cluster, **settings)))
    alone, together = runs
    assert 0 < together[-1]["skipped_steps"] < STEPS
    assert [row["skipped_steps"] for row in together] == [row["skipped_steps"] for row in alone]
    norms, expected = ([row["grad_norm"] or 0 for row in rows] for rows in (together, alone))
    assert norms == pytest.approx(expected, rel=0.02)


def test_ray_workers_back_translate_and_score_like_one_process(trained_run, ray_address, tmp_path):
    run_dir = shutil.copytree(trained_run, tmp_path / "run", symlinks=True)
    for stage in ("synthetic", "after"):
        shutil.rmtree(run_dir / stage)
    polymt("run", run_dir / "config.yaml", f"run_dir={run_dir}", "cluster.workers=2", f"cluster.address={ray_address}")
    for file in ("synthetic/manifest.json", "after/scores.json"):
        assert (run_dir / file).read_text() == (trained_run / file).read_text()
