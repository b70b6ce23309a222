"""Corpora that a stage makes from others, in chunks that outlive a restart."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeVar

import numpy as np

from polymt.core.console import progress
from polymt.core.files import atomic_write, committed, flush_to_disk, read_versioned, write_json
from polymt.core.migrations import upgrade_synthetic_corpus
from polymt.core.parallel import ParallelMap
from polymt.core.seeds import generator
from polymt.data.shards.manifest import FORMAT, MANIFEST, Corpus, histogram_of, merge_histograms
from polymt.data.shards.webdataset import ExampleBlock, Examples, Shard, write_shard

_CHUNKS_PER_SHARD = 1000

CHUNKS = "chunks"  # in a stage's folder, until it has finished
Mapped = tuple[Examples, Counter[str]]  # what a chunk became, and how many lines each rule dropped


def by_shard(chunks: int, key: tuple[int | str, ...]) -> list[np.ndarray]:
    """The chunks' numbers, shuffled so that each shard mixes what they came from."""
    return np.array_split(generator(*key).permutation(chunks), -(-chunks // _CHUNKS_PER_SHARD))


def write_corpus(
    folder: Path,
    name: str,
    kind: Literal["parallel", "synthetic"],
    languages: list[str],
    shards: Iterable[Iterable[Mapped]],
    tags: Mapping[str, int],
) -> Corpus:
    language_of = {tag: language for language, tag in tags.items()}
    histograms, sources, dropped = [], dict[str, list[int]](), Counter[str]()

    def counted(chunks: Iterable[Mapped]) -> Iterator[Examples]:
        for examples, its_drops in chunks:
            dropped.update(its_drops)
            histograms.append(histogram_of(examples))
            if kind == "synthetic":
                for tag in np.unique(examples[2].tokens):
                    has_tag, counts = examples[2].tokens == tag, sources.setdefault(language_of[tag], [0, 0])
                    counts[0] += int(has_tag.sum())
                    counts[1] += int(examples[1].lengths[has_tag].sum())
            yield examples

    written = [write_shard(folder / f"{number:05d}.tar", counted(chunks)) for number, chunks in enumerate(shards)]
    kept = sum(shard.examples for shard in written)
    report = {"read": kept + dropped.total(), "kept": kept, "dropped": dict(+dropped)}
    filled = [shard for shard in written if shard.examples]
    return Corpus(folder, name, kind, languages, filled, merge_histograms(histograms), sources, report)


def expected_synthetic(name: str, target: str, sources: dict[str, list[int]]) -> Corpus:
    """For planning. `sources` has the examples and target tokens from each language."""
    shard = Shard("", sum(examples for examples, _ in sources.values()), 0, "", 0)
    return Corpus(Path(), name, "synthetic", [target], [shard], [], sources)


def save_corpora(folder: Path, corpora: Sequence[Corpus]) -> None:
    saved = [
        corpus.to_json() | {"folder": str(Path(corpus.folder).relative_to(folder))}
        for corpus in corpora
        if corpus.examples
    ]
    write_json(folder / MANIFEST, {"format": FORMAT, "corpora": saved})


def load_corpora(folder: Path) -> list[Corpus]:
    corpora = map(upgrade_synthetic_corpus, read_versioned(folder / MANIFEST, FORMAT)["corpora"])
    return [Corpus.from_json(folder / saved.pop("folder"), saved) for saved in corpora]


class Named(Protocol):
    @property
    def name(self) -> str: ...


Chunk = TypeVar("Chunk", bound=Named)


@dataclass(frozen=True)
class MappedChunks:
    folder: Path
    rules: Sequence[str]  # by which lines may be dropped

    def save(self, chunk: Named, mapped: Mapped) -> None:
        examples, dropped = mapped
        with atomic_write(self.folder / chunk.name) as temporary:
            with temporary.open("wb") as file:
                tokens = np.concatenate([column.tokens for column in examples])
                lengths = np.stack([column.lengths for column in examples])
                np.savez(file, tokens=tokens, lengths=lengths, dropped=[dropped[rule] for rule in self.rules])
            flush_to_disk(temporary)

    def load(self, chunk: Named) -> Mapped:
        with np.load(self.folder / chunk.name) as saved:
            dropped = Counter(dict(zip(self.rules, saved["dropped"].tolist(), strict=True)))
            return ExampleBlock(saved["lengths"], saved["tokens"]).examples(), dropped


def _map_chunk(function: Callable[[Chunk], Mapped], results: MappedChunks, chunk: Chunk) -> None:
    results.save(chunk, function(chunk))


def _do_missing(
    chunks: Sequence[Chunk], work: Callable[[Chunk], None], folder: Path, parallel_map: ParallelMap
) -> None:
    waiting = [chunk for chunk in chunks if not (folder / chunk.name).exists()]
    with progress(folder.parent.name, len(chunks), len(chunks) - len(waiting)) as advance:
        for _ in parallel_map(work, waiting):
            advance()
            committed()


def map_corpus(
    chunks: Sequence[Chunk], function: Callable[[Chunk], Mapped], results: MappedChunks, parallel_map: ParallelMap
) -> None:
    """Chunks that are already among the `results` are not done again."""
    _do_missing(chunks, partial(_map_chunk, function, results), results.folder, parallel_map)


def _save_array(function: Callable[[Chunk], np.ndarray], folder: Path, chunk: Chunk) -> None:
    array = function(chunk)
    with atomic_write(folder / chunk.name) as temporary:
        with temporary.open("wb") as file:
            np.save(file, array)
        flush_to_disk(temporary)


def map_to_arrays(
    chunks: Sequence[Chunk], function: Callable[[Chunk], np.ndarray], folder: Path, parallel_map: ParallelMap
) -> list[np.ndarray]:
    """The same for numbers about each line, such as ratings or vectors."""
    _do_missing(chunks, partial(_save_array, function, folder), folder, parallel_map)
    return [np.load(folder / chunk.name) for chunk in chunks]
