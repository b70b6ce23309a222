"""The ranks as the loop sees them, and the team of one that runs in this process."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any, Protocol

from polymt.config.schema import Cluster
from polymt.devices import faults_named, gpu_memory, pick_device
from polymt.planning.memory import split_for, suits_graphs
from polymt.stream.feed import local_feed
from polymt.train.engine import PlainEngine
from polymt.train.job import TrainJob
from polymt.train.rank import Rank
from polymt.train.self_check import wanted_tuning


class Answers(Protocol):
    def wait(self) -> list[Any]:
        """One from each rank."""


class Team(Protocol):
    def start(self, method: Callable[..., Any], *arguments: Any) -> Answers:
        """Call a method of `Rank` on every rank. Answers must be waited for in the order of their calls."""


Launch = Callable[[TrainJob], AbstractContextManager[Team]]


class _AnswerOnDemand:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def wait(self) -> list[Any]:
        with faults_named(can_restart=False):
            return [self._call()]


class TeamOfOne:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    def start(self, method: Callable[..., Any], *arguments: Any) -> Answers:
        return _AnswerOnDemand(partial(method, self.rank, *arguments))


@contextmanager
def launch_here(job: TrainJob, device: str) -> Iterator[TeamOfOne]:
    where = pick_device(device)
    if where.type == "cuda":
        gc.collect()  # an earlier attempt that ran out of memory may still hold it, through its traceback
    split = split_for(job.shape, job.stage, Cluster(), gpu_memory(where), job.halvings)
    wanted = wanted_tuning(job, where, may_replay=suits_graphs(job.shape, job.stage, split, where))
    with closing(local_feed(job.plan, split, 0, job.first_step)) as feed:
        with faults_named(can_restart=False):
            rank = Rank(job, feed, split, where, wanted, partial(PlainEngine, job, where))
        with closing(rank):
            yield TeamOfOne(rank)
