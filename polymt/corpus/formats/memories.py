"""Translations in XML: TMX, XLIFF 1.2 and 2, and WMT's test sets."""

from collections.abc import Iterator
from typing import IO
from xml.etree.ElementTree import Element

from polymt.config.languages import language_if_any, without_region
from polymt.corpus.formats.file import Row, TextFile, unusable
from polymt.corpus.formats.records import Record, pick_fields
from polymt.corpus.formats.xml_units import name_of, xml_units
from polymt.errors import PolymtError

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING_CODES = {"bpt", "ept", "it", "ph", "ut"}  # their content is the original document's markup
_NOT_YET_TRANSLATED = {"new", "needs-translation"}


def _text_of(element: Element) -> str:
    for inner in list(element.iter()):
        if name_of(inner) in _FORMATTING_CODES:
            inner.text, inner[:] = None, []
    return "".join(element.itertext())


def _within(root: str, title: str, elements: Iterator[Element | Row], file: TextFile) -> Iterator[Element | Row]:
    first = next(elements, None)
    if not isinstance(first, Element) or name_of(first) != root:
        raise PolymtError(f"{file.name}:1: not {title}: it has no <{root}>")
    yield first
    yield from elements


def _tmx_records(stream: IO[bytes], file: TextFile) -> Iterator[Record]:
    for unit in _within("body", "TMX", xml_units(stream, file, ["tu"], ["body"]), file):
        if not isinstance(unit, Element):
            yield unit
        elif name_of(unit) == "tu":
            yield {
                variant.get(_XML_LANG) or variant.get("lang", ""): _text_of(segment)
                for variant in unit.iterfind("{*}tuv")
                for segment in variant.iterfind("{*}seg")
            }


def read_tmx(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_tmx_records(stream, file), file)


def other_language(file: TextFile, source: str) -> str:
    """For a file that does not name its target language: the one wanted that is not the source's."""
    own = without_region(language_if_any(source) or "")
    others = [column.language for column in file.columns if without_region(column.language) != own]
    return others[0] if len(others) == 1 else "?"


def _xliff_pairs(unit: Element) -> Iterator[tuple[Element, Element | None]]:
    """Each segment's source and target. In XLIFF 1.2, a unit's segments are marked within both."""
    if name_of(unit) == "unit":
        parts = [(each.find("{*}source"), each.find("{*}target")) for each in unit.iterfind("{*}segment")]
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
            states = {each.get("state") for each in unit.iterfind("{*}target")}
            is_open = unit.get("translate") == "no" or not states.isdisjoint(_NOT_YET_TRANSLATED)
            for source, target in _xliff_pairs(unit):
                original, text = _text_of(source), "" if target is None else _text_of(target)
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
        references = sorted(document.iterfind("{*}ref"), key=lambda each: each.get("translator", ""))
        for part in [*document.iterfind("{*}src"), *references, *document.iterfind("{*}hyp")]:
            segments = {segment.get("id"): _text_of(segment) for segment in part.iterfind(".//{*}seg")}
            kind, language = name_of(part), part.get("lang", "")
            label = f"{kind} {part.get('translator') or part.get('system') or language}"
            if kind == "ref" and language in texts and any(column.key is None for column in file.columns):
                file.warn_once(f"it has several references in {language}. The first is read, and not '{label}'.")
            texts = {language: segments} | texts if kind != "hyp" else texts
            texts[label] = segments
        for number in next((own for label, own in texts.items() if label.startswith("src ")), ()):
            yield {label: own[number] for label, own in texts.items() if number in own}


def read_wmt(stream: IO[bytes], file: TextFile) -> Iterator[Row]:
    return pick_fields(_wmt_records(stream, file), file)
