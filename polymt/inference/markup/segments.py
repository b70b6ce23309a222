"""The parts of a text that are not translated, and must come back as they are."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import regex

from polymt.inference.markup import icu

# word:  it takes part in the sentence, as a placeholder does
# aside: it stands between words, as an emoji does
# open and close: a pair around some words. Pairs are properly nested
# cut:   it divides a sentence, and needs words on both sides, as the boundary between two subtitles does
# wall:  no sentence goes across it
Role = Literal["word", "aside", "open", "close", "cut", "wall"]


@dataclass(frozen=True, eq=False)
class Markup:
    text: str  # as the file has it
    role: Role
    name: str = ""  # a tag's, by which `paired` finds its other half
    example: str = ""  # what the model sees in its place, such as a number


Segment = list[str | Markup]

STAND_INS = range(0xD800, 0xE000)  # characters that no text has, and that may so stand for a file's own markup
COUNT = "count "  # with its branch's selector, the name of ICU's #
_ICU = "icu"

_IN_URL = r"""(?:[^\s<>"`()\u3000-\u303f\uff00-\uffef]|\([^\s<>"()]{0,200}\))"""
_URL_END = r"""(?<![.,;:!?'*\]»«”“’…])"""
_HOST = r"(?<![\w.@/-])(?:[a-z\d-]{1,63}\.){1,8}(?:com|org|net|edu|gov|io)\b"
_URL = (
    rf"(?i:(?<![a-z])(?:[a-z][a-z\d+]{{1,15}}://|www\.|mailto:){_IN_URL}+{_URL_END}|{_HOST}(?:/{_IN_URL}*{_URL_END})?)"
)
_ADDRESS = r"(?<![\p{Latin}\d_.+-])[\p{Latin}\d_.+-]{1,64}@[\p{Latin}\d-]{1,63}(?:\.[\p{Latin}\d-]{1,63}){1,8}"
# Sphinx has a role before it, or the _ of a link after it.
_CODE = r"(?::[\w:+.-]{1,50}:)?(?<!`)(?<ticks>`{1,5})(?!`).{1,1000}?(?<!`)\g<ticks>(?!`)(?:_{1,2}(?!\w))?"
_BRACES = r"[$%#]?\{(?:[^{}]|\{[^{}]{0,200}\}){0,400}+\}"
_PRINTF = r"%(?:\d{1,2}\$|\(\w{1,100}\))?[-+#0']{0,5}(?:\d{1,4}|\*)?(?:\.(?:\d{1,4}|\*))?(?:hh|ll|[hlLqjzt])?[a-zA-Z@]"
_NAMED = r"%(?!(?:hh|ll|[hlLqjzt])[a-z]%)[A-Za-z_]\w{1,50}%(?![%\w])|%[A-Z_]{2,50}\b%?|%<\w{1,50}>[\d.]{0,5}[a-z]"
_PERCENT = rf"%%|{_NAMED}|%L?\d\d?\b(?![$.]\w)|(?!(?<=\d)%\p{{L}}{{2}}){_PRINTF}|%\d\b"  # but not the German 100%ig
_DOLLAR = r"\$t\([^()]{1,200}\)|\$[A-Z_][A-Z\d_]{1,50}\b\$?"
_DOLLAR += r"|(?<!\w)\$(?:[a-zA-Z_]\w{0,50}\$?|[1-4](?![.,]?\d|\w| [mb]illion))"  # more is money, in plain text
# Laravel's, and Vue's.
_COLON = r"""(?<![^\s("'“«>/]):[A-Za-z_]\w{1,50}+(?![:`])|(?<!\S)@(?:\.\w{1,20})?:\w[\w.]{0,100}(?<!\.)"""
_PLACEHOLDER = rf"{_BRACES}|{_PERCENT}|{_DOLLAR}|{_COLON}|&#?\w{{2,10}};"
_EMOJI = r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[#*\d]\ufe0f?\u20e3)\X"
_TAG = r"""<(?<closing>/?)(?<name>\w[\w:-]{0,50}+)(?:[\s.](?:[^<>"']|"[^"<]{0,2000}+"|'[^'<]{0,2000}+'){0,500}+)?/?>"""

# The second is a subtitle's styling.
_ASIDE = rf"(?:{_EMOJI})+|\{{\\[^{{}}]{{1,200}}\}}|\x1b\[[\d;]{{0,20}}m|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\p{{Cs}}]"
_PLAIN_WORDS = r"(?<![a-zA-Z])(?:[a-zA-Z]++,? (?=[a-zA-Z]))++(*SKIP)(*FAIL)"  # for speed: no markup begins in them
_MAY_HAVE_MARKUP = regex.compile(r"[^\p{L}\p{M}\d ,.!?'’\"()-]|\.\w|--\w|[\u20e3\u2139]")
_TAKES_ITS_TURN = regex.compile(rf"(?:{_NAMED})(*SKIP)(*FAIL)|%(?!\d+\$|L?\d\d?\b(?!\.\w)|[(%{{])|\{{[:!}}]")
_ICU_SIGN = regex.compile(rf"(?:''|\{{[^{{}}]*\}}|<\w[^<>]*>|{_URL})(*SKIP)(*FAIL)|({icu.QUOTED}|#)")
PLACEHOLDER = regex.compile(_PLACEHOLDER)
PLACEHOLDER_OR_TAG = regex.compile(rf"{_PLACEHOLDER}|{_TAG}")


class Syntax(NamedTuple):
    """What one kind of text has besides, as regular expressions."""

    placeholder: str = ""
    markup: str = ""  # each alternative is a group that has its role for a name


_PLAIN = Syntax()


@cache
def _pattern(with_tags: bool, syntax: Syntax) -> regex.Pattern[str]:
    word = "|".join(filter(None, [_CODE, _ADDRESS, _URL, syntax.placeholder, _PLACEHOLDER]))
    words = rf"(?:{word})(?:[-/:.=_x]?(?:{word})){{0,20}}+"  # {width}x{height} stays together
    quoted = rf"""(?<!\w)["'“‘„«]{words}["'”’“»](?!\w)|\({words}\)"""
    tags = rf"(?<word><(?:{_ADDRESS}|{_URL})>)|(?<tag>{_TAG})" if with_tags else ""
    others = rf"(?<aside>{_ASIDE})|(?<word>{quoted}|{words})"
    wall = r"(?<wall>(?<!\s) *+[\t\n\r]\s*+)"
    return regex.compile("|".join(filter(None, [_PLAIN_WORDS, tags, others, syntax.markup, wall])))


def _parts(text: str, pattern: regex.Pattern[str], quote: Callable[[str], str]) -> Iterator[str | Markup]:
    done = 0
    for found in pattern.finditer(text) if _MAY_HAVE_MARKUP.search(text) else ():
        role: Any = found.lastgroup
        if role == "tag":
            role = "aside" if found[0].endswith("/>") else "close" if found["closing"] else "open"
            markup = Markup(found[0], role, found["name"].lower())
        else:
            markup = Markup(quote(found[0]), role, found[0] if role in ("open", "close") else "")
        yield from (text[done : found.start()], markup)
        done = found.end()
    yield text[done:]


def _of_message(
    message: icu.Message, of_text: Callable[[str], Iterator[str | Markup]], count: str = ""
) -> Iterator[str | Markup]:
    """Each branch is a text of its own. Within a plural, # is its number."""
    for part in message:
        if isinstance(part, icu.Choice):
            yield Markup(part.head, "wall", _ICU)
            for opening, selector, inner in part.branches:
                yield Markup(opening, "wall", _ICU)
                yield from _of_message(inner, of_text, COUNT + selector if part.kind == "plural" else count)
                yield Markup("}", "wall", _ICU)
            yield Markup(part.end, "wall", _ICU)
            continue
        for at, text in enumerate(_ICU_SIGN.split(part)):
            if at % 2:
                yield Markup(text, "word", count if text == "#" else "")
            else:
                yield from of_text(text.replace("''", "'"))


def parse_markup(
    text: str, with_tags: bool = True, quote: Callable[[str], str] = str, syntax: Syntax = _PLAIN
) -> Segment:
    """`quote` gives text as the file would have it."""
    pattern = _pattern(with_tags, syntax)
    if with_tags and (message := icu.parse(text)):
        return paired(_of_message(message, lambda text: _parts(text, pattern, quote)))
    return paired(_parts(text, pattern, quote))


def is_icu(segment: Segment) -> bool:
    return any(isinstance(part, Markup) and part.name == _ICU for part in segment)


def paired(parts: Iterable[str | Markup]) -> Segment:
    """A tag that lacks its other half becomes an aside."""
    segment, waiting, names = [part for part in parts if part], list[tuple[int, Markup]](), Counter[str]()
    alone: list[tuple[int, Markup]] = []
    for at, part in enumerate(segment):
        if isinstance(part, Markup) and part.role == "open":
            waiting.append((at, part))
            names[part.name] += 1
        elif isinstance(part, Markup) and part.role == "close":
            if not names[part.name]:
                alone.append((at, part))
                continue
            while waiting[-1][1].name != part.name:
                names[waiting[-1][1].name] -= 1
                alone.append(waiting.pop())
            names[waiting.pop()[1].name] -= 1
    for at, markup in alone + waiting:
        segment[at] = replace(markup, role="aside")
    return segment


def takes_its_turn(markup: str | Markup) -> bool:
    """Whether it is a placeholder such as %s, which gets the next argument, and so may not change places."""
    return isinstance(markup, Markup) and markup.role == "word" and bool(_TAKES_ITS_TURN.search(markup.text))


def text_of(segment: Segment) -> str:
    return "".join(part for part in segment if isinstance(part, str))


def written(segment: Segment, escape: Callable[[str], str] = str) -> str:
    """Each run of text is escaped whole."""
    parts, run = [], ""
    for part in segment:
        if isinstance(part, str):
            run += part
        else:
            parts += [escape(run), part.text]
            run = ""
    return "".join([*parts, escape(run)])


def written_line(segment: Segment) -> str:
    """As plain text. In an ICU message, the model's own signs must not become syntax."""
    return written(segment, icu.harmless if is_icu(segment) else str)
