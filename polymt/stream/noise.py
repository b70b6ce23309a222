"""mBART's noise, applied to a whole window of text at once."""

from dataclasses import dataclass

import numpy as np

from polymt.corpus.ragged import Ragged, ranges, starts_of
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


def _shuffled_within(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order that sorts `groups`, and is random within each."""
    return np.argsort((groups.astype(np.int64) << 32) | rng.integers(1 << 32, size=len(groups)), kind="stable")


def permute_sentences(instances: Instances, rng: np.random.Generator) -> Instances:
    return Instances(instances.sentences.take(_shuffled_within(instances.instance_of, rng)), instances.instance_of)


def _draw_spans(budgets: np.ndarray, mean: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Poisson lengths for each text, the last one cut so that they add up to its budget. Returns (text, length)."""
    texts, lengths = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    left, pending = budgets.copy(), np.flatnonzero(budgets)
    while len(pending):
        drawn = np.minimum(rng.poisson(mean, len(pending)), left[pending])
        texts.append(pending)
        lengths.append(drawn)
        left[pending] -= drawn
        pending = pending[left[pending] > 0]
    return np.concatenate(texts), np.concatenate(lengths)


def infill(
    texts: Ragged, starts_word: np.ndarray, mask_id: int, share: float, mean_span: float, rng: np.random.Generator
) -> Ragged:
    """Replace spans of whole words by one mask each. A span of length 0 inserts a mask.

    Spans never overlap, so `share` is the share of words that is really removed.
    """
    is_first = starts_word[texts.tokens]
    is_first[texts.starts] = True
    word_starts = np.flatnonzero(is_first)
    word_lengths = np.diff(word_starts, append=len(texts.tokens))
    words = np.add.reduceat(is_first, texts.starts, dtype=np.int64)  # [texts]
    budgets = (words * share + rng.random(len(words))).astype(np.int64)  # rounded at random, to be right on average

    # A text becomes a random interleaving of its spans and its kept words.
    span_texts, span_lengths = _draw_spans(budgets, mean_span, rng)
    kept_texts = np.repeat(np.arange(len(texts)), words - budgets)
    item_texts = np.concatenate([span_texts, kept_texts])
    order = _shuffled_within(item_texts, rng)
    is_span = order < len(span_texts)
    item_words = np.concatenate([span_lengths, np.ones_like(kept_texts)])[order]
    word = np.minimum(starts_of(item_words), len(word_starts) - 1)

    starts = np.where(is_span, len(texts.tokens), word_starts[word])
    lengths = np.where(is_span, 1, word_lengths[word])
    tokens = np.append(texts.tokens, np.int32(mask_id))[ranges(starts, lengths)]
    return Ragged(tokens, np.bincount(item_texts[order], lengths, len(texts)).astype(np.int64))
