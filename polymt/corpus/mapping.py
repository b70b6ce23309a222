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


def map_corpus(
    chunks: Sequence[Chunk], function: Callable[[Chunk], Mapped], results: MappedChunks, parallel_map: ParallelMap
) -> None:
    """Chunks that are already among the `results` are not done again."""
    waiting = [chunk for chunk in chunks if not (results.folder / chunk.name).exists()]
    with progress(results.folder.parent.name, len(chunks), len(chunks) - len(waiting)) as advance:
        for _ in parallel_map(partial(_map_chunk, function, results), waiting):
            advance()
