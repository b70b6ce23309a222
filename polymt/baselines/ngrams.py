"""An n-gram language model, with interpolated Kneser-Ney smoothing (Chen and Goodman 1999), stored for backing off."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

BEGIN, END = "<s>", "</s>"
Gram = tuple[str, ...]


def _counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Gram]]:
    """By length. A shorter gram counts the different words that it follows, unless it begins a sentence."""
    counts = [Counter[Gram]() for _ in range(order)]
    for sentence in sentences:
        words = (BEGIN, *sentence, END)
        for stop in range(2, len(words) + 1):
            gram = words[max(stop - order, 0) : stop]
            counts[len(gram) - 1][gram] += 1
    for shorter in reversed(range(order - 1)):
        counts[shorter].update(gram[1:] for gram in counts[shorter + 1])
    return counts


@dataclass(frozen=True)
class NGrams:
    """Words have no spaces, and a gram or a context is its words with spaces between them."""

    vocabulary: int  # how many words there can be, `END` among them
    log_probabilities: dict[str, float]  # of a gram's last word
    backoffs: dict[str, float]  # the logarithm of the probability that a context leaves to its shorter one

    @classmethod
    def train(cls, sentences: Iterable[Sequence[str]], order: int, vocabulary: int) -> Self:
        model = cls(vocabulary, {}, {})
        for counts in _counts(sentences, order):
            frequencies = Counter(counts.values())
            discount = (frequencies[1] + 1) / (frequencies[1] + 2 * frequencies[2] + 2)
            totals, followers = Counter[Gram](), Counter(gram[:-1] for gram in counts)
            for gram, count in counts.items():
                totals[gram[:-1]] += count
            for gram, count in counts.items():
                shorter = math.exp(model.log_probabilities[" ".join(gram[1:])]) if gram[1:] else 1 / vocabulary
                own = (count - discount + discount * followers[gram[:-1]] * shorter) / totals[gram[:-1]]
                model.log_probabilities[" ".join(gram)] = round(math.log(own), 6)
            for context, total in totals.items():
                model.backoffs[" ".join(context)] = round(math.log(discount * followers[context] / total), 6)
        return model

    def after(self, context: str, word: str) -> tuple[float, str]:
        """The word's log-probability, and the next context: no more of the past than can matter."""
        cost = 0.0
        while (gram := f"{context} {word}" if context else word) not in self.log_probabilities:
            cost += self.backoffs.get(context, 0.0)
            if not context:
                return cost - math.log(self.vocabulary), ""
            context = context.partition(" ")[2]
        cost += self.log_probabilities[gram]
        while gram and gram not in self.backoffs:
            gram = gram.partition(" ")[2]
        return cost, gram

    def continued(self, context: str, words: Iterable[str]) -> tuple[float, str]:
        total = 0.0
        for word in words:
            cost, context = self.after(context, word)
            total += cost
        return total, context

    def log_probability(self, sentence: Sequence[str]) -> float:
        return self.continued(BEGIN, [*sentence, END])[0]
