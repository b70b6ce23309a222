"""AdamW (Loshchilov and Hutter 2019), in torch's fused kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from polymt.core.config.training import TrainSettings
from polymt.training.optim.base import ParameterGroup, ParameterLayout

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamWSteps(torch.optim.Optimizer):
    """torch's own class must be told beforehand whether it will be recorded in a CUDA graph."""

    def __init__(self, groups: list[dict[str, Any]], settings: TrainSettings) -> None:
        super().__init__(groups, {"lr": settings.lr})
        self.settings = settings

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["params"]:  # ZeRO-3 steps one group at a time
                self.update(group)

    def update(self, group: dict[str, Any]) -> None:
        weights, settings = [weight for weight in group["params"] if weight.grad is not None], self.settings
        first, second, steps = ([self.state[weight][key] for weight in weights] for key in (*MOMENTS, "step"))
        adamw(
            weights,
            [weight.grad for weight in weights],
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=group["lr"],
            weight_decay=settings.weight_decay,
            eps=settings.epsilon,
            maximize=False,
        )


class AdamW:
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[ParameterGroup]:
        return [ParameterGroup(list(sizes), MOMENTS)]

    def build(
        self, groups: Sequence[ParameterGroup], weights: Mapping[str, nn.Parameter], settings: TrainSettings
    ) -> torch.optim.Optimizer:
        return AdamWSteps([{"params": [weights[name] for name in group.weights]} for group in groups], settings)

    def momentum(self, group: ParameterGroup, settings: TrainSettings) -> float:
        return settings.beta1

    def fresh_state(self, group: ParameterGroup, like: Tensor, updates: int) -> dict[str, Tensor]:
        step = torch.tensor(float(updates), device=like.device)
        return {"step": step, **{name: torch.zeros_like(like) for name in group.state}}

    def note_layout(self, optimizer: torch.optim.Optimizer, layout: ParameterLayout) -> None:
        pass
