"""What a model says of given text: a pair's score, a sentence's vector, and where the decoder attends."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch.nn import functional

from polymt.core.console import warn
from polymt.core.devices import upload
from polymt.core.errors import PolymtError
from polymt.core.ragged import Ragged
from polymt.data.batch import ENCODER_TOKENS, Batch
from polymt.inference.search.decoders import Request
from polymt.inference.search.searcher import Searcher
from polymt.models.base import JoinableDecoder
from polymt.models.batch import pack
from polymt.models.model import Model

_ROWS_EACH = 8  # to keep batches small, since all of a sentence's tokens go through at once


def encoded(searcher: Searcher, lines: Sequence[str], language: str | None) -> Ragged:
    if not (searcher.exported or searcher.saved.config.is_sentence_encoder):
        searcher.saved.require_weights()
    texts = Ragged.of(
        searcher.tokenizer.encode((searcher.tokenizer.with_known_punctuation(line.strip()) for line in lines), language)
    )
    if too_long := int(np.sum(texts.lengths > searcher.longest)):
        warn(f"{too_long:,} of {len(texts):,} lines were too long for the model, which saw only their start")
    return texts


def log_probabilities(searcher: Searcher, sources: Ragged, targets: Ragged, source: str | None, to: str) -> np.ndarray:
    """Of each target given its source, for each token. An ensemble gives the mean of its members'."""
    batch, sums = Batch.of(sources, targets, searcher.tokenizer.special_tokens(source, to)), np.zeros(len(sources))
    if searcher.exported:
        prefixes = batch.decoder_input.truncated(len(searcher.tokenizer.special_tokens(source, to).decoder_prefix))
        return searcher.exported.log_probabilities(batch.source, prefixes, targets) / batch.target_tokens

    def measure() -> None:
        sums[:] = 0
        for rows in searcher.batches(batch.sizes(), 1):
            packed = pack(
                batch.take(rows).in_groups(np.arange(len(rows))), is_prompted=searcher.saved.config.is_prompted
            )
            for model in searcher.members:
                losses = model(model.to_device(packed)).by_label
                sums[rows] -= np.bincount(packed.labels.groups.numpy(), losses.cpu().numpy(), len(rows))

    searcher.run(measure)
    return sums / len(searcher.members) / batch.target_tokens


def ratings(searcher: Searcher, sources: Ragged, targets: Ragged, source: str | None, to: str) -> np.ndarray:
    """At most 0, and higher is better. A pair with an empty side gets minus infinity, and a long one is cut short.

    If the model can write the source's language, both directions count, and so does their disagreement
    (Junczys-Dowmunt 2018). That shows a side that lacks some of the other.
    """
    sources, targets = sources.truncated(searcher.longest), targets.truncated(searcher.longest)
    rated = log_probabilities(searcher, sources, targets, source, to)
    if source and searcher.saved.can_write(source):
        backward = log_probabilities(searcher, targets, sources, to, source)
        rated = (rated + backward) / 2 - np.abs(rated - backward)
    return np.where((sources.lengths > 0) & (targets.lengths > 0), rated, -np.inf)


def sentence_vectors(searcher: Searcher, texts: Ragged, language: str | None) -> np.ndarray:
    """[texts, width], of length 1: the mean of the encoder's last layer.

    Every language is framed for the same target, so that its tag tells none apart.
    """
    tokenizer, saved, texts = searcher.tokenizer, searcher.saved, texts.truncated(searcher.longest)
    saved.require_weights()
    if not saved.config.encoder_layers:
        raise PolymtError(f"this needs a model with an encoder, and {saved} is {saved.config.kind}")
    special = ENCODER_TOKENS
    if saved.config.translates:
        special = tokenizer.special_tokens(language, saved.history.best_pivot() or tokenizer.languages[0])
    vectors = np.empty((len(texts), searcher.model.config.width), np.float32)

    def measure() -> None:
        for rows in searcher.batches(texts.lengths, 1):
            wrapped = texts.take(rows).wrapped(special.before_source, special.after_source)
            states = searcher.model.encode(wrapped)[: len(wrapped.tokens)].float().cpu()
            vectors[rows] = functional.normalize(
                torch.from_numpy(np.add.reduceat(states.numpy(), wrapped.starts))
            ).numpy()

    searcher.run(measure)
    return vectors


def _weights(model: Model, request: Request, inputs: Ragged) -> list[np.ndarray]:
    """For each sentence, [the decoder's inputs, the longest source]."""
    decoder, count = model.start_decoding(request.capacity(1)), len(request)
    decoder.read(*request.variants[0])
    watched, sequence_ids = decoder.watch_attention(), np.arange(count).repeat(inputs.lengths)
    if model.config.is_joinable:
        tokens, positions, sentences = upload(np.stack([inputs.tokens, inputs.positions, sequence_ids]), model.device)
        cast(JoinableDecoder, decoder).use_rows(sentences)
        decoder.step(tokens, positions, sentences)
        return np.split(watched[0].cpu().numpy(), inputs.starts[1:])
    by_position, sentences = np.zeros((inputs.lengths.max(), count), np.int64), torch.arange(count, device=model.device)
    by_position[inputs.positions, sequence_ids] = inputs.tokens
    for position, tokens in enumerate(upload(by_position, model.device)):
        decoder.step(tokens, torch.full_like(tokens, position), sentences)
    return list(torch.stack(list(watched), dim=1).cpu().numpy())


def attention_of(searcher: Searcher, sources: Ragged, outputs: Ragged, source: str | None, to: str) -> list[np.ndarray]:
    """For each pair, [the output's tokens, the wrapped source's tokens]. Neither may be too long for the model."""
    special, found = searcher.tokenizer.special_tokens(source, to), dict[int, np.ndarray]()
    wrapped, first = sources.wrapped(special.before_source, special.after_source), len(special.decoder_prefix) - 1
    request = Request([(wrapped, Ragged.empty(len(sources)).wrapped(special.decoder_prefix))], outputs.lengths)

    def watch() -> None:
        for rows in searcher.batches(np.maximum(sources.lengths, outputs.lengths), _ROWS_EACH):
            weights = _weights(searcher.model, request.take(rows), outputs.take(rows).wrapped(special.decoder_prefix))
            for row, of_row in zip(rows, weights, strict=True):
                found[row] = of_row[first : first + outputs.lengths[row], : wrapped.lengths[row]]

    searcher.run(watch)
    return [found[row] for row in range(len(sources))]
