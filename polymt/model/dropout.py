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

from polymt.seeds import generator

MASKS_PER_LAYER = 4
_STARTS, _BETWEEN_PARTS = 1 << 22, 1_000_003


def draw_starts(layers: Sequence[str], key: tuple[int | str, ...]) -> np.ndarray:
    """[layers * MASKS_PER_LAYER]. A layer's own do not depend on which others there are."""
    return np.concatenate([generator(*key, layer).integers(_STARTS, size=MASKS_PER_LAYER) for layer in layers])


class LongMask:
    """It grows with the micro-batches, and a longer one begins like a shorter one."""

    def __init__(self, rate: float, device: torch.device, dtype: torch.dtype) -> None:
        self._rate, self._rng = rate, generator("dropout")
        # Beside half-precision products, float16 holds the factor of the kept entries exactly enough.
        self._values = torch.empty(0, device=device, dtype=torch.float32 if dtype == torch.float32 else torch.float16)

    def covering(self, size: int) -> Tensor:
        if (missing := _STARTS * (2 + size // _STARTS) - len(self._values)) > 0:
            kept = self._rng.random(missing, np.float32) >= self._rate
            added = torch.from_numpy(kept.astype(np.float32) / np.float32(1 - self._rate))
            self._values = torch.cat([self._values, added.to(self._values)])
        return self._values


long_mask = lru_cache(maxsize=1)(LongMask)


class Dropout(NamedTuple):
    """One layer's, for one micro-batch."""

    values: Tensor
    starts: Tensor  # [MASKS_PER_LAYER]

    def of_part(self, number: int) -> "Dropout":
        """For a layer that needs more masks."""
        return Dropout(self.values, (self.starts + number * _BETWEEN_PARTS) % _STARTS)

    def mask(self, number: int, like: Tensor) -> Tensor:
        if like.is_cpu and not torch.compiler.is_compiling():  # a view costs nothing, but needs the start on the host
            return self.values.narrow(0, int(self.starts[number]), like.numel()).view(like.shape)
        places = torch.arange(like.numel(), device=like.device, dtype=torch.int32)
        return self.values[places + self.starts[number]].view(like.shape)


def masks(dropout: Dropout | None, count: int, like: Tensor) -> list[Tensor | None]:
    return [None if dropout is None else dropout.mask(number, like) for number in range(count)]


def dropped(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask
