"""What polymt's Ray actors share, the parallel map, and the producers of batches."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from polymt.core.errors import PolymtError, WorkersLost
from polymt.core.parallel import ParallelMap
from polymt.data.batch import BatchPartitioner
from polymt.data.loader.windows import Feed, StreamPlan, Windows, prefetched

_CALLS_PER_WORKER = 2  # one running and one waiting, which bounds the chunks held in memory


@dataclass(frozen=True)
class Slot:
    """What one worker may use."""

    threads: int
    gpus: float = 0  # below 1, workers share a GPU, as `make gpu-check` has them do

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def start(self, actor: type, *arguments: Any, **options: Any) -> Any:
        options = {"num_cpus": self.threads, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"} | options
        return ray.remote(actor).options(**options).remote(*arguments)


@contextlib.contextmanager
def killed_afterwards(actors: list[Any]) -> Iterator[list[Any]]:
    try:
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


def results(calls: Sequence[Any], timeout: float | None = None) -> list[Any]:
    """Wait for all the calls, or for the first that fails. A user's error comes out as it was raised."""
    try:
        return ray.get(list(calls), timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise WorkersLost(f"a worker gave no answer for {timeout:g} seconds (cluster.timeout)") from None
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, PolymtError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise WorkersLost(f"a worker died: {str(error).splitlines()[0]}") from None


class _Worker:
    """An actor, so that a model loaded for one chunk serves the next."""

    def run(self, function: Callable[[Any], Any], chunk: Any) -> Any:
        return function(chunk)


@contextmanager
def ray_parallel_map(size: int, slot: Slot, max_restarts: int) -> Iterator[ParallelMap]:
    """Workers start as they are needed. One that dies is replaced, and its chunks are run again."""
    workers: list[Any] = []

    def parallel_map(function: Callable[[Any], Any], chunks: Iterable[Any]) -> Iterator[Any]:
        in_order: deque[Any] = deque()
        running: dict[Any, int] = {}
        for chunk in chunks:
            if len(running) == size * _CALLS_PER_WORKER:
                ray.wait(list(running))
            if running:
                for finished in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                    del running[finished]
            while in_order and in_order[0] not in running:
                yield results([in_order.popleft()])[0]
            load = Counter(running.values())
            index = min(range(size), key=load.__getitem__)
            if index == len(workers):
                workers.append(slot.start(_Worker, max_restarts=max_restarts, max_task_retries=max_restarts))
            in_order.append(workers[index].run.remote(function, chunk))
            running[in_order[-1]] = index
        for call in in_order:
            yield results([call])[0]

    with killed_afterwards(workers):
        yield parallel_map


def start_producers(count: int, plan: StreamPlan, partitioner: BatchPartitioner, max_restarts: int) -> list[Any]:
    # They claim no CPU, so that they fit beside ranks that have claimed them all.
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": max_restarts}
    return [Slot(threads=1).start(Windows, plan, partitioner, **options) for _ in range(count)]


def ray_feed(producers: Sequence[Any], plan: StreamPlan, data_rank: int, first_step: int) -> Feed:
    return prefetched(
        lambda window: producers[window % len(producers)].steps.remote(window, data_rank).future(),
        plan.window_steps,
        first_step,
        ahead=len(producers),
    )
