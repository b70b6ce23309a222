"""The model as a list of layers, for costing it and for cutting it into a pipeline's stages."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from polymt.models.base import LayerCost
from polymt.models.batch import PackedBatch
from polymt.models.config import ModelConfig
from polymt.models.head import Loss
from polymt.models.layers.attention import AttentionPlan
from polymt.models.model import Model


class Layer(NamedTuple):
    path: str  # of its module in the model
    cost: LayerCost
    uses_embedding: bool = False


@lru_cache(maxsize=16)
def layers_of(config: ModelConfig) -> tuple[Layer, ...]:
    """In the order of `Model.forward`."""
    with torch.device("meta"):
        model: Any = Model(config)
    layers, cheap = [], LayerCost(kept_floats=config.width)
    for stack in (model.encoder, model.decoder):
        if not stack.blocks:
            continue
        layers.append(Layer(f"{stack.name}.positions", cheap, uses_embedding=True))
        if stack is model.encoder:
            layers += [Layer(f"modality_encoders.{name}", part.cost) for name, part in model.modality_encoders.items()]
        layers += [Layer(f"{stack.name}.blocks.{number}", block.cost) for number, block in enumerate(stack.blocks)]
        layers.append(Layer(f"{stack.name}.final", cheap))
    return (*layers, Layer("head", model.head.cost, uses_embedding=config.tied))


def flops_per_token(config: ModelConfig) -> int:
    """Forward and backward, for a source as long as its target. Attention's own matmuls are left out."""
    return 6 * sum(layer.cost.multiply_adds for layer in layers_of(config))


def cut_into_stages(layers: Sequence[Layer], count: int) -> list[Sequence[Layer]]:
    """Consecutive runs whose dearest is as cheap as it can be. Cheap layers stay with the block before them."""
    costly = [index for index, layer in enumerate(layers) if layer.cost.multiply_adds]
    starts = [0, *costly[1:], len(layers)]
    costs = [layers[index].cost.multiply_adds for index in costly]

    @cache
    def best(first: int, stages: int) -> tuple[list[int], list[int]]:
        """The stages' costs, dearest first, and where each begins."""
        if stages == 1:
            return [sum(costs[first:])], [first]
        options = []
        for cut in range(first + 1, len(costs) - stages + 2):
            rest, cuts = best(cut, stages - 1)
            options.append((sorted([sum(costs[first:cut]), *rest], reverse=True), [first, *cuts]))
        return min(options)

    return [layers[starts[a] : starts[b]] for a, b in pairwise([*best(0, count)[1], len(costs)])]


def keep_only(model: Model, layers: Sequence[Layer]) -> None:
    """Drops the modules of the model's other layers."""
    for layer in layers_of(model.config):
        if layer not in layers:
            parent, _, name = layer.path.rpartition(".")
            setattr(model.get_submodule(parent), name, nn.Identity())
    if not any(layer.uses_embedding for layer in layers):
        model.set_submodule("embedding", nn.Identity())


def run_stage(model: Model, layers: Sequence[Layer], batch: PackedBatch, received: Tensor | None) -> Tensor | Loss:
    """These layers' part of `Model.forward`. Every stage has the batch, so only one tensor passes between them."""
    attention = AttentionPlan(batch, model.config, model.kernel_options)
    parts: list[Any] = [None] * 3 if received is None else _split(received, model.config, layers[0], batch)
    memory, x, auxiliary = parts
    for layer in layers:
        match layer.path.split("."):
            case ["encoder", "positions"]:
                x = model.embed(model.encoder, batch.source, batch)
            case ["modality_encoders", modality]:
                x, auxiliary = model.add_modality(modality, x, auxiliary, batch)
            case ["encoder", "blocks", number]:
                x = model.encoder.run_block(int(number), *model.encoder.in_residual_dtype(x, attention.for_encoder))
            case ["encoder", "final"]:
                memory, x = model.encoder.final(x.float()), None
            case ["decoder", "positions"]:
                x = model.embed(model.decoder, batch.decoder_rows, batch)
            case ["decoder", "blocks", number]:
                x, inputs = model.decoder.in_residual_dtype(x, attention.for_decoder._replace(memory=memory))
                memory, x = inputs.memory, model.decoder.run_block(int(number), x, inputs)
            case ["decoder", "final"]:
                x = model.decoder.final(x.float())
                memory = memory.float() if model.config.task_heads else None
            case ["head"]:
                return model.head(x, memory, auxiliary, batch)
    parts = [part.float() for part in (memory, x, auxiliary) if part is not None]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _split(received: Tensor, config: ModelConfig, first: Layer, batch: PackedBatch) -> list[Any]:
    """The encoder's output, the hidden states, and any rows for auxiliary heads. Each is None if it was not sent."""
    source_rows, target_rows = len(batch.source.ids), len(batch.decoder_rows.ids)
    if first.path.startswith(("encoder", "modality")):
        memory_rows, hidden_rows = 0, source_rows
    else:
        has_memory = config.encoder_layers and (first.path != "head" or config.task_heads)
        memory_rows, hidden_rows = source_rows if has_memory else 0, target_rows if config.decoder_layers else 0
    memory, hidden, auxiliary = received.split([memory_rows, hidden_rows, len(received) - memory_rows - hidden_rows])
    return [memory if memory_rows else None, hidden if hidden_rows else None, auxiliary if config.task_heads else None]
