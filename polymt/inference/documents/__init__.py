"""Documents in which only the text is translated. Each format is a function in `FORMATS`."""

import pkgutil
from pathlib import Path

from polymt.core.errors import require
from polymt.inference.documents.base import Converter, Job

__all__ = ["FORMATS", "Job", "converter_for", "format_of"]

FORMATS = {
    "srt": "subtitles:convert_srt",
    "vtt": "subtitles:convert_webvtt",
    "markdown": "markdown:convert",
    "html": "html:convert",
    "po": "gettext:convert",
    "xliff": "xliff:convert",
}
_BY_SUFFIX = {"srt": "srt", "vtt": "vtt", "md": "markdown", "markdown": "markdown", "po": "po", "pot": "po"}
_BY_SUFFIX |= dict.fromkeys(["html", "htm", "xhtml"], "html") | dict.fromkeys(["xlf", "xliff"], "xliff")
_LIBRARIES = {"markdown": "mdit_py_plugins", "po": "polib", "xliff": "lxml"}


def format_of(path: Path) -> str | None:
    return _BY_SUFFIX.get(path.suffix.lower().removeprefix("."))


def converter_for(format_: str) -> Converter:
    if format_ in _LIBRARIES:
        require(_LIBRARIES[format_], "documents")
    return pkgutil.resolve_name(f"{__name__}.{FORMATS[format_]}")
