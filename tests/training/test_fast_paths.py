"""What GPUs train on, here on a CPU: compiled blocks, few shapes, cast copies, and the check at start-up."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import polymt as api
from polymt.core.config.model import ModelSpec
from polymt.core.config.schema import Cluster
from polymt.core.config.stages import TrainStage
from polymt.core.devices import faults_named
from polymt.core.errors import GpuFailed, OutOfMemory, WorkersLost
from polymt.core.registry import TEXT_TASKS
from polymt.data.batch import BatchPartitioner
from polymt.data.loader.windows import Windows
from polymt.models.config import ModelConfig
from polymt.models.kernels import attention
from polymt.models.kernels.options import REFERENCE, KernelOptions
from polymt.training.engines.plain import PlainEngine
from polymt.training.module import Packer, TrainModule
from polymt.training.planning import memory_per_worker, partitioner_for
from polymt.training.worker import TrainWorker, launch_here
from tests.support import assert_same_training, metrics, slow, small_job, small_train_job

CPU, META = torch.device("cpu"), torch.device("meta")
KERNELS, GRAPHS = KernelOptions(kernels=True), KernelOptions(kernels=True, graphs=True)
EVERY_TASK = dict.fromkeys(TEXT_TASKS, 1)


def first_batches(job, count):
    steps = Windows(job.plan, BatchPartitioner()).steps(0, 0).after(0)
    return [next(steps).micro_batches[0] for _ in range(count)]


def packed(job, kernel_options, batches):
    pack = Packer(job.model_config, job.stage, kernel_options.graphs).for_training
    return [pack(batch, (number,), job.dropout, 0.001 * number) for number, batch in enumerate(batches, 1)]


def gradients(job, kernel_options, batches):
    engine = PlainEngine(job, CPU, kernel_options)
    losses = engine.gradients_of(packed(job, kernel_options, batches))
    return engine, {"loss": losses.float()} | {name: p.grad for name, p in engine.train_module.trained.items()}


@pytest.mark.parametrize("recompute", [False, True])
def test_replayed_passes_of_few_shapes_give_the_plain_gradients(toy_data, recompute):
    job = small_train_job(toy_data, dropout=0.2, tasks=EVERY_TASK, consistency=0.25)
    batches, recomputing = first_batches(job, 20), job.stage.model_copy(update={"activation_checkpointing": recompute})
    engine, found = gradients(replace(job, stage=recomputing), GRAPHS, batches)
    assert len(engine.graphed.by_shape) < 15, "some must be replayed on another batch"
    torch.testing.assert_close(found, gradients(job, REFERENCE, batches)[1], atol=1e-4, rtol=1e-3)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.calls.append((operator.__name__.partition(".")[0], arguments))
        return operator(*arguments, **options or {})


def test_a_micro_batch_reads_no_value_on_the_host_casts_no_weight_and_multiplies_only_even_sizes(toy_data):
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    job = small_train_job(toy_data, dropout=0.1, tasks=EVERY_TASK, consistency=0.25, precision="bf16")
    job = replace(job, model_config=replace(job.model_config, vocab_size=1027, width=32, feed_forward=40))
    engine, batches = PlainEngine(job, META, GRAPHS), packed(job, GRAPHS, first_batches(job, 1))
    engine.gradients_of(batches)
    with Operators() as operators:
        engine.gradients_of(batches)

    weights = {parameter.untyped_storage() for parameter in engine.train_module.parameters()}
    from_host = [
        name for name, given in operators.calls if any(torch.is_tensor(x) and x.is_cpu and x.dim() for x in given)
    ]
    assert [name for name in from_host if name not in ("lift_fresh", "attend", "attend_backward")] == ["copy_"]
    assert not any(name == "_to_copy" and given[0].untyped_storage() in weights for name, given in operators.calls)
    products = [given[-2:] for name, given in operators.calls if name in ("mm", "addmm")]
    assert products and all(
        x.dtype == torch.bfloat16 and not any(n % 8 for n in x.shape) for pair in products for x in pair
    )


def test_cast_copies_follow_their_weights(toy_data):
    job = small_train_job(toy_data, precision="bf16")
    engine, batches = PlainEngine(job, CPU, KERNELS), packed(job, KERNELS, first_batches(job, 2))
    before = engine.evaluate(batches, job.loss_groups)
    engine.train(batches, lr=0.01)
    fresh = PlainEngine(job, CPU, KERNELS)
    fresh.train_module.model.load(engine.train_module.model.weights().get)
    fresh.train_module.keep_cast_copies()
    assert engine.evaluate(batches, job.loss_groups).tolist() == fresh.evaluate(batches, job.loss_groups).tolist()
    assert engine.evaluate(batches, job.loss_groups).sum() < 0.98 * before.sum()


@slow
def test_200_compiled_steps_follow_the_plain_ones_and_nothing_recompiles(toy_data, capsys):
    settings = {"steps": 203, "batch_tokens": 600, "micro_batch_tokens": 500, "epsilon": 1e-6, "lr": 0.001}
    losses = {}
    for compiled in (False, True):
        with launch_here(small_train_job(toy_data, dropout=0.1, compile=compiled, **settings), "cpu") as worker_group:
            worker_group.rank.engine.train_module.with_checked_kernels = nullcontext  # which would hide it
            with torch.compiler.set_stance("fail_on_recompile"):
                worker_group.start(TrainWorker.train, range(1, 4)).wait()
                (report,) = worker_group.start(TrainWorker.train, range(4, 204)).wait()
                worker_group.start(TrainWorker.validate).wait()
            losses[compiled], engine = report.loss_sums.sum(1) / report.tokens.sum(1), worker_group.rank.engine
    assert engine.train_module.model.kernel_options == KernelOptions(kernels=True, compiled=True, graphs=True)
    assert "warning" not in capsys.readouterr().err
    assert 1 < len(engine.graphed.by_shape) <= 12
    assert losses[True] == pytest.approx(losses[False], rel=1e-3) and losses[True][-1] < 0.7 * losses[True][0]


@slow
def test_compiled_bf16_with_consistency_and_recomputing_trains_like_the_plain_path(toy_folder, tmp_path, capsys):
    train = {"precision": "bf16", "consistency": 0.25, "activation_checkpointing": True}
    plain, compiled = (
        metrics(
            api.run(small_job(toy_folder, tmp_path / str(on), model={"dropout": 0.1}, train=train | {"compile": on}))
        )
        for on in (False, True)
    )
    assert "goes on without" not in capsys.readouterr().err and compiled != plain
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in compiled] == pytest.approx([row[key] for row in plain], rel=0.02)


def test_a_kernel_that_differs_says_so_and_steps_aside(toy_folder, tmp_path, monkeypatch, capsys):
    right = api.run(small_job(toy_folder, tmp_path / "right", train={"epsilon": 1e-6}))
    run_on_cpu = attention._run_on_cpu
    monkeypatch.setattr(attention, "_run_on_cpu", lambda *given: run_on_cpu(*given[:-1], causal=False))
    assert_same_training(api.run(small_job(toy_folder, tmp_path / "run", train={"epsilon": 1e-6})), right, 1e-4)
    assert "main goes on without polymt's kernels" in capsys.readouterr().err


def test_the_check_at_start_up_covers_long_sequences(toy_data, monkeypatch, capsys):
    run_on_cpu, job = attention._run_on_cpu, small_train_job(toy_data)
    job = replace(job, model_config=replace(job.model_config, max_length=256))

    def wrong_on_long_ones(parts, query_cu_seqlens, key_cu_seqlens, causal):
        run_on_cpu(parts, query_cu_seqlens, key_cu_seqlens, causal and int(query_cu_seqlens.diff().max()) < 150)

    monkeypatch.setattr(attention, "_run_on_cpu", wrong_on_long_ones)
    with launch_here(job, "cpu") as worker_group:
        assert (
            worker_group.rank.engine.train_module.model.kernel_options == REFERENCE
            and "on a long sequence" in capsys.readouterr().err
        )


def test_a_kernel_that_crashes_the_gpu_is_not_tried_again_and_the_advice_is_to_turn_it_off(
    toy_data, monkeypatch, capsys
):
    def crash(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(attention, "_run_on_cpu", crash)
    with pytest.raises(GpuFailed, match="POLYMT_PLAIN=1"), launch_here(small_train_job(toy_data), "cpu"):
        pass
    assert "goes on without" not in capsys.readouterr().err


def test_a_compiler_that_fails_says_so_and_steps_aside(toy_folder, tmp_path, capsys):
    def broken(graph, inputs):
        raise OSError("no compiler")

    with torch.compiler.set_stance(force_backend=broken):
        run = api.run(small_job(toy_folder, tmp_path / "run", train={"compile": True}))
    assert "main goes on without compilation" in capsys.readouterr().err
    assert_same_training(run, api.run(small_job(toy_folder, tmp_path / "plain")), tolerance=0)


@pytest.mark.parametrize("gigabytes", [16, 24, 80])
def test_the_micro_batch_follows_from_the_gpus_memory(gigabytes):
    shape = ModelConfig.of(ModelSpec(preset="large"), vocab_size=32_000)
    stage = TrainStage(kind="train", steps=1, batch_tokens=500_000)
    split = partitioner_for(shape, stage, Cluster(), gigabytes << 30)
    assert 0.45 < memory_per_worker(shape, stage, Cluster(), split, "cuda").total / (gigabytes << 30) < 0.8
    assert (
        partitioner_for(shape, stage, Cluster(), gigabytes << 30, 1).micro_batch_tokens <= split.micro_batch_tokens / 2
    )
    assert (
        partitioner_for(
            shape, stage.model_copy(update={"micro_batch_tokens": 77}), Cluster(), 1 << 40
        ).micro_batch_tokens
        == 77
    )


def test_running_out_of_memory_gives_a_smaller_micro_batch_or_advice(toy_folder, tmp_path, monkeypatch, capsys):
    forward, rows = TrainModule.forward, Counter()

    def on_a_small_device(self, run, *arguments):
        if len(run.target.ids) > 400:
            torch.empty(1 << 50)
        rows[len(run.target.ids)] += 1
        return forward(self, run, *arguments)

    monkeypatch.setattr(TrainModule, "forward", on_a_small_device)
    job = small_job(toy_folder, tmp_path, train={"batch_tokens": 1000, "micro_batch_tokens": 1000})
    with pytest.raises(api.PolymtError, match=r"main ran out of memory\. Try train.micro_batch_tokens=auto"):
        api.run(job)
    assert len(metrics(api.run(job, ["train.micro_batch_tokens=auto"]))) == 8
    assert capsys.readouterr().err.count("with half the micro-batch") == 2 and np.median(list(rows.elements())) > 200


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered\nmore"), WorkersLost),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"), WorkersLost),
        (torch.distributed.DistBackendError("NCCL communicator was aborted on rank 1"), WorkersLost),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), OutOfMemory),
        (torch.distributed.DistBackendError("NCCL error\nCuda failure 2 'out of memory'"), OutOfMemory),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), RuntimeError),
    ],
)
def test_a_devices_faults_are_told_from_bugs(error, named):
    with pytest.raises(named), faults_named(can_restart=True):
        raise error


def test_the_environment_can_turn_off_every_kernel(toy_data, monkeypatch):
    monkeypatch.setenv("POLYMT_PLAIN", "1")
    with launch_here(small_train_job(toy_data, compile=True), "cpu") as worker_group:
        assert worker_group.rank.engine.train_module.model.kernel_options == REFERENCE
