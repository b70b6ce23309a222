"""The Transformer's KV cache, and the incremental decoder that goes one token at a time over it.

This is transformers' `past_key_values`, and fairseq's `incremental_state`.
The cache has a fixed size. A key and its value stay in the slot where they were written. Each row lists the slots of
its own past, so when a beam continues another, only that list is copied.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymt.core.devices import upload
from polymt.core.ragged import Ragged, ranges
from polymt.models.base import CacheCapacity, CachePlaces
from polymt.models.kernels.search import SlotMapping, attend_to_slots, reference_attend_to_slots
from polymt.models.layers.attention import BlockInputs
from polymt.models.model import Model
from polymt.models.transformer.blocks import Block
from polymt.models.transformer.fused import FusedCache

_WATCHED_AT_ONCE = 256  # rows, each of which copies its source's keys


class KVCache(NamedTuple):
    """One block's cached keys and values, as the `Attention` of one step."""

    kernel: Callable[..., Tensor]
    cache: Tensor  # [slots, key or value, heads, head width]
    seen: SlotMapping
    new_slots: Tensor | None = None  # in self-attention, where each row's newest key and value go
    watcher: list[Tensor] | None = None

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        queries = queries.to(self.cache.dtype)
        if self.new_slots is not None:
            self.cache.index_copy_(0, self.new_slots, queries[:, 1:])
        if self.watcher is not None:
            self.watcher.append(self._weights(queries[:, 0]))
        return self.kernel(queries[:, 0], self.cache, *self.seen, position_bias).flatten(1)

    def _weights(self, queries: Tensor) -> Tensor:
        """The mean over the heads."""
        places = torch.arange(int(self.seen.lengths.max()), device=queries.device)
        is_seen = places < self.seen.lengths[:, None]
        slots = self.seen.starts[:, None] + places * is_seen
        parts = zip(queries.split(_WATCHED_AT_ONCE), slots.split(_WATCHED_AT_ONCE), strict=True)
        products = torch.cat(
            [torch.einsum("rhw,rlhw->rhl", some_queries, self.cache[seen, 0]) for some_queries, seen in parts]
        )
        scores = products.float() / queries.shape[2] ** 0.5
        return scores.masked_fill(~is_seen[:, None], -torch.inf).softmax(2).mean(1)


def empty_caches(model: Model, slots: int) -> list[Tensor]:
    """One for each of the decoder's blocks."""
    config, device = model.config, model.device
    size = slots, 2, config.kv_heads or config.heads, config.head_width
    dtype = torch.float32 if device.type == "cpu" else model.precision  # the C kernel has only float32
    return [torch.empty(size, dtype=dtype, device=device) for _ in model.decoder.blocks]


class TransformerDecoder:
    is_normalised = False

    def __init__(self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]) -> None:
        device = model.device
        self._model, self._capacity, self.predict = model, capacity, predict
        self._blocks = [block for block in model.decoder.blocks if isinstance(block, Block)]
        self._kernel = attend_to_slots if model.kernel_options.kernels else reference_attend_to_slots
        self._watcher: list[Tensor] | None = None
        self.before_blocks: Callable[[], None] = lambda: None
        self._is_fused = model.kernel_options.kernels and model.decoder.fused is not None

        self._self_caches = empty_caches(model, capacity.rows * capacity.positions)
        self._cross_caches = empty_caches(model, capacity.source_tokens)
        with device:
            self._rows = torch.arange(capacity.rows)
            self._slots_of_rows = torch.zeros(capacity.rows, capacity.positions, dtype=torch.int32)
            self._source_slots = torch.arange(capacity.source_tokens, dtype=torch.int32)
            # A sentence that was never read has the first slot, so that an idle row has something to look at.
            self._source_starts = torch.zeros(capacity.sentences, dtype=torch.int64)
            self._source_lengths = torch.ones(capacity.sentences, dtype=torch.int64)
            self._prefixes = torch.zeros(capacity.sentences, capacity.prefix_length, dtype=torch.int64)

    def read(self, sources: Ragged, prefixes: Ragged) -> None:
        self.read_into(sources, prefixes, CachePlaces(np.arange(len(sources)), sources.starts))

    def read_into(self, sources: Ragged, prefixes: Ragged, places: CachePlaces) -> None:
        device, slots = self._rows.device, ranges(places.first_slots, sources.lengths)
        sentences, first_slots, lengths = upload(np.stack([*places, sources.lengths]), device)
        self._prefixes[sentences] = upload(prefixes.tokens.reshape(len(sources), -1).astype(np.int64), device)
        if not self._model.config.encoder_layers:
            return
        self._source_starts[sentences], self._source_lengths[sentences] = first_slots, lengths
        if self._is_fused:
            return self._read_fused(sources, torch.from_numpy(slots))
        memory, on_device = self._model.encode(sources), upload(slots, device)
        for block, cache in zip(self._blocks, self._cross_caches, strict=True):
            assert block.cross_attention is not None
            cache.index_copy_(0, on_device, block.cross_attention.keys_and_values(memory)[: len(slots)].to(cache.dtype))

    def _read_fused(self, sources: Ragged, slots: Tensor) -> None:
        memory = self._model.encoder.fused.encode(sources)
        for project, cache in zip(self._model.decoder.fused.keys_and_values, self._cross_caches, strict=True):
            project.into(cache, slots, memory)

    def use_rows(self, rows: Tensor) -> None:
        self._rows = rows

    def watch_attention(self) -> list[Tensor]:
        self._watcher = []
        return self._watcher

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        capacity, rows = self._capacity, self._rows[: tokens.shape[0]]
        forced = self._prefixes[sentences, positions.clamp(max=capacity.prefix_length - 1)]
        tokens = torch.where(positions < capacity.prefix_length, forced, tokens)

        new_slots = positions * capacity.rows + rows  # early positions lie together, so a CPU never touches the rest
        self._slots_of_rows[rows, positions] = new_slots.int()
        past = SlotMapping(self._slots_of_rows.view(-1), rows * capacity.positions, positions + 1)
        if window := self._model.config.window:
            past = past.within(window)
        source = SlotMapping(self._source_slots, self._source_starts[sentences], self._source_lengths[sentences])
        positions = positions.contiguous()

        self.before_blocks()
        if self._is_fused and self._watcher is None:
            cross = FusedCache(self._cross_caches, source) if self._model.config.encoder_layers else None
            return self._model.decoder.fused(tokens, positions, FusedCache(self._self_caches, past), new_slots, cross)
        stack = self._model.decoder
        assert stack.positions is not None
        x = stack.positions(self._model.embedding(tokens), positions)
        watched = max(len(self._blocks) - 2, 0)  # the last block but one aligns best
        for number, block in enumerate(self._blocks):
            self_cache = KVCache(self._kernel, self._self_caches[number], past, new_slots)
            watcher = self._watcher if number == watched else None
            cross_cache = KVCache(self._kernel, self._cross_caches[number], source, None, watcher)
            x = block(x, BlockInputs(self_cache, cross_cache))
        return stack.final(x)

    def logits(self, vectors: Tensor) -> Tensor:
        return self.predict(vectors)

    def reorder_cache(self, rows: Tensor) -> None:
        self._slots_of_rows.index_copy_(0, self._rows[: rows.shape[0]], self._slots_of_rows.index_select(0, rows))
