"""BERT's masking, by token, word or span."""

import numpy as np

from polymt.ragged import Ragged
from polymt.stream.batch import NO_LABEL
from polymt.stream.spans import Draw, interleave_spans, rounded_at_random, words_of

_MASKED, _REPLACED = 0.8, 0.1  # the rest of the chosen tokens stay as they are
_SPAN_END_CHANCE, _LONGEST_SPAN = 0.2, 10  # SpanBERT's, which give a mean of 3.8 words


def geometric_spans(rng: np.random.Generator) -> Draw:
    chances = (1 - _SPAN_END_CHANCE) ** np.arange(_LONGEST_SPAN)
    return lambda count: 1 + rng.choice(_LONGEST_SPAN, count, p=chances / chances.sum())


def mask(
    texts: Ragged,
    starts_unit: np.ndarray,
    share: float,
    mask_id: int,
    text_ids: np.ndarray,
    rng: np.random.Generator,
    draw: Draw = lambda count: np.ones(count, np.int64),
) -> tuple[Ragged, Ragged]:
    """The input and its labels. `share` of each text's units, and at least one, are chosen in spans of `draw`.

    A span is masked, replaced or kept as a whole.
    """
    units, counts = words_of(texts, starts_unit)
    budgets = np.maximum(rounded_at_random(counts * share, rng), 1)
    _, item_units, is_span = interleave_spans(counts, budgets, draw, rng)
    fates = np.repeat(np.repeat(np.where(is_span, rng.random(len(is_span)), np.inf), item_units), units.lengths)
    replacements = np.where(fates < _MASKED, mask_id, rng.choice(text_ids, len(fates)))
    inputs = np.where(fates < _MASKED + _REPLACED, replacements, texts.tokens)
    return texts.with_tokens(inputs), texts.with_tokens(np.where(np.isfinite(fates), texts.tokens, NO_LABEL))
