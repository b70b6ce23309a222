"""Dropout that follows from a seed, so that recomputing a layer or resuming a run repeats it."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.seeds import generator

_OFFSETS = 1 << 22


@lru_cache(maxsize=2)
def _pool(rate: float, size: int) -> Tensor:
    """A longer pool begins like a shorter one."""
    kept = generator("dropout").random(size, np.float32) >= rate
    with torch.inference_mode(False):
        return torch.from_numpy(kept.astype(np.float32) / np.float32(1 - rate))


class Dropout:
    """Make one at the start of a layer's forward pass.

    On CPUs, drawing a mask costs more than using it, so each is a slice of one long random mask, at a random offset.
    """

    def __init__(self, rate: float, key: tuple[int | str, ...], device: torch.device) -> None:
        self._rate = rate
        if rate:
            self._rng = generator(*key)
            if device.type == "cuda":
                torch.cuda.manual_seed(int(self._rng.integers(1 << 62)))

    def draw(self, like: Tensor) -> Tensor | float:
        """The argument for `dropped`: a mask, or a rate where torch draws its own."""
        if not self._rate or like.is_cuda:
            return self._rate
        start, size = int(self._rng.integers(_OFFSETS)), like.numel()
        return _pool(self._rate, _OFFSETS * (2 + size // _OFFSETS))[start : start + size].view(like.shape)

    def __call__(self, x: Tensor) -> Tensor:
        return dropped(x, self.draw(x))


def dropped(x: Tensor, drawn: Tensor | float) -> Tensor:
    return x * drawn if isinstance(drawn, Tensor) else functional.dropout(x, drawn) if drawn else x
