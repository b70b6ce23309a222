"""CSV, TSV and Excel: finding the header, and the rows below it."""

import csv
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from statistics import median_high
from typing import IO, Any

import regex

from polymt.core.errors import PolymtError, require
from polymt.data.formats.base import (
    HEADER,
    Row,
    TextFile,
    labels_of_keys,
    not_found,
    places_among,
    reason_and_text,
    unusable,
    warn_of_regions,
)
from polymt.data.text.lines import MAX_LINE_CHARACTERS

HEAD_ROWS = 60  # the header may stand below a title
Cells = tuple[int, list[str]]  # the line on which a row starts, and its cells

_LINES_TO_JUDGE_QUOTES = 2000
_LINES_READ_AGAIN = 100  # after a quote that is never closed; more could take quadratic time

_MAX_UNPACKED_BYTES = 2 << 30  # its strings are held in memory


@dataclass(frozen=True)
class TableLayout:
    header_line: int  # 0 without a header
    places: list[int]
    width: int


def _numbered(file: TextFile) -> dict[int, int]:
    return {at: column.key - 1 for at, column in enumerate(file.columns) if isinstance(column.key, int)}


def _filled(rows: Iterable[Cells]) -> list[Cells]:
    return [(line, cells) for line, cells in rows if any(map(str.strip, cells))]


def _keys_below(labels: list[str], rows: list[Cells]) -> set[str]:
    whole = [cells for _, cells in rows if len(cells) == len(labels)]
    return labels_of_keys({label: [cells[at] for cells in whole] for at, label in enumerate(labels)})


def layout_by_header(head: Iterable[Cells], file: TextFile) -> TableLayout | None:
    rows, numbered, rows_of_text = _filled(head), _numbered(file), 0
    for index, (line, cells) in enumerate(rows):
        places = places_among(file, cells, _keys_below(cells, rows[index + 1 :]))
        if None not in places and all(places[at] == place for at, place in numbered.items()):
            found = [place or 0 for place in places]
            for column, place in zip(file.columns, found, strict=True):
                warn_of_regions(file, column, [cells[place]])
            if rows_of_text:
                file.warn_once(f"left out {rows_of_text} filled rows above the header, which is line {line}")
            return TableLayout(line, found, len(cells))
        if sum(bool(cell.strip()) for cell in cells) >= max(len(file.columns), 2):
            rows_of_text += 1
            if len(numbered) == len(file.columns):
                break  # the data has begun, and a later row that names the languages is part of it
    return None


def layout_by_numbers(head: Iterable[Cells], file: TextFile, divided_by: str = "") -> TableLayout:
    rows, numbered = _filled(head), _numbered(file)
    if len(numbered) < len(file.columns):
        index = max(range(len(rows)), key=lambda at: sum(map(bool, rows[at][1])), default=0)
        line, cells = rows[index] if rows else (1, [])
        keys = _keys_below(cells, rows[index + 1 :])
        places = places_among(file, cells, keys)
        raise not_found(file, places if None in places else [None] * len(places), cells, keys, line)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 1
    if width <= max(numbered.values()):
        advice = " and `delimiter`" if divided_by else ""
        raise PolymtError(
            f"{file.name}:1: the rows have {width} columns{divided_by}, and so no column "
            f"{max(numbered.values()) + 1}. Check `columns`{advice}."
        )
    return TableLayout(0, list(numbered.values()), width)


def _lines_counted_for_header(layout: TableLayout, file: TextFile) -> int:
    """`lines: 2-` is how people skip a header, so it must not skip a row as well."""
    if not (layout.header_line and file.line_range):
        return 0
    if len(_numbered(file)) == len(file.columns):
        return layout.header_line
    first, last = file.line_range
    if 1 < first <= layout.header_line + 1 and last:
        file.warn_once(f"`lines` counts the rows below the header, so it leaves out the first {first - 1}")
    return first - 1 if first <= layout.header_line + 1 and not last else 0


def rows_of_table(rows: Iterable[Cells], layout: TableLayout, file: TextFile, divided_by: str = "") -> Iterator[Row]:
    """A row of another width is malformed: a stray delimiter would put text under the wrong language."""
    places, width = layout.places, layout.width
    yield from [HEADER] * _lines_counted_for_header(layout, file)
    for line, cells in rows:
        if line <= layout.header_line:
            continue
        if len(cells) == width or (len(cells) > width and not any(cells[width:])):
            yield [cells[place] for place in places]
        elif any(map(str.strip, cells)):
            problem = f"the row has {len(cells)} columns{divided_by}, and not {width}"
            yield file.malformed(line, problem, reason_and_text(" | ".join(cells))[1])
        else:
            yield [""] * len(places)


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
            advice = (
                f". If its quotes are plain text, set {file.option('format', 'tsv')}" if file.format == "csv" else ""
            )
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
    has_doubled_quotes = any('""' in cell for cell in quoted)
    if '"' in outside:
        return None if has_doubled_quotes else False
    breaks_rows = any(delimiter in cell or "\n" in cell for cell in quoted)
    has_uneven_rows = any(line.count(delimiter) + 1 != width for line in sample if line.strip())
    quotes_all_text = width > 1 and not any(map(str.isalpha, outside)) and len(sample) > 1
    if has_doubled_quotes or (breaks_rows and has_uneven_rows) or quotes_all_text:
        return True
    return None if any("," in cell for cell in quoted) and not breaks_rows else False  # Excel quotes commas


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
        delimiter = max(delimiters, key=lambda delimiter: _usual_width(_head(first, delimiter, file)))
        layout = layout_by_numbers(_head(first, delimiter, file), file, f", divided by {delimiter!r}")
    yield from rows_of_table(_cells(chain(first, lines), delimiter, file), layout, file, f", divided by {delimiter!r}")


def head_of_table(stream: IO[bytes], file: TextFile) -> list[Cells]:
    """Its first filled rows, under the delimiter that gives the most cells. Of a workbook, those of every sheet."""
    if file.format == "xlsx":
        with _workbook(stream, file) as book:
            return _filled(row for sheet in book.worksheets for row in islice(_cells_of_sheet(sheet), HEAD_ROWS))
    first = list(islice(file.lines(stream), _LINES_TO_JUDGE_QUOTES))
    heads = [_filled(_head(first, delimiter, file)) for delimiter in ("\t" if file.format == "tsv" else ",;\t")]
    return max(heads, key=lambda rows: median_high([len(cells) for _, cells in rows] or [0]))


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return ""
    if cell.data_type in ("e", "d", "b"):  # #N/A, a date or a truth value: the file does not hold what was typed
        return unusable("not_text", str(cell.value))
    return unescape(str(cell.value)).encode(errors="replace").decode()


def _cells_of_sheet(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs record them wrongly
    return ((line, [_text(cell) for cell in row]) for line, row in enumerate(sheet.iter_rows(), 1))


def _padded(rows: Iterator[Cells], width: int) -> Iterator[Cells]:
    """A cell cannot slip into another column, so a note beside the table does no harm. Empty rows are no data."""
    return ((line, (cells + [""] * width)[:width]) for line, cells in rows if any(map(str.strip, cells)))


def _rows(book: Any, file: TextFile) -> Iterator[Row]:
    """Every sheet that has the header; or, where none has, the first."""
    sheets = []
    for sheet in book.worksheets:
        head = list(islice(_cells_of_sheet(sheet), HEAD_ROWS))
        head = list(_padded(iter(head), max((len(cells) for _, cells in head), default=0)))
        if head:
            sheets += [(sheet, head, layout_by_header(head, file))]
    chosen = [(sheet, layout) for sheet, _, layout in sheets if layout]
    chosen = chosen or [(sheet, layout_by_numbers(head, file)) for sheet, head, _ in sheets[:1]]
    if left_out := [sheet.title for sheet, *_ in sheets if sheet not in dict(chosen)]:
        file.warn_once(f"left out the sheets whose header does not name the languages: {', '.join(left_out)}")
    return chain.from_iterable(
        rows_of_table(_padded(_cells_of_sheet(s), layout.width), layout, file) for s, layout in chosen
    )


@contextmanager
def _workbook(stream: IO[bytes], file: TextFile) -> Iterator[Any]:
    require("openpyxl", extra="xlsx")
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
    try:
        if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > _MAX_UNPACKED_BYTES:
            raise PolymtError(f"{file.name} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GB. Save it as CSV.")
        yield openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except PolymtError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file
        raise PolymtError(f"{file.name}: cannot be read as an xlsx workbook: {error}") from None


def read_workbook(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    with _workbook(stream, file) as book:
        yield from _rows(book, file)
