"""Where each sequence lies among packed rows, in the form that an attention kernel needs."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from polymt.corpus.ragged import starts_of
from polymt.model.devices import upload

_GROUP_GROWTH = 1.3  # a length group's longest sequence over its shortest
_MIN_GROUP_LENGTH = 16  # one vector register: softmax is several times slower on shorter rows
_MIN_GROUP_TOKENS = 256  # below this, one more kernel call costs more than the padding it saves


@dataclass(frozen=True)
class Offsets:
    """For the variable-length kernels. The filler rows are one more sequence."""

    bounds: Tensor  # int32 [sequences + 2]
    longest: int


def _group_bounds(sizes: np.ndarray) -> list[int]:
    bounds, shortest, tokens = [0], int(sizes[0]), 0
    for index, size in enumerate(sizes.tolist()):
        if not shortest <= size <= max(shortest * _GROUP_GROWTH, _MIN_GROUP_LENGTH) and tokens >= _MIN_GROUP_TOKENS:
            bounds.append(index)
            shortest, tokens = size, 0
        tokens += size
    return [*bounds, len(sizes)]


class LengthGroups:
    """For kernels that need rectangles: runs of sequences of similar `sizes`, each run padded to its longest.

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
            self.key_masks.append(upload(filled[:, None, None], device, torch.bool))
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


Layout = Offsets | LengthGroups
