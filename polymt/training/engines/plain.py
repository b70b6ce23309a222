"""An engine takes one optimizer step, and gives its state by name. This one is plain torch."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from polymt.core.devices import upload
from polymt.core.registry import OPTIMIZERS
from polymt.models.batch import PackedBatch
from polymt.models.io.tensors import Slice
from polymt.models.kernels.options import CudaGraph, GraphRecorder, KernelOptions
from polymt.models.model import build_model
from polymt.models.pipeline import Layer, keep_only
from polymt.training.job import TrainJob
from polymt.training.module import TrainModule
from polymt.training.optim.base import ParameterGroup, ParameterLayout, ParameterSlice

CLIP_EPSILON = 1e-6  # torch and DeepSpeed add it to the norm that they divide by

StateDictShard = dict[str, Tensor | Slice]  # a rank's own part of a checkpoint

_MOST_SHAPES = 200  # any further shape runs without a graph


class StepResult(NamedTuple):
    loss_sums: np.ndarray  # for each group, this rank's part. A pipeline's earlier stages have none
    grad_norm: float  # if it is not finite, nothing has changed


class Engine(Protocol):
    train_module: TrainModule

    def train(self, batches: Sequence[PackedBatch], lr: float) -> StepResult:
        """Average the gradient over the data ranks, and update."""

    def evaluate(self, batches: Sequence[PackedBatch], groups: int) -> np.ndarray:
        """This rank's part of each group's loss."""

    def local_shards(self) -> tuple[StateDictShard, StateDictShard]:
        """Of the weights, and of the optimizer's state. The ranks' shares make the whole, and need no communication."""


def loaded_module(
    job: TrainJob, device: torch.device, kernel_options: KernelOptions, layers: Sequence[Layer] | None = None
) -> TrainModule:
    """Of the whole model, or of a pipeline stage's `layers`."""
    # On the host, weights take no memory until they are written, so those that are dropped or narrowed cost none.
    with torch.device("cpu") if layers or job.stage.lora else device:
        model = build_model(job.model_config, job.stage.lora)
    if layers:
        keep_only(model, layers)
    if job.stage.lora:
        model.load_for_lora(job.weights, device, job.precision_on(device), job.trained_sizes)
    else:
        (model.to(device) if layers else model).load(job.weights)
    train_module = TrainModule(model, job, device, kernel_options)
    train_module.keep_cast_copies()
    if kernel_options.compiled:
        train_module.compile_blocks()
    return train_module


def even_shard(tensors: Mapping[str, Tensor], rank: int, ranks: int) -> StateDictShard:
    """Of tensors that every rank has whole: they are laid end to end, and cut into equal lengths."""
    total, shard = sum(tensor.numel() for tensor in tensors.values()), StateDictShard()
    start, stop = total * rank // ranks, total * (rank + 1) // ranks
    for name, tensor in tensors.items():
        if start < tensor.numel() and stop > max(start, 0):
            shard[name] = Slice(tensor.detach().flatten()[max(start, 0) : stop], max(start, 0), tensor.shape)
        start, stop = start - tensor.numel(), stop - tensor.numel()
    return shard


def whole_places(group: ParameterGroup, weights: Mapping[str, Tensor]) -> list[ParameterSlice]:
    entries = {name: slice(0, weights[name].numel()) for name in group.weights}
    return [
        ParameterSlice(name, weights[name].shape, at, span, span) for at, (name, span) in enumerate(entries.items())
    ]


class PlainEngine:
    def __init__(self, job: TrainJob, device: torch.device, kernel_options: KernelOptions) -> None:
        self.train_module = loaded_module(job, device, kernel_options)
        self._clip_norm = job.stage.clip_norm or float("inf")
        self._embedding = self.train_module.set_lookups_aside()
        self._loss_sums = torch.zeros(job.loss_groups, dtype=torch.float64, device=device)
        self.graphed = GraphedPasses(self.train_module, self._loss_sums) if kernel_options.graphs else None
        self._update_graph = CudaGraph(GraphRecorder(device)) if kernel_options.graphs else None
        self._lr = torch.zeros((), device=device)  # where that graph reads it

        self._keeps_gradients = kernel_options.graphs  # they are zeroed where they lie, since a graph writes there
        kind, trained = OPTIMIZERS[job.stage.optimizer](), self.train_module.trained
        groups = kind.groups({name: parameter.shape for name, parameter in trained.items()})
        self._optimizer = kind.build(groups, trained, job.stage)
        kind.note_layout(self._optimizer, ParameterLayout([whole_places(group, trained) for group in groups]))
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

    def _add_gradients(self, batches: Sequence[PackedBatch]) -> None:
        for batch in batches:
            if self.graphed:
                self.graphed(batch)
            else:
                self.train_module.learn(self.train_module.model.to_device(batch), self._loss_sums)

    def gradients_of(self, batches: Sequence[PackedBatch]) -> Tensor:
        """They are left in the parameters, in place of any before. Returns the loss sums."""
        self._optimizer.zero_grad(set_to_none=not self._keeps_gradients)
        self._loss_sums.zero_()
        self._add_gradients(batches)
        return self._loss_sums

    def train(self, batches: Sequence[PackedBatch], lr: float) -> StepResult:
        loss_sums = self.gradients_of(batches)
        weights = self.train_module.trained.values()
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None], foreach=True)
        result = StepResult(loss_sums.cpu().numpy().copy(), float(norm))
        if result.grad_norm + CLIP_EPSILON > self._clip_norm:  # or it would be a pass that multiplies by 1
            nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm, foreach=True)
        # The host waits for the device above, and not after the update, so that it prepares the next step meanwhile.
        if math.isfinite(result.grad_norm) and self._update_graph:
            self._update_graph(partial(self._update, self._lr.fill_(lr)))
        elif math.isfinite(result.grad_norm):
            self._update(lr)
        if not self._keeps_gradients:
            self._optimizer.zero_grad()  # makes room for a checkpoint's copy
        return result

    def _update(self, lr: float | Tensor) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self.train_module.refresh_cast_copies()

    def evaluate(self, batches: Sequence[PackedBatch], groups: int) -> np.ndarray:
        loss_sums = self._loss_sums.new_zeros(groups)
        with self.train_module.not_learning():
            for batch in batches:
                self.train_module(self.train_module.model.to_device(batch), loss_sums)
        return loss_sums.cpu().numpy()

    def local_shards(self) -> tuple[StateDictShard, StateDictShard]:
        return StateDictShard(self.train_module.model.weights()), StateDictShard(self._state)


class GraphedPasses:
    """Micro-batches as CUDA graphs, for models so small that a GPU would wait for Python.

    A forward and backward pass is recorded once for each shape. The gradients must be zeroed, and never replaced.
    """

    def __init__(self, train_module: TrainModule, loss_sums: Tensor) -> None:
        self._train_module = train_module
        self._loss_sums = loss_sums
        self._recorder = GraphRecorder(train_module.device)
        self.by_shape: dict[tuple[object, ...], tuple[Tensor, PackedBatch, CudaGraph]] = {}
        for parameter in train_module.trained.values():
            parameter.grad = torch.zeros_like(parameter)

    def __call__(self, batch: PackedBatch) -> None:
        shape, device = (batch.sizes, batch.dropout_rate), self._train_module.device
        if shape not in self.by_shape:
            if len(self.by_shape) == _MOST_SHAPES:
                return self._train_module.learn(self._train_module.model.to_device(batch), self._loss_sums)
            buffer = torch.empty(len(batch.on_host), dtype=torch.int32, device=device)
            # The batch is kept with its graph, which reads its tensors.
            self.by_shape[shape] = buffer, self._train_module.model.to_device(batch, buffer), CudaGraph(self._recorder)
        buffer, on_device, graph = self.by_shape[shape]
        upload(batch.on_host, device, into=buffer)
        graph(partial(self._train_module.learn, on_device, self._loss_sums))
