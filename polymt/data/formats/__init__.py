"""Readers that turn one file, of any format, into rows of text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import regex

from polymt.core.config.recipe import Column
from polymt.core.errors import PolymtError
from polymt.data.formats import base, gettext, keyed, records, tables, xml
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
_BY_SUFFIX |= {"json": "json", "yaml": "yaml", "yml": "yaml", "ass": "ass", "ssa": "ass", "docx": "docx"}
_BY_SUFFIX |= {"ndjson": "jsonl", "sgm": "seg", "sgml": "seg", "xlsm": "xlsx", "pot": "po"}
_BY_SUFFIX |= dict.fromkeys(["xlf", "sdlxliff", "mqxliff", "mxliff"], "xliff")
_UNSUPPORTED = (
    "7z adoc arrow asciidoc css dfxp dita doc docm dotx epub feather ftl htm html idml ini ipynb js json5 jsonc jsx "
    "lrc mdx mo numbers odp ods odt org pdf php pkl plist pod ppt pptx properties py qm qmd rar resw resx rmd rst rtf "
    "sbv sdltm smi srt strings stringsdict sub svelte svg tbx tex texi textile toml tsx ttml typ vtt vue wiki "
    "xcstrings xls xlsb"
)
_OPENS_RECORDS = regex.compile(rb"(?:\xef\xbb\xbf)?\s*\{[^\n]*\}[ \t\r]*\n\s*\{")
_XML_ROOT = regex.compile(rb"<(tmx|xliff|dataset)[\s>]")
_BY_XML_ROOT = {b"tmx": "tmx", b"xliff": "xliff", b"dataset": "wmt"}


def suffix_of(name: str) -> str:
    """In lower case, and before any for compression."""
    endings = Path(name.rpartition("::")[2].partition("?")[0]).name.lower().split(".")[1:]
    return next((ending for ending in reversed(endings) if ending not in ("gz", "xz", "bz2", "zst")), "")


def _beginning(path: Path, size: int) -> bytes:
    with suppress(*DAMAGE), open_bytes(path) as stream:  # the reader will name the damage
        return stream.read(size).replace(b"\0", b"")
    return b""


def is_json_lines(path: Path) -> bool:
    """Both are called .json. This kind has a second object after its first line."""
    return _OPENS_RECORDS.match(_beginning(path, 1 << 20)) is not None


def opens_with_brace(path: Path) -> bool:
    """By its bytes, since its encoding is not known yet."""
    return _beginning(path, 100).lstrip(b"\xef\xbb\xbf\xff\xfe").startswith(b"{")


def is_unsupported(suffix: str) -> bool:
    return suffix in _UNSUPPORTED.split()


def format_of(name: str, path: Path) -> str | None:
    """From the file's name, and for .json and .xml from how it begins. None if they do not tell."""
    suffix = suffix_of(name)
    if is_unsupported(suffix):
        known = (
            "text, TSV, CSV, xlsx, JSON Lines, Parquet, TMX, XLIFF, PO, JSON, YAML, ASS, docx, and WMT's and IWSLT's"
        )
        raise PolymtError(f"{name}: unsupported format .{suffix}. Save it as one that polymt reads: {known}.")
    if suffix == "json" and (is_json_lines(path) or _beginning(path, 100).lstrip().startswith(b"[")):
        return "jsonl"
    if suffix != "xml":
        return _BY_SUFFIX.get(suffix)
    root = _XML_ROOT.search(_beginning(path, 1 << 14))
    return _BY_XML_ROOT[root[1]] if root else "seg"


def rows_of_stream(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    if file.format in OF_SEVERAL:
        return OF_SEVERAL[file.format](stream, file)
    if file.format in keyed.READERS:
        if len(file.columns) == 1:
            return zip(keyed.READERS[file.format](stream, file).values())
        if file.format == "json":  # it may have just one record
            return records.read_json_lines(stream, file)
        raise PolymtError(f"{file.name} holds one language. Give a file for each.")
    if len(file.columns) == 1:
        return zip(_OF_ONE_LANGUAGE[file.format](stream, file))
    next(_OF_ONE_LANGUAGE[file.format](stream, file), None)  # it may be in no format that polymt reads
    advice = "Give a file for each language" if file.format else "If it holds several, set `format`, as in tsv"
    raise PolymtError(f"{file.name} is read as one language's text. {advice}.")


def _rows(file: TextFile) -> Iterator[Row]:
    with open_bytes(file.path) as stream:
        yield from rows_of_stream(stream, file)


def _texts_by_key(file: TextFile) -> keyed.Texts:
    with open_bytes(file.path) as stream:
        return keyed.READERS[file.format](stream, file)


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
    if all(file.format in keyed.READERS for file in files):
        return keyed.paired_by_key(files, list(map(_texts_by_key, files)))
    sides = [(text for (text,) in _rows(file)) for file in files]
    rows = side_by_side([file.name for file in files], sides, files[0].part.first_line)
    return (HEADER if HEADER[0] in row else row for row in rows)
