"""The first pass over a corpus: clean each chunk, and set it down sorted by content hash.

Reading one range of hashes from every chunk then brings duplicates together and shuffles the corpus, with the same
result for any number of workers. Chunks are merged in groups as they come, which keeps files few and reads long.
"""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from polymt.core.config.recipe import Cleaning, TextSet
from polymt.core.config.training import MOST_CONTEXT
from polymt.core.files import atomic_write, flush_to_disk, read_versioned, remove, write_json
from polymt.core.parallel import ParallelMap
from polymt.data.formats.base import Row
from polymt.data.prepare.cleaning import Tally, broken_rule, normalized, placeholders_in
from polymt.data.prepare.report import diagnose
from polymt.data.prepare.rows import Run, openings

CHUNK_CHARACTERS = 16 << 20
CHUNK_ROWS = 100_000
CHUNKS_PER_GROUP = 128
BUCKETS = 1 << 16  # ranges of hashes; a file has the offset of each, then the rows, then its tally
TEXT_IN_MEMORY = 64 << 20

_SIDE_END, _CONTEXT, _ROW_END = "\0", b"\xfe", b"\xff"  # none occurs in text that the readers pass
_TABLE_BYTES = 8 * (BUCKETS + 1)
_SUMMARY = "spill.json"


def sides_of(row: bytes) -> Row:
    return row.partition(_CONTEXT)[0].decode().split(_SIDE_END)


def context_of(row: bytes) -> list[Row]:
    """The rows before it in its document."""
    return list(map(sides_of, row.split(_CONTEXT)[1:]))


def divided(buckets: range, parts: float) -> list[range]:
    bounds = np.linspace(buckets.start, buckets.stop, min(max(math.ceil(parts), 1), len(buckets)) + 1).astype(int)
    return [range(*pair) for pair in pairwise(bounds.tolist())]


def hashes_of(rows: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(rows))


def _in_hash_order(rows: list[bytes]) -> tuple[list[bytes], np.ndarray]:
    hashes = hashes_of(rows)
    order = np.argsort(hashes, kind="stable")
    return [rows[index] for index in order.tolist()], hashes[order]


def _write(path: Path, table: np.ndarray, parts: Iterable[list[bytes]], tally: Tally) -> None:
    with atomic_write(path) as temporary:
        with temporary.open("wb") as file:
            file.write(table.astype("<u8").tobytes())
            file.writelines(_ROW_END.join([*rows, b""]) for rows in parts)
            file.write(json.dumps(tally.to_json()).encode())
        flush_to_disk(temporary)


def _totals(paths: Iterable[Path]) -> tuple[np.ndarray, Tally]:
    total, tally = np.zeros(BUCKETS + 1, np.uint64), Tally()
    for path in paths:
        with path.open("rb") as file:
            table = np.frombuffer(file.read(_TABLE_BYTES), "<u8")
            file.seek(_TABLE_BYTES + int(table[-1]))
            tally.add(Tally.from_json(json.load(file)))
        total += table
    return total, tally


def _read(paths: Iterable[Path], buckets: range) -> list[bytes]:
    rows: list[bytes] = []
    for path in paths:
        with path.open("rb") as file:
            bounds = []
            for bucket in (buckets.start, buckets.stop):
                file.seek(8 * bucket)
                bounds.append(int.from_bytes(file.read(8), "little"))
            file.seek(_TABLE_BYTES + bounds[0])
            rows += file.read(bounds[1] - bounds[0]).split(_ROW_END)[:-1]
    return _in_hash_order(rows)[0]


@dataclass(frozen=True)
class _Chunk:
    path: Path
    runs: list[Run]
    languages: list[str]
    rules: Cleaning
    has_context: bool

    def do(self) -> int:
        tally, kept = Tally(), []
        every, opens, before = list[list[str]](), list[bool](), list[bytes]()
        for run in self.runs:
            given = list(run.rows)
            opens += openings(given) if self.has_context else []
            rows = [normalized(row, keep_lines=len(row) == 1) for row in given]
            tally.add(Tally(len(rows), findings=diagnose(Run(run.names, run.first_line, rows), self.languages)))
            every += rows
        placeholders = placeholders_in(every, self.languages) if self.rules.placeholders else set()
        for at, sides in enumerate(every):
            if self.has_context and not any(sides):  # it only parts two documents
                tally.read -= 1
                continue
            row = _SIDE_END.join(sides).encode()
            before = before[-MOST_CONTEXT:] if self.has_context and not opens[at] else []
            if rule := broken_rule(sides, self.languages, self.rules, placeholders):
                tally.drop(rule, sides)
                before = before if rule == "copy" else []  # what follows may refer to it
            else:
                kept.append(_CONTEXT.join([row, *before]) if before else row)
            if rule in (None, "copy"):
                before.append(row)
        # A few duplicates can wait for the second pass. Many could fill one range of hashes, and so the memory.
        if self.rules.duplicates and len(set(kept)) < 0.99 * len(kept):
            kept = list(distinct(_in_hash_order(kept)[0], tally))
        kept, hashes = _in_hash_order(kept)
        ends = np.cumsum([0, *map(len, kept)]) + np.arange(len(kept) + 1)
        table = ends[np.searchsorted(hashes >> np.uint64(48), np.arange(BUCKETS + 1, dtype=np.uint64))]
        _write(self.path, table, [kept], tally)
        return tally.read


@dataclass(frozen=True)
class _Merge:
    path: Path
    chunks: list[Path]

    def do(self) -> int:
        if not self.path.exists():
            table, tally = _totals(self.chunks)
            parts = divided(range(BUCKETS), table[-1] / TEXT_IN_MEMORY)
            _write(self.path, table, (_read(self.chunks, buckets) for buckets in parts), tally)
        remove(self.chunks[0].parent)
        return 0


def _do(job: _Chunk | _Merge) -> tuple[Path, int]:
    """What it wrote, and how many new rows it read."""
    return job.path, job.do()


def distinct(ordered_rows: Iterable[bytes], tally: Tally) -> Iterator[bytes]:
    previous = None
    for row in ordered_rows:
        if row == previous:
            tally.drop("duplicate", sides_of(row))
        else:
            yield (previous := row)


def chunked(runs: Iterable[Run]) -> Iterator[list[Run]]:
    """Chunks whose rows this process reads."""
    chunk: list[Run] = []
    characters = filled = 0
    for run in runs:
        rows: list[Row] = []
        line = run.first_line
        for row in run.rows:
            rows.append(row)
            characters += sum(map(len, row))
            if characters >= CHUNK_CHARACTERS or filled + len(rows) == CHUNK_ROWS:
                yield [*chunk, Run(run.names, line, rows)]
                line += len(rows)
                chunk, rows, characters, filled = [], [], 0, 0
        if rows:
            chunk += [Run(run.names, line, rows)]
        filled += len(rows)
    if chunk:
        yield chunk


@dataclass(frozen=True)
class Spill:
    folder: Path
    files: Sequence[str]
    text_bytes: int
    tally: Tally

    @property
    def rows(self) -> int:
        return self.tally.read - self.tally.dropped.total()

    def read(self, buckets: range) -> list[bytes]:
        """The rows in a range of hashes, in order of hash, so that equal ones are neighbours."""
        return _read((self.folder / name for name in self.files), buckets)

    def sample(self, wanted: int) -> list[Row]:
        """Up to `wanted` distinct rows. Those of lowest hash are a uniform sample."""
        rows: dict[bytes, None] = {}
        for buckets in divided(range(BUCKETS), 2 * self.rows / wanted):
            rows |= dict.fromkeys(self.read(buckets))
            if len(rows) >= wanted:
                break
        return [sides_of(row) for row in islice(rows, wanted)]


def _spill_chunks(
    chunks: Iterable[list[Run]],
    corpus: TextSet,
    folder: Path,
    parallel_map: ParallelMap,
    advance: Callable[[int], None],
) -> list[Path]:
    merged, paths, running, waiting = list[Path](), list[Path](), set[Path](), deque[_Merge]()

    def jobs() -> Iterator[_Chunk | _Merge]:
        """A group is merged as soon as its chunks are done, beside the later ones."""
        for runs in chunks:
            group = folder / f"group-{len(merged)}"
            paths.append(folder / f"chunks-{len(merged)}" / str(len(paths)))
            if not paths[-1].exists() and not group.exists():
                running.add(paths[-1])
                yield _Chunk(paths[-1], runs, corpus.languages, corpus.clean, corpus.has_context)
            if len(paths) == CHUNKS_PER_GROUP:
                merged.append(group)
                waiting.append(_Merge(group, paths.copy()))
                paths.clear()
            while waiting and running.isdisjoint(waiting[0].chunks):
                yield waiting.popleft()

    for path, rows in parallel_map(_do, jobs()):
        running.discard(path)
        advance(rows)
    for _ in parallel_map(_do, waiting):
        pass
    return merged + paths


def is_spilled(folder: Path) -> bool:
    return (folder / _SUMMARY).exists()


def spill(
    chunks: Iterable[list[Run]],
    corpus: TextSet,
    folder: Path,
    parallel_map: ParallelMap,
    advance: Callable[[int], None],
) -> Spill:
    """Spill `chunks` into `folder`, keeping what a killed attempt finished."""
    summary = folder / _SUMMARY
    if not summary.exists():
        paths = _spill_chunks(chunks, corpus, folder, parallel_map, advance)
        table, tally = _totals(paths)
        files = [str(path.relative_to(folder)) for path in paths]
        write_json(summary, {"format": 1, "files": files, "bytes": int(table[-1]), "tally": tally.to_json()})
    saved = read_versioned(summary, 1)
    return Spill(folder, saved["files"], saved["bytes"], Tally.from_json(saved["tally"]))
