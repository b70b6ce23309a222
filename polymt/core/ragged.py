"""Many token sequences in one array, so that work on them needs no Python loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
from rapidfuzz.distance import Prefix


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges [start, start + length), one after another."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Ragged:
    tokens: np.ndarray  # int32 [sum of lengths]
    lengths: np.ndarray  # int64 [sequences]

    @staticmethod
    def of(sequences: Sequence[Sequence[int]]) -> "Ragged":
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return Ragged(np.fromiter(chain.from_iterable(sequences), np.int32, lengths.sum()), lengths)

    @staticmethod
    def concatenate(parts: Sequence["Ragged"]) -> "Ragged":
        parts = parts or [Ragged.of([])]
        return Ragged(np.concatenate([p.tokens for p in parts]), np.concatenate([p.lengths for p in parts]))

    @staticmethod
    def empty(count: int) -> "Ragged":
        return Ragged(np.zeros(0, np.int32), np.zeros(count, np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """[tokens], each one's place in its sequence."""
        return ranges(np.zeros_like(self.lengths), self.lengths)

    def with_tokens(self, tokens: np.ndarray) -> "Ragged":
        return Ragged(tokens.astype(np.int32), self.lengths)

    def count(self, marked: np.ndarray) -> np.ndarray:
        """[sequences], how many of each one's tokens are marked."""
        before = np.concatenate([[0], np.cumsum(marked)])
        return before[self.starts + self.lengths] - before[self.starts]

    def keep(self, marked: np.ndarray) -> "Ragged":
        return Ragged(self.tokens[marked], self.count(marked))

    def followed_by(self, other: "Ragged") -> "Ragged":
        """Each sequence, continued by its counterpart."""
        in_turns = np.arange(2 * len(self)).reshape(2, -1).T.ravel()
        return Ragged(Ragged.concatenate([self, other]).take(in_turns).tokens, self.lengths + other.lengths)

    def take(self, rows: np.ndarray) -> "Ragged":
        """The sequences that `rows` picks, by index or by mask."""
        return Ragged(self.tokens[ranges(self.starts[rows], self.lengths[rows])], self.lengths[rows])

    def slice(self, start: int, stop: int) -> "Ragged":
        first, lengths = self.lengths[:start].sum(), self.lengths[start:stop]
        return Ragged(self.tokens[first : first + lengths.sum()], lengths)

    def split_at(self, separator: int) -> tuple["Ragged", np.ndarray]:
        """The parts between separators, and how many each sequence has."""
        ended = self.wrapped(after=[separator])
        ends = np.flatnonzero(ended.tokens == separator)
        parts = Ragged(ended.tokens[ended.tokens != separator], np.diff(ends, prepend=-1) - 1)
        return parts, np.diff(np.searchsorted(ends, ended.starts), append=len(ends))

    def truncated(self, longest: int) -> "Ragged":
        lengths = np.minimum(self.lengths, longest)
        return Ragged(self.tokens[ranges(self.starts, lengths)], lengths)

    def wrapped(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> "Ragged":
        """Each sequence with the same ids put before and after it."""
        lengths = self.lengths + len(before) + len(after)
        starts, tokens = starts_of(lengths), np.empty(lengths.sum(), np.int32)
        tokens[ranges(starts + len(before), self.lengths)] = self.tokens
        for offset, token in enumerate(before):
            tokens[starts + offset] = token
        for offset, token in enumerate(after, len(before)):
            tokens[starts + self.lengths + offset] = token
        return Ragged(tokens, lengths)

    def tolist(self) -> list[list[int]]:
        tokens = self.tokens.tolist()
        return [tokens[at : at + n] for at, n in zip(self.starts.tolist(), self.lengths.tolist(), strict=True)]


def first_occurrences(texts: Ragged) -> np.ndarray:
    """For each token, the index of the first that ends the same prefix.

    A causal model computes the same for all of those, so it need do so only once.
    """
    sequences, firsts = texts.tolist(), np.arange(len(texts.tokens))
    order = sorted(range(len(texts)), key=sequences.__getitem__)  # so each shares the most with the one before it
    for before, row in pairwise(order):
        shared, start, earlier = (
            Prefix.similarity(sequences[before], sequences[row]),
            texts.starts[row],
            texts.starts[before],
        )
        firsts[start : start + shared] = firsts[earlier : earlier + shared]
    # Of those that share it, the one that comes first in `texts`. Then a token depends only on earlier ones.
    earliest = np.full(len(firsts), len(firsts))
    np.minimum.at(earliest, firsts, np.arange(len(firsts)))
    return earliest[firsts]


def predecessors(order: np.ndarray) -> np.ndarray:
    """For each number, the one before it in `order`, which is taken as a ring. So only a lone one gets itself."""
    return np.roll(order, 1)[np.argsort(order)]
