"""mBART's noise, T5's span corruption and BERT's masking, applied to many texts at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polymt.core.ragged import Ragged, ranges, starts_of
from polymt.data.batch import NO_LABEL
from polymt.data.text.pieces import EOS

Draw = Callable[[int], np.ndarray]  # so many span lengths

_MASKED, _REPLACED = 0.8, 0.1  # the rest of the chosen tokens stay as they are
_SPAN_END_CHANCE, _LONGEST_SPAN = 0.2, 10  # SpanBERT's, which give a mean of 3.8 words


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
    inner = Ragged(choose(hidden - 1, spans - 1, rng).astype(np.int32), hidden - 1).wrapped(before=[1])
    span_lengths = np.diff(np.flatnonzero(inner.tokens), append=len(inner.tokens))
    gaps = lengths - hidden + 1  # before each kept token, and at the end
    in_gap = np.zeros(gaps.sum(), np.int64)
    in_gap[choose(gaps, spans, rng)] = span_lengths
    kept_after = np.ones_like(in_gap)
    kept_after[np.cumsum(gaps) - 1] = 0
    return np.repeat(np.tile([True, False], len(in_gap)), np.column_stack([in_gap, kept_after]).ravel())


@dataclass(frozen=True)
class Instances:
    """Runs of sentences from one document, each short enough for the model."""

    sentences: Ragged
    instance_of: np.ndarray  # [sentences], ascending from 0

    def joined(self) -> Ragged:
        lengths = np.bincount(self.instance_of, self.sentences.lengths).astype(np.int64)
        return Ragged(self.sentences.tokens, lengths)


def pack_instances(documents: Ragged, longest: int) -> Instances:
    """Cut documents, whose sentences are divided by `</s>`, into instances of at most `longest` tokens."""
    sentences, counts = documents.split_at(EOS)
    lengths, document_of = sentences.lengths, np.repeat(np.arange(len(documents)), counts)

    parts = -(-lengths // longest)  # a sentence that is too long on its own is cut
    part_number = ranges(np.zeros_like(parts), parts)
    lengths = np.minimum(np.repeat(lengths, parts) - part_number * longest, longest)
    document_of = np.repeat(document_of, parts)

    opens = np.diff(document_of, prepend=-1) > 0
    filled = 0
    in_long_document = np.flatnonzero(documents.lengths[document_of] > longest)
    for sentence, length in zip(in_long_document.tolist(), lengths[in_long_document].tolist(), strict=True):
        if opens[sentence] or filled + length > longest:
            opens[sentence], filled = True, 0
        filled += length
    return Instances(Ragged(sentences.tokens, lengths), np.cumsum(opens) - 1)


def permute_sentences(instances: Instances, rng: np.random.Generator) -> Instances:
    return Instances(instances.sentences.take(shuffled_within(instances.instance_of, rng)), instances.instance_of)


def rotate(texts: Ragged, rng: np.random.Generator) -> Ragged:
    """Each text begins at one of its tokens, drawn at random, and wraps around."""
    starts, lengths, shifts = (
        np.repeat(vector, texts.lengths) for vector in (texts.starts, texts.lengths, rng.integers(texts.lengths))
    )
    return texts.with_tokens(texts.tokens[starts + (texts.positions + shifts) % lengths])


def some_tokens(texts: Ragged, share: float, rng: np.random.Generator) -> np.ndarray:
    return choose(texts.lengths, rounded_at_random(texts.lengths * share, rng), rng)


def infill(
    texts: Ragged, starts_word: np.ndarray, mask_id: int, share: float, mean_span: float, rng: np.random.Generator
) -> Ragged:
    """Replace spans of whole words by one mask each. A span of length 0 inserts a mask.

    Spans never overlap, so `share` is the share of words that is really removed.
    """
    words, counts = words_of(texts, starts_word)
    budgets = rounded_at_random(counts * share, rng)
    item_texts, item_words, is_span = interleave_spans(counts, budgets, lambda n: rng.poisson(mean_span, n), rng)
    word = np.minimum(starts_of(item_words), len(words) - 1)
    starts = np.where(is_span, len(texts.tokens), words.starts[word])
    lengths = np.where(is_span, 1, words.lengths[word])
    tokens = np.append(texts.tokens, np.int32(mask_id))[ranges(starts, lengths)]
    return Ragged(tokens, np.bincount(item_texts, lengths, len(texts)).astype(np.int64))


def corrupt_spans(
    texts: Ragged, sentinels: np.ndarray, share: float, mean_span: float, rng: np.random.Generator
) -> tuple[Ragged, Ragged]:
    """The input has a sentinel for each span. The target has each sentinel, followed by its span."""
    hidden = np.clip(rounded_at_random(texts.lengths * share, rng), 1, None)
    most = np.minimum(np.minimum(hidden, texts.lengths - hidden + 1), len(sentinels))
    spans = np.clip(rounded_at_random(hidden / mean_span, rng), 1, most)
    is_hidden = separate_spans(texts.lengths, hidden, spans, rng)
    opens = is_hidden & (~np.roll(is_hidden, 1) | (texts.positions == 0))
    marks, inputs = sentinels[ranges(np.zeros_like(spans), spans)], texts.tokens.copy()
    inputs[opens] = marks
    targets = np.insert(texts.tokens[is_hidden], np.flatnonzero(opens[is_hidden]), marks)
    return texts.with_tokens(inputs).keep(opens | ~is_hidden), Ragged(targets, hidden + spans)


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
