"""Telling each token its position."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.model.dropout import Dropout, dropped, masks
from polymt.model.parts import Norm, sinusoids
from polymt.model.shape import Shape


def fixed_positions(shape: Shape) -> Tensor:
    """M2M100's table, whose positions count from 2."""
    half = shape.width // 2
    rates = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    angles = torch.arange(2, shape.max_length + 2)[:, None] * rates
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, shape.width % 2))


class Positions(nn.Module):
    table: Tensor
    norm: nn.Module

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        if shape.positions == "learned":
            self.table = nn.Parameter(torch.empty(shape.max_length, shape.width))
            self.norm = Norm(shape.width)
        else:
            self.register_buffer("table", fixed_positions(shape), persistent=False)
            self.norm = nn.Identity()

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, x: Tensor, positions: Tensor, dropout: Dropout | None = None) -> Tensor:
        (mask,) = masks(dropout, 1, x)
        return dropped(self.norm(x + functional.embedding(positions, self.table)), mask)
