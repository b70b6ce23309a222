"""Recordings that lie end to end, with padding after them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.core.devices import upload
from polymt.core.ragged import ranges
from polymt.models.layers.attention import GroupedAttention, LengthGroups


class Timeline:
    def __init__(self, lengths: np.ndarray, rows: int, device: torch.device) -> None:
        self.lengths, self.rows, self.device = lengths, rows, device

    def finer(self, times: int) -> "Timeline":
        return Timeline(self.lengths * times, self.rows * times, self.device)

    def padded(self, values: np.ndarray, padding: int = 0) -> Tensor:
        """From a value for each of the recordings' rows."""
        more = np.full((self.rows - len(values), *values.shape[1:]), padding, values.dtype)
        return upload(np.concatenate([values, more]), self.device)

    @cached_property
    def sequence_ids(self) -> Tensor:
        return self.padded(np.arange(len(self.lengths)).repeat(self.lengths), len(self.lengths))

    @cached_property
    def positions(self) -> Tensor:
        return self.padded(ranges(np.zeros_like(self.lengths), self.lengths))

    def attention(self, heads: int) -> GroupedAttention:
        groups = LengthGroups(self.lengths, self.lengths, self.rows, heads, self.device)
        return GroupedAttention(groups, groups)

    def neighbours(self, x: Tensor, count: int, stride: int = 1) -> Tensor:
        """[rows / stride, count * width]: what a convolution sees. Beyond a recording's ends, that is zeros."""
        padded = functional.pad(x, (0, 0, count // 2, count // 2))
        sequence_ids = functional.pad(self.sequence_ids, (count // 2,) * 2, value=-1)
        spans = [slice(at, at + self.rows, stride) for at in range(count)]
        return torch.cat(
            [padded[span] * (sequence_ids[span] == self.sequence_ids[::stride])[:, None] for span in spans], dim=1
        )

    def spaced(self, x: Tensor, gap: int) -> tuple[Tensor, Tensor]:
        """With so many rows of zeros between recordings; and where the rows of `x` are then."""
        places = torch.arange(self.rows, device=self.device) + gap * self.sequence_ids
        return x.new_zeros(self.rows + gap * len(self.lengths), x.shape[1]).index_copy(0, places, x), places
