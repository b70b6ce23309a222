"""HTML. Python's parser tells where each tag lies, and everything but the text stays as it was written."""

import html
from collections.abc import Sequence
from functools import partial
from html.parser import HTMLParser
from itertools import accumulate

import regex

from polymt.core.console import warn
from polymt.data.formats.xml_tree import with_attributes
from polymt.inference.documents.base import (
    Edit,
    Job,
    Span,
    edited,
    edits_of,
    is_right_to_left,
    language_named,
    names_another,
)
from polymt.inference.markup.segments import Markup, Role, Segment, paired, parse_markup, written

INLINE_TAGS = {"a", "abbr", "b", "bdi", "bdo", "big", "cite", "data", "del", "dfn", "em", "font", "i", "ins", "label"}
INLINE_TAGS |= {"mark", "q", "s", "small", "span", "strike", "strong", "sub", "sup", "time", "u"}
_INLINE_AND_EMPTY = {"img", "input", "wbr"}
_CODE = {"code", "kbd", "samp", "tt", "var", "math", "svg"}  # these stand in a sentence as a word
_NO_TEXT = {"script", "style", "pre", "textarea"}
_WITHOUT_AN_END = {"area", "base", "br", "col", "embed", "hr", "link", "meta", "source", "track", *_INLINE_AND_EMPTY}
_ATTRIBUTE = regex.compile(r"""(?<=[\s"'/])(?<name>[^\s"'<>/=]++)\s*=\s*(?<value>"[^"]*"|'[^']*'|[^\s>]+)""")
_SHOWN_ATTRIBUTES = {"alt", "title", "placeholder", "aria-label"}
_SHOWN_META = {"description", "og:title", "og:description", "twitter:title", "twitter:description"}
_MAY_LACK_AN_END = {"p", "li", "dt", "dd", "td", "th", "tr", "option"}
_SPACES = regex.compile(r"[ \t\n\r\f]+")
# Of Jinja, Django, Liquid, Handlebars, Hugo, PHP and ERB. What prints a value is a word, and no text crosses the rest.
_INSIDE = r"(?:(?!\{[{%#]|<%|</(?:script|style|pre|code|p)>).)*?"  # so that a stray opening takes nothing with it
TEMPLATE_TAG = (
    r"(?s:(?<aside>\{%-?\s*+(?<block>comment|highlight)\b(?:(?!\{%-?\s*+\g<block>).)*?end\g<block>\s*+-?%\}"
    r"|\{#(?:(?!\{#|</style>).)*?#\})"
    rf"|(?<wall>\{{%{_INSIDE}%\}}|\{{\{{[-~]?\s*+(?:[#^]|[<%]? */|(?:if|else|end|range|with)\b){_INSIDE}\}}\}})"
    rf"|(?<word>\{{\{{[{{%]?+{_INSIDE}\}}\}}++|<\?(?:=|php\s++echo\b).*?(?:\?>|\Z)|<%={_INSIDE}%>)"
    rf"|(?<wall><\?php\b.*?(?:\?>|\Z)|<%{_INSIDE}%>))"
)
_TEMPLATE_TAG = regex.compile(TEMPLATE_TAG)


def _escape(text: str, quote: bool = False) -> str:
    """A brace of the model's must not open a template tag."""
    return html.escape(text, quote).replace("{", "&#123;")


def _segment_of(text: str, quote: bool = False) -> Segment:
    def of_text(text: str) -> Segment:
        return parse_markup(_SPACES.sub(" ", html.unescape(text)), False, partial(html.escape, quote=quote))

    segment, done = Segment(), 0
    for found in _TEMPLATE_TAG.finditer(text):
        segment += [*of_text(text[done : found.start()]), Markup(found[0], found.lastgroup)]
        done = found.end()
    return segment + of_text(text[done:])


def _quoted(mark: str, segment: Segment) -> str:
    return mark + written(segment, partial(_escape, quote=True)) + mark


class _Finder(HTMLParser):
    """A span of text is all between two tags that are not inline."""

    def __init__(self, document: str, source: str | None, to: str) -> None:
        super().__init__(convert_charrefs=True)
        self.texts: list[Span] = []
        self.attributes: list[Span] = []
        self.tags: list[Edit] = []  # those that name the language
        self._source, self._to = source, to
        self._document, self._line_starts = document, [0, *accumulate(len(line) + 1 for line in document.split("\n"))]
        self._parts: list[tuple[int, Role | None, str]] = []  # where each begins, its role unless it is text, its name
        self._skipped: list[str] = []  # the element that is not translated, once for each time that it is open
        # The parser sees a template tag as so many letters.
        masked = _TEMPLATE_TAG.sub(lambda found: regex.sub(r"[^\n]", "\ue000", found[0]), document)
        self.feed(masked + "<")  # which ends the last text. `close` takes quadratic time on a tag that never ends
        self._end_span(self._offset)
        self.is_whole = self._offset == len(document) and not self._skipped

    @property
    def _offset(self) -> int:
        line, column = self.getpos()
        return self._line_starts[line - 1] + column

    def _end_span(self, stop: int) -> None:
        parts, self._parts, segment = self._parts, [], Segment()
        if not parts:
            return
        for (start, role, name), end in zip(parts, [*(start for start, *_ in parts[1:]), stop], strict=True):
            segment += (
                [Markup(self._document[start:end], role, name)] if role else _segment_of(self._document[start:end])
            )
        whole = self._document[parts[0][0] : stop]
        start, stop = stop - len(whole.lstrip(" \t\n")), parts[0][0] + len(whole.rstrip(" \t\n"))
        segment = paired(segment)
        if segment:
            for at, strip in ((0, str.lstrip), (-1, str.rstrip)):
                segment[at] = strip(part, " ") if isinstance(part := segment[at], str) else part
        self.texts.append(Span(start, stop, segment, partial(written, escape=_escape)))

    def _add(self, role: Role | None, name: str = "") -> None:
        if not self._skipped and not (role is None and self._parts and self._parts[-1][1] is None):
            self._parts.append((self._offset, role, name))

    def _note_attributes(self, tag: str, values: dict[str, str | None]) -> None:
        shown = set(_SHOWN_ATTRIBUTES)
        if tag == "meta" and (values.get("name") or values.get("property") or "").lower() in _SHOWN_META:
            shown.add("content")
        if (
            tag == "input"
            and (values.get("type") or "").lower() in ("button", "reset", "submit")
            and "name" not in values
        ):
            shown.add("value")  # with a name, it is sent to the server
        for found in _ATTRIBUTE.finditer(self.get_starttag_text() or ""):
            if found["name"].lower() in shown:
                start, stop = (self._offset + place for place in found.span("value"))
                value = self._document[start:stop]
                mark, value = (value[0], value[1:-1]) if value[0] in "\"'" else ('"', value)
                self.attributes.append(Span(start, stop, _segment_of(value, quote=True), partial(_quoted, mark)))

    def _is_in_another_language(self, tag: str, values: dict[str, str | None]) -> bool:
        """A quotation in a third language stays. The page, and what names the source's language, get the target's."""
        code = values.get("lang") or values.get("xml:lang") or ""
        if tag in ("html", "body"):
            self._source = self._source or language_named(code)
        elif not (code and language_named(code)):
            return False
        elif self._source and names_another(code, self._source):
            return True
        is_fixed = "\ue000" not in (self.get_starttag_text() or "")
        if is_fixed and (tag == "html" or code):
            changes: dict[str, str] = {key: self._to for key in ("lang", "xml:lang") if key in values}
            changes = changes or {"lang": self._to}
            if is_right_to_left(self._to) or (values.get("dir") or "").lower() == "rtl":
                changes["dir"] = "rtl" if is_right_to_left(self._to) else "ltr"
            text = self.get_starttag_text() or ""
            self.tags.append((self._offset, self._offset + len(text), with_attributes(text, changes)))
        return False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        has_end = tag not in _WITHOUT_AN_END and not (self.get_starttag_text() or "").endswith("/>")
        if self._skipped == [tag] and tag in _MAY_LACK_AN_END:
            self._skipped = []
        if self._skipped:
            if tag == self._skipped[0] and has_end:
                self._skipped += [tag]
            return
        values = dict(attrs)
        is_kept = (values.get("translate") or "").lower() == "no" or "notranslate" in (
            values.get("class") or ""
        ).split()
        is_kept = is_kept or self._is_in_another_language(tag, values)
        if tag in _CODE or (is_kept and tag in INLINE_TAGS):
            self._add("word")
        elif tag in INLINE_TAGS | _INLINE_AND_EMPTY:
            self._add("open" if has_end else "aside", tag)
        else:
            self._end_span(self._offset)
        if has_end and (is_kept or tag in _CODE | _NO_TEXT):
            self._skipped.append(tag)
        elif not is_kept:
            self._note_attributes(tag, values)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        if self._skipped:
            del self._skipped[: tag == self._skipped[0]]
        elif tag in INLINE_TAGS:
            self._add("close", tag)
        else:
            self._end_span(self._offset)

    def handle_data(self, data: str) -> None:
        self._add(None)

    def handle_comment(self, data: str) -> None:
        self._add("aside")

    def handle_decl(self, decl: str) -> None:
        if not self._skipped:
            self._end_span(self._offset)

    def handle_pi(self, data: str) -> None:
        self._add("aside")

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Browsers take <![ for a comment. Python's parser fails on most."""
        return self.parse_bogus_comment(i)


def text_spans(document: str, job: Job) -> list[Span]:
    return _Finder(document, job.source, job.to).texts


def convert_all(documents: Sequence[str], job: Job) -> list[str]:
    """Attributes lie within the markup of the text's spans, so each kind is changed in a pass of its own."""
    documents, found = list(documents), [_Finder(document, job.source, job.to) for document in documents]
    if not all(finder.is_whole for finder in found):
        warn(f"{job.name}: a tag, comment or piece of code is never closed, so what follows it stays as it was")
    for kind in ("attributes", "texts"):
        for at, edits in enumerate(edits_of([getattr(finder, kind) for finder in found], job)):
            documents[at] = edited(documents[at], edits)
            if edits and (kind == "attributes" or found[at].tags):
                found[at] = _Finder(documents[at], job.source, job.to)
    return [edited(document, finder.tags) for document, finder in zip(documents, found, strict=True)]


def convert(document: str, job: Job) -> str:
    return convert_all([document], job)[0]
