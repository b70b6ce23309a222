"""Large files of plain lines, divided into parts that workers read for themselves.

A compressed file cannot be entered in the middle, so a worker first unpacks it. Then workers count the lines in each
block of bytes, which tells where any line begins.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from fsspec.utils import infer_compression

from polymt.core.config.recipe import TextSet
from polymt.core.files import atomic_write, flush_to_disk
from polymt.core.parallel import ParallelMap
from polymt.data.formats import read_rows
from polymt.data.formats.base import Part, Row, TextFile
from polymt.data.prepare.rows import Run, run_of
from polymt.data.text.lines import DAMAGE, MAX_LINE_CHARACTERS, cut_short, open_bytes

PART_LINES, _PART_BYTES = 100_000, 32 << 20
_LEAST_BYTES = 4 << 20  # on disk; smaller files are read sooner than they are divided
_BLOCK_BYTES, _BLOCKS_PER_JOB = 1 << 20, 256

Files = list[TextFile]  # aligned by line


def can_be_divided(corpus: TextSet, groups: Sequence[Files]) -> bool:
    files = [file for group in groups for file in group]
    return (
        not (corpus.entry.lines or corpus.modality or corpus.spelled_modality)
        and all(file.format in (None, "text") and len(file.columns) == 1 for file in files)
        and "\n".encode(corpus.entry.encoding) == b"\n"
        and sum(file.path.stat().st_size for file in files) >= _LEAST_BYTES * len(groups)
    )


def unpacked(groups: Sequence[Files], folder: Path) -> list[Files]:
    """The files as they will be once `unpack` has put the compressed ones into `folder`."""
    return [
        [
            replace(file, path=folder / f"{group}-{side}") if infer_compression(file.path.name.lower()) else file
            for side, file in enumerate(files)
        ]
        for group, files in enumerate(groups)
    ]


def unpack(job: tuple[TextFile, Path]) -> None:
    file, copy = job
    if copy.exists():  # from a killed attempt, or it is the file itself
        return
    lines = unended = 0
    with atomic_write(copy) as temporary:
        with temporary.open("wb") as out, open_bytes(file.path) as stream:
            while unended <= 4 * MAX_LINE_CHARACTERS:  # reading will refuse such a line, which may never end
                try:
                    block = stream.read(1 << 16)
                except DAMAGE as error:
                    raise cut_short(file.name, lines + 1, error) from None
                if not block:
                    break
                out.write(block)
                ends = block.count(b"\n")
                lines, unended = lines + ends, 0 if ends else unended + len(block)
        flush_to_disk(temporary)


def _count_line_ends(job: tuple[Path, int]) -> list[int]:
    path, first_block = job
    with path.open("rb") as file:
        file.seek(first_block * _BLOCK_BYTES)
        return [file.read(_BLOCK_BYTES).count(b"\n") for _ in range(_BLOCKS_PER_JOB)]


@dataclass(frozen=True)
class _LineIndex:
    file: TextFile
    ends_before: np.ndarray  # for each block, the line ends before it

    @classmethod
    def of(cls, file: TextFile, parallel_map: ParallelMap) -> "_LineIndex":
        starts = range(0, file.path.stat().st_size // _BLOCK_BYTES + 1, _BLOCKS_PER_JOB)
        counts = parallel_map(_count_line_ends, [(file.path, start) for start in starts])
        return cls(file, np.cumsum([0, *(count for some in counts for count in some)]))

    @property
    def ended_lines(self) -> int:
        return int(self.ends_before[-1])

    def block_of(self, lines_before: int) -> int:
        """The one in which that many lines have ended."""
        return max(int(np.searchsorted(self.ends_before, lines_before)) - 1, 0)

    def part(self, start: int, stop: int | None) -> TextFile:
        block = self.block_of(start)
        part = Part(
            block * _BLOCK_BYTES,
            start - int(self.ends_before[block]),
            start + 1,
            None if stop is None else stop - start,
        )
        return replace(self.file, part=part, format="text" if start else self.file.format)


@dataclass(frozen=True)
class _UnreadRows:
    files: Files
    corpus: TextSet

    def __iter__(self) -> Iterator[Row]:
        return iter(run_of(self.files, self.corpus).rows)


def _halved(start: int, stop: int, indices: list[_LineIndex]) -> Iterator[int]:
    """The start of each part, once all are small enough."""
    blocks = sum(index.block_of(stop) - index.block_of(start) for index in indices)
    if stop - start == 1 or blocks * _BLOCK_BYTES <= _PART_BYTES:
        yield start
    else:
        yield from _halved(start, (start + stop) // 2, indices)
        yield from _halved((start + stop) // 2, stop, indices)


def parts_of(corpus: TextSet, groups: Sequence[Files], parallel_map: ParallelMap) -> list[list[Run]]:
    """Chunks of one run each, whose rows are read when they are first asked for."""
    chunks = []
    for files in groups:
        indices = [_LineIndex.of(file, parallel_map) for file in files]
        lines, names = min(index.ended_lines for index in indices), [file.name for file in files]
        for _ in read_rows([index.part(lines, None) for index in indices]):  # it fails now if the lengths differ
            pass
        starts = [
            half for at in range(0, lines, PART_LINES) for half in _halved(at, min(at + PART_LINES, lines), indices)
        ]
        for start, stop in zip_longest(starts or [0], starts[1:]):
            rows = _UnreadRows([index.part(start, stop) for index in indices], corpus)
            chunks.append([Run(names[: len(corpus.columns)], start + 1, rows)])
    return chunks
