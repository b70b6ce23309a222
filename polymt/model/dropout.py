"""Dropout that follows from a seed, so that recomputing a layer or resuming a run repeats it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.seeds import derive_seed


class Dropout:
    """Make one at the start of a layer's forward pass."""

    def __init__(self, rate: float, key: tuple[int | str, ...], device: torch.device) -> None:
        self._rate = rate
        if rate and device.type == "cuda":
            torch.cuda.manual_seed(derive_seed(*key))
        elif rate:
            self._bits = np.random.SFC64(derive_seed(*key))

    def __call__(self, x: Tensor) -> Tensor:
        if not self._rate or x.is_cuda:
            return functional.dropout(x, self._rate)
        return x * self._mask(x)

    def add(self, residual: Tensor, x: Tensor) -> Tensor:
        if not self._rate or x.is_cuda:
            return residual + self(x)
        return torch.addcmul(residual, x, self._mask(x))

    def _mask(self, x: Tensor) -> Tensor:
        """Sixteen raw bits for each element are several times cheaper than torch's Bernoulli draws."""
        draws = self._bits.random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
        threshold = min(round(self._rate * 65536), 65535)
        mask = (draws >= threshold).astype(np.float32)
        mask *= 65536 / (65536 - threshold)
        return torch.from_numpy(mask).view(x.shape)
