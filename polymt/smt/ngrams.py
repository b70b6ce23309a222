"""An n-gram language model, with interpolated Kneser-Ney smoothing (Chen and Goodman 1999), stored for backing off."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from polymt.core.parallel import in_lists_of
from polymt.smt.alignment import Sentences, numbered

BEGIN, END = 0, 1
_EDGES = "<s>", "</s>"


@dataclass(frozen=True)
class NGrams:
    """A trie in arrays, with a row for each gram. Row 0 is the empty gram, and a context is the row of its gram."""

    words: list[str]  # the number of any other word is their count
    keys: np.ndarray  # sorted: a gram's context times one more than that count, plus its last word
    shorter: np.ndarray  # the gram without its first word
    log_probabilities: np.ndarray  # of the last word. The empty gram's is that of any word, when nothing is known
    backoffs: np.ndarray  # the logarithm of the probability that a context leaves to its shorter one

    @classmethod
    def train(cls, sentences: Sentences, order: int, vocabulary: int | None = None) -> Self:
        """`vocabulary` is how many words there can be. By default, all those that were not seen count as one."""
        numbers = {edge: number for number, edge in enumerate(_EDGES)}
        text = numbered(sentences, numbers).wrapped([BEGIN], [END])
        base, positions = len(numbers) + 1, text.positions
        keys, shorter, counts, rows = [np.array([-1])], [np.array([0])], [np.array([0])], [slice(0, 1)]
        ending_at = np.zeros(len(positions), np.int64)  # the longest gram so far
        for length in range(1, order + 1):
            ends = np.flatnonzero(positions >= length - 1)
            found = ending_at[ends - 1] * base + text.tokens[ends]
            distinct, first, which, count = np.unique(found, True, True, True)
            keys.append(distinct)
            shorter.append(ending_at[ends[first]])
            counts.append(count)
            rows.append(slice(rows[-1].stop, rows[-1].stop + len(distinct)))
            ending_at[ends] = rows[-1].start + which

        all_keys, all_shorter = np.concatenate(keys), np.concatenate(shorter)
        # A shorter gram counts the different words that it follows, unless it begins a sentence.
        follows = np.bincount(all_shorter, minlength=len(all_keys))
        all_counts = np.where(follows > 0, follows, np.concatenate(counts)) * (all_keys != BEGIN)
        probabilities = np.full(len(all_keys), 1 / (vocabulary or len(numbers)))
        backoffs = np.ones(len(all_keys))
        for of_length in rows[1:]:
            count, contexts = all_counts[of_length], all_keys[of_length] // base
            once, twice = (count == 1).sum(), (count == 2).sum()
            discount = (once + 1) / (once + 2 * twice + 2) * (count > 0)
            totals = np.bincount(contexts, count)[contexts]
            backoffs[contexts] = np.bincount(contexts, discount)[contexts] / totals
            inherited = backoffs[contexts] * probabilities[all_shorter[of_length]]
            probabilities[of_length] = (count - discount) / totals + inherited
        logarithms = (np.log(values).astype(np.float32) for values in (probabilities, backoffs))
        return cls(list(numbers), all_keys, all_shorter.astype(np.int32), *logarithms)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}

    def numbers(self, words: Iterable[str]) -> np.ndarray:
        return np.array([self._numbers.get(word, len(self.words)) for word in words], np.int64)

    @cached_property
    def _context_after(self) -> np.ndarray:
        """Of each gram: no more of it than can matter."""
        is_context, contexts = np.zeros(len(self.keys), bool), np.arange(len(self.keys))
        is_context[0] = is_context[self.keys[1:] // (len(self.words) + 1)] = True
        while not is_context[contexts].all():
            contexts = np.where(is_context[contexts], contexts, self.shorter[contexts])
        return contexts

    @cached_property
    def first_context(self) -> int:
        return int(self.after(np.array([0]), np.array([BEGIN]))[1][0])

    def after(self, contexts: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's log-probability in its context, and the next context."""
        base = len(self.words) + 1
        wanted, which = np.unique(contexts * base + words, return_inverse=True)  # a search asks for most several times
        costs, grams, waiting = np.zeros(len(wanted)), np.zeros(len(wanted), np.int64), np.arange(len(wanted))
        while len(waiting):
            rows = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
            is_found = self.keys[rows] == wanted
            grams[waiting[is_found]] = rows[is_found]
            waiting, (contexts, words) = waiting[~is_found], np.divmod(wanted[~is_found], base)
            costs[waiting] += self.backoffs[contexts]
            wanted = self.shorter[contexts].astype(np.int64) * base + words
            waiting, wanted = waiting[contexts > 0], wanted[contexts > 0]
        return (costs + self.log_probabilities[grams])[which], self._context_after[grams][which]

    def continued(self, contexts: np.ndarray, phrases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for `phrases` [contexts, places], in which -1 stands for no word."""
        totals, contexts = np.zeros(len(contexts)), contexts.copy()
        for words in phrases.T:
            if len(rows := np.flatnonzero(words >= 0)):
                costs, contexts[rows] = self.after(contexts[rows], words[rows])
                totals[rows] += costs
        return totals, contexts

    def log_probability(self, sentences: Sequence[Sequence[str]]) -> float:
        """Of all of them."""
        total = 0.0
        for batch in in_lists_of(256, sorted(sentences, key=len)):
            phrases = np.full((len(batch), len(batch[-1]) + 1), -1)
            for row, sentence in zip(phrases, batch, strict=True):
                row[: len(sentence) + 1] = [*self.numbers(sentence), END]
            total += self.continued(np.full(len(batch), self.first_context), phrases)[0].sum()
        return float(total)
