"""One process's part in training, and the team of them that the loop commands."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from polymt.model.devices import peak_flops
from polymt.model.store import SavedModel, TensorFiles, write_tensors
from polymt.stream.batch import Split, Step
from polymt.stream.feed import Feed, local_feed
from polymt.train.checkpoint import MOMENTS
from polymt.train.engine import Engine, PlainEngine
from polymt.train.job import TrainJob
from polymt.train.minimum_risk import RiskSampler
from polymt.train.schedule import Optimization, learning_rate
from polymt.train.validation import scored_directions, validation_batch, validation_groups, validation_scores


@dataclass(frozen=True)
class StepReport:
    """All ranks report the same, apart from `loss_sums` and `waited`."""

    loss_sums: np.ndarray  # [streams], this rank's part
    tokens: np.ndarray  # [streams]
    grad_norm: float
    optimization: Optimization
    waited: float  # seconds, for data
    peak_flops: float | None  # of its GPU


class Rank:
    def __init__(self, job: TrainJob, engine: Engine, feed: Feed, split: Split, rank: int = 0) -> None:
        self._job, self._engine, self._feed, self._split, self._rank = job, engine, feed, split, rank
        self._data_rank = rank % split.ranks
        self._optimization = job.optimization
        self._sampler = RiskSampler(job, engine.learner) if job.stage.minimum_risk else None
        self._peak_flops = peak_flops(engine.learner.device)

    def train(self, number: int) -> StepReport:
        began = time.perf_counter()
        job, step, learner = self._job, next(self._feed), self._engine.learner
        waited, key = time.perf_counter() - began, (job.seed, job.name, number, self._data_rank)
        batches, risks = list(step.micro_batches), np.zeros(len(job.plan.streams))
        if self._sampler:
            for place, batch in enumerate(step.micro_batches):
                batches[place], its_risks = self._sampler.extend(batch, (*key, place))
                risks += its_risks
        learner.expect(
            batches,
            groups=len(risks) + 1,
            key=key,
            dropout=job.dropout_at(number),
            loss_factor=self._split.ranks / max(step.tokens, 1),  # engines average over the data ranks
            loss_scale=self._optimization.loss_scale / self._split.ranks,  # so that it suits any layout
        )
        grad_norm = self._engine.train(len(step.micro_batches), learning_rate(job.stage, number))
        self._optimization = self._optimization.after(math.isfinite(grad_norm), learner.scales_loss)
        losses = learner.loss_sums()[:-1] + risks
        return StepReport(losses, step.group_tokens, grad_norm, self._optimization, waited, self._peak_flops)

    @cached_property
    def _validation(self) -> Step:
        return self._split.step(validation_batch(self._job), self._data_rank, len(validation_groups(self._job)))

    def validate(self) -> tuple[np.ndarray, np.ndarray]:
        """This rank's loss sums, and all ranks' tokens, for each validation group."""
        step = self._validation
        self._engine.learner.expect(step.micro_batches, len(step.group_tokens))
        self._engine.evaluate(len(step.micro_batches))
        return self._engine.learner.loss_sums(), step.group_tokens

    def score(self, model: SavedModel, ranks: int) -> dict[str, float]:
        """This rank's share of the directions. It loads the saved weights, since it may hold only part of them."""
        directions = scored_directions(self._job)[self._rank :: ranks]
        return validation_scores(self._job, model, directions, self._engine.learner.device.type)

    def save(self, folder: Path) -> tuple[TensorFiles, TensorFiles]:
        """Write this rank's share of the weights and of the optimizer's state."""
        weights: dict[str, torch.Tensor] = {}
        moments: dict[str, torch.Tensor] = {}
        for name, weight, its_moments in self._engine.state():
            weights[name] = weight.cpu()
            moments |= {f"{name}/{key}": moment.cpu() for key, moment in zip(MOMENTS, its_moments, strict=False)}
        if not weights:
            return {}, {}
        return (
            write_tensors(folder / f"weights-{self._rank:05d}.safetensors", weights),
            write_tensors(folder / f"optimizer-{self._rank:05d}.safetensors", moments),
        )


class Team(Protocol):
    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Callable[[], list[Any]]:
        """Start a method of `Rank` on every rank. Call the result to wait for their answers."""


Launch = Callable[[TrainJob], AbstractContextManager[Team]]


@contextmanager
def launch_here(job: TrainJob, device: str) -> Iterator[Team]:
    split = Split.of(job.stage)
    with closing(local_feed(job.plan, split, 0, job.first_step)) as feed:
        rank = Rank(job, PlainEngine(job, torch.device(device)), feed, split)
        yield lambda method, *arguments: lambda: [method(rank, *arguments)]
