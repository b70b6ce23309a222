"""The module that every engine drives. It knows the batches, so that engines need not."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from polymt.model.devices import autocast, keep_freed_memory, pick_dtype
from polymt.model.layers import Pass
from polymt.model.packing import pack
from polymt.model.transformer import Transformer, frozen_parameters
from polymt.stream.batch import Batch
from polymt.train.job import TrainJob


class Learner(nn.Module):
    """Each call runs the next of the micro-batches given to `expect`.

    Every stage of a pipeline has the batch from its own feed, so only activations pass between stages, as one tensor.
    """

    def __init__(self, model: Transformer, job: TrainJob, device: torch.device) -> None:
        super().__init__()
        keep_freed_memory()
        self.model, self.device, self._job = model, device, job
        self.precision = pick_dtype(job.stage.precision, device)
        self._waiting: deque[tuple[Batch, tuple[int | str, ...]]] = deque()
        self._loss_factor = self._loss_scale = 1.0
        self._sums, self._dropout = torch.zeros(0), 0.0
        frozen = frozen_parameters(job.shape, job.stage.freeze)
        self.trained = {name: p for name, p in model.named_parameters() if name not in frozen}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        if self.scales_loss:
            for parameter in self.trained.values():  # so that no engine ever sees a scaled gradient
                parameter.register_hook(lambda gradient: gradient / self._loss_scale)

    @property
    def scales_loss(self) -> bool:
        return self.precision == torch.float16

    def expect(
        self,
        micro_batches: Sequence[Batch],
        groups: int,
        key: tuple[int | str, ...] = (),
        dropout: float = 0.0,
        loss_factor: float = 1.0,
        loss_scale: float = 1.0,
    ) -> None:
        self._waiting = deque((batch, (*key, number)) for number, batch in enumerate(micro_batches))
        self._sums = torch.zeros(groups, dtype=torch.float64, device=self.device)
        self._dropout = dropout
        self._loss_factor, self._loss_scale = loss_factor, loss_scale if self.scales_loss else 1.0

    def loss_sums(self) -> np.ndarray:
        """For each group, the loss since `expect`. It stays zero on a pipeline's earlier stages."""
        return self._sums.cpu().numpy()

    def forward(self, activations: Tensor | None = None) -> Tensor:
        batch, key = self._waiting.popleft()
        stage = self._job.stage
        with autocast(self.device, self.precision):
            packed = pack(batch, self.model.shape.heads, self.device)
            smoothing = 0.0 if stage.minimum_risk else stage.label_smoothing  # it would pull on rejected samples
            run = Pass(packed, self._dropout, smoothing, key, stage.consistency, stage.compile)
            run = run if self.training else Pass(packed)
            recompute = self.training and stage.activation_checkpointing
            state = self.model(run, self.model.state_from(activations, run), recompute)
        if not self.model.ends_in_loss:
            return torch.cat(state)
        loss, label_losses = state
        self._sums.index_add_(0, packed.label_groups, label_losses.double())
        return loss * (self._loss_factor * self._loss_scale)
