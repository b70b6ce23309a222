"""ICU's messages, as in {n, plural, one {# dog} other {# dogs}}. Only their branches are text."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import regex

from polymt.core.config.languages import locale_of
from polymt.core.errors import PolymtError
from polymt.data.formats.base import MOST_DEPTH

QUOTED = r"'[{}#](?:[^']|'')*+'"
LARGEST_EXAMPLE = 200  # every plural form that is in common use has a number up to this

_HEAD = regex.compile(r"\{\s*+[\w.]++\s*+,\s*+(?<kind>plural|selectordinal|select)\s*+,(?:\s*+offset\s*+:\s*+\d++)?")
_SELECTOR = regex.compile(r"\s*+(?<selector>[^\s{}]++)\s*+\{")
_END = regex.compile(r"\s*+\}")
_SIGN = regex.compile(rf"(?:''|{QUOTED})(*SKIP)(*FAIL)|[{{}}]")
_HARMLESS = str.maketrans({"{": "(", "}": ")", "#": None})


class Branch(NamedTuple):
    opening: str  # up to its brace
    selector: str
    message: "Message"


class Choice(NamedTuple):
    head: str
    kind: str
    branches: list[Branch]
    end: str


Message = list[str | Choice]


class _Malformed(Exception):
    pass


def _choice(head: regex.Match[str], depth: int) -> tuple[Choice, int]:
    text, at, branches = head.string, head.end(), []
    if depth > MOST_DEPTH:
        raise PolymtError(f"a message is nested more than {MOST_DEPTH} levels deep: {text[:60]}")
    while found := _SELECTOR.match(text, at):
        message, at = _message(text, found.end(), depth + 1)
        branches.append(Branch(found[0], found["selector"], message))
    if not (branches and (end := _END.match(text, at))):
        raise _Malformed
    return Choice(head[0], head["kind"], branches, end[0]), end.end()


def _message(text: str, start: int, depth: int) -> tuple[Message, int]:
    """Up to the brace that ends it, and the place after that."""
    message, at, open_braces = Message(), start, 0
    while sign := _SIGN.search(text, at):
        if not open_braces and (head := _HEAD.match(text, sign.start())):
            choice, at = _choice(head, depth)
            message += [text[start : sign.start()], choice]
            start = at
        elif sign[0] == "}" and depth and not open_braces:
            return [*message, text[start : sign.start()]], sign.end()
        else:
            at, open_braces = sign.end(), max(open_braces + (1 if sign[0] == "{" else -1), 0)
    if depth:
        raise _Malformed
    return [*message, text[start:]], len(text)


def parse(text: str) -> Message | None:
    """None if it has no choice, or is not well formed. Text and choices take turns, with text at both ends."""
    try:
        message = _message(text, 0, 0)[0] if "{" in text and _HEAD.search(text) else []
    except _Malformed:
        return None
    return message if len(message) > 1 else None


def _pieces(message: Message) -> Iterator[str]:
    for part in message:
        if isinstance(part, str):
            yield part
        else:
            yield part.head
            yield from (f"{branch.opening}{unparsed(branch.message)}}}" for branch in part.branches)
            yield part.end


def unparsed(message: Message) -> str:
    return "".join(_pieces(message))


def harmless(text: str) -> str:
    """Programs differ in how they quote, so nothing is left that needs it."""
    return regex.sub(r"\A'|'(?='|\Z)", "’", text.translate(_HARMLESS))


@cache
def plural_numbers(language: str) -> dict[str, list[int]]:
    """By CLDR's category, the numbers that have it. Zero comes last, since it is a poor example."""
    locale, numbers = locale_of(language), dict[str, list[int]]()
    for number in (*range(1, LARGEST_EXAMPLE + 1), 0) if locale else ():
        numbers.setdefault(locale.plural_form(number) if locale else "other", []).append(number)
    return numbers


def example_among(numbers: list[int]) -> int:
    """For the source's plural, which 1 does not fit."""
    return next((number for number in numbers if number > 1), numbers[0])


def with_categories(message: Message, language: str) -> Message:
    """Each plural gets the branches that the language needs, as copies of `other`."""
    result = Message()
    for part in message:
        if isinstance(part, Choice):
            branches = [branch._replace(message=with_categories(branch.message, language)) for branch in part.branches]
            has_choices = any(len(branch.message) > 1 and "plural" in unparsed(branch.message) for branch in branches)
            is_plural = part.kind == "plural" and not has_choices  # copies of copies would multiply
            part = part._replace(branches=_completed(branches, language) if is_plural else branches)
        result.append(part)
    return result


def _completed(branches: list[Branch], language: str) -> list[Branch]:
    given, numbers = {branch.selector: branch for branch in branches}, plural_numbers(language)
    if not (other := given.get("other")):
        return branches

    def renamed(branch: Branch, selector: str) -> Branch:
        return Branch(branch.opening.replace(branch.selector, selector), selector, branch.message)

    one = given.get("one")
    if one and max(numbers.get("one", [1])) > 1 and "#" not in unparsed(one.message) and "=1" not in given:
        # "One dog" would also be said of 21.
        branches = [renamed(branch, "=1") if branch is one else branch for branch in branches]
    have = {branch.selector for branch in branches}
    lacking = [name for name, some in numbers.items() if name not in have and {f"={n}" for n in some} - have]
    at = branches.index(other)
    return [*branches[:at], *(renamed(other, name) for name in lacking), *branches[at:]]


def with_whole_sentences(message: Message) -> Message:
    """The text around a lone choice moves into each branch. A language may inflect it, or put it elsewhere."""
    if len(message) != 3:
        return message
    before, choice, after = message
    assert isinstance(before, str) and isinstance(choice, Choice) and isinstance(after, str)
    if not (before + after).strip() or regex.search(r"[#\p{Cs}]|'\Z", before + after) or before.endswith("'"):
        return message  # these would mean something else in a branch, or may occur only once
    branches = []
    for branch in choice.branches:
        inner = list(branch.message)
        inner[0] = f"{before}{inner[0]}"
        inner[-1] = f"{inner[-1]}{after}"
        branches.append(branch._replace(message=inner))
    return ["", choice._replace(branches=branches), ""]
