"""The DeepSpeed engines: ZeRO 0 to 3, and the pipeline.

DeepSpeed is run in float32 throughout. The learner applies autocast and the loss scale itself, which gives every
engine the same arithmetic, with gradients summed in float32.
"""

import contextlib
import io
import math
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import deepspeed
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeDataParallelTopology
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
    safe_set_local_optimizer_state,
)
from torch import Tensor, distributed, nn

from polymt.cluster import deepspeed_internals as internals
from polymt.cluster.planning import BUCKET_ELEMENTS
from polymt.cluster.stages import cut_into_stages
from polymt.config.schema import Cluster
from polymt.model.transformer import EMBEDDING, Transformer, layers_of
from polymt.train.checkpoint import MOMENTS
from polymt.train.engine import ClippingAdamW, Engine, adamw_settings, restore_adam
from polymt.train.job import TrainJob
from polymt.train.learner import Learner


def deepspeed_engine(job: TrainJob, cluster: Cluster, device: torch.device) -> Engine:
    internals.adopt_process_group()
    with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed prints its set-up
        return (PipelineEngine if cluster.pipeline_stages > 1 else ZeroEngine)(job, cluster, device)


class _DeepSpeedEngine:
    def __init__(self, job: TrainJob, cluster: Cluster, zero: int, learner: Learner, module: nn.Module) -> None:
        self.learner, self._zero, self._data_ranks = learner, zero, cluster.data_ranks
        parameters = list(learner.trained.values())
        # Under ZeRO-0, DeepSpeed neither reports the gradient's norm nor skips a step that is not finite.
        self._adam: Any = (
            torch.optim.AdamW(parameters, **adamw_settings(job.stage)) if zero else ClippingAdamW(parameters, job.stage)
        )
        elements = sum(internals.whole_size(parameter).numel() for parameter in parameters)
        bucket = min(BUCKET_ELEMENTS, elements + elements % 2)  # it must be even
        config = {
            "train_micro_batch_size_per_gpu": 1,  # required, though batches here are counted in tokens
            "gradient_clipping": job.stage.clip_norm if zero else 0.0,  # omitted, it would be 1.0
            "zero_optimization": {"stage": zero, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
        }
        self._engine = deepspeed.initialize(model=module, optimizer=self._adam, config=config)[0]
        self._restore_adam(job)

    def _restore_adam(self, job: TrainJob) -> None:
        if not self._zero:
            restore_adam(self._adam, self.learner, job)
            return
        internals.create_adam_state(self._engine.optimizer, self._zero, job.optimization.updates)
        if not job.resume:
            return
        moments = job.resume.moments
        for name, parameter in self.learner.trained.items():
            for moment in MOMENTS:
                whole = moments(f"{name}/{moment}")
                if self._zero == 3:
                    safe_set_local_optimizer_state(parameter, internals.own_partition(parameter, whole), moment)
                else:
                    safe_set_full_optimizer_state(parameter, whole, moment)

    def _begin_step(self, lr: float) -> None:
        self._engine.train()
        for group in self._adam.param_groups:
            group["lr"] = lr

    def _grad_norm(self) -> float:
        if not self._zero:
            return self._adam.grad_norm
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def state(self) -> Iterator[tuple[str, Tensor, list[Tensor]]]:
        """Each tensor is gathered on all of a stage's ranks in turn, and kept by the one that holds least so far."""
        held = [0] * self._data_ranks
        for name, parameter in internals.not_replicas(self.learner.model.named_parameters()):
            if not parameter.requires_grad:
                with deepspeed.zero.GatheredParameters(parameter):
                    weight, moments = parameter.detach().clone(), []
            elif self._zero:
                weight = safe_get_full_fp32_param(parameter)
                moments = [safe_get_full_optimizer_state(parameter, moment) for moment in MOMENTS]
            else:
                weight, moments = parameter.detach(), [self._adam.state[parameter][moment] for moment in MOMENTS]
            keeper = held.index(min(held))
            held[keeper] += weight.numel()
            if keeper == distributed.get_rank() % self._data_ranks:
                yield name, weight, moments


class ZeroEngine(_DeepSpeedEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device) -> None:
        if cluster.zero == 3:
            with deepspeed.zero.Init(
                dtype=torch.float32, mem_efficient_linear=False
            ):  # partitions each layer as it is made
                model = Transformer(job.shape)
            weights = job.weights
            for name, parameter in model.named_parameters():
                internals.set_partitioned_weight(parameter, weights(name, internals.whole_size(parameter)))
        else:
            model = Transformer(job.shape).to(device)
            model.load(job.weights)
        learner = Learner(model, job, device)
        super().__init__(job, cluster, cluster.zero, learner, learner)

    def train(self, micro_batches: int, lr: float) -> float:
        self._begin_step(lr)
        for number in range(1, micro_batches + 1):
            self._engine.set_gradient_accumulation_boundary(number == micro_batches)
            self._engine.backward(self._engine())
            self._engine.step()
        return self._grad_norm()

    @torch.no_grad()
    def evaluate(self, micro_batches: int) -> None:
        self._engine.eval()
        for _ in range(micro_batches):
            self._engine()


class _Stage(nn.Module):
    def __init__(self, learner: Learner, first: bool) -> None:
        super().__init__()
        self.learner, self._first = learner, first

    def forward(self, activations: Tensor) -> Tensor:
        return self.learner(None if self._first else activations)


class PipelineEngine(_DeepSpeedEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device) -> None:
        topology = PipeDataParallelTopology(num_pp=cluster.pipeline_stages, num_dp=cluster.data_ranks)
        stages, own = (
            cut_into_stages(layers_of(job.shape), cluster.pipeline_stages),
            distributed.get_rank() // cluster.data_ranks,
        )
        model = Transformer(job.shape, stages[own]).to(device)
        model.load(job.weights)
        learner = Learner(model, job, device)

        # DeepSpeed sees two layers a stage, and builds only this rank's: one that ties the embedding, and all the rest.
        specs: list[Any] = []
        for layers in stages:
            tie = TiedLayerSpec(
                EMBEDDING, _class_giving(model, EMBEDDING), forward_fn=lambda _, activations: activations
            )
            specs += [
                tie if any(layer.module == EMBEDDING for layer in layers) else nn.Identity(),
                _Stage(learner, own == 0),
            ]
        with torch.no_grad():  # or broadcasting the embedding clears its hook, which removes fp16's loss scale
            module = PipelineModule(specs, topology=topology, partition_method="uniform", dynamic_shape=True)
        # Under ZeRO-0 a pipeline would clip by the first stage's norm alone. ZeRO-1 computes the same update.
        super().__init__(job, cluster, 1, learner, module)
        self._no_data = repeat((torch.zeros(1), torch.zeros(1)))  # each stage's learner already has its batches

    def train(self, micro_batches: int, lr: float) -> float:
        self._begin_step(lr)
        internals.set_micro_batches(self._engine, micro_batches)
        self._engine.train_batch(self._no_data)
        return self._grad_norm()

    def evaluate(self, micro_batches: int) -> None:
        self._engine.eval_batch(self._no_data, num_micro_batches=micro_batches, reduce_output=None, bcast_loss=False)


def _class_giving(model: Transformer, name: str) -> type[nn.Module]:
    """A tied layer must be given as a class. Calling this one returns a module that already exists."""
    return type(name, (nn.Module,), {"__new__": lambda _: model.get_submodule(name)})
