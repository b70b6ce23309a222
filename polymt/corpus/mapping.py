"""Making new examples from a corpus, in chunks that outlive a restart."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from polymt.console import progress
from polymt.corpus.shards import Block, Examples
from polymt.files import flush_to_disk, written_aside
from polymt.parallel import ParallelMap

CHUNKS = "chunks"  # in a stage's folder, until it has finished


class Named(Protocol):
    @property
    def name(self) -> str: ...


Chunk = TypeVar("Chunk", bound=Named)
Mapped = tuple[Examples, Counter[str]]  # what a chunk became, and how many lines each rule dropped


@dataclass(frozen=True)
class MappedChunks:
    folder: Path
    rules: Sequence[str]  # by which lines may be dropped

    def save(self, chunk: Named, mapped: Mapped) -> None:
        examples, dropped = mapped
        with written_aside(self.folder / chunk.name) as aside:
            with aside.open("wb") as file:
                tokens = np.concatenate([column.tokens for column in examples])
                lengths = np.stack([column.lengths for column in examples])
                np.savez(file, tokens=tokens, lengths=lengths, dropped=[dropped[rule] for rule in self.rules])
            flush_to_disk(aside)

    def load(self, chunk: Named) -> Mapped:
        with np.load(self.folder / chunk.name) as saved:
            dropped = Counter(dict(zip(self.rules, saved["dropped"].tolist(), strict=True)))
            return Block(saved["lengths"], saved["tokens"]).examples(), dropped


def _map_chunk(function: Callable[[Chunk], Mapped], results: MappedChunks, chunk: Chunk) -> None:
    results.save(chunk, function(chunk))


def _do_missing(
    chunks: Sequence[Chunk], work: Callable[[Chunk], None], folder: Path, parallel_map: ParallelMap
) -> None:
    waiting = [chunk for chunk in chunks if not (folder / chunk.name).exists()]
    with progress(folder.parent.name, len(chunks), len(chunks) - len(waiting)) as advance:
        for _ in parallel_map(work, waiting):
            advance()


def map_corpus(
    chunks: Sequence[Chunk], function: Callable[[Chunk], Mapped], results: MappedChunks, parallel_map: ParallelMap
) -> None:
    """Chunks that are already among the `results` are not done again."""
    _do_missing(chunks, partial(_map_chunk, function, results), results.folder, parallel_map)


def _save_array(function: Callable[[Chunk], np.ndarray], folder: Path, chunk: Chunk) -> None:
    array = function(chunk)
    with written_aside(folder / chunk.name) as aside:
        with aside.open("wb") as file:
            np.save(file, array)
        flush_to_disk(aside)


def map_to_arrays(
    chunks: Sequence[Chunk], function: Callable[[Chunk], np.ndarray], folder: Path, parallel_map: ParallelMap
) -> list[np.ndarray]:
    """The same for numbers about each line, such as ratings or vectors."""
    _do_missing(chunks, partial(_save_array, function, folder), folder, parallel_map)
    return [np.load(folder / chunk.name) for chunk in chunks]
