"""The tables of recordings and pictures that the benchmarks read."""

import csv
import zlib
from pathlib import Path

SPLITS = ("train", "valid", "test")


def split_of(text: str, parts: int) -> str:
    """By a hash, so that equal texts stay together. Validation and the test each get one of the parts."""
    return {0: "valid", 1: "test"}.get(zlib.crc32(text.encode()) % parts, "train")


def write_table(path: Path, header: list[str], rows: list[list[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    print(f"{path.name}: {len(rows):,} rows")
