"""SRT and WebVTT. Libraries for them rewrite numbers, times or settings, so the cues' text is changed in place."""

import html
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import regex

from polymt.core.errors import PolymtError
from polymt.data.text.words import has_letters
from polymt.inference.documents.base import Job, Span, with_spans_translated
from polymt.inference.markup.segments import Markup, Segment, paired, parse_markup, text_of, written

_TIME = r"((?:\d{1,4}:)?\d{1,2}:\d{1,2})(?:[.,]\d{1,3})?"
_TIMING = regex.compile(rf"[ \t]*{_TIME}[ \t]*-->[ \t]*{_TIME}(?:[ \t].*)?")
_LINE = regex.compile(r"^.*$", regex.MULTILINE)
_NO_CUE = regex.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
_NEW_SPEAKER = regex.compile(r"(?:<[^<>]*>|\{[^{}]*\})*(?:[-–—]|>>|&gt;&gt;) *|<v[ .][^<>]*>")
_ENDS = regex.compile(r"""(?:[\p{Sentence_Terminal}…][\s"'”’»)]*|[\])♪♫])\s*$""")
_TRAILS_OFF = regex.compile(r"(?:\.\.\.|…)\s*$")
_LONGEST_PAUSE, _MOST_LINES = 3, 12  # of one sentence, in seconds and in lines
_HARMLESS = str.maketrans("<>{}", "‹›()")  # SRT has no way to escape them


class _Line(NamedTuple):
    start: int  # after any mark of a new speaker
    stop: int
    pause: int  # before it, in seconds
    is_new_speaker: bool


def _seconds(timing: regex.Match[str]) -> list[int]:
    """When the cue begins and ends."""
    times = timing.groups()
    return [sum(int(part) * 60**power for power, part in enumerate(reversed(time.split(":")))) for time in times]


def _lines_of_cues(document: str, job: Job, is_srt: bool) -> Iterator[_Line]:
    lines = list(_LINE.finditer(document))
    timings = [_TIMING.fullmatch(line[0]) for line in lines]
    if document.strip() and not any(timings) and (is_srt or not _NO_CUE.match(document)):
        raise PolymtError(f"{job.name}:1: these are no subtitles: no line has two times with --> between them")
    in_cue = in_note = False
    pause = end = 0
    for at, (line, timing) in enumerate(zip(lines, timings, strict=True)):
        if timing:
            start, stop = _seconds(timing)
            in_cue, pause, end = True, start - end, stop
        elif not line[0].strip():
            in_cue, in_note = in_cue and is_srt, False  # players show an SRT cue's text after a blank line, too
        elif not in_cue and not is_srt and (in_note or _NO_CUE.match(line[0])):
            in_note = True
        elif regex.match(r"\s*\d[\d:.,]*\s*--?>", line[0]):
            raise PolymtError(
                f"{job.name}:{at + 1}: these times are not valid. Write them as 00:01:02,500 --> 00:01:04,000"
            )
        elif in_cue and not (line[0].strip().isdigit() and any(timings[at + 1 : at + 2])):
            speaker = _NEW_SPEAKER.match(line[0])
            yield _Line(line.start() + (speaker.end() if speaker else 0), line.end(), pause, bool(speaker))
            pause = 0


def _goes_on(text: str, following: str, line: _Line) -> bool:
    if line.is_new_speaker or line.pause > _LONGEST_PAUSE or not has_letters(text) or not has_letters(following):
        return False
    if _TRAILS_OFF.search(text[-20:]):
        return following.lstrip(".… ")[0].islower()
    return not _ENDS.search(text[-20:]) and following.lstrip()[0] not in "[(♪♫"


def _convert(
    document: str, job: Job, is_srt: bool, unescape: Callable[[str], str], escape: Callable[[str], str]
) -> str:
    """A sentence is one span. What lies between its lines, such as the next cue's times, is a cut within it."""
    spans: list[Span] = []
    last_text, lines = "", 0
    for line in _lines_of_cues(document, job, is_srt):
        parts = [
            unescape(part) if isinstance(part, str) else _as_text(part, unescape)
            for part in parse_markup(document[line.start : line.stop])
        ]
        if spans and lines < _MOST_LINES and _goes_on(last_text, text_of(parts), line):
            cut = Markup(document[spans[-1].stop : line.start], "cut")
            spans[-1] = spans[-1]._replace(stop=line.stop, segment=[*spans[-1].segment, cut, *parts])
            lines += 1
        else:
            spans.append(Span(line.start, line.stop, parts, partial(written, escape=escape)))
            lines = 1
        last_text = text_of(parts)
    return with_spans_translated(document, [span._replace(segment=_paired_anew(span.segment)) for span in spans], job)


def _as_text(markup: Markup, unescape: Callable[[str], str]) -> str | Markup:
    """In WebVTT, &amp; is text."""
    return unescape(markup.text) if markup.text.startswith("&") else markup


def _paired_anew(segment: Segment) -> Segment:
    """A tag may have its other half on another line."""
    return paired(
        replace(part, role="close" if part.text.startswith("</") else "open")
        if isinstance(part, Markup) and part.name
        else part
        for part in segment
    )


def convert_srt(document: str, job: Job) -> str:
    return _convert(document, job, True, str, lambda text: text.translate(_HARMLESS))


def convert_webvtt(document: str, job: Job) -> str:
    return _convert(document, job, False, html.unescape, partial(html.escape, quote=False))
