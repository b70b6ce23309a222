"""Telling each token its position."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.model.dropout import Dropout, dropped, masks
from polymt.model.parts import norm_of, sinusoids
from polymt.model.shape import Shape


def fixed_positions(shape: Shape) -> Tensor:
    if shape.positions == "sinusoidal_from_0":  # Marian's, which transformers computes in float64
        rates = 10_000 ** (-torch.arange(0, shape.width, 2, dtype=torch.float64) / shape.width)
        angles = torch.arange(shape.max_length)[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], dim=1)[:, : shape.width].float()
    half = shape.width // 2  # M2M100's, which count from 2
    rates = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    angles = torch.arange(2, shape.max_length + 2)[:, None] * rates
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, shape.width % 2))


class Positions(nn.Module):
    table: Tensor | None

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        if shape.positions.startswith("learned"):
            self.table = nn.Parameter(torch.empty(shape.max_length, shape.width))
        else:
            self.register_buffer("table", None if shape.is_t5 else fixed_positions(shape), persistent=False)
        self.norm = norm_of(shape) if shape.positions == "learned" else nn.Identity()

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, x: Tensor, positions: Tensor, dropout: Dropout | None = None) -> Tensor:
        (mask,) = masks(dropout, 1, x)
        return dropped(self.norm(x if self.table is None else x + functional.embedding(positions, self.table)), mask)


def _bucket(distance: int, count: int, farthest: int) -> int:
    """Half of the buckets hold one distance each, and the rest grow geometrically (Raffel et al. 2020)."""
    exact = count // 2
    if distance < exact:
        return distance
    growth = math.log(distance / exact) / math.log(farthest / exact)
    return min(exact + int(growth * (count - exact) + 1e-9), count - 1)


class Distances(nn.Module):
    """T5's term for each attention score, by how far the key lies from the query.

    T5 has one table for a stack. Here each block has a copy, so that a pipeline can part them, and none is trained.
    """

    buckets: Tensor

    def __init__(self, shape: Shape, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.distance_buckets, shape.heads))
        farthest, count = shape.farthest_distance, shape.distance_buckets // (1 if causal else 2)
        before = [_bucket(distance, count, farthest) for distance in range(farthest, -1, -1)]
        after = [0 if causal else count + _bucket(distance, count, farthest) for distance in range(1, farthest + 1)]
        self.register_buffer("buckets", torch.tensor(before + after), persistent=False)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size)

    def forward(self) -> Tensor:
        """[2 * farthest + 1, heads], from the farthest key before the query to the farthest after it."""
        return self.weight[self.buckets]
