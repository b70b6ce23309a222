"""The decoder, one token at a time. Its cache lives here, outside the model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.corpus.ragged import Ragged
from polymt.model.matmul import linear
from polymt.model.transformer import Transformer

_CACHE_GROWTH = 8
_LEAST_SHARE_LEFT = 1e-4  # of a token's probability after contrast, so that the order among the worst is kept


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """On CPUs, plain products beat the fused kernel for so few queries."""
    if not queries.is_cpu:
        return functional.scaled_dot_product_attention(queries, keys, values, bias)
    scores = (queries * queries.shape[3] ** -0.5) @ keys.mT
    return (scores if bias is None else scores.add_(bias)).softmax(3) @ values


def _rows_of(cache: Tensor, rows: Tensor) -> Tensor:
    return cache.flatten(0, 1).index_select(0, torch.cat([rows, rows + cache.shape[1]])).unflatten(0, (2, -1))


class Stepper:
    """Rows are hypotheses: the same number for each sentence, and adjacent. They share the sentence's memory."""

    def __init__(self, model: Transformer, sources: Ragged, openings: Sequence[Sequence[int]]) -> None:
        """`openings` has each sentence's first ids, all of one length. A decoder-only model ignores `sources`."""
        self._parts = cast(Any, model)  # its layers are attributes that a type checker cannot see
        shape, table = model.shape, self._parts.embedding.weight
        self.device = table.device
        self._layers = [getattr(model, f"decoder_{n}") for n in range(shape.decoder_layers)]
        self._openings = torch.tensor(openings, device=self.device)
        # Both caches: for each layer, [key or value, sentences or rows, heads, length, head width].
        self._source: list[Tensor] = []
        self._past: list[Tensor] = []
        self._length = 0
        filled = np.arange(sources.lengths.max()) < sources.lengths[:, None]
        self._source_mask = torch.where(torch.from_numpy(filled[:, None, None]), 0.0, -torch.inf).to(self.device)
        if shape.encoder_layers:
            memory, rows = model.encode(sources), np.zeros(filled.shape, np.int64)
            rows[filled] = np.arange(len(sources.tokens))
            index = torch.from_numpy(rows).to(self.device)
            self._source = [
                layer.heads(layer.cross_kv(memory))[index].permute(2, 0, 3, 1, 4).contiguous() for layer in self._layers
            ]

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
        for number, layer in enumerate(self._layers):
            to_source = partial(self._to_source, self._source[number]) if self._source else None
            x = layer.transform(x, partial(self._to_self, number), to_source)
        return x

    def _to_self(self, layer: int, qkv: Tensor) -> Tensor:
        if layer == len(self._past):
            self._past.append(qkv[:, 1:, :, None].transpose(0, 1)[:, :, :, :0])
        if self._length > self._past[layer].shape[3]:
            self._past[layer] = functional.pad(self._past[layer], (0, 0, 0, _CACHE_GROWTH))
        past = self._past[layer]
        past[:, :, :, self._length - 1] = qkv[:, 1:].transpose(0, 1)
        keys, values = past[:, :, :, : self._length].unbind()
        return _attend(qkv[:, 0, :, None], keys, values).flatten(1)

    def _to_source(self, source: Tensor, query: Tensor) -> Tensor:
        queries = (
            query[:, 0].unflatten(0, (source.shape[1], -1)).transpose(1, 2)
        )  # [sentences, heads, beams, head width]
        output = _attend(queries, source[0], source[1], self._source_mask)
        return output.transpose(1, 2).flatten(2).flatten(0, 1)

    def keep(self, rows: Tensor, sentences: Tensor | None = None) -> None:
        """Continue with these rows, which may repeat. Name the `sentences` that they belong to if any has left."""
        self._past = [_rows_of(cache, rows) for cache in self._past]
        if sentences is not None:
            self._source = [_rows_of(cache, sentences) for cache in self._source]
            self._source_mask = self._source_mask[sentences]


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
