"""An engine takes one optimizer step, and gives its state by name. This one is plain torch."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from polymt.kernels.graphs import Recorder, Replay
from polymt.kernels.tuning import Tuning
from polymt.model.network import Model
from polymt.model.seams import Layer
from polymt.optimizers import OPTIMIZERS
from polymt.optimizers.seam import Group, Layout, Place
from polymt.store.tensors import Slice
from polymt.train.job import TrainJob
from polymt.train.learner import Learner
from polymt.train.micro_batches import MicroBatch
from polymt.train.replay import ReplayedPasses

CLIP_EPSILON = 1e-6  # torch and DeepSpeed add it to the norm that they divide by

Share = dict[str, Tensor | Slice]  # a rank's own part of a checkpoint


class StepResult(NamedTuple):
    loss_sums: np.ndarray  # for each group, this rank's part. A pipeline's earlier parts have none
    grad_norm: float  # if it is not finite, nothing has changed


class Engine(Protocol):
    learner: Learner

    def train(self, batches: Sequence[MicroBatch], lr: float) -> StepResult:
        """Average the gradient over the data ranks, and update."""

    def evaluate(self, batches: Sequence[MicroBatch], groups: int) -> np.ndarray:
        """This rank's part of each group's loss."""

    def own_share(self) -> tuple[Share, Share]:
        """Of the weights, and of the optimizer's state. The ranks' shares make the whole, and need no communication."""


def loaded_learner(
    job: TrainJob, device: torch.device, tuning: Tuning, layers: Sequence[Layer] | None = None
) -> Learner:
    with device:
        model = Model(job.shape, layers)
    model.load(job.weights)
    learner = Learner(model, job.stage, device, tuning)
    model.keep_cast_copies()
    if tuning.compiled:
        model.compile_blocks()
    return learner


def even_share(tensors: Mapping[str, Tensor], rank: int, ranks: int) -> Share:
    """Of tensors that every rank has whole: they are laid end to end, and cut into equal lengths."""
    total, share = sum(tensor.numel() for tensor in tensors.values()), Share()
    start, stop = total * rank // ranks, total * (rank + 1) // ranks
    for name, tensor in tensors.items():
        if start < tensor.numel() and stop > max(start, 0):
            share[name] = Slice(tensor.detach().flatten()[max(start, 0) : stop], max(start, 0), tensor.shape)
        start, stop = start - tensor.numel(), stop - tensor.numel()
    return share


def whole_places(group: Group, weights: Mapping[str, Tensor]) -> list[Place]:
    entries = {name: slice(0, weights[name].numel()) for name in group.weights}
    return [Place(name, weights[name].shape, at, own, own) for at, (name, own) in enumerate(entries.items())]


class PlainEngine:
    def __init__(self, job: TrainJob, device: torch.device, tuning: Tuning) -> None:
        self.learner, self._clip_norm = loaded_learner(job, device, tuning), job.stage.clip_norm or float("inf")
        self._embedding = self.learner.set_lookups_aside()
        self._loss_sums = torch.zeros(job.loss_groups, dtype=torch.float64, device=device)
        self.replayed = ReplayedPasses(self.learner, self._loss_sums) if tuning.graphs else None
        self._replayed_update = Replay(Recorder(device)) if tuning.graphs else None
        self._lr = torch.zeros((), device=device)  # where that graph reads it

        self._keeps_gradients = tuning.graphs  # they are zeroed where they lie, since a graph writes there
        kind, trained = OPTIMIZERS[job.stage.optimizer], self.learner.trained
        groups = kind.groups({name: parameter.shape for name, parameter in trained.items()})
        self._optimizer = kind.build(groups, trained, job.stage)
        kind.note_layout(self._optimizer, Layout([whole_places(group, trained) for group in groups]))
        self._state: dict[str, Tensor] = {}  # as checkpoints name it
        for group in groups:
            for name in group.weights:
                state = self._optimizer.state[trained[name]] = kind.fresh_state(
                    group, trained[name], job.optimization.updates
                )
                self._state |= {f"{name}/{key}": state[key] for key in group.state}
        if job.resume:
            saved = job.resume.optimizer_state
            for name, tensor in self._state.items():
                tensor.copy_(saved(name))

    def _add_gradients(self, batches: Sequence[MicroBatch]) -> None:
        for batch in batches:
            if self.replayed:
                self.replayed(batch)
            else:
                self.learner.learn(self.learner.training_pass(batch), self._loss_sums)

    def gradients_of(self, batches: Sequence[MicroBatch]) -> Tensor:
        """They are left in the parameters, in place of any before. Returns the loss sums."""
        self._optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        self._loss_sums.zero_()
        self._add_gradients(batches)
        return self._loss_sums

    def train(self, batches: Sequence[MicroBatch], lr: float) -> StepResult:
        loss_sums = self.gradients_of(batches)
        weights = self.learner.trained.values()
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None], foreach=True)
        result = StepResult(loss_sums.cpu().numpy().copy(), float(norm))
        if result.grad_norm + CLIP_EPSILON > self._clip_norm:  # or it would be a pass that multiplies by 1
            nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm, foreach=True)
        # The host waits for the device above, and not after the update, so that it prepares the next step meanwhile.
        if math.isfinite(result.grad_norm) and self._replayed_update:
            self._replayed_update(partial(self._update, self._lr.fill_(lr)))
        elif math.isfinite(result.grad_norm):
            self._update(lr)
        if not self._keeps_gradients:
            self._optimizer.zero_grad()  # makes room for a checkpoint's copy
        return result

    def _update(self, lr: float | Tensor) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self.learner.model.refresh_cast_copies()

    def evaluate(self, batches: Sequence[MicroBatch], groups: int) -> np.ndarray:
        loss_sums = self._loss_sums.new_zeros(groups)
        with self.learner.not_learning():
            for batch in batches:
                self.learner(self.learner.validation_pass(batch), loss_sums)
        return loss_sums.cpu().numpy()

    def own_share(self) -> tuple[Share, Share]:
        return Share(self.learner.model.weights()), Share(self._state)
