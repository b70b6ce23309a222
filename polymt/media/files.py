"""Either medium, by its name."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from polymt.config.languages import IMAGE, SPEECH
from polymt.errors import UnusableFile, require
from polymt.media.pictures import PIXELS_PER_ROW, pixels_of, read_picture
from polymt.media.speech import FRAMES_PER_ROW, frames_of, read_recording

_BY_SUFFIX = dict.fromkeys([".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"], SPEECH)
_BY_SUFFIX |= dict.fromkeys([".png", ".jpg", ".jpeg"], IMAGE)
_PACKAGES = {SPEECH: ("soundfile", "soxr", "transformers", "jiwer"), IMAGE: ("PIL",)}


def medium_by_name(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower())


def require_decoders(medium: str) -> None:
    for package in _PACKAGES[medium]:
        require(package, "media")


def require_file(path: Path) -> None:
    try:
        is_there = path.is_file()
    except OSError:  # a cell of prose is too long to be a name
        is_there = False
    if not is_there:
        raise UnusableFile("missing_file", f"{path} is missing")


def read_medium(medium: str, path: Path) -> bytes:
    """As it is stored: an even number of bytes, since a shard keeps two as one token."""
    require_file(path)
    stored = read_recording(path) if medium == SPEECH else read_picture(path)
    return stored + bytes(len(stored) % 2)


def as_objects(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """[examples] of arrays. Taking some of them copies none."""
    return np.fromiter(arrays, object, len(arrays))


def decoded(medium: str, stored: Iterable[bytes], image_size: int) -> np.ndarray:
    return as_objects([frames_of(each) if medium == SPEECH else pixels_of(each, image_size) for each in stored])


def medium_in(values: np.ndarray) -> str:
    return SPEECH if values.ndim == 2 else IMAGE


def rows_of(values: np.ndarray) -> int:
    """How many of the encoder's a decoded recording or picture takes."""
    return len(values) // FRAMES_PER_ROW if medium_in(values) == SPEECH else (len(values) // PIXELS_PER_ROW) ** 2
