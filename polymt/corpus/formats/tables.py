"""Tables, whatever they are saved in: finding the header, and the rows below it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from polymt.corpus.formats.file import HEADER, Row, TextFile, reason_and_text
from polymt.corpus.formats.labels import labels_of_keys, not_found, places_among, warn_of_regions
from polymt.errors import PolymtError

HEAD_ROWS = 60  # the header may stand below a title
Cells = tuple[int, list[str]]  # the line on which a row starts, and its cells


@dataclass(frozen=True)
class Layout:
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


def layout_by_header(head: Iterable[Cells], file: TextFile) -> Layout | None:
    rows, numbered, rows_of_text = _filled(head), _numbered(file), 0
    for index, (line, cells) in enumerate(rows):
        places = places_among(file, cells, _keys_below(cells, rows[index + 1 :]))
        if None not in places and all(places[at] == place for at, place in numbered.items()):
            found = [place or 0 for place in places]
            for column, place in zip(file.columns, found, strict=True):
                warn_of_regions(file, column, [cells[place]])
            if rows_of_text:
                file.warn_once(f"left out {rows_of_text} filled rows above the header, which is line {line}")
            return Layout(line, found, len(cells))
        if sum(bool(cell.strip()) for cell in cells) >= max(len(file.columns), 2):
            rows_of_text += 1
            if len(numbered) == len(file.columns):
                break  # the data has begun, and a later row that names the languages is part of it
    return None


def layout_by_numbers(head: Iterable[Cells], file: TextFile, divided_by: str = "") -> Layout:
    rows, numbered = _filled(head), _numbered(file)
    if len(numbered) < len(file.columns):
        index = max(range(len(rows)), key=lambda at: sum(map(bool, rows[at][1])), default=0)
        line, cells = rows[index] if rows else (1, [])
        keys = _keys_below(cells, rows[index + 1 :])
        places = places_among(file, cells, keys)
        raise not_found(file, places if None in places else [None] * len(places), cells, keys, line)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 1
    if width <= max(numbered.values()):
        advice = " and `delimiter`" * bool(divided_by)
        raise PolymtError(
            f"{file.name}:1: the rows have {width} columns{divided_by}, and so no column "
            f"{max(numbered.values()) + 1}. Check `columns`{advice}."
        )
    return Layout(0, list(numbered.values()), width)


def _lines_counted_for_header(layout: Layout, file: TextFile) -> int:
    """`lines: 2-` is how people skip a header, so it must not skip a row as well."""
    if not (layout.header_line and file.line_range):
        return 0
    if len(_numbered(file)) == len(file.columns):
        return layout.header_line
    first, last = file.line_range
    if 1 < first <= layout.header_line + 1 and last:
        file.warn_once(f"`lines` counts the rows below the header, so it leaves out the first {first - 1}")
    return first - 1 if first <= layout.header_line + 1 and not last else 0


def rows_of_table(rows: Iterable[Cells], layout: Layout, file: TextFile, divided_by: str = "") -> Iterator[Row]:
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
