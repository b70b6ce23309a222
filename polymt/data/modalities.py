"""Corpora whose sources are files. A shard keeps each file's content as one more column, with two bytes to a token."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_128_hexdigest

from polymt.core.config.languages import modality_of
from polymt.core.errors import UnusableFile, require
from polymt.core.ragged import Ragged
from polymt.core.registry import MODALITIES
from polymt.data.batch import AttachedSources, Attachment


class Modality(Protocol):
    packages: Sequence[str]  # of the extra `media`, which reading needs
    typical_bytes: int  # of a file as it is stored

    def read(self, path: Path) -> bytes:
        """What a shard keeps of the file. It raises UnusableFile."""

    def decode(self, stored: bytes, settings: Mapping[str, Any]) -> Attachment:
        """`settings` are those of the model's encoder for this modality."""

    def budget_tokens(self, stored_bytes: np.ndarray) -> np.ndarray:
        """What a file without text counts for in a budget, before the 1 that every example adds."""


def modality_named(name: str) -> Modality:
    return MODALITIES[name]()


def require_decoders(modality: str) -> None:
    for package in modality_named(modality).packages:
        require(package, "media")


def require_file(path: Path) -> None:
    try:
        is_there = path.is_file()
    except OSError:  # a cell of prose is too long to be a name
        is_there = False
    if not is_there:
        raise UnusableFile("missing_file", f"{path} is missing")


def read_file(modality: str, path: Path) -> bytes:
    """As it is stored, in an even number of bytes."""
    require_file(path)
    stored = modality_named(modality).read(path)
    return stored + bytes(len(stored) % 2)


def attached_sources(source: str, stored: Iterable[bytes], encoders: Mapping[str, Any]) -> AttachedSources:
    """`source` is a corpus's first column, and `encoders` is the model's `modalities`."""
    name = str(modality_of(source))
    modality = modality_named(name)
    return AttachedSources.holding([modality.decode(content, encoders.get(name, {})) for content in stored])


def digest(stored: bytes) -> str:
    """It stands for a file's content, under whatever name."""
    return xxh3_128_hexdigest(stored)


def as_column(stored: Sequence[bytes]) -> Ragged:
    lengths = np.array([len(content) // 2 for content in stored], np.int64)
    return Ragged(np.frombuffer(b"".join(stored), "<u2").astype(np.int32), lengths)


def stored_in(column: Ragged) -> list[bytes]:
    tokens = column.tokens.astype("<u2")
    return [tokens[start : start + count].tobytes() for start, count in zip(column.starts, column.lengths, strict=True)]
