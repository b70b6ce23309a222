"""The layers that begin and end a stack, in any architecture that wants them."""

from functools import partial

from torch import Tensor, nn

from polymt.model.dropout import Dropout
from polymt.model.parts import EMBEDDING, Embedding, norm_of
from polymt.model.positions import Positions
from polymt.model.seams import Flow, Layer, Pass, Stack
from polymt.model.shape import Shape


class FinalNorm(nn.Module):
    def __init__(self, shape: Shape, stack: str) -> None:
        super().__init__()
        self.norm = norm_of(shape) if shape.norm == "pre" else nn.Identity()
        self.scale = shape.width**-0.5 if shape.scale_output and stack == "decoder" else None

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.scale is None else self.norm(x) * self.scale


def _embed_source(embedding: Embedding, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return Flow(embedding(run.inputs.source.tokens))


def _embed_target(embedding: Embedding, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return Flow(embedding(run.inputs.target.tokens), memory=flow.hidden if len(flow.hidden) else None)


def _place_source(positions: Positions, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(positions(flow.hidden, run.inputs.source.positions, dropout))


def _place_target(positions: Positions, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(positions(flow.hidden, run.inputs.target.positions, dropout), flow.memory)


def _finish(norm: FinalNorm, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return Flow(norm(flow.hidden), flow.memory)


def embedding_layer(shape: Shape, stack: Stack) -> Layer:
    return Layer(EMBEDDING, partial(Embedding, shape), _embed_source if stack == "encoder" else _embed_target, stack)


def stack_of(shape: Shape, stack: Stack, blocks: list[Layer]) -> list[Layer]:
    """The embedding, the positions, the blocks and a last norm. Without blocks, there is no such stack."""
    if not blocks:
        return []
    place = _place_source if stack == "encoder" else _place_target
    return [
        embedding_layer(shape, stack),
        Layer(f"{stack}_positions", partial(Positions, shape), place, stack, drops_out=True, kept_floats=shape.width),
        *blocks,
        Layer(f"{stack}_final", partial(FinalNorm, shape, stack), _finish, stack, kept_floats=shape.width),
    ]
