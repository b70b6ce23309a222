"""A language model's KV cache, and its incremental decoder. As in `kv_cache.py`, each row lists the slots of its past.

Prompts of any lengths are filled in together, without padding. Those that begin alike share those slots.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymt.core.devices import upload
from polymt.core.ragged import Ragged, first_occurrences
from polymt.models.base import CacheCapacity
from polymt.models.kernels.search import SlotMapping, attend_to_slots, reference_attend_to_slots
from polymt.models.layers.attention import BlockInputs
from polymt.models.model import Model
from polymt.models.transformer.kv_cache import empty_caches

_PREFILLED_AT_ONCE = {"cpu": 1024, "cuda": 16384}  # tokens


class GroupedKVCache(NamedTuple):
    """One block's, as the `Attention` of one pass. Several heads of queries share each head of keys and values."""

    kernel: Callable[..., Tensor]
    cache: Tensor  # [slots, key or value, heads of those, head width]
    seen: SlotMapping
    new_slots: Tensor

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        assert keys_and_values is not None
        self.cache.index_copy_(0, self.new_slots, keys_and_values.to(self.cache.dtype))
        # To the kernel, each query of a group is a row of its own.
        by_member = queries[:, 0].to(self.cache.dtype).unflatten(1, (self.cache.shape[2], -1)).transpose(1, 2)
        starts, lengths = (vector.repeat_interleave(by_member.shape[1]) for vector in self.seen[1:])
        attended = self.kernel(by_member.contiguous().flatten(0, 1), self.cache, self.seen.slots, starts, lengths)
        return attended.view(by_member.shape).transpose(1, 2).flatten(1)


class PromptDecoder:
    """Its sources are the prompts. The decoder prefix follows each."""

    is_normalised = False

    def __init__(self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]) -> None:
        self._model, self._capacity, self.predict = model, capacity, predict
        self._kernel: Callable[..., Tensor] = attend_to_slots
        if model.config.attention_cap or not model.kernel_options.kernels:
            self._kernel = partial(reference_attend_to_slots, cap=model.config.attention_cap)

    def read(self, sources: Ragged, prefixes: Ragged) -> None:
        device, capacity = self._model.device, self._capacity
        distinct, slots = np.unique(first_occurrences(sources), return_inverse=True)
        sentences, positions = np.arange(len(sources)).repeat(sources.lengths), sources.positions
        slots_of_rows = np.zeros((capacity.rows, sources.lengths.max() + capacity.positions), np.int32)
        slots_of_rows[sentences, positions] = slots
        self._slots_of_rows, self._prompt_slots = upload(slots_of_rows, device), len(distinct)
        self._prompt_lengths = upload(sources.lengths, device)
        self._prefixes = upload(prefixes.tokens.reshape(len(sources), -1).astype(np.int64), device)
        self._caches = empty_caches(self._model, len(distinct) + capacity.rows * capacity.positions)
        fields = np.stack([sources.tokens[distinct], positions[distinct], sentences[distinct], slots[distinct]])
        for start in range(0, len(distinct), at_once := _PREFILLED_AT_ONCE[device.type]):
            self._run(*upload(fields[:, start : start + at_once].copy(), device))

    def _run(self, tokens: Tensor, positions: Tensor, rows: Tensor, new_slots: Tensor) -> Tensor:
        """Each token sees its row's slots, up to its own."""
        model, window = self._model, self._model.config.window
        past = SlotMapping(self._slots_of_rows.view(-1), rows * self._slots_of_rows.shape[1], positions + 1)
        x, near = model.embedding(tokens), past.within(window) if window else past
        for block, cache in zip(model.decoder.blocks, self._caches, strict=True):
            sliding, full = (GroupedKVCache(self._kernel, cache, seen, new_slots) for seen in (near, past))
            x = block(x, BlockInputs(sliding, positions=positions, full_attention=full))
        return x

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        capacity, rows = self._capacity, torch.arange(len(tokens), device=tokens.device)
        forced = self._prefixes[sentences, positions.clamp(max=capacity.prefix_length - 1)]
        tokens = torch.where(positions < capacity.prefix_length, forced, tokens)
        new_slots = self._prompt_slots + positions * capacity.rows + rows
        positions = positions + self._prompt_lengths[sentences]
        self._slots_of_rows[rows, positions] = new_slots.int()
        return self._model.decoder.final(self._run(tokens, positions, rows, new_slots))

    def logits(self, vectors: Tensor) -> Tensor:
        return self.predict(vectors)

    def reorder_cache(self, rows: Tensor) -> None:
        self._slots_of_rows[: len(rows)] = self._slots_of_rows.index_select(0, rows)

    def watch_attention(self) -> Sequence[Tensor]:
        raise NotImplementedError("a language model has no cross-attention")
