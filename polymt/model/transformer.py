"""The model is a flat list of named layers. One engine runs it whole, and another cuts it into stages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polymt.corpus.ragged import Ragged
from polymt.errors import PolymtError, suggest
from polymt.model.heads import Predictions
from polymt.model.layers import DecoderLayer, Embedding, EncoderLayer, FinalNorm, Pass, Positions, State
from polymt.model.packing import pack_side
from polymt.model.shape import Shape
from polymt.seeds import derive_seed

EMBEDDING = "embedding"
_FREEZE_GROUPS = {"embeddings": [EMBEDDING, "*_positions"], "encoder": ["encoder_*"], "decoder": ["decoder_*"]}

WeightSource = Callable[[str, torch.Size], Tensor]  # a parameter's value, from its name and size


@dataclass(frozen=True)
class Layer:
    module: str  # the embedding appears three times, in different roles
    build: Callable[[], nn.Module]
    arguments: tuple[str, ...] = ()
    cost: int = 0  # multiply-adds per token, to balance pipeline stages

    @property
    def is_block(self) -> bool:
        return self.cost > 0 and self.module != EMBEDDING


def layers_of(shape: Shape) -> list[Layer]:
    def blocks(stack: str, kind: Callable[[Shape, str], nn.Module], count: int, projections: int) -> list[Layer]:
        cost = shape.width * (projections * shape.width + 2 * shape.feed_forward)
        return [Layer(f"{stack}_{n}", partial(kind, shape, f"{stack}_{n}"), cost=cost) for n in range(count)]

    embedding = partial(Embedding, shape)
    encoder = [
        Layer(EMBEDDING, embedding, ("source",)),
        Layer("encoder_positions", partial(Positions, shape, "encoder_positions", "source")),
        *blocks("encoder", EncoderLayer, shape.encoder_layers, projections=4),
        Layer("encoder_final", partial(FinalNorm, shape)),
    ]
    decoder = [
        Layer(EMBEDDING, embedding, ("target",)),
        Layer("decoder_positions", partial(Positions, shape, "decoder_positions", "target")),
        *blocks("decoder", DecoderLayer, shape.decoder_layers, projections=8 if shape.encoder_layers else 4),
        Layer("decoder_final", partial(FinalNorm, shape)),
    ]
    return [
        *(encoder if shape.encoder_layers else ()),
        *(decoder if shape.decoder_layers else ()),
        Layer("predictions", partial(Predictions, shape)),
        Layer(EMBEDDING, embedding, ("loss",), cost=shape.width * shape.vocab_size),
    ]


class Transformer(nn.Module):
    """Some consecutive layers, or all of them. Parameters are uninitialised until `load`."""

    def __init__(self, shape: Shape, layers: Sequence[Layer] | None = None) -> None:
        super().__init__()
        self.shape, self.layers = shape, layers or layers_of(shape)
        for layer in self.layers:
            if not hasattr(self, layer.module):
                self.add_module(layer.module, layer.build())

    @property
    def ends_in_loss(self) -> bool:
        return self.layers[-1].arguments == ("loss",)

    def state_from(self, activations: Tensor | None, run: Pass) -> State:
        """The state that the layers before these have passed on, concatenated."""
        if activations is None:
            return ()
        has_memory = self.shape.translates and self.layers[0].module.startswith("decoder")
        return activations.tensor_split([len(run.batch.source.tokens)]) if has_memory else (activations,)

    def encode(self, sources: Ragged) -> Tensor:
        """[tokens and filler rows, width]. Sources of ascending length pad least."""
        parts = cast(Any, self)  # the layers are attributes that a type checker cannot see
        side = pack_side(sources, sources.lengths, self.shape.heads, parts.embedding.weight.device)
        x = parts.encoder_positions.add(parts.embedding.look_up(side.tokens), side.positions)
        for n in range(self.shape.encoder_layers):
            x = getattr(self, f"encoder_{n}").encode(x, side)
        return parts.encoder_final.norm(x)

    def forward(self, run: Pass, state: State = (), recompute: bool = False) -> State:
        """With `recompute`, the backward pass runs each block again instead of keeping its activations."""
        for layer in self.layers:
            module = self.get_submodule(layer.module)
            if recompute and layer.is_block:
                state = checkpoint(module, state, run, use_reentrant=False, preserve_rng_state=False)
            else:
                state = module(state, run, *layer.arguments)
        return state

    @torch.no_grad()
    def load(self, weights: WeightSource) -> None:
        for name, parameter in self.named_parameters():
            parameter.copy_(weights(name, parameter.shape))


def flops_per_token(shape: Shape) -> int:
    """Forward and backward, for a source as long as its target. Attention's own products are left out."""
    return 6 * sum(layer.cost for layer in layers_of(shape))


def parameter_sizes(shape: Shape, layers: Sequence[Layer] | None = None) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in Transformer(shape, layers).named_parameters()}


def frozen_parameters(shape: Shape, patterns: Sequence[str]) -> set[str]:
    """Patterns match layers' names, such as encoder_0."""
    if not patterns:
        return set()
    names = list(parameter_sizes(shape))
    layers, frozen = {name.partition(".")[0] for name in names}, set()
    for pattern in patterns:
        meanings = _FREEZE_GROUPS.get(pattern, [pattern])
        if not (matched := {layer for layer in layers if any(fnmatchcase(layer, each) for each in meanings)}):
            raise PolymtError(f"freeze: there is no layer '{pattern}'; {suggest(pattern, [*_FREEZE_GROUPS, *layers])}")
        frozen |= matched
    if frozen == layers:
        raise PolymtError("freeze leaves nothing to train")
    return {name for name in names if name.partition(".")[0] in frozen}


def initial_weight(seed: int, name: str, size: torch.Size) -> Tensor:
    """A function of the seed and the name alone, so every layout starts from the same model."""
    if name.endswith(".bias"):
        return torch.zeros(size)
    if name.endswith("norm.weight"):
        return torch.ones(size)
    if name.endswith(".table"):
        return _sinusoids(*size)  # learned, but useful from the first step
    deviation = size[1] ** -0.5 * (1.0 if name == f"{EMBEDDING}.weight" else 0.5)
    return torch.empty(size).normal_(0, deviation, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def _sinusoids(length: int, width: int) -> Tensor:
    half = -(-width // 2)
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(half) * (-math.log(10_000) / half))
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
