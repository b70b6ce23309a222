"""The keys and values that a decoder has seen. Rows are hypotheses: the same number for each sentence, and adjacent."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.model.short_attention import SlotTables, kernel

_GROWTH = 8


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """On CPUs, plain products beat the fused kernel for so few queries."""
    if not queries.is_cpu:
        return functional.scaled_dot_product_attention(queries, keys, values, bias)
    scores = (queries * queries.shape[3] ** -0.5) @ keys.mT
    return (scores if bias is None else scores.add_(bias)).softmax(3) @ values


def _rows_of(cache: Tensor, rows: Tensor) -> Tensor:
    return cache.flatten(0, 1).index_select(0, torch.cat([rows, rows + cache.shape[1]])).unflatten(0, (2, -1))


class PaddedCache:
    """For each layer, [key or value, sentences or rows, heads, length, head width]. Beams share their sentence's."""

    def __init__(self, sources: list[Tensor], slots: Tensor) -> None:
        self._sources = [source[slots].permute(2, 0, 3, 1, 4).contiguous() for source in sources]
        self._source_mask = torch.where(slots[:, None, None] < 0, -torch.inf, 0.0)
        self._past: list[Tensor] = []
        self._length = 0

    def advance(self, rows: int) -> None:
        self._length += 1

    def to_self(self, layer: int, qkv: Tensor) -> Tensor:
        if layer == len(self._past):
            self._past.append(qkv[:, 1:, :, None].transpose(0, 1)[:, :, :, :0])
        if self._length > self._past[layer].shape[3]:
            self._past[layer] = functional.pad(self._past[layer], (0, 0, 0, _GROWTH))
        past = self._past[layer]
        past[:, :, :, self._length - 1] = qkv[:, 1:].transpose(0, 1)
        keys, values = past[:, :, :, : self._length].unbind()
        return _attend(qkv[:, 0, :, None], keys, values).flatten(1)

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        keys, values = self._sources[layer].unbind()
        queries = query[:, 0].unflatten(0, (len(keys), -1)).transpose(1, 2)  # [sentences, heads, beams, head width]
        return _attend(queries, keys, values, self._source_mask).transpose(1, 2).flatten(2).flatten(0, 1)

    def keep(self, rows: Tensor, sentences: Tensor | None) -> None:
        self._past = [_rows_of(cache, rows) for cache in self._past]
        if sentences is not None:
            self._sources = [_rows_of(cache, sentences) for cache in self._sources]
            self._source_mask = self._source_mask[sentences]


class SlotCache:
    """For the CPU kernel. Keys and values stay where they were written, and each row lists its own slots."""

    def __init__(self, sources: list[Tensor], slots: Tensor) -> None:
        self._sources = [SlotTables(source, slots.shape[1]) for source in sources]
        self._past: list[SlotTables] = []
        self._source_slots, self._past_slots = slots, slots[:, :0]

    def advance(self, rows: int) -> None:
        self._past_slots = torch.cat([self._past_slots, torch.arange(rows)[:, None]], dim=1)

    def to_self(self, layer: int, qkv: Tensor) -> Tensor:
        if layer == len(self._past):
            self._past.append(SlotTables(qkv[:, 1:]))
        else:
            self._past[layer].append(qkv[:, 1:])
        return self._past[layer].attend(qkv[:, 0], self._past_slots)

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        return self._sources[layer].attend(query[:, 0], self._source_slots)

    def keep(self, rows: Tensor, sentences: Tensor | None) -> None:
        self._source_slots, self._past_slots = self._source_slots[rows], self._past_slots[rows]


def new_cache(sources: list[Tensor], lengths: np.ndarray, device: torch.device) -> PaddedCache | SlotCache:
    """`sources` has each layer's packed [tokens, key or value, heads, head width], for sentences of these lengths."""
    filled = np.arange(lengths.max()) < lengths[:, None]
    slots = np.full(filled.shape, -1)
    slots[filled] = np.arange(lengths.sum())
    kind = SlotCache if device.type == "cpu" and kernel() else PaddedCache
    return kind(sources, torch.from_numpy(slots).to(device))
