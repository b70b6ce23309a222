"""Word documents. A paragraph is translated whole, and its formatting goes with the words that had it."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple
from xml.sax.saxutils import escape

import regex

from polymt.core.console import warn
from polymt.data.formats import docx
from polymt.data.formats.xml_tree import Element, parse_xml, unescaped
from polymt.inference.documents.base import Edit, Job, Span, edited, edits_of, is_right_to_left
from polymt.inference.markup.segments import Markup, Role, Segment, paired, parse_markup

_XML, _FORMAT = "xml", "format"  # how the names of markup begin. Any other is text, such as a URL
_CONTAINERS = {"hyperlink", "ins", "moveTo", "smartTag", "customXml", "dir", "bdo", "sdt"}
_DROPPED = {"proofErr", "lastRenderedPageBreak", "softHyphen"}  # they hold only for the source's words
_RANGES: dict[str, Role] = {"bookmarkStart": "open", "commentRangeStart": "open"}
_RANGES |= {"bookmarkEnd": "close", "commentRangeEnd": "close"}
_WALLS, _WORDS = {"tab", "ptab", "br", "cr"}, {"oMath", "oMathPara", "fldSimple", "sym", "pgNum"}
_UNSEEN = regex.compile(r"<\w+:(?:lang|noProof)\b[^>]*/>|</?\w+:rPr\s*/?>|(?<=>)\s+")  # in a run's properties
_RAISED = regex.compile(r':vertAlign [^>]*"su(?:per|b)script"')
_LONGEST_RAISED = 3  # such as the 2 of m2. It is no word
_AFTER_BIDI = {
    "adjustRightInd",
    "snapToGrid",
    "spacing",
    "ind",
    "contextualSpacing",
    "mirrorIndents",
    "suppressOverlap",
}
_AFTER_BIDI |= {"jc", "textDirection", "textAlignment", "textboxTightWrap", "outlineLvl", "divId", "cnfStyle", "rPr"}
_AFTER_BIDI |= {"sectPr", "pPrChange"}


class _Text(NamedTuple):
    text: str
    properties: str  # of its run


class _Paragraph:
    def __init__(self, element: Element, document: str) -> None:
        self._document, self._w = document, element.prefix
        properties = element.child("pPr")
        self._start, self._stop = properties.stop if properties else element.content_start, element.content_stop
        self._atoms = list(self._of_container([child for child in element.children if child is not properties]))
        sizes = Counter[str]()
        for atom in self._atoms:
            if isinstance(atom, _Text):
                sizes[atom.properties] += len(atom.text)
        self._usual = sizes.most_common(1)[0][0] if sizes else ""

    def _run(self, properties: str, content: str) -> str:
        return f"<{self._w}r>{properties}{content}</{self._w}r>"

    def _text_run(self, text: str, properties: str) -> str:
        return self._run(properties, f'<{self._w}t xml:space="preserve">{escape(text)}</{self._w}t>') if text else ""

    def _of_run(self, run: Element) -> Iterator[_Text | Markup]:
        properties = found.whole(self._document) if (found := run.child("rPr")) else ""
        for child in run.children:
            if child.name in ("t", "noBreakHyphen"):
                text = unescaped(child.content(self._document)) if child.name == "t" else "\u2011"
                is_raised = len(text) <= _LONGEST_RAISED and _RAISED.search(properties)
                yield Markup(self._text_run(text, properties), "aside", _XML) if is_raised else _Text(text, properties)
            elif child.name not in (*_DROPPED, "rPr"):
                name = f"{_XML} {child.get(f'{self._w}fldCharType')}" if child.name == "fldChar" else _XML
                role: Role = "wall" if child.name in _WALLS else "word" if child.name in _WORDS else "aside"
                yield Markup(self._run(properties, child.whole(self._document)), role, name)

    def _of_container(self, children: list[Element]) -> Iterator[_Text | Markup]:
        atoms: list[_Text | Markup] = []
        ranges = Counter(self._range_of(child) for child in children if child.name in _RANGES)
        for child in children:
            holder = child.child("sdtContent") or child
            inner = [element for element in holder.children if not element.name.endswith("Pr")]
            if child.tag == f"{self._w}r":
                atoms += self._of_run(child)
            elif child.name in _CONTAINERS and inner:
                name = f"{_XML} {child.start}"
                atoms += [
                    Markup(self._document[child.start : inner[0].start], "open", name),
                    *self._of_container(inner),
                ]
                atoms.append(Markup(self._document[inner[-1].stop : child.stop], "close", name))
            elif child.name in _RANGES and ranges[self._range_of(child)] == 2:
                atoms.append(Markup(child.whole(self._document), _RANGES[child.name], self._range_of(child)))
            elif child.name not in _DROPPED:
                atoms.append(Markup(child.whole(self._document), "word" if child.name in _WORDS else "aside", _XML))
        return self._with_fields(atoms)

    def _range_of(self, mark: Element) -> str:
        return f"{_XML} {mark.name[:7]} {mark.get(f'{self._w}id')}"

    def _with_fields(self, atoms: list[_Text | Markup]) -> Iterator[_Text | Markup]:
        """Word works out a field's text, as for a page number or a reference. Only a link's is translated."""
        ends, begun = dict[int, int](), list[int]()
        names = [atom.name.removeprefix(f"{_XML} ") if isinstance(atom, Markup) else "" for atom in atoms]
        for at, name in enumerate(names):
            if name == "begin":
                begun.append(at)
            elif name == "end" and begun:
                ends[begun.pop()] = at
        at, links = 0, set[int]()
        while at < len(atoms):
            atom, stop = atoms[at], at + 1
            if at in ends:
                shown = next((place for place in range(at, ends[at]) if names[place] == "separate"), ends[at])
                is_link = shown < ends[at] and "HYPERLINK" in self._xml(atoms[at:shown])
                links |= {ends[at]} if is_link else set()
                stop = (shown if is_link else ends[at]) + 1
                atom = Markup(self._xml(atoms[at:stop]), "open" if is_link else "word", f"{_XML} field")
            elif names[at] in ("begin", "separate", "end"):  # of a link, or of a field that spans paragraphs
                atom = Markup(atom.text, "close" if at in links else "wall", f"{_XML} field")
            yield atom
            at = stop

    def _xml(self, atoms: list[_Text | Markup]) -> str:
        return "".join(self._text_run(*atom) if isinstance(atom, _Text) else atom.text for atom in atoms)

    def span(self) -> Span:
        """Word cuts a run wherever it was edited or checked. Those that look the same are one here."""
        segment, usual = Segment(), _UNSEEN.sub("", self._usual)
        for look, atoms in groupby(
            self._atoms, lambda x: _UNSEEN.sub("", x.properties) if isinstance(x, _Text) else None
        ):
            texts = list(atoms)
            if look is None:
                segment += [atom for atom in texts if isinstance(atom, Markup)]
                continue
            text = "".join(atom.text for atom in texts)
            if look == usual or not text.strip():
                segment += parse_markup(text, with_tags=False)
            else:
                assert isinstance(texts[0], _Text)
                segment += [Markup(f"+{texts[0].properties}", "open", _FORMAT), *parse_markup(text, with_tags=False)]
                segment.append(Markup("-", "close", _FORMAT))
        return Span(self._start, self._stop, paired(segment), self._written)

    def _written(self, segment: Segment) -> str:
        parts, properties, text = [], self._usual, ""
        for part in segment:
            if isinstance(part, str) or not part.name.startswith((_XML, _FORMAT)):
                text += part if isinstance(part, str) else part.text
                continue
            parts += [self._text_run(text, properties), "" if part.name == _FORMAT else part.text]
            if part.name == _FORMAT:
                properties = part.text[1:] if part.text.startswith("+") else self._usual
            text = ""
        return "".join([*parts, self._text_run(text, properties)])


def _paragraphs_by_depth(element: Element, tag: str, depth: int = 0) -> Iterator[tuple[int, Element]]:
    """A text box has paragraphs within a paragraph."""
    for child in element.children:
        if child.tag == tag:
            yield depth, child
        yield from _paragraphs_by_depth(child, tag, depth + (child.tag == tag))


def _right_to_left(paragraph: Element, document: str) -> Iterator[Edit]:
    """Word insists on the order of a paragraph's properties."""
    w, properties = paragraph.prefix, paragraph.child("pPr")
    if properties is None or not properties.children:
        if paragraph.children:
            stop = properties.stop if properties else paragraph.content_start
            yield paragraph.content_start, stop, f"<{w}pPr><{w}bidi/></{w}pPr>"
    elif bidi := properties.child("bidi"):
        yield bidi.start, bidi.stop, f"<{w}bidi/>"
    else:
        place = next(
            (child.start for child in properties.children if child.name in _AFTER_BIDI), properties.content_stop
        )
        yield place, place, f"<{w}bidi/>"


def _in_language(document: str, name: str, to: str) -> str:
    """For checking spelling, and for the direction of paragraphs."""
    if not is_right_to_left(to):
        document = regex.sub(r'<\w+:(?:bidi|rtl)(?: \w+:val="(?:1|true|on)")?\s*/>', "", document)
        return regex.sub(r'(?<=<\w+:lang\s(?:[^<>]{0,200}\s)?\w+:val=")[^"]*', to, document)
    root = parse_xml(document, name)
    paragraphs = (element for element in root.walk() if element.tag == f"{root.prefix}p")
    document = edited(document, (edit for paragraph in paragraphs for edit in _right_to_left(paragraph, document)))
    return regex.sub(r'(?<=<\w+:lang\s(?:[^<>]{0,200}\s)?\w+:bidi=")[^"]*', to, document)


def _translated(parts: dict[str, str], job: Job) -> dict[str, str]:
    """The innermost paragraphs come first, since they lie within the markup of those around them."""

    def paragraphs(part: str) -> list[tuple[int, Element]]:
        root = parse_xml(parts[part], f"{job.name}::{part}")
        return list(_paragraphs_by_depth(root, f"{root.prefix}p"))

    found = {part: paragraphs(part) for part in parts}
    for depth in range(max((depth for some in found.values() for depth, _ in some), default=0), -1, -1):
        spans = [[_Paragraph(one, parts[part]).span() for at, one in found[part] if at == depth] for part in parts]
        for part, edits in zip(list(parts), edits_of(spans, job), strict=True):
            parts[part] = edited(parts[part], edits)
            found[part] = paragraphs(part) if edits and depth else found[part]
    return parts


def convert(content: bytes, job: Job) -> bytes:
    with docx.opened(content, job.name) as archive:
        members = [(member, archive.read(member)) for member in archive.infolist()]

        texts = {part: archive.read(part).decode("utf-8-sig") for part in docx.text_parts(archive)}
        styles = {
            part: archive.read(part).decode("utf-8-sig") for part in archive.namelist() if part == "word/styles.xml"
        }
    parts = {part: _in_language(text, job.name, job.to) for part, text in (_translated(texts, job) | styles).items()}
    if left := sum(
        regex.fullmatch(r"word/(charts/chart|diagrams/data)\d*\.xml", x.filename) is not None for x, _ in members
    ):
        warn(f"{job.name}: the text of {left:,} charts and diagrams stays as it was")
    with zipfile.ZipFile(result := io.BytesIO(), "w") as made:
        for member, stored in members:
            made.writestr(member, parts[member.filename].encode() if member.filename in parts else stored)
    return result.getvalue()
