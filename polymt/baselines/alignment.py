"""Word alignments by expectation maximisation.

IBM's Model 1 comes first. Model 2 follows, with a fixed pull to the diagonal as its table of places (Dyer et al. 2013).
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from polymt.ragged import Ragged, ranges, starts_of

Sentences = Sequence[Sequence[str]]
Links = list[tuple[int, int]]  # a source word's place, and a target word's

MOST_CELLS = 60_000_000  # a pair has one for each of its source's words with each of its target's
_ROUNDS_OF_EACH_MODEL, _PULL_TO_DIAGONAL, _CHANCE_OF_NOTHING = 4, 4.0, 0.08


def _numbered(sentences: Sentences) -> Ragged:
    """0 is left for the empty word, which target words without a source come from."""
    numbers: dict[str, int] = {}
    return Ragged.of([[numbers.setdefault(word.lower(), len(numbers) + 1) for word in each] for each in sentences])


class OneWay:
    """Each target word comes from one source word. A cell is such a possibility, and a word's cells lie together."""

    def __init__(self, sources: Sentences, targets: Sentences) -> None:
        source, self._target = _numbered(sources).framed(before=[0]), _numbered(targets)
        sentence_of_word = np.arange(len(source)).repeat(self._target.lengths)
        choices = source.lengths[sentence_of_word]
        self._first_cells, self._word_of = starts_of(choices), np.arange(len(choices), dtype=np.int32).repeat(choices)

        source_words = source.tokens[ranges(source.starts[sentence_of_word], choices)].astype(np.int64)
        both, self._entry_of = np.unique(source_words << 32 | self._target.tokens[self._word_of], return_inverse=True)
        self._source_of_entry = both >> 32
        self._translation = np.full(len(both), 1 / self._target.tokens.max(initial=1))  # p(target word | source word)

        self._places = (
            ranges(np.zeros_like(choices), choices).astype(np.int32) - 1
        )  # in the source; -1 is the empty word
        own_place = (self._target.positions + 0.5) / self._target.lengths[sentence_of_word]
        distances = np.abs((self._places + 0.5) / (choices - 1).clip(1)[self._word_of] - own_place[self._word_of])
        pulls = np.exp(-_PULL_TO_DIAGONAL * distances) * (self._places >= 0)
        self._prior = (1 - _CHANCE_OF_NOTHING) * pulls / np.bincount(self._word_of, pulls).clip(1e-30)[self._word_of]
        self._prior[self._first_cells] = _CHANCE_OF_NOTHING

    def improve(self, by_place: bool) -> float:
        """One round. It returns the log-likelihood from before it; Model 1's lacks a constant."""
        chances = (self._prior if by_place else 1) * self._translation[self._entry_of]
        totals = np.bincount(self._word_of, chances)
        expected = np.bincount(self._entry_of, chances / totals[self._word_of])
        self._translation = expected / np.bincount(self._source_of_entry, expected)[self._source_of_entry]
        return float(np.log(totals).sum())

    def links(self) -> list[Links]:
        if not len(self._first_cells):
            return [[] for _ in range(len(self._target))]
        chances = self._prior * self._translation[self._entry_of]
        is_best = chances == np.maximum.reduceat(chances, self._first_cells)[self._word_of]
        places = np.maximum.reduceat(np.where(is_best, self._places, -1), self._first_cells)
        return [[(i, j) for j, i in enumerate(own) if i >= 0] for own in self._target.with_tokens(places).tolist()]


def _one_way(sources: Sentences, targets: Sentences) -> list[Links]:
    model = OneWay(sources, targets)
    for by_place in [False] * _ROUNDS_OF_EACH_MODEL + [True] * _ROUNDS_OF_EACH_MODEL:
        model.improve(by_place)
    return model.links()


def symmetrised(onward: Links, back: Links) -> Links:
    """The links that both ways found, grown into those beside them that either found: grow-diag-final-and."""
    links, others = sorted(set(onward) & set(back)), set(onward) ^ set(back)
    sources, targets = {i for i, _ in links}, {j for _, j in links}

    def add(i: int, j: int) -> None:
        links.append((i, j))
        sources.add(i)
        targets.add(j)

    for i, j in links:  # which grows meanwhile
        for near in product((i, i - 1, i + 1), (j, j - 1, j + 1)):
            if near in others and (near[0] not in sources or near[1] not in targets):
                add(*near)
    for i, j in sorted(others):
        if i not in sources and j not in targets:
            add(i, j)
    return sorted(links)


def align(sources: Sentences, targets: Sentences) -> list[Links]:
    back = ([(i, j) for j, i in links] for links in _one_way(targets, sources))
    return list(map(symmetrised, _one_way(sources, targets), back))
