"""The learning rate, and fp16's loss scale."""

import math
from dataclasses import dataclass, replace

from polymt.config.stages import TrainStage

_STEPS_BEFORE_DOUBLING = 1000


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
