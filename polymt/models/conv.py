"""ConvS2S (Gehring et al. 2017): gated convolutions, and attention in every block of the decoder.

In place of the paper's weight normalisation and scaled sums, a layer norm comes before each branch. The embedding then
reaches the attention's queries and values through the residual stream.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.models.base import CacheCapacity, LayerCost, ModelDecoder, StackName
from polymt.models.config import ModelConfig
from polymt.models.layers.attention import BlockInputs
from polymt.models.layers.dropout import Dropout, dropped, masks
from polymt.models.layers.norms import norm_of
from polymt.models.layers.parts import Linear
from polymt.models.model import Architecture, Model
from polymt.models.stateful import StatefulDecoder


class ConvBlock(nn.Module):
    def __init__(self, config: ModelConfig, stack: StackName) -> None:
        super().__init__()
        last = 0 if stack == "decoder" else config.kernel_width // 2  # the decoder sees no future
        self.offsets = range(last - config.kernel_width + 1, last + 1)
        self.norm, self.convolution = norm_of(config), Linear(config.kernel_width * config.width, 2 * config.width)
        self.attends = stack == "decoder" and bool(config.encoder_layers)
        if self.attends:
            self.query_norm, self.query = norm_of(config), Linear(config.width, config.width)
            self.out = Linear(config.width, config.width)
        self.is_decoder = stack == "decoder"
        self.cost = LayerCost(
            multiply_adds=(2 * config.kernel_width + 2 * self.attends) * config.width**2,
            kept_floats=(1 + self.attends) * config.width,
            kept_numbers=(config.kernel_width + 2 + 5 * self.attends) * config.width,
        )

    def forward(self, x: Tensor, inputs: BlockInputs, dropout: Dropout | None) -> Tensor:
        assert inputs.batch
        tokens = inputs.batch.target if self.is_decoder else inputs.batch.source
        first, second = masks(dropout, 2, x)
        x = x + dropped(self.gated(self._neighbours(self.norm(x), tokens.sequence_ids)), first)
        if inputs.memory is None or inputs.cross_attention is None:
            return x
        queries = self.query(self.query_norm(x))[:, None, None]
        keys_and_values = torch.stack([inputs.memory, inputs.memory], dim=1)[:, :, None].to(queries.dtype)
        return x + dropped(self.out(inputs.cross_attention.attend(queries, keys_and_values)), second)

    def _neighbours(self, x: Tensor, sequence_ids: Tensor) -> Tensor:
        """Rows are packed, so a neighbour counts only if its sentence is the same."""
        before, after = -self.offsets[0], self.offsets[-1]
        padded, ids = functional.pad(x, (0, 0, before, after)), functional.pad(sequence_ids, (before, after), value=-1)
        spans = [slice(at, at + len(x)) for at in range(len(self.offsets))]
        return torch.stack([padded[span] * (ids[span] == sequence_ids)[:, None] for span in spans], dim=1)

    def gated(self, neighbours: Tensor) -> Tensor:
        """[rows, kernel width, width] to [rows, width]."""
        return functional.glu(self.convolution(neighbours.flatten(1)))


class _ConvDecoder(StatefulDecoder):
    """A row's state is each block's last inputs."""

    def __init__(self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]) -> None:
        config = model.config
        super().__init__(model, capacity, predict, (config.decoder_layers, config.kernel_width, config.width))
        self._stack: Any = model.decoder

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        x = self._stack.positions(self.embedded(tokens, positions, sentences), positions)
        memory, weights = self.memory and self.memory.take(sentences), []
        for block, latest in zip(self._stack.blocks, self.states[: len(tokens)].unbind(1), strict=True):
            latest.copy_(torch.cat([latest[:, 1:], block.norm(x)[:, None]], dim=1))
            x = x + block.gated(latest)
            if memory:
                scores = memory.dot_products(block.query(block.query_norm(x)).float()) / x.shape[1] ** 0.5
                seen, block_weights = memory.attend(scores)
                x = x + block.out(seen)
                weights.append(block_weights)
        if self.watcher is not None and weights:
            self.watcher.append(torch.stack(weights).mean(0))
        return self._stack.final(x)


class ConvS2S(Architecture):
    def blocks(self, stack: StackName) -> list[nn.Module]:
        return [ConvBlock(self.config, stack) for _ in range(self.depth(stack))]

    def incremental_decoder(
        self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]
    ) -> ModelDecoder:
        return _ConvDecoder(model, capacity, predict)
