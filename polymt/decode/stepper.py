"""The decoder, one token at a time. Its cache lives here, outside the model."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.corpus.ragged import Ragged, ranges
from polymt.model.matmul import linear
from polymt.model.packing import pack_side
from polymt.model.transformer import Transformer

_CACHE_GROWTH = 16


class Stepper:
    """Rows are hypotheses: the same number for each sentence, and adjacent. They share the sentence's memory."""

    def __init__(self, model: Transformer, sources: Ragged) -> None:
        self._parts = cast(Any, model)  # its layers are attributes that a type checker cannot see
        shape = model.shape
        self.device = self._parts.embedding.weight.device
        self._layers = [getattr(model, f"decoder_{n}") for n in range(shape.decoder_layers)]

        side = pack_side(sources, sources.lengths, self.device)
        x = self._parts.encoder_positions.add(self._parts.embedding.look_up(side.tokens), side.positions)
        for n in range(shape.encoder_layers):
            x = getattr(model, f"encoder_{n}").transform(x, side)
        memory = self._parts.encoder_final.norm(x)

        filled = np.arange(sources.lengths.max()) < sources.lengths[:, None]
        rows = np.zeros(filled.shape, np.int64)
        rows[filled] = ranges(sources.starts, sources.lengths)
        index = torch.from_numpy(rows).to(self.device)
        self._source_mask = torch.from_numpy(filled[:, None, None]).to(self.device)
        # Both caches: for each layer, [sentences or rows, key or value, heads, length, head width].
        self._source = [
            layer.heads(layer.cross_kv(memory))[index].permute(0, 2, 3, 1, 4).contiguous() for layer in self._layers
        ]
        self._past = [cache[:, :, :, :0] for cache in self._source]
        self._length = 0

    def step(self, tokens: Tensor) -> Tensor:
        """[rows] to the next token's logits, [rows, vocabulary]."""
        x = self._parts.decoder_positions.add(
            self._parts.embedding.look_up(tokens), torch.full_like(tokens, self._length)
        )
        if self._length == self._past[0].shape[3]:
            self._past = [functional.pad(cache, (0, 0, 0, _CACHE_GROWTH)) for cache in self._past]
        self._length += 1
        for layer, past, source in zip(self._layers, self._past, self._source, strict=True):
            x = layer.transform(x, partial(self._to_self, past), partial(self._to_source, source))
        return linear(self._parts.decoder_final.norm(x), self._parts.embedding.weight).float()

    def _to_self(self, past: Tensor, qkv: Tensor) -> Tensor:
        past[:, :, :, self._length - 1] = qkv[:, 1:]
        keys, values = past[:, :, :, : self._length].unbind(1)
        return functional.scaled_dot_product_attention(qkv[:, 0, :, None], keys, values).flatten(1)

    def _to_source(self, source: Tensor, query: Tensor) -> Tensor:
        queries = query[:, 0].unflatten(0, (len(source), -1)).transpose(1, 2)  # [sentences, heads, beams, head width]
        output = functional.scaled_dot_product_attention(queries, source[:, 0], source[:, 1], self._source_mask)
        return output.transpose(1, 2).flatten(2).flatten(0, 1)

    def keep(self, rows: Tensor, sentences: Tensor | None = None) -> None:
        """Continue with these rows, which may repeat. Name the `sentences` that they belong to if any has left."""
        self._past = [cache.index_select(0, rows) for cache in self._past]
        if sentences is not None:
            self._source = [cache.index_select(0, sentences) for cache in self._source]
            self._source_mask = self._source_mask[sentences]
