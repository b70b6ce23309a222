"""Translated pairs for a language model's prompt, and which of them suit a sentence."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from polymt.core.config.recipe import Reading
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.inputs import rows_side_by_side
from polymt.data.text.wording import Pair
from polymt.data.text.words import WORD

MOST_EXAMPLES = 1_000_000
_MOST_HOLDERS = 20_000  # a commoner word tells little, and would take long to count
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b
_ONCE_COVERED = 0.3  # of a term's weight is left


def _terms(text: str) -> list[str]:
    words = WORD.findall(text.casefold())
    return list(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))


class Examples:
    """BM25 over words and pairs of words. Each choice favours what the earlier ones lack (Agrawal et al. 2023)."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs, holders, sizes = pairs, defaultdict(list), []
        for number, (source, _) in enumerate(pairs):
            sizes.append(len(terms := _terms(source)))
            for term in terms:
                holders[term].append(number)
        self._holders = {term: numbers for term, numbers in holders.items() if len(numbers) <= _MOST_HOLDERS}
        relative = np.array(sizes) / max(np.mean(sizes), 1)
        self._brevity = 1 / (1 + _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * relative))

    def for_text(self, text: str, count: int) -> list[Pair]:
        """The most similar comes last. If all are taken they keep their order, so that every prompt begins alike."""
        if count >= len(self.pairs):
            return self.pairs
        holders = {term: np.array(self._holders[term]) for term in _terms(text) if term in self._holders}
        weights = {term: np.log1p(len(self.pairs) / len(numbers)) for term, numbers in holders.items()}
        candidates = np.unique(np.concatenate([np.arange(count), *holders.values()]))
        places = {term: np.searchsorted(candidates, numbers) for term, numbers in holders.items()}
        scores, brevity, chosen = np.zeros(len(candidates)), self._brevity[candidates], []
        for term, weight in weights.items():
            scores[places[term]] += weight
        for _ in range(count):
            best = int((scores * brevity).argmax())
            scores[best] = -np.inf
            chosen.append(self.pairs[candidates[best]])
            for term in filter(weights.__contains__, _terms(chosen[-1][0])):
                scores[places[term]] -= weights[term] * (1 - _ONCE_COVERED)
                weights[term] *= _ONCE_COVERED
        return chosen[::-1]


@lru_cache(maxsize=4)
def _read(source: tuple[str, Path], target: tuple[str, Path], encoding: str, _changed_at: tuple[int, ...]) -> Examples:
    rows = list(islice(rows_side_by_side([source, target], Reading(encoding=encoding)), MOST_EXAMPLES + 1))
    if len(rows) > MOST_EXAMPLES:
        raise PolymtError(f"{source[1]} has over {MOST_EXAMPLES:,} examples. Take those that are nearest your text.")
    if not (pairs := list(dict.fromkeys((first, second) for first, second in rows if first and second))):
        raise PolymtError(f"{source[1]} has no line with a translation in {target[1]}")
    if halves := sum(bool(first) != bool(second) for first, second in rows):
        warn(f"{source[1]}: left out {halves:,} examples that lack a side")
    return Examples(pairs)


def examples_for(files: Mapping[str, str], source: str | None, to: str, encoding: str = "utf-8") -> Examples | None:
    """None unless the `files` have both languages."""
    if source is None or not {source, to} <= files.keys():
        return None
    first, second = ((language, Path(files[language])) for language in (source, to))
    return _read(first, second, encoding, tuple(path.stat().st_mtime_ns for _, path in (first, second)))
