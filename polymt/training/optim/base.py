"""What an optimizer tells the engines, the learning rate's schedule, and fp16's loss scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from polymt.core.config.stages import TrainStage
from polymt.core.config.training import TrainSettings

_STEPS_BEFORE_DOUBLING = 1000


@dataclass(frozen=True)
class ParameterGroup:
    """Weights that are updated alike."""

    weights: Sequence[str]
    # The tensors that are kept for each, of its own size. Checkpoints store them as WEIGHT/NAME.
    state: Sequence[str]  # the first is a running mean of the gradient


class ParameterSlice(NamedTuple):
    """Where a rank keeps its entries of a weight. Under ZeRO, a group's lie end to end in one flat tensor."""

    name: str
    whole_size: torch.Size
    tensor: int  # which of its group's
    in_tensor: slice  # of that tensor, flattened. It is empty if the rank has none
    in_weight: slice  # of the weight, flattened
    is_cut: bool = False  # whether several ranks have some of it


@dataclass(frozen=True)
class ParameterLayout:
    places: Sequence[Sequence[ParameterSlice]]  # by group
    sum_over_ranks: Callable[[Tensor], object] = lambda tensor: None  # in place, over those that share the weights


class OptimizerKind(Protocol):
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[ParameterGroup]:
        """Each of the weights that are trained belongs to one, and none is empty."""

    def build(
        self, groups: Sequence[ParameterGroup], weights: Mapping[str, nn.Parameter], settings: TrainSettings
    ) -> torch.optim.Optimizer:
        """One parameter group for each. A step reads no value on the host, and a group's `lr` may be a tensor."""

    def momentum(self, group: ParameterGroup, settings: TrainSettings) -> float:
        """The share of that running mean which a step keeps."""

    def fresh_state(self, group: ParameterGroup, like: Tensor, updates: int) -> dict[str, Tensor]:
        """All that it keeps for `like`: the group's `state` as it starts, and whatever follows from `updates`."""

    def note_layout(self, optimizer: torch.optim.Optimizer, layout: ParameterLayout) -> None:
        """Before the first step. An optimizer that treats each entry alone needs nothing of it."""


def learning_rate(stage: TrainStage, step: int) -> float:
    """`step` counts from 1. A `warmup` below 1 is a share of the stage, and any other a number of steps."""
    warmup = round(stage.warmup * stage.total_steps if stage.warmup < 1 else stage.warmup)
    if step <= warmup:
        return stage.lr * step / warmup
    left = (stage.total_steps - step + 1) / (stage.total_steps - warmup)
    factor = {
        "linear": left,
        "cosine": (1 - math.cos(math.pi * left)) / 2,
        "inverse_sqrt": math.sqrt(max(warmup, 1) / step),
        "none": 1.0,
    }
    return stage.lr * factor[stage.decay]


@dataclass(frozen=True)
class Optimization:
    """What an optimizer needs beside its tensors. Every rank sees the same gradient norm, and so holds the same."""

    updates: int = 0  # steps that were not skipped
    loss_scale: float = 65536.0  # used in fp16 only
    steady_steps: int = 0

    def after(self, finite: bool, scaled: bool) -> "Optimization":
        if not scaled:
            return replace(self, updates=self.updates + finite)
        if not finite:
            return Optimization(self.updates, max(self.loss_scale / 2, 1.0))
        if self.steady_steps == _STEPS_BEFORE_DOUBLING:
            return Optimization(self.updates + 1, self.loss_scale * 2)
        return Optimization(self.updates + 1, self.loss_scale, self.steady_steps + 1)
