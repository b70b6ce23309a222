"""An engine takes one optimizer step, and gives its state by parameter name. This one is plain torch."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from polymt.config.schema import TrainSettings
from polymt.model.transformer import Transformer
from polymt.train.checkpoint import MOMENTS
from polymt.train.job import TrainJob
from polymt.train.learner import Learner


class Engine(Protocol):
    learner: Learner

    def train(self, micro_batches: int, lr: float) -> float:
        """Average the gradient over data ranks and update. Returns its norm; if that is not finite, nothing changed."""

    def evaluate(self, micro_batches: int) -> None:
        """Run the learner without gradients or dropout."""

    def state(self) -> Iterator[tuple[str, Tensor, list[Tensor]]]:
        """Name, whole weight and, unless frozen, whole `MOMENTS` of this rank's parameters. All ranks must call it."""


def adamw_settings(settings: TrainSettings) -> dict[str, Any]:
    betas = (settings.beta1, settings.beta2)
    return {"betas": betas, "eps": settings.epsilon, "weight_decay": settings.weight_decay, "fused": True}


class ClippingAdamW(torch.optim.AdamW):
    """For whole gradients: clips them, and skips the step if they are not finite."""

    def __init__(self, parameters: Iterable[nn.Parameter], settings: TrainSettings) -> None:
        super().__init__(parameters, **adamw_settings(settings))
        self._clip_norm = settings.clip_norm or float("inf")
        self.grad_norm = 0.0

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        norm = nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self._clip_norm, foreach=True)
        # Fused Adam skips the update when this is set, without the host waiting for the device first.
        self.found_inf = (~norm.isfinite()).float()
        super().step()
        self.grad_norm = float(norm)


def fresh_adam_state(parameter: Tensor, updates: int) -> dict[str, Tensor]:
    step = torch.tensor(float(updates), device=parameter.device)
    return {"step": step, **{moment: torch.zeros_like(parameter) for moment in MOMENTS}}


def restore_adam(optimizer: torch.optim.Optimizer, learner: Learner, job: TrainJob) -> None:
    moments = job.resume.moments if job.resume else None
    for name, parameter in learner.trained.items():
        optimizer.state[parameter] = fresh_adam_state(parameter, job.optimization.updates)
        if moments:
            for moment in MOMENTS:
                optimizer.state[parameter][moment].copy_(moments(f"{name}/{moment}"))


class PlainEngine:
    def __init__(self, job: TrainJob, device: torch.device) -> None:
        with device:
            model = Transformer(job.shape)
        model.load(job.weights)
        self.learner = Learner(model, job, device)
        self._optimizer = ClippingAdamW(self.learner.trained.values(), job.stage)
        restore_adam(self._optimizer, self.learner, job)

    def train(self, micro_batches: int, lr: float) -> float:
        self.learner.train()
        for _ in range(micro_batches):
            self.learner().backward()
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return self._optimizer.grad_norm

    @torch.no_grad()
    def evaluate(self, micro_batches: int) -> None:
        self.learner.eval()
        for _ in range(micro_batches):
            self.learner()

    def state(self) -> Iterator[tuple[str, Tensor, list[Tensor]]]:
        for name, parameter in self.learner.model.named_parameters():
            kept = MOMENTS if parameter.requires_grad else ()
            yield name, parameter.detach(), [self._optimizer.state[parameter][moment] for moment in kept]
