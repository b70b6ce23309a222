"""The model's layers. Each takes and returns a `State`, so that an engine can cut the list anywhere."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.model.attention import cross_attention, self_attention
from polymt.model.dropout import Dropout, dropped
from polymt.model.loss import cross_entropy, divergence
from polymt.model.matmul import linear
from polymt.model.packing import Packed, Side
from polymt.model.shape import Shape

# The encoder's rows, if there is one, and in the decoder its rows too; then (predictions,); (loss, each label's loss).
State = tuple[Tensor, ...]


@dataclass(frozen=True)
class Pass:
    """One micro-batch's way through the layers."""

    batch: Packed
    dropout_rate: float = 0.0
    label_smoothing: float = 0.0
    key: tuple[int | str, ...] = ()  # seeds the dropout
    consistency: float = 0.0
    compiled: bool = False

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
        if role != "loss":
            return *state, self.look_up(getattr(batch, role).tokens)
        hidden, from_copies = state[0].split([len(batch.labels), len(batch.copied)])
        loss, each = cross_entropy(hidden, self.weight, batch.labels, batch.label_weights, run.label_smoothing)
        if not len(batch.copied):
            return loss, each
        weights = batch.label_weights[batch.copied] * run.consistency
        extra, each_extra = divergence(hidden.index_select(0, batch.copied), from_copies, self.weight, weights)
        return loss + extra, each.index_add(0, batch.copied, each_extra)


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


def _entered(x: Tensor, pre_norm: nn.Module | None, projection: nn.Module) -> Tensor:
    return projection(pre_norm(x) if pre_norm else x)


def _left(
    x: Tensor, h: Tensor, activation: str | None, projection: nn.Module, drawn: Tensor | float, norm: nn.Module | None
) -> Tensor:
    x = x + dropped(projection(getattr(functional, activation)(h) if activation else h), drawn)
    return norm(x) if norm else x


@cache
def _halves(compiled: bool) -> list[Callable[..., Tensor]]:
    """What comes before and after a branch's middle. They see only rows, so lengths never recompile them."""
    return [torch.compile(half, dynamic=True) if compiled else half for half in (_entered, _left)]


Attend = Callable[[Tensor], Tensor]  # [rows, parts, heads, head width] to [rows, width]


class _Block(nn.Module):
    """Residual branches: self-attention, in a decoder with a source cross-attention, and a feed-forward network."""

    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__()
        self.name, self._shape = name, shape
        self.self_norm = nn.LayerNorm(shape.width)
        self.self_qkv = Linear(shape.width, 3 * shape.width)
        self.self_out = Linear(shape.width, shape.width)
        self.feed_norm = nn.LayerNorm(shape.width)
        self.feed_in = Linear(shape.width, shape.feed_forward)
        self.feed_out = Linear(shape.feed_forward, shape.width)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._shape.heads, self._shape.width // self._shape.heads))

    def transform(self, x: Tensor, to_self: Attend, to_source: Attend | None = None, run: Pass | None = None) -> Tensor:
        """The caller supplies the attention: over packed rows in training, and over a cache in decoding."""
        (enter, leave), is_pre = _halves(bool(run and run.compiled)), self._shape.norm == "pre"
        dropout = run.dropout(self.name) if run else NO_DROPOUT
        branches: list[tuple[Any, ...]] = [(self.self_norm, self.self_qkv, to_self, self.self_out)]
        if to_source:
            branches.append((self.cross_norm, self.cross_q, to_source, self.cross_out))
        for norm, inward, attend, outward in [*branches, (self.feed_norm, self.feed_in, None, self.feed_out)]:
            h = enter(x, norm if is_pre else None, inward)
            h, activation = (attend(self.heads(h)), None) if attend else (h, self._shape.activation)
            x = leave(x, h, activation, outward, dropout.draw(x), None if is_pre else norm)
        return x


class EncoderLayer(_Block):
    def encode(self, x: Tensor, source: Side, run: Pass | None = None) -> Tensor:
        return self.transform(x, lambda qkv: self_attention(qkv, source.layout, causal=False), run=run)

    def forward(self, state: State, run: Pass) -> State:
        return (self.encode(state[0], run.batch.source, run),)


class DecoderLayer(_Block):
    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__(shape, name)
        if shape.encoder_layers:
            self.cross_norm = nn.LayerNorm(shape.width)
            self.cross_q = Linear(shape.width, shape.width)
            self.cross_kv = Linear(shape.width, 2 * shape.width)
            self.cross_out = Linear(shape.width, shape.width)

    def forward(self, state: State, run: Pass) -> State:
        *memory, x = state
        source, target = run.batch.source.layout, run.batch.target.layout

        def to_source(query: Tensor) -> Tensor:
            return cross_attention(query, self.heads(self.cross_kv(memory[0])), target, source)

        to_self = partial(self_attention, layout=target, causal=True)
        return *memory, self.transform(x, to_self, to_source if memory else None, run)
