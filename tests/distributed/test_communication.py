"""When ranks communicate, in what precision, and where they are placed."""

import resource
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed

from polymt.core.config.schema import Cluster
from polymt.core.errors import PolymtError
from polymt.distributed.ray.node import temporary_folder
from polymt.distributed.ray.train import Placement, environments, in_rank_order
from polymt.distributed.workers import workers_for
from polymt.training.engines.lookups import LookupGradient
from polymt.training.worker import TrainWorker
from tests.support import slow, small_train_job


def watched_step(rank):
    """A step's events in order: each weight's gradient, and each sum of gradients among the ranks."""
    from torch.profiler import profile

    with profile(record_shapes=True) as profiler:
        report = rank.train(range(2, 3))
    events = []
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if event.name == "_CrossEntropy":
            events.append("forward")
        elif "attend_backward" in event.name:
            events.append("backward")
        elif event.name.startswith("c10d::") and "reduce" in event.name and "forward" in events:
            events.append("sum")
    sent = [
        ("reduce" in e.name, dtype, torch.Size(shape).numel())
        for e in sorted(profiler.events(), key=lambda event: event.time_range.start)
        if e.name.startswith("gloo:")
        for dtype, shape in zip(e.input_dtypes, e.input_shapes, strict=True)
    ]
    return (
        events,
        sent,
        report.grad_norms[0],
        distributed.new_group()._get_backend(torch.device("cpu")).options._timeout,
    )


@pytest.mark.parametrize("zero", [1, pytest.param(0, marks=slow)])
def test_gradients_are_sent_once_a_step_during_the_last_backward_pass_and_in_bf16(zero, toy_data, ray_address):
    job = small_train_job(toy_data, batch_tokens=600, precision="bf16")
    job = replace(job, model_config=replace(job.model_config, width=192, feed_forward=256, vocab_size=8000))
    cluster = Cluster(workers=2, zero=zero, threads=1, address=ray_address, communication="bf16", timeout=777)
    with workers_for(cluster) as workers, workers.launch(job) as worker_group:
        worker_group.start(TrainWorker.train, range(1, 2)).wait()
        events, sent, norm, timeout = worker_group.start(watched_step).wait()[0]
    with workers_for(Cluster(threads=1)) as workers, workers.launch(job) as worker_group:
        (alone,) = worker_group.start(TrainWorker.train, range(1, 3)).wait()
        parameters = sum(parameter.numel() for parameter in worker_group.rank.engine.train_module.parameters())

    last_forward, last_backward = (len(events) - events[::-1].index(event) for event in ("forward", "backward"))
    assert events.count("forward") > 2 and "sum" not in events[:last_forward]
    assert events[last_forward:last_backward].count("sum") >= 2
    *dense, looked_up = [size for is_sum, dtype, size in sent if is_sum and "BFloat16" in dtype]
    assert sum(dense) == pytest.approx(parameters, rel=0.01)
    assert dense[0] > 8000 * 192 / 2 > 5 * looked_up, (
        "the embedding goes first, and only the rows of the step's tokens last"
    )
    gathered = sum(size for is_sum, dtype, size in sent if not is_sum and "BFloat16" in dtype)
    assert gathered == pytest.approx(zero * parameters / 2, rel=0.01)
    assert sum(size for _, dtype, size in sent if "BFloat16" not in dtype) < parameters / 50
    assert norm == pytest.approx(alone.grad_norms[1], rel=0.02)
    assert timeout.total_seconds() == 777


def with_a_fault(rank, fault):
    """On the second rank, a sum among the ranks comes out wrong, or it misses the others' new weights."""
    from polymt.training.engines import deepspeed_internals as gather
    from polymt.training.engines import lookups

    if distributed.get_rank() and fault == "sum":
        average = lookups.LookupGradient.average
        lookups.LookupGradient.average = lambda self, *given: (self._rows.zero_(), average(self, *given))
    elif distributed.get_rank():
        exchange = gather.HalfGather.__call__
        gather.HalfGather.__call__ = lambda self, flat, group: exchange(self, flat.clone(), group)
    return rank.train(range(1, 2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("sum", "the gradient of embedding.weight"), pytest.param("gather", "different values", marks=slow)],
)
def test_wrong_arithmetic_across_ranks_ends_the_first_step(fault, message, toy_data, ray_address):
    cluster = Cluster(workers=2, zero=1, threads=1, address=ray_address)
    with (
        workers_for(cluster) as workers,
        workers.launch(small_train_job(toy_data, precision="bf16")) as worker_group,
        pytest.raises(PolymtError, match=f"the workers' arithmetic is wrong: .*{message}"),
    ):
        worker_group.start(with_a_fault, fault).wait()


@given(st.integers(1, 7), st.integers(0, 69), st.integers(1, 70), st.sets(st.integers(0, 9), min_size=1))
def test_the_lookups_rows_reach_any_stretch_of_the_gradient(width, start, length, ids):
    gradient, whole = LookupGradient.__new__(LookupGradient), torch.zeros(10, width)
    gradient._ids, gradient._rows = torch.tensor(sorted(ids)), torch.arange(1.0, len(ids) * width + 1).view(-1, width)
    whole[gradient._ids] = gradient._rows
    expected = whole.flatten()[start % (10 * width) :][:length]
    gradient.add_to(found := torch.zeros_like(expected), start % (10 * width))
    assert torch.equal(found, expected)


def test_ranks_follow_their_gpus_and_see_all_of_their_nodes():
    places = [Placement("b", "1"), Placement("a", "10"), Placement("b", "0"), Placement("a", "9"), Placement("a", "2")]
    ranked = [places[index] for index in in_rank_order(places)]
    seen = [(each["RANK"], each["CUDA_VISIBLE_DEVICES"], each["LOCAL_RANK"]) for each in environments(ranked)]
    assert seen == [
        ("0", "2,9,10", "0"),
        ("1", "2,9,10", "1"),
        ("2", "2,9,10", "2"),
        ("3", "0,1", "0"),
        ("4", "0,1", "1"),
    ]
    assert [each.get("NCCL_HOSTID") for each in environments([Placement("a", "0")] * 2)] == ["rank-0", "rank-1"]
    assert [each["HIP_VISIBLE_DEVICES"] for each in environments(ranked, on_amd=True)][2:4] == ["2,9,10", "0,1"]
    assert not any("NCCL_HOSTID" in each for each in environments(ranked))


def test_a_temporary_folder_that_a_kill_left_is_removed_and_one_in_use_is_not():
    program = "from polymt.distributed.ray.node import *\n"
    program += "with temporary_folder() as folder: print(folder, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        with temporary_folder() as own:
            theirs = own.parent / other.stdout.readline().strip()
        with temporary_folder():
            assert theirs.exists()
        other.kill()
    with temporary_folder():
        assert not theirs.exists()


def test_a_node_raises_its_limit_on_open_files():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard}))\n"
        "from polymt.distributed.ray.node import *; allow_many_open_files()\n"
        "print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) >= min(hard % 2**63, 65536)
