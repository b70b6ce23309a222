"""What a model says of given text: how well a pair fits together, and a vector for a sentence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from polymt.console import warn
from polymt.decode.searcher import Searcher
from polymt.model.seams import Pass
from polymt.ragged import Ragged
from polymt.stream.batch import ENCODER_FRAME, Batch
from polymt.stream.packing import pack


def encoded(searcher: Searcher, lines: Sequence[str], language: str | None) -> Ragged:
    searcher.saved.require_weights()
    texts = Ragged.of(searcher.tokenizer.encode((line.strip() for line in lines), language))
    if too_long := int(np.sum(texts.lengths > searcher.longest)):
        warn(f"{too_long:,} of {len(texts):,} lines were too long for the model, which saw only their start")
    return texts


def _log_probabilities(searcher: Searcher, sources: Ragged, targets: Ragged, source: str | None, to: str) -> np.ndarray:
    """Of each target given its source, for each token. An ensemble gives the mean of its members'."""
    batch, sums = Batch.of(sources, targets, searcher.tokenizer.frame(source, to)), np.zeros(len(sources))

    def measure() -> None:
        sums[:] = 0
        for rows in searcher.batches(batch.sizes(), 1):
            packed = pack(batch.take(rows).in_groups(np.arange(len(rows))))
            for model in searcher.members:
                losses = model(Pass(model.inputs(packed))).by_label
                sums[rows] -= np.bincount(packed["label_groups"], losses.cpu().numpy(), len(rows))

    searcher.run(measure)
    return sums / len(searcher.members) / batch.target_tokens


def ratings(searcher: Searcher, sources: Ragged, targets: Ragged, source: str | None, to: str) -> np.ndarray:
    """At most 0, and higher is better. A pair with an empty side gets minus infinity, and a long one is cut short.

    If the model can write the source's language, both directions count, and so does their disagreement
    (Junczys-Dowmunt 2018). That shows a side that lacks some of the other.
    """
    sources, targets = sources.truncated(searcher.longest), targets.truncated(searcher.longest)
    rated = _log_probabilities(searcher, sources, targets, source, to)
    if source and searcher.saved.can_write(source):
        backward = _log_probabilities(searcher, targets, sources, to, source)
        rated = (rated + backward) / 2 - np.abs(rated - backward)
    return np.where((sources.lengths > 0) & (targets.lengths > 0), rated, -np.inf)


def sentence_vectors(searcher: Searcher, texts: Ragged, language: str | None) -> np.ndarray:
    """[texts, width], of length 1: the mean of the encoder's last layer.

    Every language is framed for the same target, so that its tag tells none apart.
    """
    tokenizer, saved, texts = searcher.tokenizer, searcher.saved, texts.truncated(searcher.longest)
    frame = ENCODER_FRAME
    if saved.shape.translates:
        frame = tokenizer.frame(language, saved.history.best_pivot() or tokenizer.languages[0])
    vectors = np.empty((len(texts), searcher.model.shape.width), np.float32)

    def measure() -> None:
        for rows in searcher.batches(texts.lengths, 1):
            framed = texts.take(rows).framed(frame.before_source, frame.after_source)
            states = searcher.model.encode(framed)[: len(framed.tokens)].float().cpu()
            vectors[rows] = functional.normalize(
                torch.from_numpy(np.add.reduceat(states.numpy(), framed.starts))
            ).numpy()

    searcher.run(measure)
    return vectors
