"""Corpora that a stage makes, in its own folder."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from polymt.corpus.manifest import FORMAT, MANIFEST, Corpus, histogram_of, merge_histograms
from polymt.corpus.mapping import Mapped
from polymt.corpus.shards import Examples, Shard, write_shard
from polymt.files import read_versioned, write_json
from polymt.seeds import generator

_CHUNKS_PER_SHARD = 1000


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
            for tag in np.unique(examples[2].tokens) if kind == "synthetic" else ():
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


def save_made(folder: Path, corpora: Sequence[Corpus]) -> None:
    saved = [
        corpus.to_json() | {"folder": str(Path(corpus.folder).relative_to(folder))}
        for corpus in corpora
        if corpus.examples
    ]
    write_json(folder / MANIFEST, {"format": FORMAT, "corpora": saved})


def load_made(folder: Path) -> list[Corpus]:
    """The first release made only synthetic corpora, each in a folder that its language named."""
    corpora = read_versioned(folder / MANIFEST, FORMAT)["corpora"]
    return [Corpus.from_json(folder / saved.pop("folder", saved["languages"][0]), saved) for saved in corpora]
