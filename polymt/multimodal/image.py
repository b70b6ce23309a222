"""Pictures as squares of RGB pixels."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polymt.core.config.languages import IMAGE
from polymt.core.config.recipe import TextSet
from polymt.core.errors import UnusableFile
from polymt.data.batch import Attachment

if TYPE_CHECKING:
    from PIL.Image import Image

PIXELS_PER_ROW = 32  # along each side
DIGITS_PER_PIXEL = 6
_STORED_SIZE, _QUALITY = 256, 95


def opened(path: Path, size: int) -> "Image":
    """Upright, on white, and stretched to a square."""
    from PIL import Image, ImageOps

    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(path, formats=["PNG", "JPEG"]) as file,
        ):
            file.draft("RGB", (size, size))
            picture = ImageOps.exif_transpose(file)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise UnusableFile("too_long", f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UnusableFile("damaged_file", f"{path} is no whole PNG or JPEG: {error}") from None
    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        picture = picture.point(lambda value: value / 256)
    picture = picture.convert("RGBA").resize((size, size))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def read_picture(path: Path) -> bytes:
    """A JPEG, large enough for any encoder."""
    opened(path, _STORED_SIZE).save(stored := io.BytesIO(), "JPEG", quality=_QUALITY)
    return stored.getvalue()


def pixels_of(stored: bytes, size: int) -> np.ndarray:
    """[size, size, 3] bytes."""
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(stored)).resize((size, size)))


def picture_as_line(path: Path, size: int) -> str:
    """What a palette reads: each pixel's colour in hexadecimal, row by row."""
    return opened(path, size).tobytes().hex()


def line_as_png(line: str, size: int) -> bytes:
    from PIL import Image

    Image.frombytes("RGB", (size, size), bytes.fromhex(line)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


class Pictures:
    packages = ("PIL",)
    typical_bytes = 40_000

    def read(self, path: Path) -> bytes:
        return read_picture(path)

    def decode(self, stored: bytes, settings: Mapping[str, Any]) -> Attachment:
        return Attachment(IMAGE, pixels_of(stored, settings["size"]), (settings["size"] // PIXELS_PER_ROW) ** 2)

    def budget_tokens(self, stored_bytes: np.ndarray) -> np.ndarray:
        return np.zeros_like(stored_bytes)

    def spell(self, path: Path, text_set: TextSet) -> str:
        """As the text that a palette reads."""
        assert text_set.picture_size
        return picture_as_line(path, text_set.picture_size)
