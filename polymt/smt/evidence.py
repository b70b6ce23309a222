"""How far the words of a pair speak for its being a translation, by IBM's Model 1 with a pull to the diagonal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polymt.core.ragged import Ragged, ranges
from polymt.data.text.words import WORD
from polymt.smt.alignment import numbered

_STEM, _MOST_WORDS = 4, 100
_CHANCE_OF_NOTHING, _PULL_TO_DIAGONAL, _SMOOTHING = 0.05, 4.0, 1.0
_ROUNDS, _FOLDS = 6, 5
_MOST_CELLS = 5_000_000  # a pair has one for each of its given words with each of its made ones


def stems(lines: Sequence[str]) -> Ragged:
    words = ([word[:_STEM] for word in WORD.findall(line.lower()) if word[0].isalnum()] for line in lines)
    return numbered([found[:_MOST_WORDS] or [""] for found in words], {})


class _Cells(NamedTuple):
    place: np.ndarray  # of the made word, among all
    given: np.ndarray
    made: np.ndarray
    prior: np.ndarray

    @classmethod
    def of(cls, given: Ragged, made: Ragged) -> "_Cells":
        pairs = np.arange(len(made)).repeat(made.lengths)
        i, j = ranges(given.starts[pairs], given.lengths[pairs]), np.arange(len(pairs)).repeat(given.lengths[pairs])
        along = [(side.positions + 0.5) / side.lengths.repeat(side.lengths) for side in (given, made)]
        prior = np.exp(-_PULL_TO_DIAGONAL * np.abs(along[0][i] - along[1][j]))
        return cls(j, given.tokens[i], made.tokens[j], (1 - _CHANCE_OF_NOTHING) * prior / np.bincount(j, prior)[j])

    @property
    def keys(self) -> np.ndarray:
        return self.given.astype(np.int64) << 32 | self.made

    def chances(self, odds: np.ndarray) -> np.ndarray:
        """For each made word, how much likelier it is in this pair than anywhere."""
        return np.bincount(self.place, odds * self.prior) + _CHANCE_OF_NOTHING


def _one_way(given: Ragged, made: Ragged, known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """`known` and `asked` are [2, pairs], by their lines."""
    usual = np.bincount(made.tokens) / len(made.tokens)
    known = known[:, np.cumsum(given.lengths[known[0]] * made.lengths[known[1]]) <= _MOST_CELLS]
    cells = _Cells.of(given.take(known[0]), made.take(known[1]))
    (keys, entries), odds = np.unique(cells.keys, return_inverse=True), np.ones(len(cells.made))
    for _ in range(_ROUNDS):
        links = odds * cells.prior / cells.chances(odds)[cells.place]
        counts, totals = np.bincount(entries, links), np.bincount(cells.given, links, given.tokens.max() + 1)
        odds = (counts[entries] / usual[cells.made] + _SMOOTHING) / (totals[cells.given] + _SMOOTHING)

    found = []
    for some in np.array_split(asked, 1 + given.lengths[asked[0]] @ made.lengths[asked[1]] // _MOST_CELLS, axis=1):
        cells = _Cells.of(given.take(some[0]), lines := made.take(some[1]))
        at = np.searchsorted(keys, cells.keys).clip(max=len(keys) - 1)
        seen = np.where(keys[at] == cells.keys, counts[at], 0)
        odds = (seen / usual[cells.made] + _SMOOTHING) / (totals[cells.given] + _SMOOTHING)
        found.append(np.add.reduceat(np.log(cells.chances(odds)), lines.starts))
    return np.concatenate(found)


def log_odds(first: Ragged, second: Ragged, known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """For each pair that is `asked` about, both ways, by a lexicon of the `known` pairs.

    No pair is judged by a lexicon that has seen its first line: any two rare words would explain each other.
    """
    found = np.zeros(asked.shape[1])
    for fold in range(_FOLDS):
        others, is_asked = known[:, known[0] % _FOLDS != fold], asked[0] % _FOLDS == fold
        if others.size and is_asked.any():
            some = asked[:, is_asked]
            found[is_asked] = _one_way(first, second, others, some) + _one_way(second, first, others[::-1], some[::-1])
    return found
