"""The Transformer: MBart's with `norm: pre`, Bart's with `norm: post`, and the variants that are imported."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from polymt.model.dropout import Dropout
from polymt.model.seams import Flow, Layer, ModelStepper, Pass, Room, Stack
from polymt.model.shape import Shape
from polymt.model.stacks import stack_of
from polymt.model.transformer.blocks import STORED_NAMES, DecoderBlock, EncoderBlock
from polymt.model.transformer.stepper import TransformerStepper

if TYPE_CHECKING:
    from polymt.model.network import Model


def _encode(block: EncoderBlock, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(block(flow.hidden, run.inputs.source.own, dropout))


def _decode(block: DecoderBlock, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(block(flow.hidden, run.inputs.target.own, flow.memory, run.inputs.cross, dropout), flow.memory)


def _block(shape: Shape, stack: Stack, number: int) -> Layer:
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


class Transformer:
    def layers(self, shape: Shape) -> list[Layer]:
        encoder = [_block(shape, "encoder", number) for number in range(shape.encoder_layers)]
        decoder = [_block(shape, "decoder", number) for number in range(shape.decoder_layers)]
        return stack_of(shape, "encoder", encoder) + stack_of(shape, "decoder", decoder)

    def start(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> ModelStepper:
        return TransformerStepper(model, room, predict)

    def cache_numbers(self, shape: Shape) -> int:
        return 2 * shape.heads * shape.head_width * shape.decoder_layers
