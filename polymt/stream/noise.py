"""BART's noises and T5's, applied to a whole window of text at once."""

from dataclasses import dataclass

import numpy as np

from polymt.ragged import Ragged, ranges, starts_of
from polymt.stream.spans import choose, interleave_spans, rounded_at_random, separate_spans, shuffled_within, words_of
from polymt.text.pieces import EOS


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
        np.repeat(each, texts.lengths) for each in (texts.starts, texts.lengths, rng.integers(texts.lengths))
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
