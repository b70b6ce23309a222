"""The modules that hold weights. Each knows its initial values, and its precision."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.kernels.matmul import linear, weight_gradient
from polymt.model.shape import Shape
from polymt.stream.packing import ROW_MULTIPLE

EMBEDDING = "embedding"


def normal(size: torch.Size, deviation: float, seed: int) -> Tensor:
    return torch.empty(size).normal_(0, deviation, generator=torch.Generator().manual_seed(seed))


class _LinearOnCopies(torch.autograd.Function):
    """It multiplies with the half-precision copies, and gives the gradient to the float32 weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, copies: tuple[Tensor, ...]) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, copies[0])
        return functional.linear(x, *copies)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, trains_weight, trains_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        to_weight = weight_gradient(gradient, x) if trains_weight else None
        to_bias = gradient.sum(0, dtype=torch.float32) if trains_bias else None
        return gradient @ weight, to_weight, to_bias, None


class Linear(nn.Module):
    """It multiplies in `precision`. Weights, their gradients and the residual stream stay in float32."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, lora: tuple[int, float] = (0, 0.0)) -> None:
        """With a rank and a scale, LoRA adds scale * lora_up @ lora_down to the weight (Hu et al. 2022)."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        rank, self.lora_scale = lora
        if rank:
            self.lora_down = nn.Parameter(torch.empty(rank, inputs))
            self.lora_up = nn.Parameter(torch.empty(outputs, rank))
        self.precision = torch.float32
        self.copies: tuple[Tensor, ...] | None = None  # of `operands`, in `precision`; without them each use casts

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name in ("bias", "lora_up") else normal(size, 0.5 * size[1] ** -0.5, seed)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.precision)
        if self.copies is not None:
            result = _LinearOnCopies.apply(x, self.weight, self.bias, self.copies)
        else:
            result = linear(x, *(operand.to(self.precision) for operand in self.operands))
        if not self.lora_scale:
            return result
        narrow = functional.linear(x, self.lora_down.to(self.precision))
        return torch.addmm(result, narrow, self.lora_up.to(self.precision).T, alpha=self.lora_scale)


class Norm(nn.LayerNorm):
    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else torch.ones(size)


class ScalingNorm(nn.RMSNorm):
    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.ones(size)


def norm_of(shape: Shape) -> nn.Module:
    return (ScalingNorm if shape.is_t5 else Norm)(shape.width, shape.norm_epsilon)


class Embedding(nn.Module):
    """The one table of token vectors. It reads both inputs, and `Output` usually scores with it too."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.vocab_size, shape.width))
        self.scale = math.sqrt(shape.width) if shape.scale_embedding else 1.0
        self.precision = torch.float32
        # With a list here, `weight` gets no gradient from lookups, each of which would make a whole table of it. They
        # leave their tokens and rows here instead, for the engine to add the rows' gradients.
        self.lookups: list[tuple[Tensor, Tensor]] | None = None

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return normal(size, size[1] ** -0.5, seed)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.lookups is not None and torch.is_grad_enabled():
            rows = functional.embedding(tokens, self.weight.detach()).requires_grad_()
            self.lookups.append((tokens, rows))
        else:
            rows = functional.embedding(tokens, self.weight)
        if self.precision == torch.bfloat16:  # ZeRO gathers no more of it, and every layout must compute the same
            rows = rows.bfloat16()
        return rows.float() * self.scale


def padded_table(weight: Tensor, precision: torch.dtype) -> Tensor:
    """Half-precision products leave their fast kernels unless every size is even enough, so rows are added."""
    if precision == torch.float32:
        return weight.detach()
    return functional.pad(weight.detach().to(precision), (0, 0, 0, -len(weight) % ROW_MULTIPLE))


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """table[ids] += rows, where ids may repeat, with the same result every time.

    A GPU's atomic sums come in any order. So an id's first row is given its whole sum, and its others are 0.
    """
    count, ids = len(ids), ids.long()
    first = ids.new_full([len(table)], count).scatter_reduce_(0, ids, torch.arange(count, device=ids.device), "amin")
    table.index_add_(0, ids, torch.ops.aten.embedding_dense_backward(rows, first[ids], count, -1, False))


def sinusoids(length: int, width: int) -> Tensor:
    """How a learnt table of positions starts, so that it is useful from the first step."""
    half = -(-width // 2)
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(half) * (-math.log(10_000) / half))
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
