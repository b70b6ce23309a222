"""Files of records with named fields: JSON Lines and Parquet."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any

import regex

from polymt.corpus.formats.file import Row, TextFile
from polymt.errors import PolymtError
from polymt.text.lines import decode_lines

NESTED = "translation"  # where Hugging Face's data sets keep their languages
_NOT_TEXT = regex.compile(r"[\0\ud800-\udfff]")
_PARQUET_ROWS = 1024


def pick_fields(records: Iterable[tuple[int, dict[str, Any] | Row]], file: TextFile) -> Iterator[Row]:
    """A record that lacks a language has an empty side. A language that every record lacks is an error."""
    found: list[int | None] = [None] * len(file.columns)
    labels: dict[str, None] = {}

    @lru_cache(maxsize=256)
    def keys_among(keys: tuple[str, ...]) -> list[str | None]:
        nonlocal found
        places = file.places(keys)
        found = [old if new is None else new for old, new in zip(found, places, strict=True)]
        labels.update(dict.fromkeys(keys if len(labels) < 20 else ()))
        return [None if place is None else keys[place] for place in places]

    for number, record in records:
        if not isinstance(record, dict):
            yield record  # blank or malformed
            continue
        if isinstance(record.get(NESTED), dict):
            record = record[NESTED]
        values = [record[key] if key is not None else None for key in keys_among(tuple(record))]
        sides = ["" if value is None else str(value) if type(value) in (int, float) else value for value in values]
        if all(isinstance(side, str) and (side.isprintable() or not _NOT_TEXT.search(side)) for side in sides):
            yield sides
        else:
            yield file.malformed(number, "a field holds something other than text", repr(values))
    if labels and None in found:
        raise file.not_found(found, labels)


def read_json_lines(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    def parsed(number: int, line: str) -> dict[str, Any] | Row:
        if not line.strip():
            return [""] * len(file.columns)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            record = getattr(error, "msg", "nested too deeply")
            return file.malformed(number, f"not JSON Lines, which has one whole object on each line ({record})", line)
        return record if isinstance(record, dict) else file.malformed(number, "each line must be one JSON object", line)

    lines = enumerate(decode_lines(stream, file.name, file.encoding), 1)
    return pick_fields(((number, parsed(number, line)) for number, line in lines), file)


def read_parquet(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        if NESTED in names and pyarrow.types.is_struct(table.schema_arrow.field(NESTED).type):
            wanted = [NESTED]
        elif None in (places := file.places(names)):
            raise file.not_found(places, names)
        else:
            wanted = [names[place] for place in places]
        batches = table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False)
        yield from pick_fields(enumerate((record for batch in batches for record in batch.to_pylist()), 1), file)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise PolymtError(f"{file.name}: cannot be read as Parquet: {str(error).splitlines()[0]}") from None
