"""Micro-batches as CUDA graphs, for models so small that a GPU would wait for Python."""

from functools import partial

import torch
from torch import Tensor

from polymt.devices import upload
from polymt.kernels.graphs import Recorder, Replay
from polymt.model.seams import Pass
from polymt.train.learner import Learner
from polymt.train.micro_batches import MicroBatch

_MOST_SHAPES = 200  # any further shape runs without a graph


class ReplayedPasses:
    """A forward and backward pass is recorded once for each shape. The gradients must be zeroed, and never replaced."""

    def __init__(self, learner: Learner, loss_sums: Tensor) -> None:
        self._learner, self._loss_sums, self._recorder = learner, loss_sums, Recorder(learner.device)
        self.by_shape: dict[tuple[object, ...], tuple[Tensor, Pass, Replay]] = {}
        for parameter in learner.trained.values():
            parameter.grad = torch.zeros_like(parameter)

    def __call__(self, batch: MicroBatch) -> None:
        shape, device = (batch.packed.sizes, batch.dropout), self._learner.device
        if shape not in self.by_shape:
            if len(self.by_shape) == _MOST_SHAPES:
                return self._learner.learn(self._learner.training_pass(batch), self._loss_sums)
            numbers = torch.empty(len(batch.packed.numbers), dtype=torch.int32, device=device)
            # The pass is kept with its graph, which reads its tensors.
            self.by_shape[shape] = numbers, self._learner.training_pass(batch, numbers), Replay(self._recorder)
        numbers, run, replay = self.by_shape[shape]
        upload(batch.packed.numbers, device, into=numbers)
        replay(partial(self._learner.learn, run, self._loss_sums))
