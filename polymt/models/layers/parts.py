"""Linear layers with LoRA around them, token and position embeddings, and relative and rotary positions."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.models.batch import ROW_MULTIPLE
from polymt.models.config import ModelConfig
from polymt.models.kernels.matmul import linear, times_transposed, weight_gradient
from polymt.models.layers.dropout import Dropout, dropped, masks
from polymt.models.layers.norms import norm_of

EMBEDDING = "embedding"  # its stored name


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


class _FrozenLinear(torch.autograd.Function):
    """In float32, for a weight that is kept in bf16. Each pass widens it anew, so that no wide copy is held."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return times_transposed(x, weight.float(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return times_transposed(gradient, weight.float().T), None, None


class Linear(nn.Module):
    """It multiplies in `precision`. Weights that are trained, and their gradients, stay in float32."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.precision = torch.float32
        self.copies: tuple[Tensor, ...] | None = None  # of `operands`, in `precision`; without them each use casts

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else normal(size, 0.5 * size[1] ** -0.5, seed)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.precision)
        if self.copies is not None:
            return _LinearOnCopies.apply(x, self.weight, self.bias, self.copies)
        if self.weight.dtype == torch.bfloat16 and self.precision == torch.float32:
            return _FrozenLinear.apply(x, self.weight, self.bias)
        return linear(x, *(operand.to(self.precision) for operand in self.operands))


class LoraLinear(nn.Module):
    """LoRA (Hu et al. 2022): as if `scale * lora_up @ lora_down` were added to the weight of `base`."""

    def __init__(self, base: Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_down = nn.Parameter(torch.empty(rank, base.inputs))
        self.lora_up = nn.Parameter(torch.empty(base.outputs, rank))

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "lora_up" else normal(size, 0.5 * size[1] ** -0.5, seed)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.base.precision)
        low_rank = functional.linear(x, self.lora_down.to(x.dtype))
        return torch.addmm(self.base(x), low_rank, self.lora_up.to(x.dtype).T, alpha=self.scale)


class Embedding(nn.Module):
    """The one table of token vectors. It reads both inputs, and the head usually scores with it too."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.scale = math.sqrt(config.width) if config.scale_embedding else 1.0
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
    """Half-precision matmuls leave their fast kernels unless every size is even enough, so rows are added."""
    if precision == torch.float32:
        return weight.detach().float()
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


def fixed_positions(config: ModelConfig) -> Tensor:
    if config.positions == "sinusoidal_from_0":  # Marian's, which transformers computes in float64
        rates = 10_000 ** (-torch.arange(0, config.width, 2, dtype=torch.float64) / config.width)
        angles = torch.arange(config.max_length)[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], dim=1)[:, : config.width].float()
    half = config.width // 2  # M2M100's, which count from 2
    rates = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    angles = torch.arange(2, config.max_length + 2)[:, None] * rates
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, config.width % 2))


class Positions(nn.Module):
    table: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.positions.startswith("learned"):
            self.table = nn.Parameter(torch.empty(config.max_length, config.width))
        else:
            is_fixed = config.positions.startswith("sinusoidal")
            self.register_buffer("table", fixed_positions(config) if is_fixed else None, persistent=False)
        self.norm = norm_of(config) if config.positions == "learned" else nn.Identity()

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, x: Tensor, positions: Tensor, dropout: Dropout | None = None) -> Tensor:
        (mask,) = masks(dropout, 1, x)
        return dropped(self.norm(x if self.table is None else x + functional.embedding(positions, self.table)), mask)


class RotaryPositions(nn.Module):
    """RoPE (Su et al. 2021): entry n of a head and that in its second half turn by the position times frequency n."""

    frequencies: Tensor

    def __init__(self, frequencies: list[float], gain: float) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.tensor(frequencies), persistent=False)
        self.gain = gain

    def forward(self, heads: Tensor, positions: Tensor) -> Tensor:
        """[rows, heads, head width]."""
        angles = positions[:, None, None] * self.frequencies
        cos, sin, (first, second) = angles.cos() * self.gain, angles.sin() * self.gain, heads.chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).to(heads.dtype)


def _bucket(distance: int, count: int, farthest: int) -> int:
    """Half of the buckets hold one distance each, and the rest grow geometrically (Raffel et al. 2020)."""
    exact = count // 2
    if distance < exact:
        return distance
    growth = math.log(distance / exact) / math.log(farthest / exact)
    return min(exact + int(growth * (count - exact) + 1e-9), count - 1)


class RelativePositionBias(nn.Module):
    """T5's term for each attention score, by how far the key lies from the query.

    T5 has one table for a stack. Here each block has a copy, so that a pipeline can part them, and none is trained.
    """

    buckets: Tensor

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.distance_buckets, config.heads))
        farthest, count = config.farthest_distance, config.distance_buckets // (1 if causal else 2)
        before = [_bucket(distance, count, farthest) for distance in range(farthest, -1, -1)]
        after = [0 if causal else count + _bucket(distance, count, farthest) for distance in range(1, farthest + 1)]
        self.register_buffer("buckets", torch.tensor(before + after), persistent=False)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size)

    def forward(self) -> Tensor:
        """[2 * farthest + 1, heads], from the farthest key before the query to the farthest after it."""
        return self.weight[self.buckets]
