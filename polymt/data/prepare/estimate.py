"""A guess at a recipe's corpora, and at what preparing them takes, from the start of each file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fsspec.utils import infer_compression

from polymt.core.config.recipe import Column, Recipe, TextSet
from polymt.data.download import Address, addresses
from polymt.data.formats import rows_of_stream
from polymt.data.modalities import modality_named
from polymt.data.prepare.rows import text_file
from polymt.data.prepare.sharding import kind_of, shard_ranges
from polymt.data.prepare.spill import CHUNK_CHARACTERS, CHUNK_ROWS, CHUNKS_PER_GROUP
from polymt.data.shards.manifest import Corpus
from polymt.data.shards.webdataset import Shard
from polymt.data.text.lines import decompressed

_SAMPLE_BYTES = 4 << 20
_BYTES_PER_TOKEN, _BYTES_PER_LINE, _COMPRESSION = 4.5, 120, 3
# Bytes of text a second on one slow core, as in tools/bench_data.py. Unpacking a file is not shared.
_READ_RATE, _WORK_RATE = 100e6, 3e6


@dataclass(frozen=True)
class CorpusSize:
    lines: float
    text_bytes: list[float]  # for each language


def _sampled(text_set: TextSet, columns: list[Column]) -> CorpusSize:
    """The first file stands for all that the pattern matches."""
    address = Address.of(text_set.root, columns[0].file)
    matches = list(address.matches().values())
    file = text_file(text_set, columns, address.path(matches[0]), matches[0])
    lines, sizes, total = 0, [0] * len(columns), sum(address.path(match).stat().st_size for match in matches)
    with file.path.open("rb") as raw:
        share = 1.0
        for row in rows_of_stream(decompressed(raw, file.path.name), file):
            lines, sizes = lines + 1, [size + len(side.encode()) for size, side in zip(sizes, row, strict=True)]
            if sum(sizes) > _SAMPLE_BYTES:
                share = lines / _parquet_rows(file.path) if file.format == "parquet" else raw.tell() / _bytes(file.path)
                break
    scale = total / _bytes(file.path) / share
    return CorpusSize(max(lines * scale, 1), [size * scale for size in sizes])


def _bytes(path: Path) -> int:
    return max(path.stat().st_size, 1)


def _parquet_rows(path: Path) -> int:
    from pyarrow.parquet import read_metadata

    return read_metadata(path).num_rows


def can_be_sampled(corpus: TextSet) -> bool:
    """An archive would have to be unpacked first."""
    return all(address.is_here() and not address.member for address in addresses([corpus]))


def _size(corpus: TextSet, bytes_per_member: dict[str, float]) -> CorpusSize:
    if not can_be_sampled(corpus):
        members = addresses([corpus])
        total = sum(bytes_per_member.get(address.location, 1e8) for address in members)
        return CorpusSize(
            total / len(corpus.columns) / _BYTES_PER_LINE, [total / len(corpus.columns)] * len(corpus.columns)
        )
    parts = [_sampled(corpus, columns) for columns in corpus.columns_by_file]
    first, last = corpus.line_range
    lines = max(min(parts[0].lines, last or math.inf) - first + 1, 1)
    sizes = [size * lines / part.lines for part in parts for size in part.text_bytes]
    return CorpusSize(lines, sizes[: len(corpus.columns)])  # without the documents' ids


def corpus_sizes(recipe: Recipe) -> list[CorpusSize]:
    """An archive's text is taken to be shared equally among its corpora. A file that is not here gets some size."""
    members = [address for address in addresses(recipe.sets["corpora"]) if address.member and address.is_here()]
    locations = [address.location for address in members]
    bytes_per_member = {
        a.location: sum(_bytes(a.path(m)) for m in a.matches().values()) * _COMPRESSION / locations.count(a.location)
        for a in members
    }
    return [_size(corpus, bytes_per_member) for corpus in recipe.sets["corpora"]]


def estimated_corpus(corpus: TextSet, size: CorpusSize) -> Corpus:
    lines, tokens = math.ceil(size.lines), [math.ceil(text / _BYTES_PER_TOKEN) for text in size.text_bytes]
    shards, histogram = [Shard("", lines, 0, "", 0)], [[0, lines, *tokens]]
    return Corpus(
        Path(), corpus.name, kind_of(corpus), corpus.languages, shards, histogram, has_context=corpus.has_context
    )


@dataclass(frozen=True)
class Cost:
    text_bytes: float
    shard_bytes: float
    peak_bytes: float
    files: int
    peak_files: int
    seconds: float


def _is_packed(address: Address) -> bool:
    return bool(address.member or infer_compression(address.location.lower()))


def preparing_cost(corpora: Sequence[TextSet], sizes: Sequence[CorpusSize], vocab_size: int, cores: int) -> Cost:
    texts = [sum(size.text_bytes) for size in sizes]
    shard_bytes = sum(texts) / _BYTES_PER_TOKEN * (2 if vocab_size <= 1 << 16 else 4)
    shard_bytes += sum(
        size.lines * modality_named(c.modality).typical_bytes
        for size, c in zip(sizes, corpora, strict=True)
        if c.modality
    )
    unpacked = sum(text for text, c in zip(texts, corpora, strict=True) if any(map(_is_packed, addresses([c]))))
    shards = sum(len(shard_ranges(text)) for text in texts)
    chunks = [math.ceil(max(sum(s.text_bytes) / CHUNK_CHARACTERS, s.lines / CHUNK_ROWS)) for s in sizes]
    spilled = sum(count // CHUNKS_PER_GROUP + min(count, 2 * CHUNKS_PER_GROUP) for count in chunks)
    seconds = sum(texts) / _READ_RATE + sum(texts) / _WORK_RATE / cores
    return Cost(sum(texts), shard_bytes, shard_bytes + sum(texts) + unpacked, 2 * shards, 3 * shards + spilled, seconds)
