"""The DeepSpeed engines: ZeRO 1 to 3, and the pipeline.

DeepSpeed is run in float32 throughout. The model casts for its matmuls and `TrainModule` scales the loss, which gives
every engine the same arithmetic, with gradients summed in float32. Weights that are used in bf16 are gathered in it.
"""

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import deepspeed
import numpy as np
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeDataParallelTopology
from torch import Tensor, distributed, nn

from polymt.core.config.schema import Cluster
from polymt.core.registry import OPTIMIZERS
from polymt.models.batch import PackedBatch
from polymt.models.head import Loss
from polymt.models.io.tensors import Slice
from polymt.models.kernels.options import KernelOptions
from polymt.models.layers.parts import EMBEDDING
from polymt.models.model import Model, build_model
from polymt.models.pipeline import Layer, cut_into_stages, layers_of, run_stage
from polymt.training.engines import deepspeed_internals as internals
from polymt.training.engines.lookups import LookupGradient
from polymt.training.engines.plain import Engine, StateDictShard, StepResult, even_shard, loaded_module
from polymt.training.job import TrainJob
from polymt.training.module import TrainModule
from polymt.training.optim.base import ParameterGroup, ParameterLayout, ParameterSlice
from polymt.training.planning import bucket_elements


def deepspeed_engine(job: TrainJob, cluster: Cluster, device: torch.device, kernel_options: KernelOptions) -> Engine:
    internals.adopt_process_group()
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed prints its set-up
        return (PipelineEngine if cluster.pipeline_stages > 1 else ZeroEngine)(job, cluster, device, kernel_options)


def _with_fillers(
    groups: Sequence[ParameterGroup], weights: Mapping[str, nn.Parameter], module: nn.Module, device: torch.device
) -> tuple[list[ParameterGroup], dict[str, nn.Parameter]]:
    """A pipeline's stages sum each group's norm together, so a stage with none of its weights gets an unused one."""
    filled, weights = list(groups), dict(weights)
    for number, group in enumerate(groups):
        if not group.weights:
            weights[name := f"filler_{number}"] = nn.Parameter(torch.zeros(2, 2, device=device))
            module.register_parameter(name, weights[name])
            filled[number] = replace(group, weights=[name])
    return filled, weights


class _DeepSpeedEngine:
    def __init__(
        self, job: TrainJob, cluster: Cluster, zero: int, train_module: TrainModule, module: nn.Module
    ) -> None:
        self.train_module = train_module
        self._zero = zero
        self._data_ranks = cluster.data_ranks
        self._loss_groups = job.loss_groups
        kind, trained = OPTIMIZERS[job.stage.optimizer](), train_module.trained
        groups = kind.groups(job.trained_sizes)
        self._groups = [replace(group, weights=[name for name in group.weights if name in trained]) for group in groups]
        self._optimizer = kind.build(*_with_fillers(self._groups, trained, module, train_module.device), job.stage)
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
        internals.gather_in_bf16(self._engine.optimizer, zero, train_module.used_in_bf16())

        # An optimizer makes its state in the first step, and until then DeepSpeed can neither get nor set it.
        for group, partition in zip(self._groups, internals.partitions(self._engine.optimizer, zero), strict=True):
            self._optimizer.state[partition] = kind.fresh_state(group, partition, job.optimization.updates)
        internals.adopt_state(self._engine.optimizer, zero)
        kind.note_layout(
            self._optimizer, ParameterLayout(list(map(self._places, self._groups)), self._sum_over_data_ranks)
        )
        if job.resume:
            saved = job.resume.optimizer_state
            for name, local in self._local_state(with_replicas=True):
                local.values.copy_(saved.entries(name, local.start, local.start + len(local.values)))

    def _sum_over_data_ranks(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor, group=self._engine.data_parallel_group)

    def _places(self, group: ParameterGroup) -> list[ParameterSlice]:
        """A weight's entries lie in the flat tensor where its state lies in the flat state."""
        parameters = [self.train_module.trained[name] for name in group.weights]
        slices = [internals.local_slice(parameter, group.state[0]) for parameter in parameters]
        if not parameters:
            return []
        holders = torch.tensor(
            [local is not None for local in slices], dtype=torch.float32, device=self.train_module.device
        )
        self._sum_over_data_ranks(holders)
        places = []
        for name, parameter, local, ranks in zip(group.weights, parameters, slices, holders.tolist(), strict=True):
            offset, start, count = (
                (int(local.values.storage_offset()), local.start, len(local.values)) if local else (0, 0, 0)
            )
            entries = slice(offset, offset + count), slice(start, start + count)
            places.append(ParameterSlice(name, internals.whole_size(parameter), 0, *entries, is_cut=ranks > 1))
        return places

    def _local_state(self, with_replicas: bool) -> Iterator[tuple[str, Slice]]:
        for group in self._groups:
            for name in group.weights:
                parameter = self.train_module.trained[name]
                if with_replicas or not internals.is_replica(parameter):
                    for key in group.state:
                        if local := internals.local_slice(parameter, key):
                            yield f"{name}/{key}", local

    def local_shards(self) -> tuple[StateDictShard, StateDictShard]:
        weights = {name: p for name, p in self.train_module.model.weights().items() if not internals.is_replica(p)}
        whole = {name: p for name, p in weights.items() if self._zero < 3 and not p.requires_grad}
        shard = even_shard(whole, distributed.get_rank() % self._data_ranks, self._data_ranks)
        shard |= {
            name: local for name, p in weights.items() if name not in whole and (local := internals.local_slice(p))
        }
        return shard, StateDictShard(self._local_state(with_replicas=False))

    def _begin_step(self, lr: float) -> Tensor:
        self._engine.train()
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        return self._no_losses(self._loss_groups)

    def _no_losses(self, groups: int) -> Tensor:
        return torch.zeros(groups, dtype=torch.float64, device=self.train_module.device)

    def _end_step(self, loss_sums: Tensor) -> StepResult:
        self.train_module.refresh_cast_copies()
        grad_norm = float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf
        return StepResult(loss_sums.cpu().numpy(), grad_norm)


def _partitioned_module(job: TrainJob, device: torch.device, kernel_options: KernelOptions) -> TrainModule:
    with deepspeed.zero.Init(dtype=torch.float32, mem_efficient_linear=False):  # partitions each layer as it is made
        model = build_model(job.model_config, job.stage.lora)
    weights = job.weights
    for name, parameter in model.weights().items():
        if local := internals.local_slice(parameter):
            local.values.copy_(weights.entries(name, local.start, local.start + len(local.values)))
    return TrainModule(model, job, device, kernel_options)


class ZeroEngine(_DeepSpeedEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device, kernel_options: KernelOptions) -> None:
        train_module = (_partitioned_module if cluster.zero == 3 else loaded_module)(job, device, kernel_options)
        super().__init__(job, cluster, cluster.zero, train_module, train_module)
        self._embedding = None if cluster.zero == 3 else train_module.set_lookups_aside()
        self._communication = cluster.communication

    def train(self, batches: Sequence[PackedBatch], lr: float) -> StepResult:
        loss_sums = self._begin_step(lr)
        lookups = None if self._embedding is None else LookupGradient(self.train_module, batches)
        for number, batch in enumerate(batches, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(batches))
            self._engine.backward(self._engine(self.train_module.model.to_device(batch), loss_sums))
            if lookups:
                lookups.collect()
            if lookups and number == len(batches):
                lookups.average(self._communication)
                if local := internals.local_gradient(self._embedding):
                    lookups.add_to(local.values, local.start)
            self._engine.step()
        return self._end_step(loss_sums)

    def evaluate(self, batches: Sequence[PackedBatch], groups: int) -> np.ndarray:
        self._engine.eval()
        loss_sums = self._no_losses(groups)
        with self.train_module.not_learning():
            for batch in batches:
                self._engine(self.train_module.model.to_device(batch), loss_sums)
        return loss_sums.cpu().numpy()


class _Stage(nn.Module):
    """This rank's layers. DeepSpeed's schedule hands over activations alone, so it is given its batches beforehand."""

    def __init__(self, train_module: TrainModule, layers: Sequence[Layer], is_first: bool) -> None:
        super().__init__()
        self.train_module, self._layers, self._is_first = train_module, layers, is_first

    def take(self, batches: Sequence[PackedBatch], loss_sums: Tensor) -> None:
        self._batches, self._loss_sums = map(self.train_module.model.to_device, batches), loss_sums

    def forward(self, activations: Tensor) -> Tensor:
        batch = next(self._batches)
        result = run_stage(self.train_module.model, self._layers, batch, None if self._is_first else activations)
        return self.train_module.objective(result, batch, self._loss_sums) if isinstance(result, Loss) else result


class PipelineEngine(_DeepSpeedEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device, kernel_options: KernelOptions) -> None:
        topology = PipeDataParallelTopology(num_pp=cluster.pipeline_stages, num_dp=cluster.data_ranks)
        stages = cut_into_stages(layers_of(job.model_config), cluster.pipeline_stages)
        stage_number = distributed.get_rank() // cluster.data_ranks
        train_module = loaded_module(job, device, kernel_options, stages[stage_number])
        is_shared = f"{EMBEDDING}.weight" in job.trained_sizes  # a frozen one has no gradient to share
        self._stage = _Stage(train_module, stages[stage_number], is_first=stage_number == 0)

        # DeepSpeed sees two layers a stage, and builds only this rank's: one that ties the embedding, and all the rest.
        specs: list[Any] = []
        for layers in stages:
            tie = TiedLayerSpec(EMBEDDING, _class_giving(train_module.model, EMBEDDING), forward_fn=_unchanged)
            has_embedding = any(layer.uses_embedding for layer in layers)
            specs += [tie if has_embedding and is_shared else nn.Identity(), self._stage]
        with torch.no_grad():  # or broadcasting the embedding clears its hook, which removes fp16's loss scale
            module = PipelineModule(specs, topology=topology, partition_method="uniform", dynamic_shape=True)
        # Under ZeRO-0 a pipeline would clip by the first stage's norm alone. ZeRO-1 computes the same update.
        super().__init__(job, cluster, 1, train_module, module)
        self._no_data = repeat((torch.zeros(1), torch.zeros(1)))

    def train(self, batches: Sequence[PackedBatch], lr: float) -> StepResult:
        self._stage.take(batches, loss_sums := self._begin_step(lr))
        internals.set_micro_batches(self._engine, len(batches))
        self._engine.train_batch(self._no_data)
        return self._end_step(loss_sums)

    def evaluate(self, batches: Sequence[PackedBatch], groups: int) -> np.ndarray:
        self._stage.take(batches, loss_sums := self._no_losses(groups))
        with self.train_module.not_learning():
            self._engine.eval_batch(self._no_data, num_micro_batches=len(batches), reduce_output=None, bcast_loss=False)
        return loss_sums.cpu().numpy()


def _unchanged(_: nn.Module, activations: Tensor) -> Tensor:
    return activations


def _class_giving(model: Model, name: str) -> type[nn.Module]:
    """A tied layer must be given as a class. Calling this one returns a module that already exists."""
    return type(name, (nn.Module,), {"__new__": lambda _: model.get_submodule(name)})
