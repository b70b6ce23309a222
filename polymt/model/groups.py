"""Attention by torch's own kernel, which needs rectangles. It is the plain twin of `kernels/attention.py`."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.devices import upload
from polymt.kernels.search import at_distances
from polymt.ragged import starts_of

_GROUP_GROWTH = 1.3  # a length group's longest sequence over its shortest
_MIN_GROUP_LENGTH = 16  # one vector register: softmax is several times slower on shorter rows
_MIN_GROUP_TOKENS = 256  # below this, one more kernel call costs more than the padding it saves


def _group_bounds(sizes: np.ndarray) -> list[int]:
    bounds, shortest, tokens = [0], int(sizes[0]), 0
    for index, size in enumerate(sizes.tolist()):
        if not shortest <= size <= max(shortest * _GROUP_GROWTH, _MIN_GROUP_LENGTH) and tokens >= _MIN_GROUP_TOKENS:
            bounds.append(index)
            shortest, tokens = size, 0
        tokens += size
    return [*bounds, len(sizes)]


class LengthGroups:
    """Runs of sequences of similar `sizes`, each run padded to its longest.

    A slot is one head's vector at one position. Slots lie by group, sequence, head and position, so that one gather
    gives every group's operands without a further copy. Padding slots copy a filler row, and filler rows come back
    from one spare slot at the end.
    """

    def __init__(self, lengths: np.ndarray, sizes: np.ndarray, rows: int, heads: int, device: torch.device) -> None:
        self._rows, self._heads, self._device = rows, heads, device
        starts, runs = starts_of(lengths), []
        self.key_masks: list[Tensor] = []  # bool [sequences, 1, 1, length] for each group
        for a, b in pairwise(_group_bounds(sizes)):
            places = np.arange(lengths[a:b].max(initial=_MIN_GROUP_LENGTH))
            filled = places < lengths[a:b, None]
            own_rows = np.where(filled, starts[a:b, None] + places, rows - 1)
            runs.append((own_rows[:, None] * heads + np.arange(heads)[:, None]).ravel())
            self.key_masks.append(upload(filled[:, None, None], device))
        self._vector_of_slot = np.concatenate([*runs, [rows * heads - 1]])
        self._slot_of_vector = np.empty(rows * heads, np.int64)
        self._slot_of_vector[self._vector_of_slot] = np.arange(len(self._vector_of_slot))
        self._slot_of_vector[lengths.sum() * heads :] = len(self._vector_of_slot) - 1
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}

    def indices(self, parts: int) -> tuple[Tensor, Tensor]:
        """The gather from [rows, parts, heads] to [parts, slots], and the one back."""
        if parts not in self._indices:
            part, (row, head) = np.arange(parts)[:, None], np.divmod(self._vector_of_slot, self._heads)
            there = (row * parts + part) * self._heads + head
            back = self._slot_of_vector.reshape(self._rows, 1, -1) + part * len(row)
            self._indices[parts] = upload(there.ravel(), self._device), upload(back.ravel(), self._device)
        return self._indices[parts]

    def rectangles(self, slots: Tensor) -> list[Tensor]:
        """[slots, head width] to a view of [sequences, heads, length, head width] for each group."""
        *runs, _spare = slots.split([*(mask.numel() * self._heads for mask in self.key_masks), 1])
        return [run.unflatten(0, (len(mask), self._heads, -1)) for run, mask in zip(runs, self.key_masks, strict=True)]


class _Rearrange(torch.autograd.Function):
    """A gather whose backward pass is a gather too, not a slow scatter.

    That is exact because only filler rows and padding slots are repeated or left out, and their gradient is zero.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def _rectangles(x: Tensor, groups: LengthGroups) -> list[list[Tensor]]:
    """[rows, parts, heads, head width] to each part's rectangles."""
    slots = _Rearrange.apply(x.flatten(0, 2), *groups.indices(x.shape[1])).unflatten(0, (x.shape[1], -1))
    return [groups.rectangles(part) for part in slots.unbind()]


class GroupedAttention(NamedTuple):
    queries: LengthGroups
    keys: LengthGroups
    causal: bool = False

    def _masking(self, mask: Tensor, by_distance: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        if by_distance is None:
            return {"is_causal": True} if self.causal else {"attn_mask": mask}
        places = torch.arange(mask.shape[-1], device=mask.device)
        distances = places - places[:, None]  # [queries, keys]
        terms = at_distances(by_distance, distances).permute(2, 0, 1)[None].to(dtype)
        return {
            "attn_mask": terms.masked_fill(distances > 0, -torch.inf) if self.causal else terms.where(mask, -torch.inf)
        }

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, by_distance: Tensor | None = None
    ) -> Tensor:
        dtype = torch.float32 if queries.is_cpu else queries.dtype  # half precision is several times slower there
        parts = _rectangles(queries.to(dtype), self.queries)
        if keys_and_values is not None:
            parts += _rectangles(keys_and_values.to(dtype), self.keys)
        outputs = [
            functional.scaled_dot_product_attention(query, key, value, **self._masking(mask, by_distance, dtype))
            for query, key, value, mask in zip(*parts, self.keys.key_masks, strict=True)
        ]
        slots = [output.flatten(0, 2) for output in outputs]
        there, back = self.queries.indices(1)
        with_spare = torch.cat([*slots, torch.zeros_like(slots[0][:1])])
        return _Rearrange.apply(with_spare, back, there).view(len(queries), -1)
