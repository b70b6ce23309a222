"""ConvS2S (Gehring et al. 2017): gated convolutions, and attention in every block of the decoder.

In place of the paper's weight normalisation and scaled sums, a layer norm comes before each branch. The embedding then
reaches the attention's queries and values through the residual stream.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.model.dropout import Dropout, dropped, masks
from polymt.model.parts import Linear, norm_of
from polymt.model.seams import Flow, Layer, ModelStepper, Pass, Room, Stack
from polymt.model.shape import Shape
from polymt.model.stacks import stack_of
from polymt.model.stepping import StatefulStepper

if TYPE_CHECKING:
    from polymt.model.network import Model


class Block(nn.Module):
    def __init__(self, shape: Shape, stack: Stack) -> None:
        super().__init__()
        last = 0 if stack == "decoder" else shape.kernel_width // 2  # the decoder sees no future
        self.offsets = range(last - shape.kernel_width + 1, last + 1)
        self.norm, self.convolution = norm_of(shape), Linear(shape.kernel_width * shape.width, 2 * shape.width)
        self.attends = stack == "decoder" and bool(shape.encoder_layers)
        if self.attends:
            self.query_norm, self.query = norm_of(shape), Linear(shape.width, shape.width)
            self.out = Linear(shape.width, shape.width)

    def gated(self, neighbours: Tensor) -> Tensor:
        """[rows, kernel width, width] to [rows, width]."""
        return functional.glu(self.convolution(neighbours.flatten(1)))


def _convolved(block: Block, x: Tensor, owners: Tensor, mask: Tensor | None) -> Tensor:
    """Rows are packed, so a neighbour counts only if its sentence is the same."""
    before, after = -block.offsets[0], block.offsets[-1]
    normed, padded_owners = (
        functional.pad(block.norm(x), (0, 0, before, after)),
        functional.pad(owners, (before, after), value=-1),
    )
    starts = range(len(block.offsets))
    neighbours = [normed[at : at + len(x)] * (padded_owners[at : at + len(x)] == owners)[:, None] for at in starts]
    return x + dropped(block.gated(torch.stack(neighbours, dim=1)), mask)


def _encode(block: Block, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    return Flow(_convolved(block, flow.hidden, run.inputs["source_owners"], *masks(dropout, 1, flow.hidden)))


def _decode(block: Block, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    first, second = masks(dropout, 2, flow.hidden)
    x = _convolved(block, flow.hidden, run.inputs["target_owners"], first)
    if flow.memory is None:
        return Flow(x)
    queries = block.query(block.query_norm(x))[:, None, None]
    keys_and_values = torch.stack([flow.memory, flow.memory], dim=1)[:, :, None].to(queries.dtype)
    return Flow(x + dropped(block.out(run.inputs.cross.attend(queries, keys_and_values)), second), flow.memory)


class _Stepper(StatefulStepper):
    """A row's state is each block's last inputs."""

    def __init__(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> None:
        shape = model.shape
        super().__init__(model, room, predict, (shape.decoder_layers, shape.kernel_width, shape.width))
        self._positions, self._final = map(model.get_submodule, ("decoder_positions", "decoder_final"))
        self._blocks = [
            block for name, block in model.named_children() if isinstance(block, Block) and "decoder" in name
        ]

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        x = self._positions(self.embedded(tokens, positions, sentences), positions)
        memory, weights = self.memory and self.memory.take(sentences), []
        for block, latest in zip(self._blocks, self.states[: len(tokens)].unbind(1), strict=True):
            latest.copy_(torch.cat([latest[:, 1:], block.norm(x)[:, None]], dim=1))
            x = x + block.gated(latest)
            if memory:
                scores = memory.dot_products(block.query(block.query_norm(x)).float()) / x.shape[1] ** 0.5
                seen, own_weights = memory.attend(scores)
                x = x + block.out(seen)
                weights.append(own_weights)
        if self.watcher is not None and weights:
            self.watcher.append(torch.stack(weights).mean(0))
        return self._final(x)


def _block(shape: Shape, stack: Stack, number: int) -> Layer:
    attends = stack == "decoder" and bool(shape.encoder_layers)
    return Layer(
        f"{stack}_{number}",
        partial(Block, shape, stack),
        _encode if stack == "encoder" else _decode,
        stack,
        cost=(2 * shape.kernel_width + 2 * attends) * shape.width**2,
        drops_out=True,
        is_block=True,
        kept_floats=(1 + attends) * shape.width,
        kept_numbers=(shape.kernel_width + 2 + 5 * attends) * shape.width,
    )


class ConvS2S:
    def layers(self, shape: Shape) -> list[Layer]:
        encoder = [_block(shape, "encoder", number) for number in range(shape.encoder_layers)]
        decoder = [_block(shape, "decoder", number) for number in range(shape.decoder_layers)]
        return stack_of(shape, "encoder", encoder) + stack_of(shape, "decoder", decoder)

    def start(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> ModelStepper:
        return _Stepper(model, room, predict)

    def cache_numbers(self, shape: Shape) -> int:
        return 2 * shape.width
