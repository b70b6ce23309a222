"""What an optimizer tells the engines, so that none of them, and no checkpoint, assumes anything about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from polymt.config.training import TrainSettings


@dataclass(frozen=True)
class Group:
    """Weights that are updated alike."""

    weights: Sequence[str]
    # The tensors that are kept for each, of its own size. Checkpoints store them as WEIGHT/NAME.
    state: Sequence[str]  # the first is a running mean of the gradient


class Place(NamedTuple):
    """Where a rank keeps its entries of a weight. Under ZeRO, a group's lie end to end in one flat tensor."""

    name: str
    whole_size: torch.Size
    tensor: int  # which of its group's
    in_tensor: slice  # of that tensor, flattened. It is empty if the rank has none
    in_weight: slice  # of the weight, flattened
    is_cut: bool = False  # whether several ranks have some of it


@dataclass(frozen=True)
class Layout:
    places: Sequence[Sequence[Place]]  # by group
    sum_over_ranks: Callable[[Tensor], object] = lambda tensor: None  # in place, over those that share the weights


class OptimizerKind(Protocol):
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[Group]:
        """Each of the weights that are trained belongs to one, and none is empty."""

    def build(
        self, groups: Sequence[Group], weights: Mapping[str, nn.Parameter], settings: TrainSettings
    ) -> torch.optim.Optimizer:
        """One parameter group for each. A step reads no value on the host, and a group's `lr` may be a tensor."""

    def momentum(self, group: Group, settings: TrainSettings) -> float:
        """The share of that running mean which a step keeps."""

    def fresh_state(self, group: Group, like: Tensor, updates: int) -> dict[str, Tensor]:
        """All that it keeps for `like`: the group's `state` as it starts, and whatever follows from `updates`."""

    def note_layout(self, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        """Before the first step. An optimizer that treats each entry alone needs nothing of it."""
