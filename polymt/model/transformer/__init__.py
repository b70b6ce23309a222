"""The Transformer: MBart's with `norm: pre`, Bart's with `norm: post`, and the variants that are imported."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from polymt.model.dropout import Dropout
from polymt.model.parts import EMBEDDING, Embedding
from polymt.model.seams import Flow, Layer, ModelStepper, Pass, Room
from polymt.model.shape import Shape
from polymt.model.transformer.blocks import STORED_NAMES, DecoderBlock, EncoderBlock, FinalNorm
from polymt.model.transformer.positions import Positions
from polymt.model.transformer.stepper import TransformerStepper

if TYPE_CHECKING:
    from polymt.model.network import Model


def _embed_source(embedding: Embedding, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return Flow(embedding(run.inputs.source.tokens))


def _embed_target(embedding: Embedding, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return Flow(embedding(run.inputs.target.tokens), memory=flow.hidden if len(flow.hidden) else None)


def _place_source(positions: Positions, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(positions(flow.hidden, run.inputs.source.positions, dropout))


def _place_target(positions: Positions, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(positions(flow.hidden, run.inputs.target.positions, dropout), flow.memory)


def _encode(block: EncoderBlock, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(block(flow.hidden, run.inputs.source.own, dropout))


def _decode(block: DecoderBlock, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(block(flow.hidden, run.inputs.target.own, flow.memory, run.inputs.cross, dropout), flow.memory)


def _finish(norm: FinalNorm, flow: Flow, run: Pass, _: Dropout | None) -> Flow:
    return Flow(norm(flow.hidden), flow.memory)


def _block(shape: Shape, stack: Literal["encoder", "decoder"], number: int) -> Layer:
    attentions = 2 if stack == "decoder" and shape.encoder_layers else 1
    return Layer(
        f"{stack}_{number}",
        partial(EncoderBlock if stack == "encoder" else DecoderBlock, shape),
        _encode if stack == "encoder" else _decode,
        stack,
        cost=shape.width * (4 * attentions * shape.heads * shape.head_width + (2 + shape.gated) * shape.feed_forward),
        drops_out=True,
        is_block=True,
        kept_floats=(attentions + 1) * shape.width,  # each branch's input
        # That input normed; attention's query, key, value, output and scratch; and both sides of the activation.
        kept_numbers=(attentions + 1) * shape.width
        + 6 * attentions * shape.width
        + 2 * (1 + shape.gated) * shape.feed_forward,
        stored_names=STORED_NAMES,
    )


def _stack(shape: Shape, stack: Literal["encoder", "decoder"], blocks: int) -> list[Layer]:
    embed, place = (_embed_source, _place_source) if stack == "encoder" else (_embed_target, _place_target)
    return [
        Layer(EMBEDDING, partial(Embedding, shape), embed, stack),
        Layer(f"{stack}_positions", partial(Positions, shape), place, stack, drops_out=True, kept_floats=shape.width),
        *(_block(shape, stack, number) for number in range(blocks)),
        Layer(f"{stack}_final", partial(FinalNorm, shape, stack), _finish, stack, kept_floats=shape.width),
    ]


class Transformer:
    def layers(self, shape: Shape) -> list[Layer]:
        encoder = _stack(shape, "encoder", shape.encoder_layers) if shape.encoder_layers else []
        decoder = _stack(shape, "decoder", shape.decoder_layers) if shape.decoder_layers else []
        return encoder + decoder

    def start(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> ModelStepper:
        return TransformerStepper(model, room, predict)

    def cache_numbers(self, shape: Shape) -> int:
        return 2 * shape.heads * shape.head_width * shape.decoder_layers
