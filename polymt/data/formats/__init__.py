"""Readers that turn one file, of any format, into rows of text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import regex

from polymt.core.config.recipe import Column
from polymt.core.errors import PolymtError
from polymt.data.formats import base, gettext, records, tables, xml
from polymt.data.formats.base import HEADER, LabelsLacking, Row, TextFile
from polymt.data.text.lines import DAMAGE, open_bytes, side_by_side

_OF_ONE_LANGUAGE: dict[str | None, Callable[[IO[bytes], TextFile], Iterator[str]]] = {
    None: base.read_text,
    "text": base.read_text,
    "seg": base.read_segments,
    "iwslt": base.read_iwslt,
}
OF_SEVERAL: dict[str | None, Callable[[IO[bytes], TextFile], Iterator[Row]]] = {
    "tsv": tables.read_delimited,
    "csv": tables.read_delimited,
    "xlsx": tables.read_workbook,
    "jsonl": records.read_json_lines,
    "parquet": records.read_parquet,
    "tmx": xml.read_tmx,
    "xliff": xml.read_xliff,
    "wmt": xml.read_wmt,
    "po": gettext.read_catalog,
}
_BY_SUFFIX = {name: name for name in ("tsv", "csv", "xlsx", "jsonl", "parquet", "tmx", "xliff", "po")}
_BY_SUFFIX |= {"json": "jsonl", "ndjson": "jsonl", "sgm": "seg", "sgml": "seg", "xlsm": "xlsx", "pot": "po"}
_BY_SUFFIX |= dict.fromkeys(["xlf", "sdlxliff", "mqxliff", "mxliff"], "xliff")
_UNSUPPORTED = "7z arrow doc docx epub feather htm html numbers ods odt pdf pkl pptx rar rtf sdltm srt tbx vtt xls xlsb"
_XML_ROOT = regex.compile(rb"<(tmx|xliff|dataset)[\s>]")
_BY_XML_ROOT = {b"tmx": "tmx", b"xliff": "xliff", b"dataset": "wmt"}


def format_of(name: str, path: Path) -> str | None:
    """From the file's name, and for .xml from its root element. None if they do not tell."""
    endings = Path(name.rpartition("::")[2].partition("?")[0]).name.lower().split(".")[1:]
    suffix = next((ending for ending in reversed(endings) if ending not in ("gz", "xz", "bz2", "zst")), "")
    if suffix in _UNSUPPORTED.split():
        known = "text, TSV, CSV, xlsx, JSON Lines, Parquet, TMX, XLIFF, PO, and WMT's and IWSLT's files"
        raise PolymtError(f"{name}: unsupported format .{suffix}. Save it as one that polymt reads: {known}.")
    if suffix != "xml":
        return _BY_SUFFIX.get(suffix)
    with suppress(*DAMAGE), open_bytes(path) as stream:  # the reader will name the damage
        if root := _XML_ROOT.search(stream.read(1 << 14).replace(b"\0", b"")):
            return _BY_XML_ROOT[root[1]]
    return "seg"


def rows_of_stream(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    if file.format in OF_SEVERAL:
        return OF_SEVERAL[file.format](stream, file)
    if len(file.columns) == 1:
        return zip(_OF_ONE_LANGUAGE[file.format](stream, file))
    next(_OF_ONE_LANGUAGE[file.format](stream, file), None)  # it may be in no format that polymt reads
    advice = "Give a file for each language" if file.format else "If it holds several, set `format`, as in tsv"
    raise PolymtError(f"{file.name} is read as one language's text. {advice}.")


def _rows(file: TextFile) -> Iterator[Row]:
    with open_bytes(file.path) as stream:
        yield from rows_of_stream(stream, file)


def labels_in(path: Path, format_: str | None, encoding: str) -> Sequence[str]:
    """Asked for a language that no file has, a reader tells which labels there are."""
    try:
        for _ in read_rows([TextFile(path, str(path), format_, [Column("qtz", "qtz", "", "\0")] * 2, encoding)]):
            pass
    except LabelsLacking as lacking:
        return lacking.labels
    return []


def read_rows(files: list[TextFile]) -> Iterator[Row]:
    """The rows of one file that holds every language, or of aligned files that hold one each."""
    if len(files) == 1:
        return _rows(files[0])
    sides = [(text for (text,) in _rows(file)) for file in files]
    rows = side_by_side([file.name for file in files], sides, files[0].part.first_line)
    return (HEADER if HEADER[0] in row else row for row in rows)
