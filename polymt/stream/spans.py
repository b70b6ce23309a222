"""Choosing the tokens and spans that an objective hides, for a whole window of text at once."""

from collections.abc import Callable

import numpy as np

from polymt.ragged import Ragged

Draw = Callable[[int], np.ndarray]  # so many span lengths


def shuffled_within(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order that sorts `groups`, and is random within each."""
    return np.argsort((groups.astype(np.int64) << 32) | rng.integers(1 << 32, size=len(groups)), kind="stable")


def rounded_at_random(amounts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Right on average, even for short texts."""
    return (amounts + rng.random(len(amounts))).astype(np.int64)


def choose(sizes: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask over consecutive runs of `sizes` items, which marks `counts` of each run at random."""
    run_of = np.repeat(np.arange(len(sizes)), sizes)
    return shuffled_within(run_of, rng) < (np.cumsum(sizes) - sizes + counts)[run_of]


def words_of(texts: Ragged, starts_word: np.ndarray) -> tuple[Ragged, np.ndarray]:
    """Every word, and how many each text has. `starts_word` is by id."""
    is_first = starts_word[texts.tokens]
    is_first[texts.starts] = True
    lengths = np.diff(np.flatnonzero(is_first), append=len(is_first))
    return Ragged(texts.tokens, lengths), texts.count(is_first)


def _draw_spans(budgets: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Lengths for each text, the last one cut so that they add up to its budget. Returns (text, length)."""
    texts, lengths = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    left, pending = budgets.copy(), np.flatnonzero(budgets)
    while len(pending):
        drawn = np.minimum(draw(len(pending)), left[pending])
        texts.append(pending)
        lengths.append(drawn)
        left[pending] -= drawn
        pending = pending[left[pending] > 0]
    return np.concatenate(texts), np.concatenate(lengths)


def interleave_spans(
    words: np.ndarray, budgets: np.ndarray, draw: Draw, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each text as a random sequence of items: spans, which never overlap and add up to its budget, and kept words.

    Returns each item's text, its number of words, and whether it is a span.
    """
    span_texts, span_lengths = _draw_spans(budgets, draw)
    kept_texts = np.repeat(np.arange(len(words)), words - budgets)
    item_texts = np.concatenate([span_texts, kept_texts])
    order = shuffled_within(item_texts, rng)
    return item_texts[order], np.concatenate([span_lengths, np.ones_like(kept_texts)])[order], order < len(span_texts)


def separate_spans(lengths: np.ndarray, hidden: np.ndarray, spans: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask over the texts' tokens, with `hidden` of each text's in `spans` runs that do not touch."""
    inner = Ragged(choose(hidden - 1, spans - 1, rng).astype(np.int32), hidden - 1).framed(before=[1])
    span_lengths = np.diff(np.flatnonzero(inner.tokens), append=len(inner.tokens))
    gaps = lengths - hidden + 1  # before each kept token, and at the end
    in_gap = np.zeros(gaps.sum(), np.int64)
    in_gap[choose(gaps, spans, rng)] = span_lengths
    kept_after = np.ones_like(in_gap)
    kept_after[np.cumsum(gaps) - 1] = 0
    return np.repeat(np.tile([True, False], len(in_gap)), np.column_stack([in_gap, kept_after]).ravel())
