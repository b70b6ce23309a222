"""Examples that several corpora of the same languages have. The smallest corpus keeps each.

So a corpus for fine-tuning stays whole, though a general one has its lines too.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polymt.core.config.recipe import TextSet
from polymt.core.files import write_bytes
from polymt.core.parallel import ParallelMap
from polymt.data.prepare.spill import BUCKETS, TEXT_IN_MEMORY, Spill, divided, hashes_of

_TEXT_PER_JOB = 256 << 20


@dataclass(frozen=True)
class _Comparison:
    """Equal rows have one hash, so each range of hashes can be compared on its own."""

    spills: list[Spill]  # the smallest first
    buckets: range
    path: Path


def _compare(job: _Comparison) -> None:
    if job.path.exists():
        return
    text = sum(spill.text_bytes for spill in job.spills) * len(job.buckets) / BUCKETS
    found: list[list[np.ndarray]] = [[] for _ in job.spills]
    for buckets in divided(job.buckets, text / TEXT_IN_MEMORY):
        seen: set[bytes] = set()
        for spill, hashes in zip(job.spills, found, strict=True):
            rows = spill.read(buckets)
            hashes.append(hashes_of([row for row in rows if row in seen]))
            seen.update(rows)
    np.savez(content := io.BytesIO(), *map(np.concatenate, found))
    write_bytes(job.path, content.getvalue())


@dataclass(frozen=True)
class Repeats:
    """The rows of one corpus that another keeps."""

    files: Sequence[tuple[range, Path]] = ()
    place: int = 0  # among the corpora that were compared

    def within(self, buckets: range) -> "Repeats":
        files = [(part, path) for part, path in self.files if part.start < buckets.stop and buckets.start < part.stop]
        return Repeats(files, self.place)

    def hashes(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *self._arrays()])

    def _arrays(self) -> Iterator[np.ndarray]:
        for _, path in self.files:
            with np.load(path) as saved:
                yield saved[f"arr_{self.place}"]


def find_repeats(
    spills: Sequence[tuple[TextSet, Spill]], folder: Path, parallel_map: ParallelMap
) -> dict[str, Repeats]:
    """By corpus. Names of recordings and pictures are not compared: each corpus has its own root."""
    alike: dict[tuple[str, ...], dict[str, Spill]] = defaultdict(dict)
    for corpus, spill in sorted(spills, key=lambda pair: pair[1].rows):
        if corpus.clean.duplicates and not corpus.modality:
            alike[tuple(corpus.languages)][corpus.name] = spill
    jobs, repeats = [], {corpus.name: Repeats() for corpus, _ in spills}
    for number, group in enumerate(group for group in alike.values() if len(group) > 1):
        parts = divided(range(BUCKETS), sum(spill.text_bytes for spill in group.values()) / _TEXT_PER_JOB)
        files = [(part, folder / f"{number}-{part.start}.npz") for part in parts]
        jobs += [_Comparison(list(group.values()), part, path) for part, path in files]
        repeats |= {name: Repeats(files, place) for place, name in enumerate(group)}
    for _ in parallel_map(_compare, jobs):
        pass
    return repeats
