"""The rules that drop an example, and the count of what each dropped."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import xxhash

from polymt.config.recipe import Cleaning

EXAMPLES_PER_RULE = 3
_RATIO_SLACK = 15  # letters added to each side, because short phrases differ widely in length


@dataclass
class Tally:
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[list[str]]] = field(default_factory=dict)

    def drop(self, rule: str, sides: Sequence[str]) -> None:
        self.dropped[rule] += 1
        shown = self.examples.setdefault(rule, [])
        if len(shown) < EXAMPLES_PER_RULE:
            shown.append([side[:200] for side in sides])

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.dropped += other.dropped
        for rule, shown in other.examples.items():
            self.examples[rule] = (self.examples.get(rule, []) + shown)[:EXAMPLES_PER_RULE]

    def to_json(self) -> dict[str, Any]:
        kept = self.read - self.dropped.total()
        return {"read": self.read, "kept": kept, "dropped": dict(self.dropped), "examples": self.examples}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["read"], Counter(saved["dropped"]), saved["examples"])


def _size(text: str) -> int:
    """A length that is comparable across scripts: a Chinese or Japanese character is worth about three letters."""
    if text.isascii():
        return len(text)
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    return len(text) + 2 * int(np.count_nonzero(points >= 0x4E00)) if points.max() >= 0x2E80 else len(text)


def broken_rule(sides: Sequence[str], rules: Cleaning) -> str | None:
    """The first rule that a normalized example breaks. Long monolingual text is split later, not dropped."""
    if not all(sides):
        return "empty"
    if len(sides) == 1:
        return None
    if rules.max_characters and max(map(len, sides)) > rules.max_characters:
        return "too_long"
    if rules.copies and len(set(sides)) < len(sides):
        return "copy"
    if rules.max_ratio:
        sizes = [_size(side) for side in sides]
        if max(sizes) + _RATIO_SLACK > rules.max_ratio * (min(sizes) + _RATIO_SLACK):
            return "length_ratio"
    return None


def sentence_keys(sentences: Iterable[str]) -> np.ndarray:
    """Hashes by which held-out sentences are recognised in training text, whatever their letter case."""
    return np.array([xxhash.xxh3_64_intdigest(text.strip().lower().encode()) for text in sentences], np.uint64)


def is_held_out(sentences: Iterable[str], sorted_keys: np.ndarray) -> np.ndarray:
    keys = sentence_keys(sentences)
    return np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys, "left")
