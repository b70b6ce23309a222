"""Files of records with named fields: JSON Lines and Parquet. Translation memories are read as such records too."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import IO, Any

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats.base import (
    Row,
    TextFile,
    Unusable,
    labels_of_keys,
    not_found,
    places_among,
    unusable,
    warn_of_regions,
)

Record = dict[str, Any] | Row  # its fields, or the row that a blank or malformed one gives

_NESTED = "translation"  # where Hugging Face's data sets keep their languages
_NOT_TEXT = regex.compile(r"[\0\ud800-\udfff]")
_PARQUET_ROWS, _SAMPLE_RECORDS, _MOST_LABELS = 1024, 30, 500


def pick_fields(records: Iterable[Record], file: TextFile, keys: Iterable[str] = ()) -> Iterator[Row]:
    """A language that every record lacks is an error. `keys` are the labels of fields that hold no text."""
    taken: list[set[str]] = [set() for _ in file.columns]
    seen: dict[str, None] = {}
    keys, missing = set(keys), unusable("missing_language")

    @lru_cache(maxsize=256)
    def chosen_among(labels: tuple[str, ...]) -> list[str | None]:
        chosen = [None if place is None else labels[place] for place in places_among(file, labels, keys)]
        for labels_taken, label in zip(taken, chosen, strict=True):
            labels_taken.update([] if label is None else [label])
        seen.update(dict.fromkeys(labels if len(seen) < _MOST_LABELS else ()))
        return chosen

    for record in records:
        if isinstance(record, dict):
            yield [missing if label is None else record[label] for label in chosen_among(tuple(record))]
        else:
            yield record
    if seen and not all(taken):
        raise not_found(file, [0 if labels_taken else None for labels_taken in taken], seen, keys)
    for column, labels in zip(file.columns, taken, strict=True):
        warn_of_regions(file, column, labels)


def _as_text(value: Any, encoding: str) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(encoding, "surrogateescape")
    if isinstance(value, str):
        return value if value.isprintable() or not _NOT_TEXT.search(value) else None
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return str(value) if type(value) in (int, float) else None


def _unnested(record: Any) -> Any:
    return record[_NESTED] if isinstance(record, dict) and isinstance(record.get(_NESTED), dict) else record


def _keys_of(head: Iterable[Any], file: TextFile) -> set[str]:
    samples = defaultdict(list)
    for record in head:
        if isinstance(record, dict):
            for label, value in record.items():
                samples[label].append(_as_text(value, file.encoding) or "")
    return labels_of_keys(samples)


def _pick_text(records: Iterator[Any], file: TextFile) -> Iterator[Row]:
    """There is a record for each line, and its fields may hold anything."""
    records = map(_unnested, records)
    head = list(islice(records, _SAMPLE_RECORDS))
    for line, values in enumerate(pick_fields(chain(head, records), file, _keys_of(head, file)), 1):
        sides = [value if isinstance(value, Unusable) else _as_text(value, file.encoding) for value in values]
        texts = [side for side in sides if side is not None]
        yield texts if texts == sides else file.malformed(line, "a field holds something other than text", repr(values))


def read_json_lines(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    def parsed(number: int, line: str) -> Record:
        if not line.strip():
            return [""] * len(file.columns)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            record = getattr(error, "msg", "nested too deeply")
            return file.malformed(number, f"not JSON Lines, which has one whole object on each line ({record})", line)
        return record if isinstance(record, dict) else file.malformed(number, "each line must be one JSON object", line)

    return _pick_text((parsed(number, line) for number, line in enumerate(file.lines(stream), 1)), file)


def read_parquet(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        if _NESTED in names and pyarrow.types.is_struct(table.schema_arrow.field(_NESTED).type):
            wanted = [_NESTED]
        else:
            first = next(table.iter_batches(_SAMPLE_RECORDS, use_threads=False), None)
            keys = _keys_of(first.to_pylist() if first else [], file)
            if None in (places := places_among(file, names, keys)):
                raise not_found(file, places, names, keys)
            wanted = [names[place] for place in places]
        batches = table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False)
        yield from _pick_text((record for batch in batches for record in batch.to_pylist()), file)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise PolymtError(f"{file.name}: cannot be read as Parquet: {str(error).splitlines()[0]}") from None
