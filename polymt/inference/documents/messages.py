"""A program's messages, in any kind of file: their format directives, plurals and keyboard mnemonics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import regex

from polymt.core.errors import PolymtError
from polymt.data.text.words import UNSPACED, has_letters
from polymt.inference.documents.base import Job, is_copy
from polymt.inference.markup import icu
from polymt.inference.markup.segments import (
    COUNT,
    PLACEHOLDER,
    Markup,
    Segment,
    Syntax,
    is_icu,
    paired,
    parse_markup,
    takes_its_turn,
    text_of,
    written,
)


class Message(NamedTuple):
    text: str
    flags: Sequence[str] = ()  # gettext's, such as c-format
    number: int | None = None  # one that this plural form is for
    codes: Mapping[str, Markup] = {}  # the file's inline elements, by the characters that stand for them


class Made(NamedTuple):
    text: str
    is_remembered: bool = False


class _Dialect(NamedTuple):
    """A programming language's format strings, as gettext's manual describes them."""

    directive: str
    escapes: Mapping[str, str]  # for signs in the text


_WIDTH = r"(?:\*(?:\d+\$)?|\d+)"
_PRINTF = (
    rf"%%|%\{{\w+\}}|%\d+%(?!%)|%(?:\(\w+\)|<(?!PRI)\w+>|\d+[$:]|\[\d+\])?[-+ #0'I,]*{_WIDTH}?(?:\.{_WIDTH}?)?"
    r"(?:<PRI\w+>|q?(?:hh|ll|[hlLjztZ](?=[diouxXn])|[lL](?=[aAeEfFgGcs]))?[a-zA-Z@<>'])"
)
_WITHOUT_BRACES = {"{": "(", "}": ")"}
_DIALECTS = {
    "printf": _Dialect(_PRINTF, {"%": "%%"}),  # for all that are not listed
    **dict.fromkeys(
        ["python-brace", "csharp", "rust", "c++"],
        _Dialect(r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*+\}", {"{": "{{", "}": "}}"}),
    ),
    "java": _Dialect(r"'[{}][^']*'", {"'": "''", **_WITHOUT_BRACES}),
    "perl-brace": _Dialect("", _WITHOUT_BRACES),
    "sh": _Dialect(r"\$[A-Za-z_]\w*", {"$": "＄"}),
    **dict.fromkeys(["qt", "qt-plural", "kde", "kde-kuit"], _Dialect(r"%L?(?:\d\d?|n)", {})),
    **dict.fromkeys(["smalltalk", "ycp"], _Dialect(r"%[%\d]", {"%": "%%"})),
    **dict.fromkeys(["lisp", "scheme"], _Dialect(r"~[-\d,#vV:@]*.", {"~": "~~"})),
}
# In a message without such a sign, one from the model could only do harm.
_LOOKALIKES = {"{": "(", "}": ")", "<": "‹", ">": "›", "|": "¦", "`": "ˋ", "@": "＠", "*": "∗", "\\": "⧵", "$": "＄"}
_IN_MESSAGES = "|".join(
    [
        r"(?<cut>(?<=[^\n]{30}[\p{L},] ?)\n(?=\p{Ll}))",  # a line that was only wrapped
        r"(?<word>(?<!\S)\|\w+\|_{0,2}|(?<![\w-])--[a-z][\w-]*+|(?a:\b[A-Za-z\d]++(?:_++[A-Za-z\d]++)++\b))",
        r"(?<word>(?<![^\s(\[])(?:-[a-zA-Z]\b|[~.]?(?a:/[\w.-]*\w){2,}+))",  # an option, or a path
        r"(?<wall>(?<! ) *+\| *+)",  # between the plural forms of Vue and Laravel
        r"(?<aside>&&)|(?<word>\$\d(?![.,]?\d))",
        r"(?<open>(?<![\w*])\*{1,2}+(?=[^\s*]))|(?<close>(?<=[^\s*])\*{1,2}+(?![\w*]))",
    ]
)
_INTEGER = regex.compile(r"%(?:\d+\$|\(\w+\))?['\d]*[hlzjt]*[diun]|%<PRI[du]\w+>|.*(?:count|num|\bn\b).*", regex.I)
_MNEMONIC = regex.compile(r"(?<![\w&~%$/{(])(?<before>\p{L}*)(?<mark>[&_~])(?<after>[\p{L}\d]+)(?![\w;&~})])")
_LONGEST_LABEL, _SHORT_PREFIX = 100, 2
_SPACED = regex.compile(rf"[^\W_{UNSPACED}\p{{Hangul}}]")


def _dialects(message: Message) -> list[_Dialect]:
    flags = [flag.removesuffix("-format") for flag in message.flags if flag.endswith("-format")]
    return [_DIALECTS.get(flag, _DIALECTS["printf"]) for flag in flags if not flag.startswith(("no-", "impossible-"))]


def _parsed(text: str, message: Message) -> Segment:
    dialects = _dialects(message)
    syntax = Syntax("|".join(dialect.directive for dialect in dialects if dialect.directive), _IN_MESSAGES)
    segment = parse_markup(text, syntax=syntax)
    if message.codes:
        segment = paired(message.codes.get(part.text, part) if isinstance(part, Markup) else part for part in segment)
    if "java-format" in message.flags:
        segment = [part.replace("''", "'") if isinstance(part, str) else part for part in segment]
    return segment


def _placeholders(segment: Segment) -> list[Markup]:
    return [part for part in segment if isinstance(part, Markup) and part.role == "word"]


def singular_serves(singular: Message, plural: Message) -> bool:
    """A program passes the plural's arguments to every form. Only C and its like let some go unused."""
    one, many = (_placeholders(_parsed(message.text, message)) for message in (singular, plural))
    if not {part.text for part in one} <= {part.text for part in many}:
        return False
    in_turn = [[part.text for part in side if takes_its_turn(part)] for side in (one, many)]
    may_leave_out = not {"python-format", "ruby-format", "lua-format"}.intersection(singular.flags)
    return in_turn[0] == in_turn[1] or (may_leave_out and in_turn[0] == in_turn[1][: len(in_turn[0])])


def _with_examples(segment: Segment, number: int | None, language: str) -> Segment:
    """The model sees a number in place of the count, and so inflects the noun for it."""
    examples = {}
    if number is not None:
        counts = [part for part in _placeholders(segment) if _INTEGER.fullmatch(part.text.strip("\"'()"))]
        examples = {counts[0]: number} if len(counts) == 1 else {}
    for part in _placeholders(segment):
        if numbers := icu.plural_numbers(language).get(part.name.removeprefix(COUNT)):
            examples[part] = numbers[0] if part.name == f"{COUNT}one" else icu.example_among(numbers)
    return [
        replace(part, example=str(examples[part])) if isinstance(part, Markup) and part in examples else part
        for part in segment
    ]


def _mnemonics(messages: Sequence[Message]) -> list[regex.Match[str] | None]:
    """`C_lose` has one, and `user_id` and `R&D` have none. What else the file says decides a doubtful case."""
    words = {word for message in messages for word in regex.findall(r"\w+", message.text.lower())}

    def mnemonic_of(message: Message) -> regex.Match[str] | None:
        if len(message.text) > _LONGEST_LABEL or "\n" in message.text or not regex.search("[&_~]", message.text):
            return None
        found = list(_MNEMONIC.finditer(message.text))
        if len(found) != 1:
            return None
        before, mark, after = found[0].group("before", "mark", "after")
        if (before and not after.islower()) or (not before and mark == "~" and after[0].isdigit()):
            return None
        if mark == "~" and {"lisp-format", "scheme-format"}.intersection(message.flags):
            return None
        is_clear = mark != "_" or not before or (before[0].isupper() and len(before) <= _SHORT_PREFIX)
        if not (is_clear or (before + after).lower() in words or before.istitle()):
            return None
        without = message.text[: found[0].start("mark")] + "\ue000" + message.text[found[0].end("mark") :]
        return found[0] if "\ue000" in text_of(_parsed(without, message)) else None  # and not in a URL or code

    return list(map(mnemonic_of, messages))


def _with_mnemonic(segment: Segment, mark: str, key: str) -> Segment:
    """On the same key if it can be, best where a word begins. A script that is not typed by letters gets it apart."""
    segment = [part.replace(mark, 2 * mark) if isinstance(part, str) else part for part in segment]
    for pattern in (rf"(?i)\b{key}", f"(?i){key}", _SPACED.pattern):
        for at, part in enumerate(segment):
            if isinstance(part, str) and (found := regex.search(rf"(?<!{mark}){pattern}", part)):
                marked: Segment = [part[: found.start()], Markup(mark, "aside"), part[found.start() :]]
                return [*segment[:at], *marked, *segment[at + 1 :]]
    at = max(at for at, part in enumerate(segment) if isinstance(part, str) and part.strip())
    text = str(segment[at]).rstrip(" .…:：")
    return [
        *segment[:at],
        text,
        Markup(f"({mark}{key.upper()})", "aside"),
        str(segment[at])[len(text) :],
        *segment[at + 1 :],
    ]


def _escaping(original: Segment, message: Message) -> Callable[[str], str]:
    plain, dialects = text_of(original), _dialects(message)
    signs = {sign: other for sign, other in _LOOKALIKES.items() if sign not in plain}
    looks_like_printf = any(regex.match(r"\W?%(\d+\$)?[\d.l]*[sd@]", part.text) for part in _placeholders(original))
    if looks_like_printf and not dialects and "%" not in plain:
        signs["%"] = "%%"
    for dialect in dialects:
        signs |= dialect.escapes
    table, harmless = str.maketrans(signs), icu.harmless if is_icu(original) else str

    def escape(text: str) -> str:
        text = harmless(text).translate(table)
        text = text if "%" in signs else regex.sub(r"%(?=[A-Za-z\d({])", "% ", text)
        return text if "'" in signs or "{" not in message.text else regex.sub(r"'\Z", "’", text)  # it may quote a brace

    return escape


def _spaced_for_sphinx(segment: Segment) -> Iterable[str | Markup]:
    """reStructuredText sees no markup that touches a letter."""
    for before, part, after in zip(["", *segment], segment, [*segment[1:], ""], strict=False):
        is_inline = isinstance(part, Markup) and ("`" in part.text or part.text in ("*", "**"))
        role = part.role if isinstance(part, Markup) and is_inline else None
        if role in ("word", "open") and isinstance(before, str) and before[-1:].isalnum():
            yield " "
        yield part
        if role in ("word", "close") and isinstance(after, str) and after[:1].isalnum():
            yield " "


def _directives(text: str, message: Message) -> list[str]:
    own = [dialect.directive for dialect in _dialects(message) if dialect.directive]
    return [found[0] for found in regex.finditer("|".join([*own, PLACEHOLDER.pattern]), text) if found[0] != "%%"]


def _remembered(message: Message, job: Job) -> str | None:
    """Only with the same directives, or the program might crash. Those that have a name or a number may move."""
    if message.number is not None or not has_letters(message.text) or not (found := job.memory.of_text(message.text)):
        return None
    if icu.parse(message.text):
        return found if icu.parse(found) else None
    ours, theirs = _directives(message.text, message), _directives(found, message)
    if any(takes_its_turn(Markup(directive, "word")) for directive in theirs):
        return found if ours == theirs else None
    unnumbered = [{regex.sub(r"^%\d+\$", "%", directive) for directive in side} for side in (ours, theirs)]
    return found if unnumbered[0] == unnumbered[1] else None


def translate_messages(messages: Sequence[Message], job: Job) -> list[Made]:
    results, waiting, segments = list[Made](), [], []
    for at, (message, mnemonic) in enumerate(zip(messages, _mnemonics(messages), strict=True)):
        if job.memory and (remembered := _remembered(message, job)):
            results.append(Made(remembered, is_remembered=True))
            continue
        text = whole = message.text
        try:
            choices = icu.parse(text)
        except PolymtError as error:
            raise PolymtError(f"{job.name}: {error}") from None
        if choices:
            choices, mnemonic = icu.with_categories(choices, job.to), None
            text, whole = icu.unparsed(icu.with_whole_sentences(choices)), icu.unparsed(choices)
        elif mnemonic:
            text = text[: mnemonic.start("mark")] + text[mnemonic.end("mark") :]
        results.append(Made(whole))
        waiting.append((at, mnemonic))
        segments.append(_with_examples(_parsed(text, message), message.number, job.to))
    for (at, mnemonic), original, made in zip(waiting, segments, job.translate(segments), strict=True):
        if not is_copy(made, original):
            made = _with_mnemonic(made, mnemonic["mark"], mnemonic["after"][0]) if mnemonic else made
            made = list(_spaced_for_sphinx([part for part in made if part]))
            results[at] = Made(written(made, _escaping(original, messages[at])))
    return results
