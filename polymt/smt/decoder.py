"""Phrase-based beam search: hypotheses grow from left to right, and compete with those that cover as many source words.

Sentences are searched side by side, in arrays. All the words before a hypothesis's first gap are covered, and it may
translate only within a window from there, so a few bits say what it has covered.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polymt.smt.alignment import Sentences
from polymt.smt.ngrams import END, NGrams
from polymt.smt.options import OPTION_FEATURES, OptionFinder, Options
from polymt.smt.phrases import LONGEST_PHRASE

_OF_ORDER = "distance", "jumps", "order_before", "order_after"
_OF_MODELS = "bitext_model", "language_model"
FEATURES = *OPTION_FEATURES, *_OF_ORDER, *_OF_MODELS

_WINDOW = 5
_NEVER = -1e9
_SAMPLES, _TEMPERATURE = 48, 0.7  # among which the next best translations are sought

_OFFSETS, _LENGTHS = np.array(
    [
        (offset, length)
        for offset in range(_WINDOW)
        for length in range(1, LONGEST_PHRASE + 1)
        if offset + length <= _WINDOW
    ]
).T
_BITS = ((1 << _LENGTHS) - 1) << _OFFSETS
_COVERAGES = np.arange(1 << _WINDOW)
_FIRST_GAP = np.bitwise_count(_COVERAGES & ~(_COVERAGES + 1)).astype(int)


class Pruning(NamedTuple):
    """How many survive each part of a step."""

    options: int  # of a span
    moves: int  # pairs of a hypothesis and a span
    scored: int  # the longer hypotheses, which the language models see
    beam: int  # those in a stack
    arcs: int  # the ways to each that are remembered


THOROUGH = Pruning(10, 40, 112, 24, 4)
QUICK = Pruning(5, 10, 24, 6, 1)  # nearly three times as fast, for about 0.4 chrF


class Paths(NamedTuple):
    """[sentences, paths, ...]. A sentence's first path is its best."""

    options: np.ndarray  # in order, after padding with 0
    features: np.ndarray


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's highest, in any order."""
    return np.argpartition(-scores, count - 1, 1)[:, :count]


class Lattice:
    """The searched hypotheses of some sentences, which are not empty, and come longest first."""

    def __init__(
        self, options: Options, models: Sequence[NGrams], weights: np.ndarray, pruning: Pruning = THOROUGH
    ) -> None:
        self._options, self._models, self._pruning = options, models, pruning
        of_options, self._order_weights, of_models = np.split(weights, [len(OPTION_FEATURES), -len(_OF_MODELS)])
        self._model_weights = of_models[: len(models)]
        self._own_scores = np.einsum("of,f", options.features, of_options)  # BLAS would round by the batch's size
        self._estimates = self._own_scores + np.einsum("om,m", options.fluency, self._model_weights)
        self._own_scores[0] = self._estimates[0] = _NEVER
        self._by_span = self._best_options()
        self._span_estimates = self._estimates[self._by_span[..., 0]]
        self._future = self._future_scores()

        shape = options.lengths[0] + 1, len(options.lengths), self._pruning.beam
        self._coverages, self._contexts = np.zeros(shape, int), np.zeros((*shape, len(models)), np.int64)
        # A hypothesis has several arcs, the best first: each from an earlier hypothesis, by an option.
        self._scores, self._fluency = (
            np.full((*shape, self._pruning.arcs), _NEVER),
            np.zeros((*shape, self._pruning.arcs, len(models)), np.float32),
        )
        self._parents, self._arcs = np.zeros((2, *shape, self._pruning.arcs), np.int32)
        self._scores[0, :, 0, 0], self._contexts[0] = 0, [model.first_context for model in models]
        for covered in range(1, shape[0]):
            self._fill_stack(covered)

    def _best_options(self) -> np.ndarray:
        """[sentences, starts, lengths, options], the best first."""
        options = self._options
        by_span = np.zeros(
            (len(options.lengths), options.lengths[0] + 2 * _WINDOW, LONGEST_PHRASE, self._pruning.options), int
        )
        spans = np.ravel_multi_index(
            (options.sentences[1:], options.starts[1:], (options.stops - options.starts)[1:] - 1), by_span.shape[:3]
        )
        order = np.lexsort([-self._estimates[1:], spans])
        ranks = np.arange(len(order)) - np.searchsorted(spans[order], spans[order])
        by_span.reshape(-1, self._pruning.options)[
            spans[order][ranks < self._pruning.options], ranks[ranks < self._pruning.options]
        ] = 1 + order[ranks < self._pruning.options]
        return by_span

    def _future_scores(self) -> np.ndarray:
        """[sentences, places, coverages]: an estimate for the words from that place on that are not covered."""
        future = np.zeros((*self._by_span.shape[:2], len(_COVERAGES)))
        for place in reversed(range(self._options.lengths[0])):
            best = np.where(_COVERAGES & 1, future[:, place + 1, _COVERAGES >> 1], _NEVER)
            for length in range(1, LONGEST_PHRASE + 1):
                rest = (
                    self._span_estimates[:, place, length - 1, None] + future[:, place + length, _COVERAGES >> length]
                )
                best = np.where(_COVERAGES & ((1 << length) - 1), best, np.maximum(best, rest))
            future[:, place] = best * (place < self._options.lengths[:, None])
        return future

    def _order_features(self, before: np.ndarray, options: np.ndarray) -> np.ndarray:
        distances = np.abs(self._options.starts[options] - self._options.stops[before])
        in_order, orders = (distances == 0).astype(int), self._options.orders
        return np.stack([distances, 1 - in_order, orders[options, 0, in_order], orders[before, 1, in_order]], -1)

    def _fill_stack(self, covered: int) -> None:
        lengths = self._options.lengths
        rows = np.arange((lengths >= covered).sum())[:, None]

        # Each earlier hypothesis, with each span that would bring it to this stack.
        moves, parents = np.divmod(np.arange(len(_BITS) * self._pruning.beam), self._pruning.beam)
        stacks = (covered - _LENGTHS[moves]).clip(0)
        coverages = self._coverages[stacks, rows, parents]
        gaps = (stacks - np.bitwise_count(coverages)).clip(0)
        starts, after = gaps + _OFFSETS[moves], coverages | _BITS[moves]
        is_free = (coverages & _BITS[moves] == 0) & (_LENGTHS[moves] <= covered)
        scores, lasts = (
            np.where(is_free, self._scores[stacks, rows, parents, 0], _NEVER),
            self._arcs[stacks, rows, parents, 0],
        )
        futures = self._future[rows, gaps, after]
        outlooks = scores + futures + self._order_weights[0] * np.abs(starts - self._options.stops[lasts])
        kept = _best(outlooks + self._span_estimates[rows, starts, _LENGTHS[moves] - 1], self._pruning.moves)

        # Those with each of their span's options.
        options = self._by_span[rows, starts[rows, kept], _LENGTHS[moves[kept]] - 1]
        scored = _best(
            (outlooks[rows, kept, None] + self._estimates[options]).reshape(len(rows), -1), self._pruning.scored
        )
        kept, options = kept[rows, scored // self._pruning.options], options.reshape(len(rows), -1)[rows, scored]
        contexts = self._contexts[stacks[kept], rows, parents[kept]]
        fluency = self._continue(contexts, options, is_last=lengths[: len(rows)] == covered)
        scores = scores[rows, kept] + self._own_scores[options] + fluency @ self._model_weights
        scores += self._order_features(lasts[rows, kept], options) @ self._order_weights
        coverages = after[rows, kept] >> _FIRST_GAP[after[rows, kept]]

        # Recombination: hypotheses that the future cannot tell apart become the arcs of one.
        states = self._options.stops[options] << _WINDOW | coverages
        keys = states << 50 | contexts[..., 0] << 25 | contexts[..., -1]
        order = np.lexsort([-scores, keys])
        keys = keys[rows, order]
        is_first = np.diff(keys, prepend=-1) != 0
        leaders = _best(
            np.where(is_first, (scores + futures[rows, kept])[rows, order], 10 * _NEVER), self._pruning.beam
        )
        places, rows_of_arcs = leaders[..., None] + np.arange(self._pruning.arcs), rows[..., None]
        is_arc = (
            (places < self._pruning.scored)
            & (keys[rows_of_arcs, places % self._pruning.scored] == keys[rows, leaders, None])
            & is_first[rows, leaders, None]
        )
        arcs, active = order[rows_of_arcs, places % self._pruning.scored], slice(len(rows))
        self._scores[covered, active] = np.where(is_arc, scores[rows_of_arcs, arcs], _NEVER)
        self._arcs[covered, active] = options[rows_of_arcs, arcs]
        self._parents[covered, active] = parents[kept][rows_of_arcs, arcs]
        self._fluency[covered, active] = fluency[rows_of_arcs, arcs]
        self._coverages[covered, active] = coverages[rows, arcs[..., 0]]
        self._contexts[covered, active] = contexts[rows, arcs[..., 0]]

    def _continue(self, contexts: np.ndarray, options: np.ndarray, is_last: np.ndarray) -> np.ndarray:
        """Each language model's log-probability of the options. `contexts` become those after them."""
        fluency, ends = np.empty(contexts.shape), np.where(is_last, END, -1).repeat(options.shape[1])
        for index, (model, words) in enumerate(zip(self._models, self._options.for_models, strict=True)):
            found = model.continued(contexts[..., index].ravel(), np.column_stack([words[options.ravel()], ends]))
            fluency[..., index], contexts[..., index] = (part.reshape(options.shape) for part in found)
        return fluency

    def paths(self, count: int = 1, seed: int = 0, temperature: float = 1.0) -> Paths:
        """The best, and then samples. A sentence's do not depend on the sentences beside it."""
        generator, lengths = np.random.default_rng(seed), self._options.lengths
        rows, noise = np.arange(len(lengths))[:, None], temperature * (np.arange(count) > 0)[:, None]
        stacks = lengths[:, None].repeat(count, 1)
        nodes = (self._scores[stacks, rows, :, 0] + noise * generator.gumbel(size=(count, self._pruning.beam))).argmax(
            2
        )
        taken, features = [], np.zeros((len(rows), count, len(FEATURES)), np.float32)
        while stacks.any():
            arcs = (
                self._scores[stacks, rows, nodes] + noise * generator.gumbel(size=(count, self._pruning.arcs))
            ).argmax(2)
            taken.append(self._arcs[stacks, rows, nodes, arcs])
            features[..., : len(OPTION_FEATURES)] += self._options.features[taken[-1]]
            features[..., -len(_OF_MODELS) :][..., : len(self._models)] += self._fluency[stacks, rows, nodes, arcs]
            nodes = self._parents[stacks, rows, nodes, arcs]
            stacks = stacks - (self._options.stops[taken[-1]] - self._options.starts[taken[-1]])
        options = np.stack([np.zeros_like(stacks), *reversed(taken)], 2)
        of_order = self._order_features(options[..., :-1], options[..., 1:]) * (options[..., 1:, None] > 0)
        features[..., len(OPTION_FEATURES) : -len(_OF_MODELS)] = of_order.sum(2)
        return Paths(options, features)

    def words(self, paths: Paths) -> list[list[tuple[str, ...]]]:
        """Of each sentence's paths."""
        targets = self._options.targets[paths.options].reshape(*paths.options.shape[:2], -1)
        return [[tuple(self._options.words[path[path >= 0]]) for path in of_sentence] for of_sentence in targets]


def translations(
    finder: OptionFinder, weights: Mapping[str, float], sentences: Sentences, pruning: Pruning, count: int
) -> list[list[tuple[Sequence[str], float]]]:
    """Each sentence's best distinct ones, at most `count`, with their scores."""
    vector = np.array([weights.get(name, 0.0) for name in FEATURES])
    found: list[list[tuple[Sequence[str], float]]] = [[((), 0.0)]] * len(sentences)
    for rows, options in finder.in_batches(sentences):
        lattice = Lattice(options, finder.models, vector, pruning)
        paths = lattice.paths(_SAMPLES if count > 1 else 1, temperature=_TEMPERATURE)
        for row, words, features in zip(rows, lattice.words(paths), paths.features, strict=True):
            scores, distinct = np.einsum("pf,f", features, vector), dict[Sequence[str], float]()
            for at in np.argsort(-scores, kind="stable"):
                distinct.setdefault(words[at], float(scores[at]))
            found[row] = list(distinct.items())[:count]
    return found
