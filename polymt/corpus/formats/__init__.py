"""Readers that turn one file, of any format, into rows of text."""

from collections.abc import Callable, Iterator
from typing import IO

from polymt.corpus.formats import markup, records, tables
from polymt.corpus.formats.file import Row, TextFile
from polymt.errors import PolymtError
from polymt.text.lines import decode_lines, open_bytes, side_by_side

_OF_ONE_LANGUAGE: dict[str, Callable[[IO[bytes], TextFile], Iterator[str]]] = {
    "text": lambda stream, file: decode_lines(stream, file.name, file.encoding),
    "seg": markup.read_segments,
    "iwslt": markup.read_iwslt,
}
_OF_SEVERAL: dict[str, Callable[[IO[bytes], TextFile], Iterator[Row]]] = {
    "tsv": tables.read_table,
    "csv": tables.read_table,
    "jsonl": records.read_json_lines,
    "parquet": records.read_parquet,
    "tmx": markup.read_tmx,
}


def rows_of_stream(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    if file.format in _OF_SEVERAL:
        return _OF_SEVERAL[file.format](stream, file)
    if len(file.columns) > 1:
        raise PolymtError(f"{file.name} is read as one language's text. If it holds several, set `format`, as in tsv.")
    return zip(_OF_ONE_LANGUAGE[file.format](stream, file))


def _rows(file: TextFile) -> Iterator[Row]:
    with open_bytes(file.path) as stream:
        yield from rows_of_stream(stream, file)


def read_rows(files: list[TextFile]) -> Iterator[Row]:
    """The rows of one file that holds every language, or of aligned files that hold one each."""
    if len(files) == 1:
        return _rows(files[0])
    return side_by_side([file.name for file in files], [(text for (text,) in _rows(file)) for file in files])
