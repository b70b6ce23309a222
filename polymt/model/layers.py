"""The model's layers. Each takes and returns a `State`, so that an engine can cut the list anywhere."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.model.attention import cross_attention, self_attention
from polymt.model.dropout import Dropout
from polymt.model.loss import cross_entropy
from polymt.model.matmul import linear
from polymt.model.packing import Packed, Side
from polymt.model.shape import Shape

# (encoder rows,) in the encoder; (memory, decoder rows) in the decoder; (loss, each label's loss) at the end.
State = tuple[Tensor, ...]


@dataclass(frozen=True)
class Pass:
    """One micro-batch's way through the layers."""

    batch: Packed
    dropout_rate: float = 0.0
    label_smoothing: float = 0.0
    key: tuple[int | str, ...] = ()  # seeds the dropout

    def dropout(self, layer: str) -> Dropout:
        return Dropout(self.dropout_rate, (*self.key, layer), self.batch.labels.device)


NO_DROPOUT = Dropout(0.0, (), torch.device("cpu"))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(nn.Module):
    """The one table of token vectors, which reads both inputs and scores the output."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.vocab_size, shape.width))
        self.scale = math.sqrt(shape.width) if shape.scale_embedding else 1.0

    def look_up(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight) * self.scale

    def forward(self, state: State, run: Pass, role: Literal["source", "target", "loss"]) -> State:
        batch = run.batch
        if role == "loss":
            hidden = state[-1].index_select(0, batch.label_rows)
            return cross_entropy(hidden, self.weight, batch.labels, batch.label_weights, run.label_smoothing)
        return *state, self.look_up(getattr(batch, role).tokens)


@lru_cache(maxsize=2)
def fixed_positions(shape: Shape, device: torch.device) -> Tensor:
    """M2M100's table, whose positions count from 2."""
    half = shape.width // 2
    rates = torch.exp(torch.arange(half, device=device) * (-math.log(10_000) / (half - 1)))
    angles = torch.arange(2, shape.max_length + 2, device=device)[:, None] * rates
    return functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, shape.width % 2))


class Positions(nn.Module):
    def __init__(self, shape: Shape, name: str, role: Literal["source", "target"]) -> None:
        super().__init__()
        self.name, self.role, self._shape = name, role, shape
        if shape.positions == "learned":
            self.table = nn.Parameter(torch.empty(shape.max_length, shape.width))
            self.norm = nn.LayerNorm(shape.width)

    def add(self, x: Tensor, positions: Tensor) -> Tensor:
        if self._shape.positions == "sinusoidal":
            return x + fixed_positions(self._shape, x.device)[positions]
        return self.norm(x + functional.embedding(positions, self.table))

    def forward(self, state: State, run: Pass) -> State:
        return *state[:-1], run.dropout(self.name)(self.add(state[-1], getattr(run.batch, self.role).positions))


class FinalNorm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape.width) if shape.norm == "pre" else nn.Identity()

    def forward(self, state: State, run: Pass) -> State:
        return *state[:-1], self.norm(state[-1])


class _Block(nn.Module):
    """What encoder and decoder layers share: self-attention first, and a feed-forward network last."""

    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__()
        self.name, self.pre_norm = name, shape.norm == "pre"
        self.activation = getattr(functional, shape.activation)
        self.head_shape = (-1, shape.heads, shape.width // shape.heads)
        self.self_norm = nn.LayerNorm(shape.width)
        self.self_qkv = Linear(shape.width, 3 * shape.width)
        self.self_out = Linear(shape.width, shape.width)
        self.feed_norm = nn.LayerNorm(shape.width)
        self.feed_in = Linear(shape.width, shape.feed_forward)
        self.feed_out = Linear(shape.feed_forward, shape.width)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.head_shape)  # [rows, parts, heads, head width]

    def residual(self, x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor], dropout: Dropout) -> Tensor:
        return dropout.add(x, branch(norm(x))) if self.pre_norm else norm(dropout.add(x, branch(x)))

    def attend_to_self(self, x: Tensor, attend: Callable[[Tensor], Tensor], dropout: Dropout) -> Tensor:
        return self.residual(x, self.self_norm, lambda h: self.self_out(attend(self.heads(self.self_qkv(h)))), dropout)

    def feed_forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        return self.residual(x, self.feed_norm, lambda h: self.feed_out(self.activation(self.feed_in(h))), dropout)


class EncoderLayer(_Block):
    def transform(self, x: Tensor, source: Side, dropout: Dropout = NO_DROPOUT) -> Tensor:
        x = self.attend_to_self(x, lambda qkv: self_attention(qkv, source.layout, causal=False), dropout)
        return self.feed_forward(x, dropout)

    def forward(self, state: State, run: Pass) -> State:
        return (self.transform(state[0], run.batch.source, run.dropout(self.name)),)


class DecoderLayer(_Block):
    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__(shape, name)
        self.cross_norm = nn.LayerNorm(shape.width)
        self.cross_q = Linear(shape.width, shape.width)
        self.cross_kv = Linear(shape.width, 2 * shape.width)
        self.cross_out = Linear(shape.width, shape.width)

    def transform(
        self,
        x: Tensor,
        to_self: Callable[[Tensor], Tensor],
        to_source: Callable[[Tensor], Tensor],
        dropout: Dropout = NO_DROPOUT,
    ) -> Tensor:
        """The caller supplies both attentions: over packed rows in training, and over a cache in decoding."""
        x = self.attend_to_self(x, to_self, dropout)
        x = self.residual(x, self.cross_norm, lambda h: self.cross_out(to_source(self.heads(self.cross_q(h)))), dropout)
        return self.feed_forward(x, dropout)

    def forward(self, state: State, run: Pass) -> State:
        memory, x = state
        source, target = run.batch.source.layout, run.batch.target.layout
        x = self.transform(
            x,
            lambda qkv: self_attention(qkv, target, causal=True),
            lambda query: cross_attention(query, self.heads(self.cross_kv(memory)), target, source),
            run.dropout(self.name),
        )
        return memory, x
