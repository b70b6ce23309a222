"""A packed batch on its device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from polymt.kernels.attention import LONG_ON_GPU, LONGEST_ON_CPU, PackedAttention, Sequences
from polymt.kernels.tuning import Tuning
from polymt.model.groups import GroupedAttention, LengthGroups
from polymt.model.shape import Shape
from polymt.model.window import WindowedAttention
from polymt.stream.packing import ROW_MULTIPLE, Packed


class Attention(Protocol):
    """It knows which keys each query sees: packed rows in training, and a cache in search."""

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, by_distance: Tensor | None = None
    ) -> Tensor:
        """Both are [rows, parts, heads, head width], and the result is [rows, width].

        In self-attention `queries` has three parts: the query, the key and the value. `by_distance` is added to
        the scores: see `Distances`. The kernels cannot do that.
        """


@dataclass(frozen=True)
class Side:
    """The encoder's or decoder's input. Filler rows follow the tokens."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    own: Attention


class Inputs:
    """Views of one tensor, which holds `packed.numbers`. `stream/packing.py` says what each vector means."""

    def __init__(self, packed: Packed, numbers: Tensor, shape: Shape, tuning: Tuning) -> None:
        names, sizes = zip(*packed.sizes, strict=True)
        # Detached, or the compiler would also watch the size of the whole.
        self._vectors = {name: part.detach() for name, part in zip(names, numbers.split(sizes), strict=True)}
        self.lengths, self._heads, self.device = packed.lengths, shape.heads, numbers.device
        self.media = packed.media
        self._sizes = np.max(list(packed.lengths.values()), axis=0)
        suits_torch = numbers.is_cpu and self._sizes.max() > LONGEST_ON_CPU and not (tuning.compiled or tuning.graphs)
        self._uses_kernel = tuning.kernels and not suits_torch
        # A graph would keep the first batch's lengths, which flash attention takes from the host.
        self._uses_varlen = tuning.varlen and not tuning.graphs and (not tuning.kernels or self._are_long())
        self._adds_distances, self._window = shape.positions == "relative", shape.window

    def _are_long(self) -> bool:
        """Whether the average token lies in a long sequence."""
        return bool(np.average(self._sizes, weights=self._sizes) > LONG_ON_GPU)

    def __getitem__(self, name: str) -> Tensor:
        return self._vectors[name]

    def floats(self, name: str) -> Tensor:
        return self[name].view(torch.float32)

    @cached_property
    def _groups(self) -> dict[str, LengthGroups]:
        return {
            side: LengthGroups(lengths, self._sizes, len(self[f"{side}_tokens"]), self._heads, self.device)
            for side, lengths in self.lengths.items()
        }

    def _attention(self, queries: str, keys: str, causal: bool = False) -> Attention:
        if self._window and queries == keys and self._window < self.lengths[queries].max() - 1:
            return WindowedAttention(self[f"{queries}_owners"], self._window, causal)
        if not (self._uses_kernel or self._uses_varlen) or (self._adds_distances and queries == keys):
            return GroupedAttention(self._groups[queries], self._groups[keys], causal)
        own, other = (Sequences(self[f"{side}_bounds"], self[f"{side}_owners"]) for side in (queries, keys))
        if not self._uses_varlen:
            return PackedAttention(own, other, causal, torch.zeros(2, dtype=torch.int64, device="cpu"))
        own = own.for_varlen(len(self._sizes))
        other = own if queries == keys else other.for_varlen(len(self._sizes))
        longest = [self.lengths[side].max(initial=ROW_MULTIPLE) for side in (queries, keys)]  # the filler has no more
        return PackedAttention(own, other, causal, torch.tensor(longest, device="cpu"))

    @cached_property
    def source(self) -> Side:
        return Side(self["source_tokens"], self["source_positions"], self._attention("source", "source"))

    @cached_property
    def target(self) -> Side:
        return Side(self["target_tokens"], self["target_positions"], self._attention("target", "target", causal=True))

    @cached_property
    def cross(self) -> Attention:
        """From the target's rows to the source's."""
        return self._attention("target", "source")
