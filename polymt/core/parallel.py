"""Chunks of work, and the interface through which they are spread over workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")
Item = TypeVar("Item")


class ParallelMap(Protocol):
    """Like the built-in `map`, which is the one-process form: lazy, with results in order.

    `function` and the chunks must pickle, and a chunk may be run twice.
    """

    def __call__(self, function: Callable[[Chunk], Result], chunks: Iterable[Chunk], /) -> Iterator[Result]: ...


def in_lists_of(size: int, items: Sequence[Item]) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
