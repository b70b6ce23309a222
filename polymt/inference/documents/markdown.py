"""Markdown, as GitHub and the common site generators have it. markdown-it finds each block's text."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from polymt.core.console import warn
from polymt.data.formats.base import MOST_DEPTH, too_deep
from polymt.inference.documents.base import Job, Span, with_spans_translated
from polymt.inference.documents.html import text_spans
from polymt.inference.documents.markdown_extensions import KEPT_BLOCK, KEPT_INLINE, TITLE
from polymt.inference.markup.segments import STAND_INS, Markup, Segment, paired, parse_markup, written

_Rule = Callable[[StateInline, bool], bool]
_MOST_INLINE_NESTING = 20  # markdown-it's own default. Each bracket takes time for each level
_NOT_IN_TITLE = regex.compile(r'["\[\]{}<>`*\\]')
_STAND_IN = regex.compile(r"(\p{Cs})")
_SPECIAL = regex.compile(r"[\\`*\[\]<>|~#${]|(?<![^\W_])_|_(?![^\W_])|&(?=[#\w]{1,32};)")
_BEGINS_A_BLOCK = regex.compile(r"(?<=\A|\\\n|\]\n)[ \t]*(?:\d{1,9}(?=[.)](?:\s|$))|(?=[-+=?\0]|:(?!\w)))")


def _noting_source(rule: _Rule) -> _Rule:
    """The rule's last token gets the text that it was made from."""

    def noting(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        if not rule(state, silent):
            return False
        if len(state.tokens) > count:
            token = state.tokens[-1]
            token.meta["source"] = state.src[start : state.pos]
            if token.type == "image" or (token.type == "link_close" and token.markup != "autolink"):
                stop, state.pos = state.pos, start
                bracket = start + (token.type == "image")
                end = state.md.helpers.parseLinkLabel(state, bracket)
                state.pos, ending = stop, state.src[end:stop]
                # A link whose text is also its label must now name that apart.
                token.meta["ending"] = f"][{state.src[bracket + 1 : end]}]" if ending in ("]", "][]") else ending
        return True

    return noting


def _kept_block(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    found = KEPT_BLOCK.match(state.src, state.bMarks[line] + state.tShift[line])
    if not found or state.is_code_block(line):
        return False
    if (after := line + found[0].count("\n") + 1) > end:
        return False
    if not silent:
        state.push("kept", "", 0).map = [line, after]
        state.line = after
    return True


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": MOST_DEPTH + 3}).enable(["table", "strikethrough"])
    parser.use(front_matter_plugin).use(admon_plugin).use(deflist_plugin)
    parser.use(footnote_plugin, inline=False, move_to_end=False)
    parser.block.ruler.after("code", "kept", _kept_block, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    for name, rule in (
        ("backticks", rules_inline.backtick),
        ("link", rules_inline.link),
        ("image", rules_inline.image),
        ("autolink", rules_inline.autolink),
    ):
        parser.inline.ruler.at(name, _noting_source(rule))
    return parser


def _of_text(text: str, kept: dict[str, Markup]) -> Segment:
    segment = Segment()
    for piece in _STAND_IN.split(text):
        segment += [kept[piece]] if piece in kept else parse_markup(piece, with_tags=False)
    return segment


def _masked(text: str) -> tuple[str, dict[str, Markup]]:
    """With one character in place of each thing that is kept as it is."""
    kept = dict[str, Markup]()

    def stand_in(found: regex.Match[str]) -> str:
        if len(kept) == len(STAND_INS):
            return found[0]
        kept[sign := chr(STAND_INS[len(kept)])] = Markup(found[0], found.lastgroup)
        return sign

    return KEPT_INLINE.sub(stand_in, text), kept


def _of_tag(text: str) -> Markup:
    if (tag := regex.match(r"<(/?)([\w-]+)", text)) is None or text.endswith("/>"):
        return Markup(text, "wall" if text.startswith("<br") else "aside")
    return Markup(text, "wall" if tag[2] == "br" else "close" if tag[1] else "open", tag[2].lower())


def _parts(tokens: Sequence[Token], kept: dict[str, Markup]) -> Iterator[str | Markup]:
    """Lines are joined, but for a hard break."""
    in_autolink = False
    for token in tokens:
        kind, _, side = token.type.rpartition("_")
        source, ending = (token.meta.get(key, "").replace("\n", " ") for key in ("source", "ending"))
        if token.markup == "autolink":
            in_autolink = side == "open"
            if not in_autolink:
                yield Markup(source, "word")
        elif token.type == "text":
            yield from () if in_autolink else _of_text(token.content, kept)
        elif token.type == "softbreak":
            yield " "
        elif token.type == "hardbreak":
            yield Markup("\\\n", "wall")
        elif token.type == "code_inline":
            yield Markup(source, "word")
        elif token.type == "image":
            yield from (Markup("![", "wall"), *_parts(token.children or [], kept), Markup(ending, "wall"))
        elif token.type == "html_inline":
            yield _of_tag(token.content.replace("\n", " "))
        else:
            text = token.markup if kind != "link" else "[" if side == "open" else ending
            yield Markup(text, "open" if side == "open" else "close", f"markdown {kind}")


def _structure(tokens: Sequence[Token]) -> Counter[tuple[Any, ...]]:
    found = Counter[tuple[Any, ...]]()
    for token in tokens:
        if token.type not in ("text", "softbreak"):
            found[token.type, token.type == "code_inline" and token.content] += 1
            found += _structure(token.children or [])
    return found


@dataclass(frozen=True)
class _Writer:
    """For one block. What it writes must parse as the block did."""

    parser: MarkdownIt
    references: dict[str, Any]
    content: str  # as the parser gave it
    original: str
    new_line: str
    in_table: bool
    place: str

    def _parsed(self, text: str) -> tuple[list[Token], dict[str, Markup]]:
        masked, kept = _masked(text)
        return self.parser.parseInline(masked, self.references)[0].children or [], kept

    def segment(self) -> Segment:
        tokens, kept = self._parsed(self.content)
        table = {ord(sign): markup.text for sign, markup in kept.items()}
        parts = _parts(tokens, kept)
        return paired(x if isinstance(x, str) else replace(x, text=x.text.translate(table)) for x in parts)

    def _shape(self, text: str) -> Counter[tuple[Any, ...]]:
        return _structure(self._parsed(text)[0])

    def _written(self, segment: Segment) -> str:
        text = written(segment, lambda run: _SPECIAL.sub(r"\\\g<0>", run).replace("!", "\0"))
        text = text.replace("\0[", "\\![")  # or a link would become an image
        return _BEGINS_A_BLOCK.sub(r"\g<0>\\", text.strip(" \t")).replace("\0", "!")

    def __call__(self, segment: Segment) -> str:
        # Whether * and _ emphasise depends on their neighbours. With spaces outside them, they always do.
        spaced = [
            piece
            for part in segment
            for role in [part.role if isinstance(part, Markup) and part.name.startswith("markdown") else ""]
            for piece in ([" ", part] if role == "open" else [part, " "] if role == "close" else [part])
        ]
        for text in (self._written(segment), self._written(_without_inner_spaces(spaced))):
            if self._shape(text) == self._shape(self.content):
                text = text.replace("\n", self.new_line)
                return regex.sub(r"(?<!\\)\|", r"\\|", text) if self.in_table else text
        warn(f"{self.place}: this stays as it was, since its translation would change the markup")
        return self.original


def _without_inner_spaces(segment: Segment) -> Segment:
    def role_at(at: int) -> str:
        return part.role if 0 <= at < len(segment) and isinstance(part := segment[at], Markup) else ""

    return [
        part
        for at, part in enumerate(segment)
        if part != " " or (role_at(at - 1) != "open" and role_at(at + 1) != "close")
    ]


def _html_spans(token: Token, lines: list[str], start: int, job: Job) -> Iterator[Span]:
    """In a list or a quote, the parser sees spaces in place of their marks."""
    inner = token.content.split("\n")
    masked = "\n".join(text.lstrip().rjust(len(line)) for line, text in zip(lines, inner, strict=False))
    for span in text_spans(masked, job):
        yield span._replace(start=start + span.start, stop=start + span.stop)


def _title_span(document: str, start: int, stop: int) -> Iterator[Span]:
    """Of an admonition or a tab."""
    if found := TITLE.search(document, start, stop):
        start, stop = found.span("title")
        yield Span(start, stop, parse_markup(found["title"]), partial(written, escape=partial(_NOT_IN_TITLE.sub, "")))


def _spans(document: str, job: Job) -> Iterator[Span]:
    parser, references, lines = _parser(), dict[str, Any](), document.split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    done, in_table, is_title = 0, False, False
    as_admonitions = regex.sub(r'(?m)(?<=^ *)===(?=\+? +")', "???", document)  # MkDocs' tabs hold text as they do
    tokens = parser.disable(["inline", "text_join"]).parse(as_admonitions, references)  # a block's text is parsed later
    parser.enable(["inline", "text_join"]).options["maxNesting"] = _MOST_INLINE_NESTING
    for token in tokens:
        in_table = token.type == "table_open" or (in_table and token.type != "table_close")
        is_title = token.type == "admonition_title_open" or (is_title and token.type != "admonition_title_close")
        if not token.map or is_title:
            continue
        first, after = token.map
        if token.level > MOST_DEPTH:
            raise too_deep(job.name, first + 1)
        if token.type in ("kept", "admonition_open"):
            yield from _title_span(document, starts[first], starts[first + 1] - 1)
        elif token.type == "html_block":
            yield from _html_spans(token, lines[first:after], starts[first], job)
        elif token.type == "inline" and token.content:
            own = [line.strip() for line in token.content.replace("|", "\\|" if in_table else "|").split("\n")]
            last_line = starts[first + len(own) - 1]
            if in_table:
                start = last = document.find(own[0], max(done, starts[first]), starts[first + 1])
            else:
                start = document.rfind(own[0], starts[first], starts[first + 1])
                last = document.rfind(own[-1], last_line, starts[first + len(own)])
            if min(start, last) < 0:
                warn(f"{job.name}:{first + 1}: this stays as it was, since its place in the line is unclear")
                continue
            done, new_line = last + len(own[-1]), "\n" + (document[last_line:last] if own[1:] else "")
            writer = _Writer(
                parser, references, token.content, document[start:done], new_line, in_table, f"{job.name}:{first + 1}"
            )
            yield Span(start, done, writer.segment(), writer)


def convert(document: str, job: Job) -> str:
    return with_spans_translated(document, list(_spans(document, job)), job)
