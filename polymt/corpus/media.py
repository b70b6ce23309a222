"""A table's column of recordings or pictures. Until shards are written, a row has only its file's name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from xxhash import xxh3_128_hexdigest

from polymt.config.entries import TextSet
from polymt.config.languages import IMAGE, SPEECH
from polymt.corpus.formats.file import MARK, Row, unusable
from polymt.corpus.sources import addresses
from polymt.errors import PolymtError, UnusableFile
from polymt.media.files import read_medium, require_decoders, require_file
from polymt.media.pictures import picture_as_line
from polymt.media.speech import BANDS
from polymt.ragged import Ragged

TYPICAL_BYTES = 40_000  # of either, as it is stored
_FRAMES_PER_TOKEN = 32  # about as people speak


def check_readable(sets: Iterable[TextSet]) -> None:
    for each in sets:
        if each.medium or each.picture_size:
            require_decoders(each.medium or IMAGE)
            if any(address.url or address.member for address in addresses([each])):
                raise PolymtError(f"'{each.name}' names files, so it must lie unpacked on disk, with them")


def _located(name: str, table: Path) -> Path:
    """Beside the table, or as Common Voice has them."""
    plain, in_clips = (folder / name.strip().replace("\\", "/") for folder in (table.parent, table.parent / "clips"))
    return in_clips if os.path.exists(in_clips) and not os.path.exists(plain) else plain  # noqa: PTH110


def with_files_located(rows: Iterable[Row], text_set: TextSet, table: Path) -> Iterator[Row]:
    """A name becomes relative to the root, and is quoted so that cleaning leaves it as it is."""
    for name, *texts in rows:
        if MARK in name or not name.strip():
            yield [name, *texts]
        elif text_set.picture_size:
            yield [_pixels(_located(name, table), text_set.picture_size)]
        else:
            yield [quote(os.path.relpath(_located(name, table).resolve(), Path(text_set.root).resolve())), *texts]


def _pixels(path: Path, size: int) -> str:
    try:
        require_file(path)
        return picture_as_line(path, size)
    except UnusableFile as error:
        return unusable(error.rule, path.name)


def read_named(name: str, text_set: TextSet) -> bytes:
    assert text_set.medium
    return read_medium(text_set.medium, Path(os.path.normpath(Path(text_set.root).resolve() / unquote(name))))


def digest(stored: bytes) -> str:
    """It stands for a file's content, under whatever name."""
    return xxh3_128_hexdigest(stored)


def as_column(stored: Sequence[bytes]) -> Ragged:
    lengths = np.array([len(each) // 2 for each in stored], np.int64)
    return Ragged(np.frombuffer(b"".join(stored), "<u2").astype(np.int32), lengths)


def stored_in(column: Ragged) -> list[bytes]:
    tokens = column.tokens.astype("<u2")
    return [tokens[start : start + count].tobytes() for start, count in zip(column.starts, column.lengths, strict=True)]


def tokens_for_frames(frames: np.ndarray) -> np.ndarray:
    """What a recording without text counts for in a budget, before the 1 that every example adds."""
    return frames // _FRAMES_PER_TOKEN


def tokens_for_stored(medium: str, column: Ragged) -> np.ndarray:
    return tokens_for_frames(2 * column.lengths // BANDS) * (medium == SPEECH)
