"""What all of polymt's Ray actors share: their resources, and how their failures are told."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from polymt.errors import PolymtError, WorkersLost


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
