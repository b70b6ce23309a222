"""The rules that drop an example, and the count of what each dropped."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import regex

from polymt.config.entries import Cleaning
from polymt.config.languages import are_translations
from polymt.corpus.formats.file import MARK, Row, reason_and_text
from polymt.text.identify import other_language
from polymt.text.lines import normalize
from polymt.text.scripts import other_script

EXAMPLES_PER_RULE = 3
MIN_TELLING_SIZE = 20  # shorter text shows neither its language nor where it came from
_RATIO_SLACK = 15  # letters added to each side, because short phrases differ widely in length
_DENSE = regex.compile("[\u4e00-\U0003ffff]+")  # Han and Hangul, with little else


@dataclass
class Tally:
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[list[str]]] = field(default_factory=dict)
    removed_sentences: int = 0  # held-out ones, from documents that were kept
    findings: dict[str, str] = field(default_factory=dict)

    def drop(self, rule: str, sides: Sequence[str]) -> None:
        self.dropped[rule] += 1
        shown = self.examples.setdefault(rule, [])
        if len(shown) < EXAMPLES_PER_RULE:
            shown.append([reason_and_text(side)[1][:200] for side in sides])

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.dropped += other.dropped
        self.removed_sentences += other.removed_sentences
        for key, message in other.findings.items():
            self.findings.setdefault(key, message)
        for rule, shown in other.examples.items():
            self.examples[rule] = (self.examples.get(rule, []) + shown)[:EXAMPLES_PER_RULE]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"kept": self.read - self.dropped.total(), "dropped": dict(self.dropped)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        counted = saved["read"], Counter(saved["dropped"]), saved["examples"], saved["removed_sentences"]
        return cls(*counted, saved["findings"])


def text_size(text: str) -> int:
    """A length that is comparable across scripts: a Chinese character is worth about three letters."""
    return len(text) if text.isascii() else len(text) + 2 * sum(map(len, _DENSE.findall(text)))


def normalized(row: Row, keep_lines: bool = False) -> list[str]:
    """A field of a table or record may hold line breaks. Only a document keeps them."""
    return [_lines_joined(side, keep_lines) if "\n" in side else normalize(side.strip()) for side in row]


def _lines_joined(text: str, keep_lines: bool) -> str:
    lines = (normalize(line.strip()) for line in text.split("\n"))
    return ("\n" if keep_lines else " ").join(filter(None, lines))


@cache
def _are_translations(*languages: str) -> bool:
    """A summary may be of any length, and a correction the same as its source."""
    return are_translations(languages)


def broken_rule(
    sides: Sequence[str], languages: Sequence[str], rules: Cleaning, placeholders: Set[str] = frozenset()
) -> str | None:
    """The first rule that a normalized example breaks. Long monolingual text is split later, not dropped."""
    for side in sides:
        if MARK in side:
            return reason_and_text(side)[0]
    if not all(sides):
        return "empty"
    if placeholders and not placeholders.isdisjoint(sides):
        return "placeholder"
    if len(sides) > 1 and _are_translations(*languages):
        lengths = list(map(len, sides))
        if rules.max_characters and max(lengths) > rules.max_characters:
            return "too_long"
        if rules.copies and len(set(sides)) < len(sides):
            return "copy"
        if rules.max_ratio:
            sizes = list(map(text_size, sides))
            if max(sizes) + _RATIO_SLACK > rules.max_ratio * (min(sizes) + _RATIO_SLACK):
                return "length_ratio"
    return next(filter(None, map(_language_rule, sides, languages)), None) if rules.language else None


def _language_rule(text: str, language: str) -> str | None:
    if text_size(text) < MIN_TELLING_SIZE:
        return None
    return "language" if other_language(text[:2000], language) else "script" if other_script(text, language) else None
