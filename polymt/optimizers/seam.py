"""What an optimizer tells the engines, so that none of them, and no checkpoint, assumes anything about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from polymt.config.schema import TrainSettings


@dataclass(frozen=True)
class Group:
    """Weights that are updated alike."""

    weights: Sequence[str]
    state: Sequence[str]  # the tensors that are kept for each, of its own size. Checkpoints store them as WEIGHT/NAME


class OptimizerKind(Protocol):
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[Group]:
        """Each of the weights that are trained belongs to one."""

    def build(self, groups: Sequence[Sequence[nn.Parameter]], settings: TrainSettings) -> torch.optim.Optimizer:
        """One parameter group for each. Its step must change nothing while its tensor `found_inf` is 1."""

    def fresh_state(self, group: Group, like: Tensor, updates: int) -> dict[str, Tensor]:
        """All that it keeps for `like`: the group's `state` as it starts, and whatever follows from `updates`."""
