"""An XML file as a stream of units, such as TMX's <tu>, so that one broken unit need not lose the rest."""

import io
import re
from collections.abc import Collection, Iterator
from typing import IO
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

from polymt.corpus.formats.file import Row, TextFile
from polymt.errors import PolymtError
from polymt.text.lines import DAMAGE, ENCODING_ADVICE

_BLOCK, _MAX_UNIT_BYTES = 1 << 20, 64 << 20


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


class _Collector(TreeBuilder):
    """It keeps each unit only until it is taken."""

    def __init__(self, units: Collection[str], scopes: Collection[str]) -> None:
        super().__init__()
        self._units, self._scopes, self._open = units, scopes, list[Element]()
        self.found: list[Element] = []

    def start(self, tag: str, attributes: dict[str, str]) -> Element:
        self._open.append(element := super().start(tag, attributes))
        self.found += [element] * (name_of(element) in self._scopes)
        return element

    def end(self, tag: str) -> Element:
        self._open.pop()
        if name_of(element := super().end(tag)) in self._units and self._open:
            self.found.append(element)
            del self._open[-1][:]
        return element


def _blocks(stream: IO[bytes], file: TextFile) -> Iterator[bytes]:
    """XML names its own encoding, unless the user names another than the default."""
    if file.encoding == "utf-8":
        return iter(lambda: stream.read(_BLOCK), b"")
    text = io.TextIOWrapper(stream, file.encoding, errors="surrogateescape", newline="")
    return iter(lambda: text.read(_BLOCK).encode(errors="surrogatepass"), b"")


def _pieces(blocks: Iterator[bytes], tags: Collection[str], file: TextFile) -> Iterator[bytes]:
    """Each but the first begins with one of the tags. In UTF-16, a NUL stands beside each letter."""
    spellings = "|".join("\0?".join(tag) for tag in tags)
    before_a_tag, rest = re.compile(rf"(?=<\0?(?:{spellings})\0?[\s>])".encode()), b""
    for block in blocks:
        *whole, rest = before_a_tag.split(rest + block)
        yield from filter(None, whole)
        if len(rest) > _MAX_UNIT_BYTES:
            raise PolymtError(f"{file.name}: it has over {_MAX_UNIT_BYTES >> 20} MB without a <{min(tags)}>")
    yield rest


def _parsed(
    pieces: Iterator[bytes], file: TextFile, units: Collection[str], scopes: Collection[str]
) -> Iterator[Element | Row]:
    def begun(prologue: bytes) -> tuple[XMLParser, _Collector]:
        parser = XMLParser(
            target=(own := _Collector(units, scopes)), encoding=None if file.encoding == "utf-8" else "utf-8"
        )
        parser.feed(prologue)
        return parser, own

    prologue, has_restarted = next(pieces), False
    parser, collector = begun(prologue)
    for piece in pieces:
        yield from collector.found
        collector.found.clear()
        try:
            parser.feed(piece)
        except ParseError as error:
            if not file.drops_malformed:
                raise
            yield from collector.found
            opens_unit = re.match(rf"<({'|'.join(units)})[\s>]".encode(), piece[:60].replace(b"\0", b""))
            if opens_unit and not any(name_of(element) in units for element in collector.found):
                yield file.malformed(error.position[0], "", piece.replace(b"\0", b"").decode(errors="replace"))
            (parser, collector), has_restarted = begun(prologue), True
            collector.found.clear()
    yield from collector.found
    if not has_restarted:  # a restarted parser does not know which elements are open
        parser.close()


def xml_units(
    stream: IO[bytes], file: TextFile, units: Collection[str], scopes: Collection[str]
) -> Iterator[Element | Row]:
    """Whole `units`, or the rows of malformed ones; and `scopes` as they open, with only their attributes."""
    inner_scopes = {"file"}.intersection(scopes)
    try:
        yield from _parsed(_pieces(_blocks(stream, file), {*units, *inner_scopes}, file), file, units, scopes)
    except ParseError as error:
        advice = f". {ENCODING_ADVICE}" * ("encoding" in str(error))
        if file.drops_malformed is False and "no element found" not in str(error) and not advice:
            advice = ". `clean: {malformed: true}` drops such units."
        raise PolymtError(f"{file.name}:{error.position[0]}: not valid XML: {error}{advice}") from None
    except (ValueError, LookupError) as error:
        raise PolymtError(f"{file.name}:1: its encoding cannot be read ({error}). {ENCODING_ADVICE}") from None
    except DAMAGE as error:
        raise PolymtError(f"{file.name}: cannot read on, the file is damaged or cut short: {error}") from None
