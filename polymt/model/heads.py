"""The layer that gathers, from both stacks, the vectors from which labels are predicted."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.model.layers import Linear, Pass, State
from polymt.model.shape import Shape

_PLACES_IN_A_SPAN = 64  # later tokens share the last


class _Transform(nn.Module):
    """RoBERTa's head, up to the embedding."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.dense, self.norm = Linear(inputs, width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(functional.gelu(self.dense(x)))


class _SpanBoundary(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(_PLACES_IN_A_SPAN, width))
        self.first, self.second = _Transform(3 * width, width), _Transform(width, width)

    def forward(self, memory: Tensor, spans: Tensor) -> Tensor:
        before, after, places = spans
        place_vectors = functional.embedding(places.clamp(max=_PLACES_IN_A_SPAN - 1), self.table)
        parts = [memory.index_select(0, before), memory.index_select(0, after), place_vectors]
        return self.second(self.first(torch.cat(parts, dim=1)))


class Predictions(nn.Module):
    """A head runs even on no rows, because the engines agree only if every parameter gets a gradient."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._has_decoder = shape.decoder_layers > 0
        self.masked = _Transform(shape.width, shape.width) if shape.masked_head else None
        self.span = _SpanBoundary(shape.width) if shape.span_head else None

    def forward(self, state: State, run: Pass) -> State:
        batch, memory, decoded = run.batch, state[0], state[-1]
        parts = [decoded.index_select(0, batch.decoder_rows)] if self._has_decoder else []
        if self.masked:
            parts.append(self.masked(memory.index_select(0, batch.masked_rows)))
        if self.span:
            parts.append(self.span(memory, batch.spans))
        parts.append(memory.new_zeros(len(batch.labels) - sum(map(len, parts)), memory.shape[1]))
        if len(batch.copy_rows):
            parts.append(decoded.index_select(0, batch.copy_rows))
        return (torch.cat(parts),)
