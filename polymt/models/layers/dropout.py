"""Dropout that follows from a seed, so that recomputing a layer, replaying a graph or resuming a run repeats it.

Drawing a mask costs more than using it. So each is a slice of one long random mask, and all that is drawn for a
micro-batch is a small table of where the slices start. No device has a random state.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymt.core.devices import upload
from polymt.core.seeds import generator

MASKS_PER_LAYER = 4
_STARTS, _BETWEEN_PARTS = 1 << 22, 1_000_003


def draw_starts(layers: Sequence[str], key: tuple[int | str, ...]) -> np.ndarray:
    """[layers * MASKS_PER_LAYER]. A layer's own do not depend on which others there are."""
    return np.concatenate([generator(*key, layer).integers(_STARTS, size=MASKS_PER_LAYER) for layer in layers])


class Mask(NamedTuple):
    """In two forms: separate operators are fastest on the values, and compiled code on the bits."""

    values: Tensor  # 0, or `factor`
    bits: Tensor  # uint8, eight entries in each
    factor: Tensor


class LongMask:
    """It grows with the micro-batches, and a longer one begins like a shorter one."""

    def __init__(self, rate: float, device: torch.device, dtype: torch.dtype) -> None:
        self._rate, self._rng, self._device = rate, generator("dropout"), device
        # Beside half-precision matmuls, float16 holds the factor of the kept entries exactly enough.
        dtype = torch.float32 if dtype == torch.float32 else torch.float16
        factor = torch.tensor(1 / np.float32(1 - rate), dtype=dtype, device=device)
        self._mask = Mask(factor.new_empty(0), factor.new_empty(0, dtype=torch.uint8), factor.float())

    def covering(self, size: int) -> Mask:
        values, bits, factor = self._mask
        if (missing := _STARTS * (2 + size // _STARTS) - len(values)) > 0:
            kept = self._rng.random(missing, np.float32) >= self._rate
            values = torch.cat([values, upload(kept, self._device) * factor.to(values.dtype)])
            bits = torch.cat([bits, upload(np.packbits(kept, bitorder="little"), self._device)])
            self._mask = Mask(values, bits, factor)
        return self._mask


long_mask = lru_cache(maxsize=1)(LongMask)


class Dropout(NamedTuple):
    """One layer's, for one micro-batch."""

    long: Mask
    starts: Tensor  # [MASKS_PER_LAYER]

    def of_part(self, number: int) -> "Dropout":
        """For a layer that needs more masks."""
        return Dropout(self.long, (self.starts + number * _BETWEEN_PARTS) % _STARTS)

    def mask(self, number: int, like: Tensor) -> Tensor:
        if like.is_cpu and not torch.compiler.is_compiling():  # a view costs nothing, but needs the start on the host
            return self.long.values.narrow(0, int(self.starts[number]), like.numel()).view(like.shape)
        return self.gathered(number, like)

    def gathered(self, number: int, like: Tensor) -> Tensor:
        places = (
            torch.arange(like.numel(), device=like.device, dtype=torch.int32).view(like.shape) + self.starts[number]
        )
        if torch.compiler.is_compiling():
            return ((self.long.bits[places >> 3].int() >> (places & 7)) & 1) * self.long.factor
        return self.long.values[places]


def masks(dropout: Dropout | None, count: int, like: Tensor) -> list[Tensor | None]:
    return [None if dropout is None else dropout.mask(number, like) for number in range(count)]


def one_mask_each(dropout: Dropout | None, count: int) -> list[Dropout | None]:
    """For the parts of a layer that are compiled apart. Each finds its own as the mask number 0."""
    return [dropout and Dropout(dropout.long, dropout.starts[at : at + 1].detach()) for at in range(count)]


def dropped(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask
