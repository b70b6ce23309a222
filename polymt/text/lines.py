"""The one place where bytes become lines."""

import io
import lzma
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import fsspec
from fsspec.utils import infer_compression

from polymt.errors import PolymtError

MAX_LINE_CHARACTERS = 1 << 24


def normalize(text: str) -> str:
    """All that polymt ever changes in a text: NFC, runs of spaces, and SentencePiece's own sign for a space."""
    text = unicodedata.normalize("NFC", text).replace("\u2581", " ")
    return " ".join(filter(None, text.split(" "))) if "  " in text else text.strip(" ")


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Lines without their ends. Only LF ends one: any other break would shift one side of a bitext."""
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="\n")
    number = 0
    try:
        while line := text.readline(MAX_LINE_CHARACTERS):
            number += 1
            if line[-1] != "\n":
                _check_unended(line, name, number)
            if "\0" in line:
                raise UnicodeError  # binary data, or UTF-16
            line.encode()  # fails on the bytes that decoding set aside, now that their line is known
            yield line.rstrip("\r\n")
    except UnicodeError:
        raise PolymtError(f"{name}:{number}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise PolymtError(f"{name}:{number + 1}: cannot read on, the file is damaged or cut short: {error}") from None


def _check_unended(line: str, name: str, number: int) -> None:
    if number == 1 and "\r" in line.rstrip("\r"):
        raise PolymtError(f"{name}:1: the lines end in CR alone. Save the file with LF or CR LF line ends.")
    if len(line) == MAX_LINE_CHARACTERS:
        raise PolymtError(f"{name}:{number}: the line has over {MAX_LINE_CHARACTERS:,} characters")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, decompressing it if its name says so."""
    with path.open("rb") as file:
        yield fsspec.compression.compr[infer_compression(path.name.lower())](file, mode="rb")


def read_lines(path: Path) -> Iterator[str]:
    with open_bytes(path) as stream:
        yield from decode_lines(stream, str(path))


def read_aligned(paths: list[Path]) -> Iterator[tuple[str, ...]]:
    """The files' lines side by side. Blank lines after the end of the shortest file are no misalignment."""
    readers = [read_lines(path) for path in paths]
    shared = 0
    while None not in (row := tuple([next(reader, None) for reader in readers])):
        shared += 1
        yield row  # type: ignore[misc]
    counts = []
    for first, reader in zip(row, readers, strict=True):
        count = shared + bool(first and first.strip())
        for number, line in enumerate(reader, shared + 2):
            count = number if line.strip() else count
        counts.append(count)
    if max(counts) > shared:
        sizes = ", ".join(f"{path} has {count:,}" for path, count in zip(paths, counts, strict=True))
        raise PolymtError(f"aligned files must have the same number of lines, but {sizes}")
