"""TMX, and the tagged lines of WMT's and IWSLT's files."""

from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree

import regex

from polymt.corpus.formats.file import Row, TextFile
from polymt.corpus.formats.records import pick_fields
from polymt.errors import PolymtError
from polymt.text.lines import DAMAGE, decode_lines

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING_CODES = {"bpt", "ept", "it", "ph", "ut"}  # their content is the original document's markup
_SEGMENT = regex.compile(r"\s*<seg\b[^>]*>(.*)</seg>\s*", regex.IGNORECASE | regex.DOTALL)
_TALK_TAG = regex.compile(r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b")


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _text_of(element: ElementTree.Element) -> str:
    parts = (("" if _tag(child) in _FORMATTING_CODES else _text_of(child)) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(parts)


def _units(stream: IO[bytes], file: TextFile) -> Iterator[dict[str, str]]:
    body = None
    try:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start" and _tag(element) == "body":
                body = element
            elif event == "end" and _tag(element) == "tu" and body is not None:
                yield {
                    variant.get(_XML_LANG) or variant.get("lang", ""): _text_of(segment)
                    for variant in element.iterfind("{*}tuv")
                    for segment in variant.iterfind("{*}seg")
                }
                body.clear()  # or the tree would grow with the file
    except ElementTree.ParseError as error:
        raise PolymtError(f"{file.name}:{error.position[0]}: not valid XML: {error}") from None
    except (*DAMAGE, ValueError, LookupError, RecursionError) as error:
        raise PolymtError(f"{file.name}: cannot be read as TMX: {error}") from None
    if body is None:
        raise PolymtError(f"{file.name}:1: not TMX: it has no <body>")


def read_tmx(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(enumerate(_units(stream, file), 1), file)


def read_segments(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    """These files are not valid XML. Like sacreBLEU, this takes each <seg> as it stands, so that scores compare."""
    found = False
    for number, line in enumerate(decode_lines(stream, file.name, file.encoding), 1):
        if "<seg" in line.lower():
            match, found = _SEGMENT.fullmatch(line), True
            whole = match and "</seg>" not in match[1]
            yield match[1] if whole else file.malformed(number, "expected one whole <seg> on the line", line)[0]
    if not found:
        raise PolymtError(f"{file.name}:1: it has no <seg> lines. If it is another format, set `format`.")


def read_iwslt(stream: IO[bytes], file: TextFile) -> Iterator[str]:
    """Plain lines, between tagged lines that describe each talk."""
    return (line for line in decode_lines(stream, file.name, file.encoding) if not _TALK_TAG.match(line))
