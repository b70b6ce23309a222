"""XLIFF 1.2 and 2. Each source gets a target, unless it has one in the language."""

from collections.abc import Iterator
from copy import deepcopy
from xml.sax.saxutils import escape

import regex
from lxml import etree

from polymt.core.config.languages import are_same_language
from polymt.core.console import say
from polymt.core.errors import PolymtError
from polymt.inference.documents.base import Job, language_named
from polymt.inference.markup.segments import Markup, Role, Segment, paired, parse_markup, written

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_DECLARATION = regex.compile(r"\A\s*<\?xml[^>]*\?>")
_PAIRS = {"g", "mrk", "pc"}  # they hold text. Other inline elements stand for the original's markup
_HALVES: dict[str, Role] = {"bpt": "open", "bx": "open", "sc": "open", "ept": "close", "ex": "close", "ec": "close"}
_UNTRANSLATED = {"new", "needs-translation"}
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, strip_cdata=False)


def _name_of(element: etree._Element) -> str:
    return etree.QName(element).localname if isinstance(element.tag, str) else ""


def _parts(element: etree._Element) -> Iterator[str | Markup]:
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
            yield Markup(whole[: whole.index(">") + 1], "wall" if is_sentence else "open", name)
            yield from _parts(inner)
            yield Markup(whole[whole.rindex("<") :], "wall" if is_sentence else "close", name)
        elif name in _HALVES:
            yield Markup(whole, _HALVES[name], f"half {inner.get('rid') or inner.get('startRef') or inner.get('id')}")
        else:
            yield Markup(whole, "word" if name in (*_PAIRS, "ph", "x") else "aside")
        yield from _of_text(inner.tail)


def _of_text(text: str | None) -> Segment:
    """Tags that a source has as text, as in &lt;b&gt;, are protected too."""
    return [
        Markup(escape(part.text), part.role, part.name) if isinstance(part, Markup) else part
        for part in parse_markup(text or "")
    ]


def _set_language(root: etree._Element, to: str) -> set[etree._Element]:
    """Returns the files whose targets were in another. In XLIFF 2, all have the root's."""
    holders = (
        [(root, "trgLang")] if root.get("srcLang") else [(file, "target-language") for file in root.iter("{*}file")]
    )
    in_another = set()
    for holder, key in holders:
        language = language_named(holder.get(key, ""))
        if language is None or not are_same_language(language, to):
            holder.set(key, to)
            if language:
                in_another.add(holder)
    return in_another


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
    if unit.get("approved") == "yes":
        unit.set("approved", "no")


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
    in_another = _set_language(root, job.to)
    units = [
        unit
        for unit in root.iter("{*}trans-unit", "{*}segment")
        if unit.find("{*}source") is not None
        and next(
            (element.get("translate") for element in (unit, *unit.iterancestors()) if element.get("translate")), ""
        )
        != "no"
    ]
    waiting = [unit for unit in units if not (_has_translation(unit) and in_another.isdisjoint(unit.iterancestors()))]
    sources = [[*unit.iterfind("{*}source"), *unit.iterfind("{*}seg-source")][-1] for unit in waiting]
    for unit, source, translated in zip(
        waiting, sources, job.translate([paired(_parts(source)) for source in sources]), strict=True
    ):
        _fill(unit, source, translated, job.to)
    if len(waiting) < len(units):
        say(f"{job.name}: kept the translations that {len(units) - len(waiting):,} of {len(units):,} units had")
    declaration = '<?xml version="1.0" encoding="UTF-8"?>\n' if _DECLARATION.match(document) else ""
    return declaration + etree.tostring(root.getroottree(), encoding="unicode") + "\n"
