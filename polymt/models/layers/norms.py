"""The kinds of normalisation. To add one, write its module here and name it in `NORMS`.

It is built as `kind(width, epsilon)`, takes float32 [tokens, width], and gives each weight's first values in `initial`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from polymt.core.errors import PolymtError, suggest
from polymt.models.config import ModelConfig


class LayerNorm(nn.LayerNorm):
    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else torch.ones(size)


class RMSNorm(nn.RMSNorm):
    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.ones(size)


NORMS: dict[str, Callable[[int, float], nn.Module]] = {"layernorm": LayerNorm, "rmsnorm": RMSNorm}


def norm_of(config: ModelConfig, width: int = 0) -> nn.Module:
    if config.norm_type not in NORMS:
        raise PolymtError(f"model.norm_type: there is no '{config.norm_type}'; {suggest(config.norm_type, NORMS)}")
    return NORMS[config.norm_type](width or config.width, config.norm_epsilon)
