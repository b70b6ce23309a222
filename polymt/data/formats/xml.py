"""TMX, XLIFF and WMT's test sets, read unit by unit so that a broken one need not lose the rest."""

import io
import re
from collections.abc import Collection, Iterator
from typing import IO
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

from polymt.core.config.languages import language_if_any, without_region
from polymt.core.errors import PolymtError
from polymt.data.formats.base import Row, TextFile, unusable
from polymt.data.formats.records import Record, pick_fields
from polymt.data.text.lines import DAMAGE, ENCODING_ADVICE
from polymt.data.text.words import need_a_space

_BLOCK, _MAX_UNIT_BYTES = 1 << 20, 64 << 20
# It stays when an editor saves a memory as UTF-8. Real UTF-16 would not read as ASCII.
_FALSE_DECLARATION = re.compile(rb"(?i)(?:\xef\xbb\xbf)?<\?xml[^>]*encoding=.utf-?16")

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING_CODES = {"bpt", "ept", "it", "ph", "ut", "x"}  # their content is the original document's markup
_BREAK = re.compile(r"(?i)</?(?:p|br|li|td|th|div|h\d)\b|\\(?:par|line|tab)\b")
NOT_YET_TRANSLATED = {"new", "needs-translation"}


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
        if name_of(element) in self._scopes:
            self.found += [element]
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
        is_utf8 = file.encoding != "utf-8" or _FALSE_DECLARATION.match(prologue)
        parser = XMLParser(target=(collector := _Collector(units, scopes)), encoding="utf-8" if is_utf8 else None)
        parser.feed(prologue)
        return parser, collector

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
        advice = f". {ENCODING_ADVICE}" if "encoding" in str(error) else ""
        if file.drops_malformed is False and "no element found" not in str(error) and not advice:
            advice = ". `clean: {malformed: true}` drops such units."
        raise PolymtError(f"{file.name}:{error.position[0]}: not valid XML: {error}{advice}") from None
    except (ValueError, LookupError) as error:
        raise PolymtError(f"{file.name}:1: its encoding cannot be read ({error}). {ENCODING_ADVICE}") from None
    except DAMAGE as error:
        raise PolymtError(f"{file.name}: cannot read on, the file is damaged or cut short: {error}") from None


def without_codes(element: Element) -> str:
    """An inline code that stands alone, or for a break, leaves a space where two words would otherwise be glued."""
    text, has_gap = list[str](), False
    waiting: list[Element | str] = [element]
    while waiting:
        if isinstance(part := waiting.pop(), str):
            needs_space = has_gap and text and part and need_a_space(text[-1].rstrip(".,;:!?") or "a", part)
            text += [" ", part] if needs_space else [part] if part else []
            has_gap = has_gap and not part
        elif name_of(part) in _FORMATTING_CODES:
            has_gap |= name_of(part) not in ("bpt", "ept") or _BREAK.search("".join(part.itertext())) is not None
        else:
            waiting += [x for inner in reversed(part) for x in (inner.tail or "", inner)] + [part.text or ""]
    return "".join(text)


def _within(root: str, title: str, elements: Iterator[Element | Row], file: TextFile) -> Iterator[Element | Row]:
    first = next(elements, None)
    if not isinstance(first, Element) or name_of(first) != root:
        raise PolymtError(f"{file.name}:1: not {title}: it has no <{root}>")
    yield first
    yield from elements


def tmx_units(stream: IO[bytes], file: TextFile) -> Iterator[dict[str, Element] | Row]:
    """Each one's segments, by their languages."""
    for unit in _within("body", "TMX", xml_units(stream, file, ["tu"], ["body"]), file):
        if not isinstance(unit, Element):
            yield unit
        elif name_of(unit) == "tu":
            yield {
                variant.get(_XML_LANG) or variant.get("lang", ""): segment
                for variant in unit.iterfind("{*}tuv")
                for segment in variant.iterfind("{*}seg")
            }


def _tmx_records(stream: IO[bytes], file: TextFile) -> Iterator[Record]:
    for unit in tmx_units(stream, file):
        yield {code: without_codes(segment) for code, segment in unit.items()} if isinstance(unit, dict) else unit


def read_tmx(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_tmx_records(stream, file), file)


def other_language(file: TextFile, source: str) -> str:
    """For a file that does not name its target language: the one wanted that is not the source's."""
    source_language = without_region(language_if_any(source) or "")
    others = [column.language for column in file.columns if without_region(column.language) != source_language]
    return others[0] if len(others) == 1 else "?"


def _xliff_pairs(unit: Element) -> Iterator[tuple[Element, Element | None]]:
    """Each segment's source and target. In XLIFF 1.2, a unit's segments are marked within both."""
    if name_of(unit) == "unit":
        parts = [(segment.find("{*}source"), segment.find("{*}target")) for segment in unit.iterfind("{*}segment")]
    elif marks := unit.findall("{*}seg-source//{*}mrk[@mtype='seg']"):
        targets = {mark.get("mid"): mark for mark in unit.iterfind("{*}target//{*}mrk[@mtype='seg']")}
        parts = [(mark, targets.get(mark.get("mid"))) for mark in marks]
    else:
        parts = [(unit.find("{*}source"), unit.find("{*}target"))]
    return ((source, target) for source, target in parts if source is not None)


def _xliff_records(stream: IO[bytes], file: TextFile) -> Iterator[Record]:
    source_language = target_language = ""
    for unit in _within("xliff", "XLIFF", xml_units(stream, file, ["trans-unit", "unit"], ["xliff", "file"]), file):
        if not isinstance(unit, Element):
            yield unit
        elif named := unit.get("source-language") or unit.get("srcLang"):
            source_language = named
            target_language = unit.get("target-language") or unit.get("trgLang") or other_language(file, named)
        elif name_of(unit) not in ("xliff", "file"):
            states = {element.get("state") for element in unit.iterfind("{*}target")}
            is_open = unit.get("translate") == "no" or not states.isdisjoint(NOT_YET_TRANSLATED)
            for source, target in _xliff_pairs(unit):
                original, text = without_codes(source), "" if target is None else without_codes(target)
                text = unusable("untranslated", text) if is_open or not text.strip() else text
                yield {source_language: original, target_language: text, "source": original, "target": text}


def read_xliff(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_xliff_records(stream, file), file)


def _wmt_records(stream: IO[bytes], file: TextFile) -> Iterator[Record]:
    """A language stands for the source, or for its first reference. `ref B` and `hyp SYSTEM` name the other texts."""
    for document in _within("dataset", "WMT's XML", xml_units(stream, file, ["doc"], ["dataset"]), file):
        if not isinstance(document, Element):
            yield document
            continue
        texts: dict[str, dict[str | None, str]] = {}
        references = sorted(document.iterfind("{*}ref"), key=lambda reference: reference.get("translator", ""))
        for part in [*document.iterfind("{*}src"), *references, *document.iterfind("{*}hyp")]:
            segments = {segment.get("id"): without_codes(segment) for segment in part.iterfind(".//{*}seg")}
            kind, language = name_of(part), part.get("lang", "")
            label = f"{kind} {part.get('translator') or part.get('system') or language}"
            if kind == "ref" and language in texts and any(column.key is None for column in file.columns):
                file.warn_once(f"it has several references in {language}. The first is read, and not '{label}'.")
            texts = {language: segments} | texts if kind != "hyp" else texts
            texts[label] = segments
        for number in next((segments for label, segments in texts.items() if label.startswith("src ")), ()):
            yield {label: segments[number] for label, segments in texts.items() if number in segments}


def read_wmt(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_wmt_records(stream, file), file)
