"""XML as elements that know where they lie in the text, so that a file can be changed in place."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from xml.parsers import expat

import regex

from polymt.core.errors import PolymtError
from polymt.data.formats.base import MOST_DEPTH, too_deep

_MOST_ELEMENTS = 10_000_000
_START_TAG = regex.compile(r"""<(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
_ATTRIBUTE = regex.compile(r"""(?<!\s)(?<space>\s++)(?<name>[^\s=>]++)\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>]++)""")
_NOT_PLAIN = regex.compile(r"<!\[CDATA\[(?<text>.*?)\]\]>|<!--.*?-->|<\?.*?\?>|(?<reference>&[#\w]+;)", regex.DOTALL)


@dataclass(slots=True, eq=False)
class Element:
    tag: str  # with its prefix
    attributes: dict[str, str]
    start: int
    content_start: int
    content_stop: int = 0
    stop: int = 0
    children: list["Element"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.tag.rpartition(":")[2]

    @property
    def prefix(self) -> str:
        return self.tag.removesuffix(self.name)

    def get(self, attribute: str) -> str:
        return self.attributes.get(attribute, "")

    def child(self, name: str) -> "Element | None":
        return next((child for child in self.children if child.name == name), None)

    def walk(self) -> Iterator["Element"]:
        """Itself, and all within it, in order."""
        waiting = [self]
        while waiting:
            yield (element := waiting.pop())
            waiting += reversed(element.children)

    def whole(self, document: str) -> str:
        return document[self.start : self.stop]

    def start_tag(self, document: str) -> str:
        return document[self.start : self.content_start]

    def content(self, document: str) -> str:
        return document[self.content_start : self.content_stop]

    def parts(self, document: str) -> Iterator["str | Element"]:
        """Its children, and the text around them."""
        done = self.content_start
        for child in self.children:
            yield from (unescaped(document[done : child.start]), child)
            done = child.stop
        yield unescaped(document[done : self.content_stop])


def unescaped(text: str) -> str:
    if "&" not in text and "<" not in text:
        return text
    return _NOT_PLAIN.sub(lambda found: found["text"] or html.unescape(found["reference"] or ""), text)


def with_attributes(start_tag: str, values: Mapping[str, str]) -> str:
    """Each is changed where it stands, or added at the end. The values must be escaped."""
    left = {name.lower(): (name, value) for name, value in values.items()}

    def changed(found: regex.Match[str]) -> str:
        _, value = left.pop(found["name"].lower(), ("", None))
        return found[0] if value is None else f'{found["space"]}{found["name"]}="{value}"'

    start_tag = _ATTRIBUTE.sub(changed, start_tag)
    end = len(start_tag.removesuffix(">").removesuffix("/").rstrip())
    added = "".join(f' {name}="{value}"' for name, value in left.values())
    return start_tag[:end] + added + start_tag[end:]


def parse_xml(document: str, name: str) -> Element:
    content, parser, top = document.encode(), expat.ParserCreate("utf-8"), Element("", {}, 0, 0)
    opened, bytes_done, done, count = [top], 0, 0, 0

    def place() -> int:
        """Expat counts bytes."""
        nonlocal bytes_done, done
        done += len(content[bytes_done : parser.CurrentByteIndex].decode())
        bytes_done = parser.CurrentByteIndex
        return done

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal count
        if len(opened) > MOST_DEPTH:
            raise too_deep(name, parser.CurrentLineNumber)
        if (count := count + 1) > _MOST_ELEMENTS:
            raise PolymtError(f"{name} has over {_MOST_ELEMENTS:,} elements. Divide it.")
        found = _START_TAG.match(document, place())
        opened[-1].children.append(element := Element(tag, attributes, *found.span()))
        opened.append(element)

    def end(_: str) -> None:
        element = opened.pop()
        if document[element.content_start - 2] == "/":
            element.content_stop = element.stop = element.content_start
        else:
            element.content_stop = place()
            element.stop = document.index(">", element.content_stop) + 1

    def refuse_entity(entity: str, *_: object) -> None:
        raise PolymtError(f"{name}:{parser.CurrentLineNumber}: polymt does not expand the entity &{entity};")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        raise PolymtError(f"{name}:{error.lineno}: not valid XML: {expat.ErrorString(error.code)}") from None
    finally:
        parser.StartElementHandler = parser.EndElementHandler = None  # they hold the tree in a cycle
    return top.children[0]
