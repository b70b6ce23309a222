"""The interface through which chunks of work are spread over workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")


class ParallelMap(Protocol):
    """Like the built-in `map`, which is the one-process form: lazy, with results in order.

    `function` and the chunks must pickle, and a chunk may be run twice.
    """

    def __call__(self, function: Callable[[Chunk], Result], chunks: Iterable[Chunk], /) -> Iterator[Result]: ...
