"""The dialogue of Advanced SubStation Alpha subtitles, and of the older .ssa."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from polymt.core.errors import PolymtError

_LINE = regex.compile(r"^[ \t]*+(?:\[(?<section>[^\]\n]*)\]|(?<kind>Format|Dialogue) *:(?<rest>.*))", regex.M | regex.I)
_USUAL_FIELDS = ["layer", "start", "end", "style", "name", "marginl", "marginr", "marginv", "effect", "text"]
_TIME = regex.compile(r"\s*(\d{1,4}):(\d{1,2}):(\d{1,2}(?:\.\d{1,3})?)\s*")
_DRAWING = regex.compile(r"\\p0*[1-9]")
OVERRIDE = r"\{[^{}]*+\}"


class Dialogue(NamedTuple):
    start: int  # of its text, in the file
    stop: int
    begins: float  # in seconds
    ends: float
    voice: tuple[str, ...]  # its layer, style and speaker


def dialogues(document: str, name: str) -> Iterator[Dialogue]:
    """Without drawings, which are written as text too."""
    fields, section, has_events = _USUAL_FIELDS, "", False
    for line in _LINE.finditer(document):
        section = section if line["kind"] else line["section"].lower()
        has_events |= section == "events"
        if section != "events" or not line["kind"]:
            continue
        if line["kind"].lower() == "format":
            fields = [field.strip().lower() for field in line["rest"].split(",")]
            continue
        values = dict(zip(fields, line["rest"].split(",", len(fields) - 1), strict=False))
        times = [_TIME.fullmatch(values.get(field, "")) for field in ("start", "end")]
        if fields[-1] != "text" or "text" not in values or not all(times):
            number = document.count("\n", 0, line.start()) + 1
            raise PolymtError(f"{name}:{number}: this dialogue does not have the fields {', '.join(fields)}")
        if not _DRAWING.search(values["text"]):
            begins, ends = (3600 * int(time[1]) + 60 * int(time[2]) + float(time[3]) for time in times)
            voice = tuple(values.get(field, "").strip() for field in ("layer", "style", "name"))
            yield Dialogue(line.end() - len(values["text"]), line.end(), begins, ends, voice)
    if document.strip() and not has_events:
        raise PolymtError(f"{name}:1: these are no ASS subtitles: they have no [Events]")
