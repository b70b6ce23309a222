"""XLIFF 1.2 and 2. Each source gets a target, unless it has one in the language."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple
from xml.sax.saxutils import escape

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats.xml import NOT_YET_TRANSLATED
from polymt.data.formats.xml_tree import Element, parse_xml, with_attributes
from polymt.inference.documents.base import Edit, Job, edited, language_named, names_another
from polymt.inference.documents.messages import Message, translate_messages
from polymt.inference.markup.segments import STAND_INS, Markup, Role

_PAIRS = {"g", "mrk", "pc"}  # they hold text. Other inline elements stand for the original's markup
_HALVES: dict[str, Role] = {"bpt": "open", "bx": "open", "sc": "open", "ept": "close", "ex": "close", "ec": "close"}
_ANGULARS_TAG = regex.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")
_WRAPPED = regex.compile(r"(?<=\S)[ \t]*+\n[ \t]*+(?=\S)")


class _Unit(NamedTuple):
    element: Element  # a trans-unit, or in XLIFF 2 a segment
    source: Element
    key: tuple[str, ...]
    language: str  # of its target, as the file names it
    keeps_spaces: bool

    @property
    def target(self) -> Element | None:
        return self.element.child("target")


def _root(document: str, name: str) -> Element:
    if (root := parse_xml(document, name)).name != "xliff":
        raise PolymtError(f"{name}:1: not XLIFF: it has no <xliff>")
    return root


def _units(element: Element, inherited: dict[str, str], number: int = 0) -> Iterator[_Unit]:
    values = inherited | element.attributes
    if element.name in ("trans-unit", "segment"):
        if (source := element.child("seg-source") or element.child("source")) and values.get("translate") != "no":
            key = (values.get("original", ""), inherited.get("unit") or element.get("id"), str(number))
            keeps_spaces = (source.get("xml:space") or values.get("xml:space")) == "preserve"
            yield _Unit(element, source, key, values.get("target-language") or values.get("trgLang", ""), keeps_spaces)
        return
    if element.name == "file" and "srcLang" in values:
        values["original"] = element.get("id")
    if element.name == "unit":
        values["unit"] = element.get("id")
    for at, child in enumerate(child for child in element.children if child.name not in ("notes", "originalData")):
        yield from _units(child, values, at if element.name == "unit" else 0)


def _has_translation(unit: _Unit, document: str, to: str) -> bool:
    """Tools fill a new target with a copy of the source. In XLIFF 2, a segment's state is `initial` by default."""
    if unit.target is None or not (text := unit.target.content(document).strip()) or names_another(unit.language, to):
        return False
    if unit.element.name == "segment":
        is_new = unit.element.get("state") in ("", "initial")
    else:
        is_new = not (unit.language or unit.target.get("state"))
    is_a_copy = text == unit.source.content(document).strip()
    return unit.target.get("state") not in NOT_YET_TRANSLATED and not (is_new and is_a_copy)


def _pieces(element: Element, document: str) -> Iterator[str | Markup]:
    for part in element.parts(document):
        if isinstance(part, str):
            yield part
            continue
        name, is_kept = part.name, part.get("translate") == "no" or part.get("mtype") == "protected"
        if name in _PAIRS and not is_kept and part.content(document):
            is_sentence = part.get("mtype") == "seg"
            yield Markup(part.start_tag(document), "wall" if is_sentence else "open", name)
            yield from _pieces(part, document)
            yield Markup(document[part.content_stop : part.stop], "wall" if is_sentence else "close", name)
        elif name in _HALVES:
            label = f"half {part.get('rid') or part.get('startRef') or part.get('id')}"
            yield Markup(part.whole(document), _HALVES[name], label)
        elif name == "x" and (half := _ANGULARS_TAG.fullmatch(part.get("id"))):
            yield Markup(part.whole(document), "open" if half[1] == "START" else "close", half[2])
        elif part.get("ctype") == "lb" or part.get("subType") == "xlf:lb":
            yield Markup(part.whole(document), "wall")
        else:
            yield Markup(part.whole(document), "word" if name in (*_PAIRS, "ph", "x", "cp") else "aside")


def _message(unit: _Unit, document: str, name: str) -> tuple[Message, dict[int, str]]:
    """With the XML of the inline elements, by the characters that stand for them."""
    texts, codes, xml = [], dict[str, Markup](), dict[int, str]()
    for piece in _pieces(unit.source, document):
        if isinstance(piece, Markup):
            if len(codes) == len(STAND_INS):
                line = document.count("\n", 0, unit.source.start) + 1
                raise PolymtError(f"{name}:{line}: this source has over {len(STAND_INS):,} inline elements")
            stand_in = chr(STAND_INS[len(codes)])
            codes[stand_in], xml[ord(stand_in)] = Markup(stand_in, piece.role, piece.name), piece.text
        texts.append(piece if isinstance(piece, str) else stand_in)
    text = "".join(texts)
    return Message(text if unit.keeps_spaces else _WRAPPED.sub(" ", text), codes=codes), xml


def _retagged(element: Element, document: str, values: Mapping[str, str]) -> Edit:
    return element.start, element.content_start, with_attributes(element.start_tag(document), values)


def _with_target(unit: _Unit, document: str, target: str) -> Edit:
    if unit.target:
        return unit.target.start, unit.target.stop, target
    before = document[unit.element.content_start : unit.element.children[0].start]
    return unit.source.stop, unit.source.stop, (before if before.isspace() else "") + target


def _filled(unit: _Unit, document: str, content: str, is_remembered: bool, to: str) -> Iterator[Edit]:
    """It is marked for review, or as a memory's match."""
    name, values = f"{unit.source.prefix}target", dict[str, str]()
    start_tag = regex.sub(r"\s*/>\Z", ">", unit.target.start_tag(document)) if unit.target else f"<{name}>"
    if unit.target and unit.target.get("xml:lang"):
        values["xml:lang"] = to
    if unit.source.get("xml:space"):
        values["xml:space"] = "preserve" if unit.keeps_spaces else "default"
    if unit.element.name == "segment":
        origin = "polymt:memory" if is_remembered else "polymt:needs-review"
        yield _retagged(unit.element, document, {"state": "translated", "subState": origin})
    elif is_remembered:
        values |= {"state": "translated", "state-qualifier": "leveraged-tm"}
    else:
        values |= {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
    if unit.element.get("approved") == "yes":
        yield _retagged(unit.element, document, {"approved": "no"})
    yield _with_target(unit, document, f"{with_attributes(start_tag, values)}{content}</{name}>")


def _from_earlier(root: Element, units: list[_Unit], document: str, job: Job) -> dict[Element, Edit]:
    """A unit with the same id and source is taken over whole. Under another id, only its target is."""
    assert job.earlier
    name, earlier = job.earlier
    old_root, by_source = _root(earlier, name), dict[str, dict[tuple[str, ...], _Unit]]()
    for unit in _units(old_root, {}):
        if names_another(unit.language, job.to):
            raise job.in_another_language(unit.language)
        if _has_translation(unit, earlier, job.to):
            by_source.setdefault(_source_of(unit, earlier), {})[unit.key] = unit
    edits, kept = dict[Element, Edit](), set[Element]()
    for unit in units:
        alike = by_source.get(_source_of(unit, document), {})
        if before := alike.get(unit.key):
            edits[unit.element] = (unit.element.start, unit.element.stop, before.element.whole(earlier))
            kept.update(before.element.walk())
        elif len(alike) == 1 and (target := next(iter(alike.values())).target):
            edits[unit.element] = _with_target(unit, document, target.whole(earlier))
            kept.add(target)
    notes = {element.content(document) for element in root.walk() if element.name == "note"}
    job.lost.extend(unit.key[1] for alike in by_source.values() for unit in alike.values() if unit.target not in kept)
    job.lost.extend(
        "a note"
        for one in old_root.walk()
        if one.name == "note" and one not in kept and one.content(earlier) not in notes
    )
    # What is taken over may use the prefixes of a translator's tool.
    root.attributes |= {key: value for key, value in old_root.attributes.items() if key.startswith("xmlns:")}
    return edits


def _source_of(unit: _Unit, document: str) -> str:
    return " ".join(unit.source.content(document).split())


def convert(document: str, job: Job) -> str:
    root = _root(document, job.name)
    units = list(_units(root, {}))
    own, taken = set(root.attributes), _from_earlier(root, units, document, job) if job.earlier else {}
    changes = {root: {key: escape(root.get(key), {'"': "&quot;"}) for key in root.attributes if key not in own}}
    files = [(file, "target-language") for file in root.children if file.name == "file"]
    for holder, key in [(root, "trgLang")] if root.get("srcLang") else files:
        if language_named(holder.get(key)) is None or names_another(holder.get(key), job.to):
            changes.setdefault(holder, {})[key] = job.to
    edits = [*taken.values(), *(_retagged(holder, document, values) for holder, values in changes.items())]

    waiting = [unit for unit in units if unit.element not in taken and not _has_translation(unit, document, job.to)]
    prepared = [_message(unit, document, job.name) for unit in waiting]
    translated = translate_messages([message for message, _ in prepared], job)
    for unit, (message, xml), made in zip(waiting, prepared, translated, strict=True):
        content = unit.source.content(document) if made.text == message.text else escape(made.text).translate(xml)
        edits += _filled(unit, document, content, made.is_remembered, job.to)
    job.say_kept(len(units) - len(waiting), len(units), "units")
    return edited(document, edits)
