"""CSV; and TSV, whose quotes are text unless they are as a spreadsheet or pandas writes them."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

import regex

from polymt.corpus.formats.file import Row, TextFile
from polymt.corpus.formats.tables import HEAD_ROWS, Cells, layout_by_header, layout_by_numbers, rows_of_table
from polymt.errors import PolymtError
from polymt.text.lines import MAX_LINE_CHARACTERS

_LINES_TO_JUDGE_QUOTES = 2000
_LINES_READ_AGAIN = 100  # after a quote that is never closed; more could take quadratic time


def _csv_cells(lines: Iterator[str], first: int, delimiter: str, file: TextFile) -> Iterator[Cells]:
    """A row that cannot be parsed comes as one marked cell."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    again, used = deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            used.append(line)
            yield f"{line}\n"

    number, reader = first, csv.reader(feed(), delimiter=delimiter, strict=True)
    while True:
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            advice = f". If its quotes are plain text, set {file.option('format', 'tsv')}" * (file.format == "csv")
            if len(used) <= _LINES_READ_AGAIN:
                again.extendleft(reversed(used[1:]))
                del used[1:]
            for offset, line in enumerate(used):
                yield number + offset, [file.malformed(number, f"not valid CSV: {error}{advice}", line)[0]]
            reader = csv.reader(feed(), delimiter=delimiter, strict=True)
        number += len(used)
        used.clear()


def _is_quoted(sample: list[str], delimiter: str, width: int) -> bool | None:
    """Whether TSV lines are quoted as CSV is. None if some cells look so, and that proves nothing."""
    edge = regex.escape(delimiter, special_only=False)
    cell = regex.compile(rf'(?<=\A|\n|{edge})"((?:[^"]++|"")*+)"(?=\Z|\n|{edge})')
    quoted, outside = cell.findall(text := "\n".join(sample)), cell.sub("", text)
    if len(sample) == _LINES_TO_JUDGE_QUOTES:
        outside = regex.sub(rf'(?<=\n|{edge})"(?:[^"]++|"")*+\Z', "", outside)  # the sample may end within a cell
    has_doubled_quotes = any('""' in each for each in quoted)
    if '"' in outside:
        return None if has_doubled_quotes else False
    breaks_rows = any(delimiter in each or "\n" in each for each in quoted)
    has_uneven_rows = any(line.count(delimiter) + 1 != width for line in sample if line.strip())
    quotes_all_text = width > 1 and not any(map(str.isalpha, outside)) and len(sample) > 1
    if has_doubled_quotes or (breaks_rows and has_uneven_rows) or quotes_all_text:
        return True
    return None if any("," in each for each in quoted) and not breaks_rows else False  # Excel quotes commas


def _tsv_cells(lines: Iterator[str], delimiter: str, file: TextFile, warns: bool) -> Iterator[Cells]:
    width = 0
    for number, line in enumerate(lines, 1):
        if '"' in line:
            break
        yield number, line.split(delimiter)
        width = line.count(delimiter) + 1 if line.strip() else width
    else:
        return
    sample = [line, *islice(lines, _LINES_TO_JUDGE_QUOTES - 1)]
    is_quoted, rest = _is_quoted(sample, delimiter, width or line.count(delimiter) + 1), chain(sample, lines)
    if is_quoted is None and warns:
        advice = f"If they only enclose cells, set {file.option('format', 'csv')}"
        file.warn_once(f"from line {number} on, some cells stand in quotes, which are kept as text. {advice}.")
    if is_quoted:
        yield from _csv_cells(rest, number, delimiter, file)
    else:
        yield from enumerate((line.split(delimiter) for line in rest), number)


def _cells(lines: Iterable[str], delimiter: str, file: TextFile, warns: bool = True) -> Iterator[Cells]:
    if file.format == "tsv":
        return _tsv_cells(iter(lines), delimiter, file, warns)
    return _csv_cells(iter(lines), 1, delimiter, file)


def _head(lines: list[str], delimiter: str, file: TextFile) -> list[Cells]:
    rows: list[Cells] = []
    with suppress(PolymtError):  # the lines may end within a quoted cell, and the delimiter may be the wrong one
        rows.extend(islice(_cells(lines, delimiter, file, warns=False), HEAD_ROWS))
    return rows


def _usual_width(rows: list[Cells]) -> int:
    """Of nearly all the rows. Under the wrong delimiter, that is 1."""
    widths = sorted(len(cells) for _, cells in rows if any(cells))
    return widths[len(widths) // 10] if widths else 0


def read_delimited(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    lines = file.lines(stream)
    if not (first := list(islice(lines, _LINES_TO_JUDGE_QUOTES))):
        return
    # Spreadsheets save CSV with semicolons in much of Europe. Only the right delimiter reveals the header.
    delimiters = file.delimiter or ("\t" if file.format == "tsv" else ",;\t")
    for delimiter in delimiters:
        if layout := layout_by_header(_head(first, delimiter, file), file):
            break
    else:
        delimiter = max(delimiters, key=lambda each: _usual_width(_head(first, each, file)))
        layout = layout_by_numbers(_head(first, delimiter, file), file, f", divided by {delimiter!r}")
    yield from rows_of_table(_cells(chain(first, lines), delimiter, file), layout, file, f", divided by {delimiter!r}")
