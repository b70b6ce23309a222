"""The rules that drop an example, and the count of what each dropped."""

import pkgutil
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from statistics import median
from typing import Any, Self

import fastchrf
import numpy as np
import regex

from polymt.core.config.languages import are_translations
from polymt.core.config.recipe import Cleaning
from polymt.core.errors import PolymtError
from polymt.data.formats.base import MARK, Row, reason_and_text
from polymt.data.text.identify import other_language, other_script
from polymt.data.text.lines import normalize
from polymt.data.text.words import MIN_TELLING_SIZE, text_size

EXAMPLES_PER_RULE = 3
_RATIO_SLACK = 15  # letters added to each side, because short phrases differ widely in length

_FEW, _MANY, _LARGE_SHARE = 3, 10, 0.01
_COMPARED, _PARAPHRASE_CHRF = 8, 40
_SIGN = regex.compile(r"[<\[{#].*|[^\p{L}\p{N}]+", regex.DOTALL)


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
    if rules.language and (rule := next(filter(None, map(_language_rule, sides, languages)), None)):
        return rule
    return (
        "function"
        if rules.function and not _is_kept_by(rules.function, dict(zip(languages, sides, strict=True)))
        else None
    )


@cache
def users_filter(name: str) -> Callable[[dict[str, str]], object]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise PolymtError(f"cannot load the filter '{name}': {error}. Is its folder in PYTHONPATH?") from None


def _is_kept_by(name: str, example: dict[str, str]) -> bool:
    function = users_filter(name)
    try:
        answer = function(example)
    except Exception as error:
        raise PolymtError(f"the filter '{name}' failed on {str(example)[:300]}: {error!r}") from None
    if not isinstance(answer, bool | np.bool_):
        raise PolymtError(f"the filter '{name}' must return True or False, and not {str(answer)[:60]}")
    return bool(answer)


def _language_rule(text: str, language: str) -> str | None:
    if text_size(text) < MIN_TELLING_SIZE:
        return None
    return "language" if other_language(text[:2000], language) else "script" if other_script(text, language) else None


def _are_paraphrases(texts: list[str]) -> bool:
    texts = [text[:200] for text in texts[:_COMPARED]]
    (agreement,) = fastchrf.pairwise_chrf([texts], [texts])
    return np.array(agreement)[~np.eye(len(texts), dtype=bool)].mean() > _PARAPHRASE_CHRF


def _is_placeholder(side: str, others: Counter[str], rows: int) -> bool:
    """A real sentence may have many translations too, but they are alike, or one is usual, or all are short."""
    if len(others) < _FEW or 2 * max(others.values()) > others.total():
        return False
    size = median(map(text_size, others))
    if _SIGN.fullmatch(side) and 2 * sum(_SIGN.fullmatch(other) is not None for other in others) < len(others):
        return True
    faces_sentences = size >= MIN_TELLING_SIZE and (len(others) >= _MANY or size >= 2.5 * text_size(side))
    return (faces_sentences or len(others) >= max(_MANY, _LARGE_SHARE * rows)) and not _are_paraphrases(list(others))


def placeholders_in(rows: Sequence[Row], languages: Sequence[str]) -> set[str]:
    """Sides that stand against many different lines. A text-to-text target may rightly do so."""
    found: set[str] = set()
    if len(languages) > 1 and are_translations(languages):
        for at in range(len(languages)):
            repeated = {side for side, count in Counter(row[at] for row in rows).items() if count >= _FEW}
            others: dict[str, Counter[str]] = defaultdict(Counter)
            for row in rows:
                if row[at] in repeated and row[at] and MARK not in row[at]:
                    facing = (side for side in row if side and side != row[at] and MARK not in side)
                    others[row[at]].update(islice(facing, 1))
            found |= {side for side, partners in others.items() if _is_placeholder(side, partners, len(rows))}
    return found
