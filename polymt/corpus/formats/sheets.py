"""Excel's workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from polymt.corpus.formats.file import Row, TextFile, unusable
from polymt.corpus.formats.tables import HEAD_ROWS, Cells, layout_by_header, layout_by_numbers, rows_of_table
from polymt.errors import PolymtError, require

_MAX_UNPACKED_BYTES = 2 << 30  # its strings are held in memory


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return ""
    if cell.data_type in ("e", "d", "b"):  # #N/A, a date or a truth value: the file does not hold what was typed
        return unusable("not_text", str(cell.value))
    return unescape(str(cell.value)).encode(errors="replace").decode()


def _cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs record them wrongly
    return ((line, [_text(cell) for cell in row]) for line, row in enumerate(sheet.iter_rows(), 1))


def _padded(rows: Iterator[Cells], width: int) -> Iterator[Cells]:
    """A cell cannot slip into another column, so a note beside the table does no harm. Empty rows are no data."""
    return ((line, (cells + [""] * width)[:width]) for line, cells in rows if any(map(str.strip, cells)))


def _rows(book: Any, file: TextFile) -> Iterator[Row]:
    """Every sheet that has the header; or, where none has, the first."""
    sheets = []
    for sheet in book.worksheets:
        head = list(islice(_cells(sheet), HEAD_ROWS))
        head = list(_padded(iter(head), max((len(cells) for _, cells in head), default=0)))
        sheets += [(sheet, head, layout_by_header(head, file))] * bool(head)
    chosen = [(sheet, layout) for sheet, _, layout in sheets if layout]
    chosen = chosen or [(sheet, layout_by_numbers(head, file)) for sheet, head, _ in sheets[:1]]
    if left_out := [sheet.title for sheet, *_ in sheets if sheet not in dict(chosen)]:
        file.warn_once(f"left out the sheets whose header does not name the languages: {', '.join(left_out)}")
    return chain.from_iterable(rows_of_table(_padded(_cells(s), own.width), own, file) for s, own in chosen)


def read_workbook(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    require("openpyxl", extra="xlsx")
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
    try:
        if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > _MAX_UNPACKED_BYTES:
            raise PolymtError(f"{file.name} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GB. Save it as CSV.")
        yield from _rows(openpyxl.load_workbook(stream, read_only=True, data_only=True), file)
    except PolymtError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file
        raise PolymtError(f"{file.name}: cannot be read as an xlsx workbook: {error}") from None
