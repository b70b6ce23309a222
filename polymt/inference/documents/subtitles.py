"""SRT, WebVTT and ASS. Libraries for them rewrite numbers, times or settings, so the cues' text is changed in place."""

import html
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats import ass
from polymt.data.text.words import has_letters, split_sentences
from polymt.inference.documents.base import Job, edited, has_words, is_copy
from polymt.inference.markup.segments import Markup, Role, Segment, paired, parse_markup, text_of, written

_TIME = r"((?:\d{1,4}:)?\d{1,2}:\d{1,2})(?:[.,]\d{1,3})?"
_TIMING = regex.compile(rf"[ \t]*{_TIME}[ \t]*-->[ \t]*{_TIME}(?:[ \t].*)?")
_TIME_OF_WORD = regex.compile(rf"<{_TIME}>")
_LINE = regex.compile(r"^.*$", regex.MULTILINE)
_NO_CUE = regex.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
_NEW_SPEAKER = regex.compile(r"(?:<[^<>]*>|\{[^{}]*\})*(?:[-–—]|>>|&gt;&gt;) *|<v[ .][^<>]*>")
_ENDS = regex.compile(r"""(?:[\p{Sentence_Terminal}…][\s"'”’»)]*|[\])♪♫])\s*$""")
_TRAILS_OFF = regex.compile(r"(?:\.\.\.|…)\s*$")
_LONGEST_PAUSE, _MOST_LINES = 3, 12  # of one sentence, in seconds and in lines
_HARMLESS = str.maketrans("<>{}\\", "‹›()⧵")  # SRT and ASS have no way to escape them
_IN_DIALOGUE = regex.compile(rf"({ass.OVERRIDE}|\\h)")
_LINE_OF_DIALOGUE = regex.compile(rf"(?:{ass.OVERRIDE}|[^\\]|\\(?![Nn]))++|\\[Nn](*SKIP)(*FAIL)")
_SWITCH = regex.compile(r"\{\\([bius])([01])\}")


class _Line(NamedTuple):
    start: int  # after any mark of a new speaker
    stop: int
    pause: float  # before it, in seconds
    is_new_speaker: bool


def _line(document: str, start: int, stop: int, pause: float, is_new_voice: bool = False) -> _Line:
    speaker = _NEW_SPEAKER.match(document, start, stop)
    return _Line(speaker.end() if speaker else start, stop, pause, is_new_voice or bool(speaker))


def _seconds(timing: regex.Match[str]) -> list[int]:
    """When the cue begins and ends."""
    times = timing.groups()
    return [sum(int(part) * 60**power for power, part in enumerate(reversed(time.split(":")))) for time in times]


def _lines_of_cues(document: str, job: Job, is_srt: bool) -> Iterator[_Line]:
    lines = list(_LINE.finditer(document))
    timings = [_TIMING.fullmatch(line[0]) for line in lines]
    if document.strip() and not any(timings) and (is_srt or not _NO_CUE.match(document)):
        raise PolymtError(f"{job.name}:1: these are no subtitles: no line has two times with --> between them")
    in_cue = in_note = follows_blank = False
    pause = end = 0
    for at, (line, timing) in enumerate(zip(lines, timings, strict=True)):
        is_identifier = any(timings[at + 1 : at + 2]) and (line[0].strip().isdigit() or (follows_blank and not is_srt))
        if timing:
            start, stop = _seconds(timing)
            in_cue, pause, end = True, start - end, stop
        elif not line[0].strip():
            # Players show an SRT cue's text after an empty line too. In WebVTT, a line with a space is not empty.
            in_cue, in_note = in_cue and (is_srt or bool(line[0])), False
        elif not is_srt and (in_note or ((follows_blank or not in_cue) and _NO_CUE.match(line[0]))):
            in_cue, in_note = False, True
        elif regex.match(r"\s*\d[\d:.,]*\s*--?>", line[0]):
            raise PolymtError(
                f"{job.name}:{at + 1}: these times are not valid. Write them as 00:01:02,500 --> 00:01:04,000"
            )
        elif in_cue and not is_identifier:
            yield _line(document, line.start(), line.end(), pause)
            pause = 0
        follows_blank = not line[0].strip()


def _lines_of_dialogue(document: str, job: Job) -> Iterator[_Line]:
    last = ass.Dialogue(0, 0, 0, 0, ())
    for dialogue in ass.dialogues(document, job.name):
        pause = dialogue.begins - last.ends
        is_new_voice = dialogue.voice != last.voice or pause < 0
        for line in _LINE_OF_DIALOGUE.finditer(document, dialogue.start, dialogue.stop):
            yield _line(document, line.start(), line.end(), pause, is_new_voice)
            pause, is_new_voice = 0, False
        last = dialogue


def _goes_on(text: str, following: str, line: _Line, language: str | None) -> bool:
    if line.is_new_speaker or line.pause > _LONGEST_PAUSE or not has_letters(text) or not has_letters(following):
        return False
    if _TRAILS_OFF.search(text[-20:]):
        return following.lstrip(".… ")[0].islower()
    if text.rstrip().endswith("."):  # it may end an abbreviation
        text = text[-200:].rstrip()
        sentences = split_sentences(f"{text} {following[:200].lstrip()}", language or "en")
        return not {len(text), len(text) + 1}.intersection(accumulate(map(len, sentences)))
    return not _ENDS.search(text[-20:]) and following.lstrip()[0] not in "[(♪♫"


def _divided(sentence: Segment) -> list[Segment]:
    lines = [Segment()]
    for part in sentence:
        if isinstance(part, Markup) and part.name == "end of line":
            lines.append([])
        else:
            lines[-1].append(part)
    return lines


def _translated(sentences: list[list[Segment]], job: Job) -> Iterator[Segment]:
    """Line by line. A sentence is translated whole, unless that leaves one of its lines without words."""
    cut = partial(Markup, " ", "cut", "end of line")
    joined = [paired([*lines[0], *(x for line in lines[1:] for x in (cut(), *line))]) for lines in sentences]
    made = list(map(_divided, job.translate(joined)))
    failed = [at for at, lines in enumerate(made) if len(lines) > 1 and not all(map(has_words, lines))]
    alone = iter(job.translate([paired(line) for at in failed for line in sentences[at]]) if failed else ())
    for at in failed:
        made[at] = [next(alone) for _ in sentences[at]]
    return (line for lines in made for line in lines)


def _convert(
    document: str, job: Job, lines: Iterable[_Line], parse: Callable[[str], Segment], escape: Callable[[str], str]
) -> str:
    """YouTube's captions roll: each line is shown again in the next cues, and then gets the same translation."""
    sentences, places, last = list[list[Segment]](), list[list[tuple[_Line, Segment]]](), ""
    may_roll = _TIME_OF_WORD.search(document) is not None
    for line in lines:
        text = text_of(parts := parse(document[line.start : line.stop]))
        if may_roll and places and text.split() == last.split():
            places[-1].append((line, parts))
            continue
        if sentences and len(sentences[-1]) < _MOST_LINES and _goes_on(last, text, line, job.source):
            sentences[-1].append(parts)
        else:
            sentences.append([parts])
        places.append([(line, parts)])
        last = text
    edits = []
    for made, ((line, original), *repeats) in zip(_translated(sentences, job), places, strict=True):
        if not is_copy(made, original):
            edits.append((line.start, line.stop, written(made, escape)))
            plain = [part for part in made if isinstance(part, str) or part.role == "word"]
            edits += [(again.start, again.stop, written(plain, escape)) for again, _ in repeats]
    return edited(document, edits)


def _of_cue(line: str, unescape: Callable[[str], str]) -> Segment:
    """Tags are paired later, since one may end on another line. Those that time each word only keep their order."""
    segment, times_words = Segment(), _TIME_OF_WORD.search(line) is not None
    for part in parse_markup(line):
        if isinstance(part, str) or part.text.startswith("&"):  # in WebVTT, &amp; is text
            segment.append(unescape(part if isinstance(part, str) else part.text))
        elif part.name and part.text.startswith("<"):
            role: Role = "aside" if times_words else "close" if part.text.startswith("</") else "open"
            segment.append(replace(part, role=role))
        else:
            segment.append(part)
    return segment


def _of_dialogue(line: str) -> Segment:
    segment = Segment()
    for at, piece in enumerate(_IN_DIALOGUE.split(line)):
        if not at % 2:
            segment += parse_markup(piece, with_tags=False)
        elif switch := _SWITCH.fullmatch(piece):
            segment.append(Markup(piece, "open" if switch[2] == "1" else "close", switch[1]))
        else:
            segment.append(Markup(piece, "aside"))
    return segment


def _harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def convert_srt(document: str, job: Job) -> str:
    return _convert(document, job, _lines_of_cues(document, job, True), partial(_of_cue, unescape=str), _harmless)


def convert_webvtt(document: str, job: Job) -> str:
    parse, escape = partial(_of_cue, unescape=html.unescape), partial(html.escape, quote=False)
    return _convert(document, job, _lines_of_cues(document, job, False), parse, escape)


def convert_ass(document: str, job: Job) -> str:
    return _convert(document, job, _lines_of_dialogue(document, job), _of_dialogue, _harmless)
