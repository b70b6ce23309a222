"""XLIFF 1.2 and 2. Each source gets a target, unless it has one in the language."""

from collections.abc import Iterator
from copy import deepcopy
from xml.sax.saxutils import escape

import regex
from lxml import etree

from polymt.config.languages import language_if_any, without_region
from polymt.console import say
from polymt.documents.seam import Job
from polymt.errors import PolymtError
from polymt.text.marks import Mark, Role, Segment, marked, paired, written

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_DECLARATION = regex.compile(r"\A\s*<\?xml[^>]*\?>")
_PAIRS = {"g", "mrk", "pc"}  # they hold text. Other inline elements stand for the original's markup
_HALVES: dict[str, Role] = {"bpt": "open", "bx": "open", "sc": "open", "ept": "close", "ex": "close", "ec": "close"}
_UNTRANSLATED = {"new", "needs-translation"}
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, strip_cdata=False)


def _name_of(element: etree._Element) -> str:
    return etree.QName(element).localname if isinstance(element.tag, str) else ""


def _parts(element: etree._Element) -> Iterator[str | Mark]:
    yield from _of_text(element.text)
    for inner in element:
        name, whole = _name_of(inner), etree.tostring(inner, encoding="unicode", with_tail=False)
        if (
            name in _PAIRS
            and inner.get("translate") != "no"
            and inner.get("mtype") != "protected"
            and (inner.text or len(inner))
        ):
            is_sentence = inner.get("mtype") == "seg"
            yield Mark(whole[: whole.index(">") + 1], "wall" if is_sentence else "open", name)
            yield from _parts(inner)
            yield Mark(whole[whole.rindex("<") :], "wall" if is_sentence else "close", name)
        elif name in _HALVES:
            yield Mark(whole, _HALVES[name], f"half {inner.get('rid') or inner.get('startRef') or inner.get('id')}")
        else:
            yield Mark(whole, "word" if name in (*_PAIRS, "ph", "x") else "aside")
        yield from _of_text(inner.tail)


def _of_text(text: str | None) -> Segment:
    """Tags that a source has as text, as in &lt;b&gt;, are protected too."""
    return [
        Mark(escape(part.text), part.role, part.name) if isinstance(part, Mark) else part for part in marked(text or "")
    ]


def _set_language(root: etree._Element, to: str) -> bool:
    """Whether its targets were in another."""
    holders = (
        [(root, "trgLang")] if root.get("srcLang") else [(each, "target-language") for each in root.iter("{*}file")]
    )
    was_another = False
    for holder, key in holders:
        language = language_if_any(holder.get(key, ""))
        if language is None or without_region(language) != without_region(to):
            was_another |= language is not None
            holder.set(key, to)
    return was_another


def _fill(unit: etree._Element, source: etree._Element, translated: Segment, to: str) -> None:
    made = etree.fromstring(f"<target>{written(translated, escape)}</target>", _PARSER)
    if (target := unit.find("{*}target")) is None:
        target = deepcopy(source)
        target.tag = etree.QName(etree.QName(source).namespace, "target").text
        source.addnext(target)
        source.tail = unit.text if unit.text and unit.text.isspace() else None
    target.text, target[:] = made.text, list(made)
    if _XML_LANG in target.attrib:
        target.set(_XML_LANG, to)
    if "state" in target.attrib:
        target.set("state", "needs-review-translation")
    if unit.get("state"):
        unit.set("state", "translated")


def _has_translation(unit: etree._Element) -> bool:
    target = unit.find("{*}target")
    return target is not None and bool("".join(target.itertext()).strip()) and target.get("state") not in _UNTRANSLATED


def convert(document: str, job: Job) -> str:
    try:
        root = etree.fromstring(_DECLARATION.sub("", document), _PARSER)
    except etree.XMLSyntaxError as error:
        raise PolymtError(f"{job.name}:{error.lineno}: not valid XML: {error.msg.partition(', line')[0]}") from None
    if _name_of(root) != "xliff":
        raise PolymtError(f"{job.name}:1: not XLIFF: it has no <xliff>")
    for entity in root.iter(etree.Entity):
        raise PolymtError(f"{job.name}:{entity.sourceline}: polymt does not expand the entity {entity.text}")
    was_another = _set_language(root, job.to)
    units = [
        unit
        for unit in root.iter("{*}trans-unit", "{*}segment")
        if unit.find("{*}source") is not None
        and next((each.get("translate") for each in (unit, *unit.iterancestors()) if each.get("translate")), "") != "no"
    ]
    waiting = [unit for unit in units if was_another or not _has_translation(unit)]
    sources = [[*unit.iterfind("{*}source"), *unit.iterfind("{*}seg-source")][-1] for unit in waiting]
    for unit, source, translated in zip(
        waiting, sources, job.translate([paired(_parts(each)) for each in sources]), strict=True
    ):
        _fill(unit, source, translated, job.to)
    if len(waiting) < len(units):
        say(f"{job.name}: kept the translations that {len(units) - len(waiting):,} of {len(units):,} units had")
    declaration = '<?xml version="1.0" encoding="UTF-8"?>\n' * bool(_DECLARATION.match(document))
    return declaration + etree.tostring(root.getroottree(), encoding="unicode") + "\n"
