"""The first pass over a corpus: clean each chunk, and set it down sorted by content hash.

Reading one range of hashes from every chunk then brings duplicates together and shuffles the corpus, with one
temporary file per chunk and the same result for any number of workers.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from polymt.config.recipe import Cleaning
from polymt.corpus.cleaning import Tally, broken_rule
from polymt.files import flush_to_disk, read_versioned, write_json, written_aside
from polymt.taskmap import TaskMap
from polymt.text.lines import normalize

CHUNK_CHARACTERS = 16 << 20
CHUNK_ROWS = 100_000
BUCKETS = 1 << 16  # ranges of hashes; a chunk's file begins with the offset of each

Row = Sequence[str]
_SIDE_END, _ROW_END = "\0", b"\xff"  # neither occurs in text that the readers pass
_TABLE_BYTES = 4 * (BUCKETS + 1)


@dataclass(frozen=True)
class _Chunk:
    path: Path
    rows: list[Row]
    rules: Cleaning


def _spill_chunk(chunk: _Chunk) -> None:
    tally, kept = Tally(read=len(chunk.rows)), []
    for row in chunk.rows:
        sides = [normalize(side.strip()) for side in row]
        if rule := broken_rule(sides, chunk.rules):
            tally.drop(rule, sides)
        else:
            kept.append(_SIDE_END.join(sides).encode())
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, kept), np.uint64, len(kept))
    order = np.argsort(hashes)
    kept = [kept[index] for index in order.tolist()]
    ends = np.cumsum([0, *map(len, kept)]) + np.arange(len(kept) + 1)
    table = ends[np.searchsorted(hashes[order] >> np.uint64(48), np.arange(BUCKETS + 1, dtype=np.uint64))]
    with written_aside(chunk.path) as aside:
        text = _ROW_END.join([*kept, b""])
        aside.write_bytes(table.astype("<u4").tobytes() + text + json.dumps(tally.to_json()).encode())
        flush_to_disk(aside)


def _chunked(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += sum(map(len, row))
        if characters >= CHUNK_CHARACTERS or len(chunk) == CHUNK_ROWS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


@dataclass(frozen=True)
class Spill:
    folder: Path
    chunks: int
    text_bytes: int
    tally: Tally

    @property
    def rows(self) -> int:
        return self.tally.read - self.tally.dropped.total()

    def read(self, buckets: range) -> list[bytes]:
        """The rows in a range of hashes, in order of hash, so that equal ones are neighbours."""
        rows: list[bytes] = []
        for number in range(self.chunks):
            with (self.folder / str(number)).open("rb", buffering=0) as file:
                bounds = []
                for bucket in (buckets.start, buckets.stop):
                    file.seek(4 * bucket)
                    bounds.append(int.from_bytes(file.read(4), "little"))
                file.seek(_TABLE_BYTES + bounds[0])
                rows += file.read(bounds[1] - bounds[0]).split(_ROW_END)[:-1]
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))
        return [rows[index] for index in np.argsort(hashes, kind="stable").tolist()]

    def sample(self, count: int) -> list[Row]:
        """Up to `count` distinct rows. Those of lowest hash are a uniform sample."""
        step = max(1, min(BUCKETS, BUCKETS * count // max(self.rows, 1) // 2))
        distinct: dict[bytes, None] = {}
        for first in range(0, BUCKETS, step):
            distinct |= dict.fromkeys(self.read(range(first, min(first + step, BUCKETS))))
            if len(distinct) >= count:
                break
        return [sides_of(row) for row in list(distinct)[:count]]


def sides_of(row: bytes) -> Row:
    return row.decode().split(_SIDE_END)


def spill(rows: Iterable[Row], rules: Cleaning, folder: Path, task_map: TaskMap) -> Spill:
    """Spill `rows` into `folder`, keeping the chunks that a killed attempt finished."""
    summary = folder / "spill.json"
    if not summary.exists():
        chunks = (_Chunk(folder / str(number), chunk, rules) for number, chunk in enumerate(_chunked(rows)))
        for _ in task_map(_spill_chunk, (chunk for chunk in chunks if not chunk.path.exists())):
            pass
        tally, count, size = Tally(), 0, 0
        while (folder / str(count)).exists():
            with (folder / str(count)).open("rb") as file:
                text_bytes = int.from_bytes(file.read(_TABLE_BYTES)[-4:], "little")
                file.seek(_TABLE_BYTES + text_bytes)
                tally.add(Tally.from_json(json.load(file)))
            count, size = count + 1, size + text_bytes
        write_json(summary, {"format": 1, "chunks": count, "bytes": size, "tally": tally.to_json()})
    saved = read_versioned(summary, 1)
    return Spill(folder, saved["chunks"], saved["bytes"], Tally.from_json(saved["tally"]))
