"""When ranks communicate, in what precision, and where they are placed."""

import resource
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import distributed

from polymt.cluster.placement import Place, environments, in_rank_order
from polymt.cluster.ray_node import temporary_folder
from polymt.cluster.workers import workers_for
from polymt.config.schema import Cluster
from polymt.train.rank import Rank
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
    sums = [e for e in profiler.events() if e.name.startswith("gloo:") and "reduce" in e.name]
    sent = [
        (dtype, torch.Size(shape).numel())
        for e in sums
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
    job = small_train_job(toy_data, batch_tokens=600)
    job = replace(job, shape=replace(job.shape, width=192, feed_forward=256))
    cluster = Cluster(workers=2, zero=zero, threads=1, address=ray_address, communication="bf16", timeout=777)
    with workers_for(cluster) as workers, workers.launch(job) as team:
        team.start(Rank.train, range(1, 2)).wait()
        events, sent, norm, timeout = team.start(watched_step).wait()[0]
    with workers_for(Cluster(threads=1)) as workers, workers.launch(job) as team:
        (alone,) = team.start(Rank.train, range(1, 3)).wait()
        parameters = sum(parameter.numel() for parameter in team.rank.engine.learner.parameters())

    last_forward, last_backward = (len(events) - events[::-1].index(event) for event in ("forward", "backward"))
    assert events.count("forward") > 2 and "sum" not in events[:last_forward]
    assert events[last_forward:last_backward].count("sum") >= 2
    assert sum(size for dtype, size in sent if "BFloat16" in dtype) == pytest.approx(parameters, rel=0.01)
    assert sum(size for dtype, size in sent if "BFloat16" not in dtype) < 100
    assert norm == pytest.approx(alone.grad_norms[1], rel=0.02)
    assert timeout.total_seconds() == 777


def test_ranks_follow_their_gpus_and_see_all_of_their_nodes():
    places = [Place("b", "1"), Place("a", "10"), Place("b", "0"), Place("a", "9"), Place("a", "2")]
    ranked = [places[index] for index in in_rank_order(places)]
    seen = [(each["RANK"], each["CUDA_VISIBLE_DEVICES"], each["LOCAL_RANK"]) for each in environments(ranked)]
    assert seen == [
        ("0", "2,9,10", "0"),
        ("1", "2,9,10", "1"),
        ("2", "2,9,10", "2"),
        ("3", "0,1", "0"),
        ("4", "0,1", "1"),
    ]
    assert [each.get("NCCL_HOSTID") for each in environments([Place("a", "0")] * 2)] == ["rank-0", "rank-1"]
    assert not any("NCCL_HOSTID" in each for each in environments(ranked))


def test_a_temporary_folder_that_a_kill_left_is_removed_and_one_in_use_is_not():
    program = (
        "from polymt.cluster.ray_node import *\nwith temporary_folder() as folder: print(folder, flush=True); input()"
    )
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
        "from polymt.cluster.ray_node import *; allow_many_open_files()\n"
        "print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) >= min(hard % 2**63, 65536)
