"""The DeepSpeed engines: ZeRO 1 to 3, and the pipeline.

DeepSpeed is run in float32 throughout. The model casts its own products and the learner scales the loss, which gives
every engine the same arithmetic, with gradients summed in float32. Weights that are used in bf16 are gathered in it.
"""

import contextlib
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import deepspeed
import numpy as np
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeDataParallelTopology
from torch import Tensor, distributed, nn

from polymt.cluster import deepspeed_internals as internals
from polymt.cluster.lookups import LookupGradient
from polymt.config.schema import Cluster
from polymt.kernels.tuning import Tuning
from polymt.model.network import Model, layers_of
from polymt.model.parts import EMBEDDING
from polymt.model.seams import Pass
from polymt.model.weights import frozen_parameters, parameter_sizes
from polymt.optimizers import OPTIMIZERS
from polymt.optimizers.seam import Group, Layout, Place
from polymt.planning.memory import bucket_elements
from polymt.planning.parts import cut_into_parts
from polymt.store.tensors import Slice
from polymt.train.engine import Engine, Share, StepResult, even_share, loaded_learner
from polymt.train.job import TrainJob
from polymt.train.learner import Learner
from polymt.train.micro_batches import MicroBatch


def deepspeed_engine(job: TrainJob, cluster: Cluster, device: torch.device, tuning: Tuning) -> Engine:
    internals.adopt_process_group()
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed prints its set-up
        return (PipelineEngine if cluster.pipeline_stages > 1 else ZeroEngine)(job, cluster, device, tuning)


def _with_fillers(
    groups: Sequence[Group], weights: Mapping[str, nn.Parameter], module: nn.Module, device: torch.device
) -> tuple[list[Group], dict[str, nn.Parameter]]:
    """A pipeline's parts sum each group's norm together, so a part with none of its weights gets an unused one."""
    filled, weights = list(groups), dict(weights)
    for number, group in enumerate(groups):
        if not group.weights:
            weights[name := f"filler_{number}"] = nn.Parameter(torch.zeros(2, 2, device=device))
            module.register_parameter(name, weights[name])
            filled[number] = replace(group, weights=[name])
    return filled, weights


class _DeepSpeedEngine:
    def __init__(self, job: TrainJob, cluster: Cluster, zero: int, learner: Learner, module: nn.Module) -> None:
        self.learner, self._zero, self._data_ranks, self._loss_groups = (
            learner,
            zero,
            cluster.data_ranks,
            job.loss_groups,
        )
        kind, trained = OPTIMIZERS[job.stage.optimizer], learner.trained
        frozen = frozen_parameters(job.shape, job.stage.freeze)
        groups = kind.groups({name: size for name, size in parameter_sizes(job.shape).items() if name not in frozen})
        self._groups = [replace(group, weights=[name for name in group.weights if name in trained]) for group in groups]
        self._optimizer = kind.build(*_with_fillers(self._groups, trained, module, learner.device), job.stage)
        bucket = bucket_elements(max(sum(internals.whole_size(weight).numel() for weight in trained.values()), 2))
        config = {
            "train_micro_batch_size_per_gpu": 1,  # required, though batches here are counted in tokens
            "gradient_clipping": job.stage.clip_norm,  # omitted, it would be 1.0
            "communication_data_type": cluster.communication,
            "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice in each micro-batch
            "zero_optimization": {"stage": zero, "overlap_comm": True, "reduce_bucket_size": bucket},
            "zero_allow_untested_optimizer": True,
        }
        self._engine = deepspeed.initialize(model=module, optimizer=self._optimizer, config=config)[0]
        internals.gather_in_bf16(self._engine.optimizer, zero, learner.model.used_in_bf16())

        # An optimizer makes its state in the first step, and until then DeepSpeed can neither get nor set it.
        for group, partition in zip(self._groups, internals.partitions(self._engine.optimizer, zero), strict=True):
            self._optimizer.state[partition] = kind.fresh_state(group, partition, job.optimization.updates)
        internals.adopt_state(self._engine.optimizer, zero)
        kind.note_layout(self._optimizer, Layout(list(map(self._places, self._groups)), self._sum_over_data_ranks))
        if job.resume:
            saved = job.resume.optimizer_state
            for name, own in self._own_state(with_replicas=True):
                own.values.copy_(saved.entries(name, own.start, own.start + len(own.values)))

    def _sum_over_data_ranks(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor, group=self._engine.data_parallel_group)

    def _places(self, group: Group) -> list[Place]:
        """A weight's entries lie in the flat tensor where its state lies in the flat state."""
        parameters = [self.learner.trained[name] for name in group.weights]
        slices = [internals.own_slice(parameter, group.state[0]) for parameter in parameters]
        if not parameters:
            return []
        holders = torch.tensor([own is not None for own in slices], dtype=torch.float32, device=self.learner.device)
        self._sum_over_data_ranks(holders)
        places = []
        for name, parameter, own, ranks in zip(group.weights, parameters, slices, holders.tolist(), strict=True):
            offset, start, count = (int(own.values.storage_offset()), own.start, len(own.values)) if own else (0, 0, 0)
            entries = slice(offset, offset + count), slice(start, start + count)
            places.append(Place(name, internals.whole_size(parameter), 0, *entries, is_cut=ranks > 1))
        return places

    def _own_state(self, with_replicas: bool) -> Iterator[tuple[str, Slice]]:
        for group in self._groups:
            for name in group.weights:
                parameter = self.learner.trained[name]
                for key in group.state if with_replicas or not internals.is_replica(parameter) else ():
                    if own := internals.own_slice(parameter, key):
                        yield f"{name}/{key}", own

    def own_share(self) -> tuple[Share, Share]:
        weights = {name: p for name, p in self.learner.model.weights().items() if not internals.is_replica(p)}
        whole = {name: p for name, p in weights.items() if self._zero < 3 and not p.requires_grad}
        share = even_share(whole, distributed.get_rank() % self._data_ranks, self._data_ranks)
        share |= {name: own for name, p in weights.items() if name not in whole and (own := internals.own_slice(p))}
        return share, Share(self._own_state(with_replicas=False))

    def _begin_step(self, lr: float) -> Tensor:
        self._engine.train()
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        return self._no_losses(self._loss_groups)

    def _no_losses(self, groups: int) -> Tensor:
        return torch.zeros(groups, dtype=torch.float64, device=self.learner.device)

    def _end_step(self, loss_sums: Tensor) -> StepResult:
        self.learner.model.refresh_cast_copies()
        grad_norm = float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf
        return StepResult(loss_sums.cpu().numpy(), grad_norm)


def _partitioned_learner(job: TrainJob, device: torch.device, tuning: Tuning) -> Learner:
    with deepspeed.zero.Init(dtype=torch.float32, mem_efficient_linear=False):  # partitions each layer as it is made
        model = Model(job.shape)
    weights = job.weights
    for name, parameter in model.weights().items():
        if own := internals.own_slice(parameter):
            own.values.copy_(weights.entries(name, own.start, own.start + len(own.values)))
    return Learner(model, job.stage, device, tuning)


class ZeroEngine(_DeepSpeedEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device, tuning: Tuning) -> None:
        learner = (_partitioned_learner if cluster.zero == 3 else loaded_learner)(job, device, tuning)
        super().__init__(job, cluster, cluster.zero, learner, learner)
        self._embedding = None if cluster.zero == 3 else learner.set_lookups_aside()
        self._communication = cluster.communication

    def train(self, batches: Sequence[MicroBatch], lr: float) -> StepResult:
        loss_sums = self._begin_step(lr)
        lookups = None if self._embedding is None else LookupGradient(self.learner, batches)
        for number, batch in enumerate(batches, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(batches))
            self._engine.backward(self._engine(self.learner.training_pass(batch), loss_sums))
            if lookups:
                lookups.collect()
            if lookups and number == len(batches):
                lookups.average(self._communication)
                if own := internals.own_gradient(self._embedding):
                    lookups.add_to(own.values, own.start)
            self._engine.step()
        return self._end_step(loss_sums)

    def evaluate(self, batches: Sequence[MicroBatch], groups: int) -> np.ndarray:
        self._engine.eval()
        loss_sums = self._no_losses(groups)
        with self.learner.not_learning():
            for batch in batches:
                self._engine(self.learner.validation_pass(batch), loss_sums)
        return loss_sums.cpu().numpy()


class _Part(nn.Module):
    """This rank's layers. DeepSpeed's schedule hands over activations alone, so it is given its batches beforehand."""

    def __init__(self, learner: Learner, is_first: bool) -> None:
        super().__init__()
        self.learner, self._is_first = learner, is_first

    def take(self, batches: Sequence[MicroBatch], as_pass: Callable[[MicroBatch], Pass], loss_sums: Tensor) -> None:
        self._passes, self._loss_sums = map(as_pass, batches), loss_sums

    def forward(self, activations: Tensor) -> Tensor:
        return self.learner(next(self._passes), self._loss_sums, None if self._is_first else activations)


class PipelineEngine(_DeepSpeedEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device, tuning: Tuning) -> None:
        topology = PipeDataParallelTopology(num_pp=cluster.pipeline_stages, num_dp=cluster.data_ranks)
        parts = cut_into_parts(layers_of(job.shape), cluster.pipeline_stages)
        own = distributed.get_rank() // cluster.data_ranks
        frozen = frozen_parameters(job.shape, job.stage.freeze)
        learner = loaded_learner(job, device, tuning, parts[own])
        is_shared = f"{EMBEDDING}.weight" not in frozen  # a frozen one has no gradient to share
        self._part = _Part(learner, is_first=own == 0)

        # DeepSpeed sees two layers a part, and builds only this rank's: one that ties the embedding, and all the rest.
        specs: list[Any] = []
        for layers in parts:
            tie = TiedLayerSpec(EMBEDDING, _class_giving(learner.model, EMBEDDING), forward_fn=_unchanged)
            has_embedding = any(layer.name == EMBEDDING for layer in layers)
            specs += [tie if has_embedding and is_shared else nn.Identity(), self._part]
        with torch.no_grad():  # or broadcasting the embedding clears its hook, which removes fp16's loss scale
            module = PipelineModule(specs, topology=topology, partition_method="uniform", dynamic_shape=True)
        # Under ZeRO-0 a pipeline would clip by the first part's norm alone. ZeRO-1 computes the same update.
        super().__init__(job, cluster, 1, learner, module)
        self._no_data = repeat((torch.zeros(1), torch.zeros(1)))

    def train(self, batches: Sequence[MicroBatch], lr: float) -> StepResult:
        self._part.take(batches, self.learner.training_pass, loss_sums := self._begin_step(lr))
        internals.set_micro_batches(self._engine, len(batches))
        self._engine.train_batch(self._no_data)
        return self._end_step(loss_sums)

    def evaluate(self, batches: Sequence[MicroBatch], groups: int) -> np.ndarray:
        self._part.take(batches, self.learner.validation_pass, loss_sums := self._no_losses(groups))
        with self.learner.not_learning():
            self._engine.eval_batch(self._no_data, num_micro_batches=len(batches), reduce_output=None, bcast_loss=False)
        return loss_sums.cpu().numpy()


def _unchanged(_: nn.Module, activations: Tensor) -> Tensor:
    return activations


def _class_giving(model: Model, name: str) -> type[nn.Module]:
    """A tied layer must be given as a class. Calling this one returns a module that already exists."""
    return type(name, (nn.Module,), {"__new__": lambda _: model.get_submodule(name)})
