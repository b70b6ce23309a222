"""The parallel map on Ray."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from polymt.cluster.actors import Slot, killed_afterwards, results
from polymt.parallel import ParallelMap

_CALLS_PER_WORKER = 2  # one running and one waiting, which bounds the chunks held in memory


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
            for finished in ray.wait(list(running), num_returns=len(running), timeout=0)[0] if running else ():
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
