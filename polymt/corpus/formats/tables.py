"""TSV, in which quotes are text, and CSV."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from polymt.corpus.formats.file import Row, TextFile
from polymt.errors import PolymtError
from polymt.text.lines import MAX_LINE_CHARACTERS, decode_lines

_HEAD_LINES = 30  # the header may stand below a title


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int  # 0 without a header
    places: list[int]
    width: int


def _cells(lines: Iterable[str], delimiter: str, file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    if file.format == "tsv":
        yield from enumerate((line.split(delimiter) for line in lines), 1)
        return
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader, number = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, strict=True), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise PolymtError(
            f"{file.name}:{number}: not valid CSV: {error}. If its quotes are plain text, set `format: tsv`."
        ) from None


def _filled_rows(head: list[str], delimiter: str, file: TextFile) -> list[tuple[int, list[str]]]:
    rows = []
    with suppress(PolymtError):  # the head may end within a quoted cell, and the delimiter may be the wrong one
        for number, cells in _cells(head, delimiter, file):
            rows += [(number, cells)] * any(map(str.strip, cells))
    return rows


def _layout(head: list[str], file: TextFile) -> _Layout:
    # Spreadsheets save CSV with semicolons in much of Europe. Only the right delimiter reveals the header.
    delimiters = file.delimiter or ("\t" if file.format == "tsv" else ",;\t")
    numbered = {at: column.key - 1 for at, column in enumerate(file.columns) if isinstance(column.key, int)}
    for delimiter in delimiters:
        for number, cells in _filled_rows(head, delimiter, file):
            places = file.places(cells)
            if None not in places and all(places[at] == place for at, place in numbered.items()):
                return _Layout(delimiter, number, [place or 0 for place in places], len(cells))
    rows = _filled_rows(head, delimiters[0], file)
    if len(numbered) < len(file.columns):
        number, cells = max(rows, key=lambda row: len(row[1]), default=(1, []))
        raise file.not_found([None] * len(file.columns), cells, number)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 1
    if width <= max(numbered.values()):
        raise PolymtError(
            f"{file.name}:1: the rows have {width} columns, divided by {delimiters[0]!r}, and so no column "
            f"{max(numbered.values()) + 1}. Check `columns`, or set `delimiter`."
        )
    return _Layout(delimiters[0], 0, list(numbered.values()), width)


def read_table(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    """A row of another width is malformed: a stray delimiter would put text under the wrong language."""
    lines = decode_lines(stream, file.name, file.encoding)
    head = list(islice(lines, _HEAD_LINES))
    if not head:
        return
    layout = _layout(head, file)
    places, width = layout.places, layout.width
    for number, cells in _cells(chain(head, lines), layout.delimiter, file):
        if number <= layout.header_line:
            continue
        if len(cells) == width or (len(cells) > width and not any(cells[width:])):
            yield [cells[place] for place in places]
        elif any(map(str.strip, cells)):
            problem = f"the row has {len(cells)} columns, divided by {layout.delimiter!r}, and not {width}"
            yield file.malformed(number, problem, layout.delimiter.join(cells))
        else:
            yield [""] * len(places)
