"""WebDataset shards whose records are blocks of tokenized examples, and random access to them."""

import io
import tarfile
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from fsspec.implementations.local import LocalFileSystem

from polymt.core.errors import PolymtError
from polymt.core.files import atomic_write, checksum, flush_to_disk, write_bytes
from polymt.core.ragged import Ragged
from polymt.data.download import file_system, remote_errors

BLOCK_EXAMPLES = 256
BLOCK_TOKENS = 32768

Folder = Path | str  # on disk, or a URL
Examples = Sequence[Ragged]  # one per column, all of the same length
RECORD = np.dtype([("examples", "<u4"), ("crc32", "<u4"), ("lengths_at", "<u8"), ("tokens_at", "<u8"), ("end", "<u8")])


@dataclass(frozen=True)
class Shard:
    file: str
    examples: int
    bytes: int
    checksum: str
    index_crc32: int


@dataclass(frozen=True)
class ExampleBlock:
    lengths: np.ndarray  # [columns, examples]
    tokens: np.ndarray  # one column after another

    def examples(
        self,
        columns: Sequence[int] | None = None,
        rows: slice = slice(None),
        longest: int | None = None,
        measured: int | None = None,
    ) -> Examples:
        """Without those that have over `longest` tokens in any of the first `measured` columns, or in any at all."""
        sizes, parts = self.lengths.sum(axis=1), []
        for column in range(len(sizes)) if columns is None else columns:
            start = sizes[:column].sum() + self.lengths[column, : rows.start or 0].sum()
            lengths = self.lengths[column, rows]
            parts.append(Ragged(self.tokens[start : start + lengths.sum()].astype(np.int32), lengths.copy()))
        fits = self.lengths[:measured, rows].max(axis=0, initial=0) <= (np.inf if longest is None else longest)
        return parts if fits.all() else [column.take(fits) for column in parts]


# The blocks last read from an object store. So a small corpus, which is read again and again, is fetched once.
_cache = LRUCache[tuple[str, int], ExampleBlock](256 << 20, lambda block: block.lengths.nbytes + block.tokens.nbytes)
_cache_lock = threading.Lock()


def _index_path(shard: Path) -> Path:
    return shard.with_suffix(".index")


def _npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def _blocks(examples: Examples) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    lengths = np.stack([column.lengths for column in examples])  # [columns, examples]
    offsets = np.pad(lengths.cumsum(axis=1), ((0, 0), (1, 0)))
    longest_column = offsets.max(axis=0)
    start = 0
    while start < lengths.shape[1]:
        filled = int(np.searchsorted(longest_column, longest_column[start] + BLOCK_TOKENS))
        stop = min(start + BLOCK_EXAMPLES, filled, lengths.shape[1])
        tokens = [column.tokens[at[start] : at[stop]] for column, at in zip(examples, offsets, strict=True)]
        yield lengths[:, start:stop], np.concatenate(tokens)
        start = stop


def write_shard(path: Path, parts: Iterable[Examples]) -> Shard:
    from webdataset import TarWriter  # slow: it imports torch

    records = []
    with atomic_write(path) as temporary:
        with temporary.open("wb") as file, TarWriter(file, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as tar:
            for number, block in enumerate(block for part in parts for block in _blocks(part)):
                lengths, tokens = (_npy(array.astype(np.min_scalar_type(array.max()))) for array in block)
                lengths_at = tar.tarstream.offset + tarfile.BLOCKSIZE
                tar.write({"__key__": f"{path.stem}-{number:07d}", "lengths.npy": lengths, "tokens.npy": tokens})
                tokens_at = tar.tarstream.offset - len(tokens) - -len(tokens) % tarfile.BLOCKSIZE
                crc = zlib.crc32(tokens, zlib.crc32(lengths))
                records.append((block[0].shape[1], crc, lengths_at, tokens_at, tokens_at + len(tokens)))
        flush_to_disk(temporary)
        index = np.array(records, RECORD)
        write_bytes(_index_path(path), index.tobytes())
    return Shard(path.name, int(index["examples"].sum()), path.stat().st_size, checksum(path), zlib.crc32(index.data))


def _damaged(folder: Folder, shard: Shard, how: str) -> PolymtError:
    return PolymtError(f"the shard {folder}/{shard.file} is damaged: {how}. Restore it, or prepare the data again.")


def check_sizes(folder: Folder, shards: Iterable[Shard]) -> None:
    for shard in shards:
        with _opened(folder, shard, shard.file) as (system, path):
            if (size := system.size(path)) != shard.bytes:
                raise _damaged(folder, shard, f"it has {size:,} bytes, not {shard.bytes:,}")


@contextmanager
def _opened(folder: Folder, shard: Shard, name: str) -> Iterator[tuple[Any, str]]:
    with remote_errors(f"read {folder}/{name}"):
        try:
            yield (
                file_system(f"{folder}/{name}") if isinstance(folder, str) else (LocalFileSystem(), str(folder / name))
            )
        except FileNotFoundError as error:
            if isinstance(error.__cause__, OSError):  # fsspec says "not found" of a server that it cannot reach
                raise
            raise _damaged(folder, shard, f"{name} is missing") from None


def read_index(folder: Folder, shard: Shard) -> np.ndarray:
    with _opened(folder, shard, _index_path(Path(shard.file)).name) as (system, path):
        content = system.cat_file(path)
    if zlib.crc32(content) != shard.index_crc32:
        raise _damaged(folder, shard, "its index has changed")
    return np.frombuffer(content, RECORD)


def read_blocks(folder: Folder, shard: Shard, records: np.ndarray) -> list[ExampleBlock]:
    """An object store is asked for all of them at once, which hides its latency."""
    if isinstance(folder, Path):
        return _fetch_blocks(folder, shard, records)
    keys = [(shard.checksum, start) for start in records["lengths_at"].tolist()]
    with _cache_lock:
        blocks = {key: _cache[key] for key in keys if key in _cache}
    if missing := [at for at, key in enumerate(keys) if key not in blocks]:
        fetched = dict(zip((keys[at] for at in missing), _fetch_blocks(folder, shard, records[missing]), strict=True))
        with _cache_lock:
            _cache.update(fetched)
        blocks |= fetched
    return [blocks[key] for key in keys]


def _fetch_blocks(folder: Folder, shard: Shard, records: np.ndarray) -> list[ExampleBlock]:
    with _opened(folder, shard, shard.file) as (system, path):
        contents = system.cat_ranges([path] * len(records), records["lengths_at"].tolist(), records["end"].tolist())
        for failure in (content for content in contents if isinstance(content, Exception)):
            raise failure
    return [_block(content, record, folder, shard) for content, record in zip(contents, records, strict=True)]


def _block(content: bytes, record: np.void, folder: Folder, shard: Shard) -> ExampleBlock:
    _, crc, lengths_at, tokens_at, _ = record.item()
    try:
        members = io.BytesIO(content)
        lengths = np.load(members)
        intact = zlib.crc32(content[tokens_at - lengths_at :], zlib.crc32(content[: members.tell()])) == crc
    except Exception:  # NumPy reports a garbled header in many ways
        intact = False
    if not intact:
        raise _damaged(folder, shard, f"the record at byte {lengths_at:,} has changed")
    members.seek(tokens_at - lengths_at)
    return ExampleBlock(lengths.astype(np.int64), np.load(members))
