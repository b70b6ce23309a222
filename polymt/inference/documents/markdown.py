"""Markdown, as GitHub has it. markdown-it finds each block's text, which is replaced where it lies."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.front_matter import front_matter_plugin

from polymt.core.console import warn
from polymt.inference.documents.base import Job, Span, with_spans_translated
from polymt.inference.documents.html import text_spans
from polymt.inference.markup.segments import Markup, Segment, paired, parse_markup, written

_Rule = Callable[[StateInline, bool], bool]
# What GitHub reads in plain text: a task's box, an alert, a footnote, a formula and an emoji's name.
_OPENINGS = r"^\[[ xX]\] |^\[![A-Z]+\]$|^\[\^[\w-]+\]: "
_ASIDES = r"\[\^[\w-]+\]|\$\$[^$]+\$\$|\$[^\s$\d{][^$]{0,200}(?<!\s)\$|(?<!\S):[a-z][a-z\d_]{1,40}:"
_EXTENSIONS = regex.compile(rf"({_OPENINGS})|{_ASIDES}")
_SPECIAL = regex.compile(r"[\\`*_\[\]<>|~#$]|&(?=[#\w]{1,32};)")
_BEGINS_A_BLOCK = regex.compile(r"^[ \t]*(?:\d{1,9}(?=[.)](?:\s|$))|(?=[-+=:]))")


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


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(front_matter_plugin)
    for name, rule in (
        ("backticks", rules_inline.backtick),
        ("link", rules_inline.link),
        ("image", rules_inline.image),
        ("autolink", rules_inline.autolink),
    ):
        parser.inline.ruler.at(name, _noting_source(rule))
    return parser


def _of_text(text: str) -> Segment:
    segment, done = Segment(), 0
    for found in _EXTENSIONS.finditer(text):
        segment += [
            *parse_markup(text[done : found.start()], with_tags=False),
            Markup(found[0], "wall" if found[1] else "aside"),
        ]
        done = found.end()
    return segment + parse_markup(text[done:], with_tags=False)


def _of_tag(text: str) -> Markup:
    if (tag := regex.match(r"<(/?)([\w-]+)", text)) is None or text.endswith("/>"):
        return Markup(text, "wall" if text.startswith("<br") else "aside")
    return Markup(text, "wall" if tag[2] == "br" else "close" if tag[1] else "open", tag[2].lower())


def _parts(tokens: Sequence[Token], new_line: str) -> Iterator[str | Markup]:
    """Lines are joined, so only a hard break needs `new_line`."""
    in_autolink, after_alert = False, False
    for token in tokens:
        kind, _, side = token.type.rpartition("_")
        source, ending = (token.meta.get(key, "").replace("\n", " ") for key in ("source", "ending"))
        if token.markup == "autolink":
            in_autolink = side == "open"
            if not in_autolink:
                yield Markup(source, "word")
        elif token.type == "text":
            yield from () if in_autolink else _of_text(token.content)
        elif token.type == "softbreak":
            yield Markup(new_line, "wall") if after_alert else " "
        elif token.type == "hardbreak":
            yield Markup(f"\\{new_line}", "wall")
        elif token.type == "code_inline":
            yield Markup(source, "word")
        elif token.type == "image":
            yield from (Markup("![", "wall"), *_parts(token.children or [], new_line), Markup(ending, "wall"))
        elif token.type == "html_inline":
            yield _of_tag(token.content.replace("\n", " "))
        else:
            text = token.markup if kind != "link" else "[" if side == "open" else ending
            yield Markup(text, "open" if side == "open" else "close", f"markdown {kind}")
        after_alert = token.type == "text" and token.content.startswith("[!")


def _structure(tokens: Sequence[Token]) -> Counter[tuple[Any, ...]]:
    found = Counter[tuple[Any, ...]]()
    for token in tokens:
        if token.type not in ("text", "softbreak"):
            found[
                token.type,
                token.attrs.get("href"),
                token.attrs.get("src"),
                token.type == "code_inline" and token.content,
            ] += 1
            found += _structure(token.children or [])
    return found


@dataclass(frozen=True)
class _Writer:
    """For one block. What it writes must parse as the block did."""

    parser: MarkdownIt
    references: dict[str, Any]
    token: Token
    original: str
    new_line: str
    in_table: bool
    place: str

    def _written(self, segment: Segment) -> str:
        text = written(segment, lambda run: _SPECIAL.sub(r"\\\g<0>", run).replace("!", "\0"))
        text = text.replace("\0[", "\\![").replace("\0", "!")  # or a link would become an image
        lines = [line.strip(" \t") for line in text.split(self.new_line)]
        return self.new_line.join(_BEGINS_A_BLOCK.sub(r"\g<0>\\", line) for line in lines)

    def __call__(self, segment: Segment) -> str:
        # Whether * and _ emphasise depends on their neighbours. With spaces outside them, they always do.
        spaced = [
            piece
            for part in segment
            for role in [part.role if isinstance(part, Markup) and part.name.startswith("markdown") else ""]
            for piece in ([" ", part] if role == "open" else [part, " "] if role == "close" else [part])
        ]
        for text in (self._written(segment), self._written(_without_inner_spaces(spaced))):
            (parsed,) = self.parser.parseInline(text.replace(self.new_line, "\n"), self.references)
            if _structure(parsed.children or []) == _structure(self.token.children or []):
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


def _spans(document: str, job: Job) -> Iterator[Span]:
    parser, references = _parser(), dict[str, Any]()
    starts = [0, *accumulate(len(line) + 1 for line in document.split("\n"))]
    done, in_table = 0, False
    for token in parser.parse(document, references):
        in_table = token.type == "table_open" or (in_table and token.type != "table_close")
        if not (token.map and token.content):
            continue
        first, after = token.map
        if token.type == "html_block" and (start := document.find(token.content, starts[first], starts[after])) >= 0:
            yield from (
                span._replace(start=start + span.start, stop=start + span.stop) for span in text_spans(token.content)
            )
        elif token.type == "inline":
            lines = [line.strip() for line in token.content.replace("|", "\\|" if in_table else "|").split("\n")]
            start = document.find(lines[0], max(done, starts[first]), starts[first + 1])
            last = (
                document.rfind(lines[-1], starts[first + len(lines) - 1], starts[first + len(lines)])
                if lines[1:]
                else start
            )
            if min(start, last) < 0:
                warn(f"{job.name}:{first + 1}: this stays as it was, since its place in the line is unclear")
                continue
            done = last + len(lines[-1])
            new_line = "\n" + (document[starts[first + len(lines) - 1] : last] if lines[1:] else "")
            write = _Writer(
                parser, references, token, document[start:done], new_line, in_table, f"{job.name}:{first + 1}"
            )
            yield Span(start, done, paired(_parts(token.children or [], new_line)), write)


def convert(document: str, job: Job) -> str:
    return with_spans_translated(document, list(_spans(document, job)), job)
