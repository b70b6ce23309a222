"""The modules that hold weights. Each knows its initial values, and its precision."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.kernels.matmul import linear
from polymt.model.shape import Shape

EMBEDDING = "embedding"


def _normal(size: torch.Size, deviation: float, seed: int) -> Tensor:
    return torch.empty(size).normal_(0, deviation, generator=torch.Generator().manual_seed(seed))


class _LinearOnCopies(torch.autograd.Function):
    """It multiplies with the half-precision copies, and gives the gradient to the float32 weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, weight_copy: Tensor, bias_copy: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight_copy)
        return functional.linear(x, weight_copy, bias_copy)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return gradient @ weight, None, None, None, None
        return gradient @ weight, (gradient.T @ x).float(), gradient.sum(0, dtype=torch.float32), None, None


class Linear(nn.Module):
    """It multiplies in `precision`. Weights, their gradients and the residual stream stay in float32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.precision = torch.float32
        self.copies: tuple[Tensor, Tensor] | None = None  # of both, in `precision`; without them each use casts

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else _normal(size, 0.5 * size[1] ** -0.5, seed)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.precision)
        if self.copies is not None:
            return _LinearOnCopies.apply(x, self.weight, self.bias, *self.copies)
        return linear(x, self.weight.to(self.precision), self.bias.to(self.precision))


class Norm(nn.LayerNorm):
    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else torch.ones(size)


class Embedding(nn.Module):
    """The one table of token vectors. It reads both inputs, and `Output` scores the vocabulary with it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.vocab_size, shape.width))
        self.scale = math.sqrt(shape.width) if shape.scale_embedding else 1.0

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return _normal(size, size[1] ** -0.5, seed)

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight) * self.scale


def sinusoids(length: int, width: int) -> Tensor:
    """How a learnt table of positions starts, so that it is useful from the first step."""
    half = -(-width // 2)
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(half) * (-math.log(10_000) / half))
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
