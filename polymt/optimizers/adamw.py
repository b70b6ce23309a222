"""AdamW (Loshchilov and Hutter 2019), in torch's fused kernel."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from polymt.config.schema import TrainSettings
from polymt.optimizers.seam import Group, Layout

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[Group]:
        return [Group(list(sizes), MOMENTS)]

    def build(
        self, groups: Sequence[Group], weights: Mapping[str, nn.Parameter], settings: TrainSettings
    ) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            [{"params": [weights[name] for name in group.weights]} for group in groups],
            betas=(settings.beta1, settings.beta2),
            eps=settings.epsilon,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def fresh_state(self, group: Group, like: Tensor, updates: int) -> dict[str, Tensor]:
        step = torch.tensor(float(updates), device=like.device)
        return {"step": step, **{name: torch.zeros_like(like) for name in group.state}}

    def note_layout(self, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        pass
