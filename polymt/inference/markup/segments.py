"""The parts of a text that are not translated, and must come back as they are."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import regex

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


Segment = list[str | Markup]

_IN_URL = r"""(?:[^\s<>"`()\u3000-\u303f\uff00-\uffef]|\([^\s<>"()]{0,200}\))"""
_URL_END = r"""(?<![.,;:!?'*\]»«”“’…])"""
_HOST = r"(?<![\w.@/-])(?:[a-z\d-]{1,63}\.){1,8}(?:com|org|net|edu|gov|io)\b"
_URL = (
    rf"(?i:(?<![a-z])(?:[a-z][a-z\d+]{{1,15}}://|www\.|mailto:){_IN_URL}+{_URL_END}|{_HOST}(?:/{_IN_URL}*{_URL_END})?)"
)
_ADDRESS = r"(?<![\p{Latin}\d_.+-])[\p{Latin}\d_.+-]{1,64}@[\p{Latin}\d-]{1,63}(?:\.[\p{Latin}\d-]{1,63}){1,8}"
_CODE = r"(?<!`)(?<ticks>`{1,5})(?!`).{1,1000}?(?<!`)\g<ticks>(?!`)"
_BRACES = r"[$%#]?\{(?:[^{}]|\{[^{}]{0,200}\}){0,400}+\}"
_PRINTF = r"%(?:\d{1,2}\$|\(\w{1,100}\))?[-+#0']{0,5}(?:\d{1,4}|\*)?(?:\.(?:\d{1,4}|\*))?(?:hh|ll|[hlLqjzt])?[a-zA-Z@]"
_PERCENT = rf"%%|%[A-Z_]{{2,50}}\b%?|(?!(?<=\d)%\p{{L}}{{2}}){_PRINTF}|%\d\b"  # but not the German 100%ig
_PLACEHOLDER = rf"{_BRACES}|{_PERCENT}|\$[A-Z_][A-Z\d_]{{1,50}}\b|&#?\w{{2,10}};"
_EMOJI = r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[#*\d]\ufe0f?\u20e3)\X"
_TAG = r"""<(?<closing>/?)(?<name>\w[\w:-]{0,50}+)(?:[\s.](?:[^<>"']|"[^"<]{0,2000}+"|'[^'<]{0,2000}+'){0,500}+)?/?>"""

_ONE_WORD = rf"(?:{_CODE}|{_ADDRESS}|{_URL}|{_PLACEHOLDER})"
_WORDS = rf"{_ONE_WORD}(?:[-/:.=_x]?{_ONE_WORD}){{0,20}}+"  # {width}x{height} stays together
_QUOTED = rf"""(?<!\w)["'“‘„«]{_WORDS}["'”’“»](?!\w)|\({_WORDS}\)"""
_ASIDE = rf"(?:{_EMOJI})+|\{{\\[^{{}}]{{1,200}}\}}"  # the second is a subtitle's styling
_OUTSIDE_TAGS = rf"(?<wall>(?<!\s) *+[\t\n\r]\s*+)|(?<aside>{_ASIDE})|(?<word>{_QUOTED}|{_WORDS})"
_WITHOUT_TAGS = regex.compile(_OUTSIDE_TAGS)
_WITH_TAGS = regex.compile(rf"(?<word><(?:{_ADDRESS}|{_URL})>)|(?<tag>{_TAG})|{_OUTSIDE_TAGS}")
_MAY_HAVE_MARKUP = regex.compile(r"[^\p{L}\p{M}\d ,.!?'’\"()-]|\.\w|[\u20e3\u2139]")
_TAKES_ITS_TURN = regex.compile(r"%(?!\d+\$|\d\b|[(%{]|[A-Z_]{2})|\{[:!}]")
PLACEHOLDER_OR_TAG = regex.compile(rf"{_PLACEHOLDER}|{_TAG}")


def parse_markup(text: str, with_tags: bool = True, quote: Callable[[str], str] = str) -> Segment:
    """`quote` gives text as the file would have it."""
    segment, done = Segment(), 0
    if _MAY_HAVE_MARKUP.search(text):
        for found in (_WITH_TAGS if with_tags else _WITHOUT_TAGS).finditer(text):
            if with_tags and found["tag"]:
                role: Role = "aside" if found[0].endswith("/>") else "close" if found["closing"] else "open"
                markup = Markup(found[0], role, found["name"].lower())
            else:
                markup = Markup(quote(found[0]), "wall" if found["wall"] else "aside" if found["aside"] else "word")
            segment += [text[done : found.start()], markup]
            done = found.end()
    return paired([*segment, text[done:]])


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
