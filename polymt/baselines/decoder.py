"""Phrase-based search: hypotheses grow from left to right, and compete with those that cover as many source words."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from heapq import nlargest
from typing import NamedTuple

import regex

from polymt.baselines.ngrams import BEGIN, END, NGrams
from polymt.baselines.phrases import LONGEST_PHRASE, Table

# What a hypothesis gains, beside its phrases' scores. The best of four settings on Multi30k's validation set.
_LANGUAGE_MODEL, _EACH_WORD, _EACH_PHRASE, _EACH_PLACE_JUMPED = 0.5, 0.6, 0.2, -0.3
_COPIED = -10.0  # a word that the table lacks
_STACK_SIZE, _OPTIONS, _FARTHEST_JUMP, _HOPELESS = 16, 6, 5, 5.0


class Option(NamedTuple):
    words: tuple[str, ...]
    score: float  # without the language model
    estimate: float  # with it, out of context


class Hypothesis(NamedTuple):
    outlook: float  # its score, and an estimate for the words that it has yet to cover
    score: float
    covered: int  # a bit for each source word
    stop: int  # of the last phrase
    context: str
    words: tuple[str, ...]


class PhraseDecoder:
    def __init__(self, table: Table, language_model: NGrams) -> None:
        self._table, self._continued = table, lru_cache(maxsize=1 << 18)(language_model.continued)

    def _option(self, translation: str, score: float) -> Option:
        words = tuple(translation.split(" "))
        score += _EACH_WORD * len(words) + _EACH_PHRASE
        return Option(words, score, score + _LANGUAGE_MODEL * self._continued("", words)[0])

    def _options(self, words: Sequence[str]) -> list[dict[int, list[Option]]]:
        """By start, and then by stop."""
        found: list[dict[int, list[Option]]] = [{} for _ in words]
        for start, word in enumerate(words):
            for stop in range(start + 1, min(start + LONGEST_PHRASE, len(words)) + 1):
                known = self._table.get(" ".join(words[start:stop]).lower(), [(word, _COPIED)] * (stop == start + 1))
                if known:
                    found[start][stop] = nlargest(
                        _OPTIONS, (self._option(*each) for each in known), lambda each: each.estimate
                    )
        return found

    def __call__(self, words: Sequence[str]) -> tuple[Sequence[str], float]:
        options, count = self._options(words), len(words)

        @cache
        def best_for(start: int, stop: int) -> float:
            if start == stop:
                return 0.0
            return max(own[0].estimate + best_for(end, stop) for end, own in options[start].items() if end <= stop)

        @cache
        def outlook_after(covered: int) -> float:
            gaps = regex.finditer("0+", f"{covered:0{count}b}"[::-1])
            return sum(best_for(*gap.span()) for gap in gaps)

        def next_phrases(hypothesis: Hypothesis) -> Iterator[tuple[int, int, float, list[Option]]]:
            """Each one's stop, the words that are then covered, the cost of the jump, and its options."""
            first_gap = (~hypothesis.covered & (hypothesis.covered + 1)).bit_length() - 1
            for start in range(first_gap, min(first_gap + _FARTHEST_JUMP, count)):
                for stop, own in options[start].items():
                    bits = (1 << stop) - (1 << start)
                    if not bits & hypothesis.covered and (start == first_gap or stop - first_gap <= _FARTHEST_JUMP):
                        yield stop, hypothesis.covered | bits, _EACH_PLACE_JUMPED * abs(start - hypothesis.stop), own

        # Of hypotheses that the future cannot tell apart, a stack keeps the best.
        stacks: list[dict[tuple[int, int, str], Hypothesis]] = [{} for _ in range(count + 1)]
        stacks[0][0, 0, BEGIN], leaders = Hypothesis(0, 0, 0, 0, BEGIN, ()), [-math.inf] * (count + 1)
        for stack in stacks[:-1]:
            for hypothesis in nlargest(_STACK_SIZE, stack.values()):
                for stop, covered, jump, own in next_phrases(hypothesis):
                    size, rest, base = covered.bit_count(), outlook_after(covered), hypothesis.score + jump
                    for option in own:
                        if base + option.estimate + rest < leaders[size] - _HOPELESS:
                            break
                        fluency, context = self._continued(hypothesis.context, option.words + (END,) * (size == count))
                        score, rival = (
                            base + option.score + _LANGUAGE_MODEL * fluency,
                            stacks[size].get((covered, stop, context)),
                        )
                        if rival is None or score > rival.score:
                            longer = Hypothesis(
                                score + rest, score, covered, stop, context, hypothesis.words + option.words
                            )
                            stacks[size][covered, stop, context], leaders[size] = (
                                longer,
                                max(leaders[size], longer.outlook),
                            )
        best = max(stacks[-1].values())
        return best.words, best.score
