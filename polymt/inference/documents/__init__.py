"""Documents in which only the text is translated. Each format is a function in `FORMATS`."""

import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from polymt.core.errors import require
from polymt.data.formats import is_json_lines, suffix_of
from polymt.inference.documents.base import Converter, Job
from polymt.inference.documents.encoding import CHARSET, META_CHARSET, XML_ENCODING, DocumentFile

__all__ = ["FORMATS", "Job", "converter_for", "format_named", "format_of", "translate_document"]


class Format(NamedTuple):
    converter: str
    suffixes: str
    declaration: Any = None  # a pattern that finds the encoding that a file names
    has_keys: bool = False  # by which an earlier translation is brought up to date


FORMATS = {
    "srt": Format("subtitles:convert_srt", "srt"),
    "vtt": Format("subtitles:convert_webvtt", "vtt webvtt"),
    "ass": Format("subtitles:convert_ass", "ass ssa"),
    "markdown": Format("markdown:convert", "md markdown"),
    "html": Format("html:convert", "html htm xhtml", META_CHARSET),
    "docx": Format("docx:convert", "docx"),
    "po": Format("gettext:convert", "po pot", CHARSET, has_keys=True),
    "xliff": Format("xliff:convert", "xlf xliff sdlxliff mqxliff mxliff", XML_ENCODING, has_keys=True),
    "json": Format("strings:convert_json", "json", has_keys=True),
    "yaml": Format("strings:convert_yaml", "yml yaml", has_keys=True),
}


def format_named(name: str) -> str | None:
    """By its name, or by a suffix."""
    return next((key for key, format_ in FORMATS.items() if name in format_.suffixes.split()), None)


def format_of(path: Path) -> str | None:
    found = format_named(suffix_of(path.name))
    return None if found == "json" and is_json_lines(path) else found


def converter_for(format_: str) -> Converter:
    if format_ == "markdown":
        require("mdit_py_plugins", "documents")
    return pkgutil.resolve_name(f"{__name__}.{FORMATS[format_].converter}")


def translate_document(
    content: bytes, format_: str, job: Job, encoding: str = "utf-8", earlier: tuple[str, bytes] | None = None
) -> bytes:
    """`earlier` is the name and content of a translation, which gets only what is new."""
    if format_ == "docx":
        return pkgutil.resolve_name(f"{__name__}.docx:convert")(content, job)
    declaration = FORMATS[format_].declaration
    model = source = DocumentFile.read(content, job.name, encoding, declaration)
    if earlier:
        model = DocumentFile.read(earlier[1], earlier[0], encoding, declaration)
        job = replace(job, earlier=(earlier[0], model.text))
    return model.bytes_of(converter_for(format_)(source.text, job), job.name, format_ in ("html", "xliff"))
