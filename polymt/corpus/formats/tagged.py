"""Plain lines, and the tagged lines of WMT's and IWSLT's older files."""

from collections.abc import Iterator
from typing import IO

import regex

from polymt.corpus.formats.file import TextFile
from polymt.errors import PolymtError

_SEGMENT = regex.compile(r"\s*<seg\b[^>]*>(.*)</seg>\s*", regex.IGNORECASE | regex.DOTALL)
_TALK_TAG = regex.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b")
_OPENS_MARKUP = regex.compile(r"\s*<(\?xml|srcset|refset|tstset|tmx|xliff|seg)[\s>]", regex.IGNORECASE)


def read_text(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    lines = file.lines(stream)
    for first in lines:
        if file.format is None and _OPENS_MARKUP.match(first):
            raise PolymtError(
                f"{file.name}:1: this is markup, which would be taken for text. Set its format, as in "
                f"{file.option('format', 'seg')}, or {file.option('format', 'text')} to take it as it is."
            )
        yield first
        yield from lines


def read_segments(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    """These files are not valid XML. Like sacreBLEU, this takes each <seg> as it stands, so that scores compare."""
    found = False
    for number, line in enumerate(file.lines(stream), 1):
        if "<seg" in line.lower():
            match, found = _SEGMENT.fullmatch(line), True
            whole = match and "</seg>" not in match[1]
            yield match[1] if whole else file.malformed(number, "expected one whole <seg> on the line", line)[0]
    if not found:
        raise PolymtError(
            f"{file.name}:1: unsupported format: of markup, polymt reads TMX, XLIFF, WMT's XML and <seg> lines, and "
            "this has no <seg>"
        )


def read_iwslt(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    """Plain lines, between tagged lines that describe each talk."""
    return (line for line in file.lines(stream) if not _TALK_TAG.match(line))
