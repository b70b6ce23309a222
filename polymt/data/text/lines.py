"""The one place where bytes become lines."""

import io
import lzma
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import IO

import fsspec
from backports.zstd import ZstdError
from fsspec.utils import infer_compression

from polymt.core.errors import PolymtError

DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError, tarfile.TarError, zipfile.BadZipFile)
MAX_LINE_CHARACTERS = 1 << 24
ENCODING_ADVICE = "Name the encoding that it has, as in `--encoding cp1252`, or with `encoding` in a recipe."

_SET_ASIDE = re.compile("[\udc80-\udcff]")
_NOT_TEXT = {
    "%PDF-": "a PDF",
    "{\\rtf": "RTF",
    "PK\x03\x04": "a zip archive or an Office document",
    "\udcd0\udccf\x11": "an old Office document",
    "\x1f\udc8b": "compressed, though its name does not end in .gz",
    "SQLite format 3\0": "a database",
}


def normalize(text: str) -> str:
    """All that polymt ever changes in a text: NFC, runs of spaces, and SentencePiece's own sign for a space."""
    text = unicodedata.normalize("NFC", text).replace("\u2581", " ")
    return " ".join(filter(None, text.split(" "))) if "  " in text else text.strip(" ")


def cut_short(name: str, line: int, error: Exception) -> PolymtError:
    return PolymtError(f"{name}:{line}: cannot read on, the file is damaged or cut short: {error}")


def decode_lines(
    stream: IO[bytes], name: str, encoding: str = "utf-8", marks_bad: bool = False, first_line: int = 1
) -> Iterator[str]:
    """Lines without their ends. Only LF ends one: any other break would shift one side of a bitext.

    With `marks_bad`, bytes that are no text become NUL instead of an error.
    """
    text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape", newline="\n")
    number = first_line - 1
    try:
        while line := text.readline(MAX_LINE_CHARACTERS):
            number += 1
            if number == 1:
                _refuse_other_formats(line, name)
            if line[-1] != "\n":
                _check_unended(line, name, number)
            if marks_bad:
                line = _SET_ASIDE.sub("\0", line)
            elif "\0" in line:
                raise UnicodeError  # binary data, or UTF-16
            line.encode()  # fails on the bytes that decoding set aside, now that their line is known
            if line := line.lstrip("\ufeff"):  # files that were joined have byte order marks inside, too
                yield line.rstrip("\r\n")
    except UnicodeError:
        raise PolymtError(f"{name}:{max(number, 1)}: this is not {encoding.upper()} text. {ENCODING_ADVICE}") from None
    except DAMAGE as error:
        raise cut_short(name, number + 1, error) from None
    finally:
        if not text.closed:
            text.detach()  # the stream is the caller's to close


def _refuse_other_formats(first_line: str, name: str) -> None:
    for beginning, kind in _NOT_TEXT.items():
        if first_line.startswith(beginning):
            raise PolymtError(f"{name}:1: unsupported format: this is {kind}, and not text")


def _check_unended(line: str, name: str, number: int) -> None:
    if number == 1 and "\r" in line.rstrip("\r"):
        raise PolymtError(f"{name}:1: the lines end in CR alone. Save the file with LF or CR LF line ends.")
    if len(line) == MAX_LINE_CHARACTERS:
        raise PolymtError(f"{name}:{number}: the line has over {MAX_LINE_CHARACTERS:,} characters")


def decompressed(file: IO[bytes], name: str) -> IO[bytes]:
    return fsspec.compression.compr[infer_compression(name.lower())](file, mode="rb")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, decompressing it if its name says so."""
    with path.open("rb") as file:
        yield decompressed(file, path.name)


def read_lines(path: Path) -> Iterator[str]:
    with open_bytes(path) as stream:
        yield from decode_lines(stream, str(path))


def side_by_side(
    names: Sequence[str], readers: Sequence[Iterator[str]], first_line: int = 1
) -> Iterator[tuple[str, ...]]:
    """Blank lines after the end of the shortest file are no misalignment."""
    shared = first_line - 1
    counts: dict[int, int] = {}
    for number, row in enumerate(zip_longest(*readers), first_line):
        if None in row:
            counts |= {index: number for index, line in enumerate(row) if line and line.strip()}
        else:
            shared = number
            yield row
    if counts:
        sizes = ", ".join(f"{name} has {counts.get(index, shared):,}" for index, name in enumerate(names))
        raise PolymtError(f"aligned files must have the same number of lines, but {sizes}")
