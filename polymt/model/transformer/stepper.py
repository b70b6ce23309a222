"""The Transformer's decoder, one token at a time, over caches of a fixed size.

A key and its value stay in the slot where they were written. Each row lists the slots of its own past, so when a beam
continues another, only that list is copied.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymt.devices import upload
from polymt.kernels.search import Seen, attend_to_slots, plain_attend_to_slots
from polymt.model.seams import Places, Room
from polymt.model.transformer.blocks import DecoderBlock
from polymt.model.transformer.fused import Cache
from polymt.ragged import Ragged, ranges

if TYPE_CHECKING:
    from polymt.model.network import Model

_WATCHED_AT_ONCE = 256  # rows, each of which copies its source's keys


class _CachedAttention(NamedTuple):
    kernel: Callable[..., Tensor]
    cache: Tensor  # [slots, key or value, heads, head width]
    seen: Seen
    new_slots: Tensor | None = None  # in self-attention, where each row's newest key and value go
    watcher: list[Tensor] | None = None

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, by_distance: Tensor | None = None
    ) -> Tensor:
        queries = queries.to(self.cache.dtype)
        if self.new_slots is not None:
            self.cache.index_copy_(0, self.new_slots, queries[:, 1:])
        if self.watcher is not None:
            self.watcher.append(self._weights(queries[:, 0]))
        return self.kernel(queries[:, 0], self.cache, *self.seen, by_distance).flatten(1)

    def _weights(self, queries: Tensor) -> Tensor:
        """The mean over the heads."""
        places = torch.arange(int(self.seen.lengths.max()), device=queries.device)
        is_seen = places < self.seen.lengths[:, None]
        slots = self.seen.starts[:, None] + places * is_seen
        parts = zip(queries.split(_WATCHED_AT_ONCE), slots.split(_WATCHED_AT_ONCE), strict=True)
        products = torch.cat([torch.einsum("rhw,rlhw->rhl", own, self.cache[seen, 0]) for own, seen in parts])
        scores = products.float() / queries.shape[2] ** 0.5
        return scores.masked_fill(~is_seen[:, None], -torch.inf).softmax(2).mean(1)


class TransformerStepper:
    is_normalised = False

    def __init__(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> None:
        shape, device = model.shape, model.device
        self._model, self._room, self.predict = model, room, predict
        self._positions, self._final = map(model.get_submodule, ("decoder_positions", "decoder_final"))
        self._blocks = [module for module in model.children() if isinstance(module, DecoderBlock)]
        self._kernel = attend_to_slots if model.tuning.kernels else plain_attend_to_slots
        self._watcher: list[Tensor] | None = None
        self.before_blocks: Callable[[], None] = lambda: None
        self._fused = model.fused if model.tuning.kernels else {}

        def caches(slots: int) -> list[Tensor]:
            size = slots, 2, shape.heads, shape.head_width
            dtype = torch.float32 if device.type == "cpu" else model.precision  # the C kernel has only float32
            return [torch.empty(size, dtype=dtype, device=device) for _ in self._blocks]

        self._pasts, self._sources = caches(room.rows * room.positions), caches(room.source_tokens)
        with device:
            self._rows = torch.arange(room.rows)
            self._past_slots = torch.zeros(room.rows, room.positions, dtype=torch.int32)
            self._source_slots = torch.arange(room.source_tokens, dtype=torch.int32)
            # A sentence that was never read has the first slot, so that an idle row has something to look at.
            self._source_starts = torch.zeros(room.sentences, dtype=torch.int64)
            self._source_lengths = torch.ones(room.sentences, dtype=torch.int64)
            self._openings = torch.zeros(room.sentences, room.opening, dtype=torch.int64)

    def read(self, sources: Ragged, openings: Ragged) -> None:
        self.read_into(sources, openings, Places(np.arange(len(sources)), sources.starts))

    def read_into(self, sources: Ragged, openings: Ragged, places: Places) -> None:
        device, slots = self._rows.device, ranges(places.first_slots, sources.lengths)
        sentences, first_slots, lengths = upload(np.stack([*places, sources.lengths]), device)
        self._openings[sentences] = upload(openings.tokens.reshape(len(sources), -1).astype(np.int64), device)
        if not self._model.shape.encoder_layers:
            return
        self._source_starts[sentences], self._source_lengths[sentences] = first_slots, lengths
        if self._fused:
            return self._read_fused(sources, torch.from_numpy(slots))
        memory, on_device = self._model.encode(sources), upload(slots, device)
        for block, cache in zip(self._blocks, self._sources, strict=True):
            assert block.cross_attention
            cache.index_copy_(0, on_device, block.cross_attention.keys_and_values(memory)[: len(slots)].to(cache.dtype))

    def _read_fused(self, sources: Ragged, slots: Tensor) -> None:
        memory = self._fused["encoder"].encode(sources)
        for project, cache in zip(self._fused["decoder"].keys_and_values, self._sources, strict=True):
            project.into(cache, slots, memory)

    def use_rows(self, rows: Tensor) -> None:
        self._rows = rows

    def watch_attention(self) -> list[Tensor]:
        self._watcher = []
        return self._watcher

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        room, rows = self._room, self._rows[: tokens.shape[0]]
        forced = self._openings[sentences, positions.clamp(max=room.opening - 1)]
        tokens = torch.where(positions < room.opening, forced, tokens)

        new_slots = positions * room.rows + rows  # early positions lie together, so a CPU never touches the rest
        self._past_slots[rows, positions] = new_slots.int()
        past = Seen(self._past_slots.view(-1), rows * room.positions, positions + 1)
        if window := self._model.shape.window:
            too_far = (positions - window).clamp(min=0)
            past = Seen(past.slots, past.starts + too_far, past.lengths - too_far)
        source = Seen(self._source_slots, self._source_starts[sentences], self._source_lengths[sentences])
        positions = positions.contiguous()

        self.before_blocks()
        if self._fused and self._watcher is None:
            cross = Cache(self._sources, source) if self._model.shape.encoder_layers else None
            return self._fused["decoder"](tokens, positions, Cache(self._pasts, past), new_slots, cross)
        x = self._positions(self._model.embedding(tokens), positions)
        watched = max(len(self._blocks) - 2, 0)  # the last block but one aligns best
        for number, block in enumerate(self._blocks):
            own = _CachedAttention(self._kernel, self._pasts[number], past, new_slots)
            watcher = self._watcher if number == watched else None
            x = block(x, own, None, _CachedAttention(self._kernel, self._sources[number], source, None, watcher))
        return self._final(x)

    def logits(self, vectors: Tensor) -> Tensor:
        return self.predict(vectors)

    def keep(self, rows: Tensor) -> None:
        self._past_slots.index_copy_(0, self._rows[: rows.shape[0]], self._past_slots.index_select(0, rows))
