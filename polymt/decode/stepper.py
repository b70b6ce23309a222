"""The decoder, one token at a time. Its cache lives here, outside the model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from polymt.corpus.ragged import Ragged
from polymt.decode.caches import new_cache
from polymt.model.matmul import linear
from polymt.model.transformer import Transformer

_LEAST_SHARE_LEFT = 1e-4  # of a token's probability after contrast, so that the order among the worst is kept


class Stepper:
    """Rows are hypotheses: the same number for each sentence, and adjacent. They share the sentence's memory."""

    def __init__(self, model: Transformer, sources: Ragged, openings: Sequence[Sequence[int]]) -> None:
        """`openings` has each sentence's first ids, all of one length. A decoder-only model ignores `sources`."""
        self._parts = cast(Any, model)  # its layers are attributes that a type checker cannot see
        shape, table = model.shape, self._parts.embedding.weight
        self.device = table.device
        self._layers = [getattr(model, f"decoder_{n}") for n in range(shape.decoder_layers)]
        self._openings = torch.tensor(openings, device=self.device)
        self._sources: list[Tensor] = []
        if shape.encoder_layers:
            memory = model.encode(sources)
            self._sources = [layer.heads(layer.cross_kv(memory)) for layer in self._layers]
        self._cache, self._length = new_cache(self._sources, sources.lengths, self.device), 0

    def open(self) -> Tensor:
        """The logits after the openings."""
        for tokens in self._openings.T[:-1]:
            self._advance(tokens)
        return self.step(self._openings[:, -1])

    def step(self, tokens: Tensor) -> Tensor:
        """[rows] to the next token's logits, [rows, vocabulary]."""
        return linear(self._parts.decoder_final.norm(self._advance(tokens)), self._parts.embedding.weight).float()

    def scores(self, logits: Tensor) -> Tensor:
        return torch.log_softmax(logits, 1, out=logits)

    def _advance(self, tokens: Tensor) -> Tensor:
        x = self._parts.decoder_positions.add(
            self._parts.embedding.look_up(tokens), torch.full_like(tokens, self._length)
        )
        self._length += 1
        self._cache.advance(len(tokens))
        for number, layer in enumerate(self._layers):
            to_source = partial(self._to_source, number) if self._sources else None
            x = layer.transform(x, partial(self._cache.to_self, number), to_source)
        return x

    def _to_source(self, layer: int, query: Tensor) -> Tensor:
        return self._cache.to_source(layer, query)

    def keep(self, rows: Tensor, sentences: Tensor | None = None) -> None:
        """Continue with these rows, which may repeat. Name the `sentences` that they belong to if any has left."""
        self._cache.keep(rows, sentences)


class ContrastiveStepper(Stepper):
    """A token loses by its probability when other languages are asked for (Sennrich et al. 2024)."""

    def __init__(self, wanted: Stepper, others: Sequence[Stepper], weight: float) -> None:
        self._steppers, self._weight, self.device = [wanted, *others], weight, wanted.device

    def _contrasted(self, logits: list[Tensor]) -> Tensor:
        wanted, *others = (each.softmax(1) for each in logits)
        contrast = wanted - self._weight * sum(others)
        return contrast.maximum(wanted * _LEAST_SHARE_LEFT).clamp(min=torch.finfo().tiny).log()

    def open(self) -> Tensor:
        return self._contrasted([stepper.open() for stepper in self._steppers])

    def step(self, tokens: Tensor) -> Tensor:
        return self._contrasted([stepper.step(tokens) for stepper in self._steppers])

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def keep(self, rows: Tensor, sentences: Tensor | None = None) -> None:
        for stepper in self._steppers:
            stepper.keep(rows, sentences)
