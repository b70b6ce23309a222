"""The memory that a layout needs, the micro-batches and producers that follow, and a guess at the time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from polymt.core.config.schema import Cluster
from polymt.core.config.stages import TrainStage
from polymt.core.devices import gpu_memory, peak_flops, pick_dtype
from polymt.core.errors import PolymtError
from polymt.core.registry import OPTIMIZERS
from polymt.data.batch import BatchPartitioner
from polymt.models.config import ModelConfig
from polymt.models.head import chunk_rows
from polymt.models.kernels.matmul import linear
from polymt.models.pipeline import Layer, cut_into_stages, flops_per_token, layers_of
from polymt.models.weights import frozen_parameters, parameter_sizes

_BUCKETS, _SMALLEST_BUCKET, _LARGEST_BUCKET = 8, 1 << 18, 50_000_000
_LIVE_PARAMETERS = 10**9  # ZeRO-3 keeps up to this many gathered, for their next use
_SIZE_PER_TARGET_TOKEN = 1.15  # a micro-batch counts each example's longer side, with its tags
_PRODUCER_TOKENS_PER_SECOND = 1e6
_WORKER_FLOPS = {"cuda": 4e14, "cpu": 1e12}  # generous: 40% of an H100 in bf16, and a whole socket

MICRO_BATCH_ON_CPUS = 4096
_MICRO_BATCHES_ON_GPUS = [size << doubling for doubling in range(7, -1, -1) for size in (512, 384)]  # from 65,536 down
_USABLE_SHARE, _TAKEN_BY_CUDA = 0.8, 2 << 30  # the rest is for fragmentation, and for the estimate's error
_MOST_FLOPS_IN_A_GRAPH = 2e13  # about 50 ms of an H100, beside which Python's time is small

H100_FLOPS = 989e12
_USED_ON_CPUS, USED_ON_GPUS = 0.6, 0.25  # of the rate of large matmuls. The GPU's share is an aim, not measured
_SHORTEST_STEP = 0.01


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest worker."""

    state: float  # weights, their copies in half precision, gradients and the optimizer's state
    activations: float
    workspace: float  # the loss's chunk, and the buffers of communication

    @property
    def total(self) -> float:
        return self.state + self.activations + self.workspace


def bucket_elements(parameters: int) -> int:
    """Gradients are sent in buckets, each as soon as the backward pass has filled it. The size must be even."""
    return (min(max(parameters // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET, parameters) + 1) // 2 * 2


def producers_needed(config: ModelConfig, workers: int, device: str) -> int:
    tokens_per_second = workers * _WORKER_FLOPS[device] / flops_per_token(config)
    return min(math.ceil(tokens_per_second / _PRODUCER_TOKENS_PER_SECOND), workers)


def _partitioner_of(settings: TrainStage, cluster: Cluster, micro_batch_tokens: int) -> BatchPartitioner:
    """A pipeline stands idle unless it has more micro-batches than stages."""
    at_least = 2 * cluster.pipeline_stages if cluster.pipeline_stages > 1 else 1
    return BatchPartitioner(cluster.data_ranks, max(micro_batch_tokens // settings.passes, 1), at_least)


def _micro_batches(settings: TrainStage, partitioner: BatchPartitioner) -> tuple[int, float]:
    """How many a rank has in a step, and the rows of each."""
    per_rank = _SIZE_PER_TARGET_TOKEN * settings.batch_tokens / partitioner.ranks
    count = max(partitioner.min_micro_batches, math.ceil(per_rank / partitioner.micro_batch_tokens))
    return count, per_rank / count * settings.passes


def partitioner_for(
    config: ModelConfig, settings: TrainStage, cluster: Cluster, gpu_bytes: int | None, halvings: int = 0
) -> BatchPartitioner:
    """Under `micro_batch_tokens: auto`, a GPU gets the most that fits; each of `halvings` then halves a micro-batch."""
    if settings.micro_batch_tokens != "auto":
        return _partitioner_of(settings, cluster, settings.micro_batch_tokens)
    partitioner = _partitioner_of(settings, cluster, MICRO_BATCH_ON_CPUS)
    if gpu_bytes:
        for size in _MICRO_BATCHES_ON_GPUS:
            partitioner = _partitioner_of(settings, cluster, size)
            if memory_per_worker(config, settings, cluster, partitioner, "cuda").total <= _usable(gpu_bytes or 0):
                break
    return (
        _partitioner_of(settings, cluster, int(_micro_batches(settings, partitioner)[1]) >> halvings)
        if halvings
        else partitioner
    )


def _usable(gpu_bytes: int) -> float:
    return _USABLE_SHARE * gpu_bytes - _TAKEN_BY_CUDA


def suits_graphs(
    config: ModelConfig, settings: TrainStage, partitioner: BatchPartitioner, device: torch.device
) -> bool:
    """For one process. A graph keeps its own memory, and cannot follow samples, shared prompts or fp16's scale."""
    if settings.reads_own_output or config.is_prompted or pick_dtype(settings.precision, device) == torch.float16:
        return False
    gpu_bytes, needed = gpu_memory(device), memory_per_worker(config, settings, Cluster(), partitioner, device.type)
    fits = not gpu_bytes or 2 * needed.total <= _usable(gpu_bytes)
    return fits and _micro_batches(settings, partitioner)[1] * flops_per_token(config) <= _MOST_FLOPS_IN_A_GRAPH


def _state_bytes(
    config: ModelConfig, layers: Sequence[Layer], settings: TrainStage, zero: int, ranks: int, half: bool
) -> float:
    sizes = parameter_sizes(config, settings.lora, layers)
    frozen = frozen_parameters(config, settings.freeze, settings.lora)
    trained = {name: size for name, size in sizes.items() if name not in frozen}
    groups = OPTIMIZERS[settings.optimizer]().groups(trained)
    kept = 4 * sum(len(group.state) * trained[name].numel() for group in groups for name in group.weights)
    every, whole = (4 * sum(size.numel() for size in some.values()) for some in (sizes, trained))
    if zero == 3:
        return (every + 2 * whole + kept) / ranks
    # Under ZeRO, a rank has its share of the optimizer's state, of a master copy, and of the reduced gradient.
    of_rank = (2 * whole + kept) / ranks if zero else kept
    in_float32 = whole if settings.lora and half and settings.precision != "fp16" else every
    return in_float32 + (every / 2 if half else 0) + (whole if zero < 2 else 0) + of_rank


def _memory_of_stage(
    config: ModelConfig,
    layers: Sequence[Layer],
    in_flight: int,
    settings: TrainStage,
    cluster: Cluster,
    partitioner: BatchPartitioner,
    device: str,
) -> Memory:
    half = settings.precision in ("bf16", "fp16") or (settings.precision == "auto" and device == "cuda")
    zero = max(cluster.zero, cluster.pipeline_stages > 1) if cluster.workers > 1 else 0
    parameters = sum(size.numel() for size in parameter_sizes(config, settings.lora, layers).values())

    count, rows = _micro_batches(settings, partitioner)
    rows *= 2 if config.is_prompted and "translate" in settings.tasks else 1  # both sides go through the decoder
    kept = [4 * layer.cost.kept_floats + (2 if half else 4) * layer.cost.kept_numbers for layer in layers]
    if settings.activation_checkpointing:
        activations = rows * (min(in_flight, count) * len(layers) * 4 * config.width + max(kept))
    else:
        activations = min(in_flight, count) * rows * sum(kept) + (2 * parameters if half and zero == 3 else 0)

    compiled = (
        zero < 3 and config.suits_compiling and (device == "cuda" if settings.compile == "auto" else settings.compile)
    )
    on_gpu, logits = device == "cuda", 0.0
    if layers[-1].path == "head":
        logits = min(rows, chunk_rows(int(rows), config.vocab_size, device)) * (2 if on_gpu and half else 4 + 2 * half)
        if settings.consistency:  # it has the logits and the gradients of both predictions
            logits = max(logits, min(rows, chunk_rows(0, config.vocab_size, device)) * (8 if compiled else 24))
        logits *= config.vocab_size
    table = 4 * config.vocab_size * config.width if any(layer.uses_embedding for layer in layers) else 0
    buffers = 4 * 3 * bucket_elements(parameters) if cluster.workers > 1 else 0
    buffers += 4 * min(_LIVE_PARAMETERS, parameters) if zero == 3 else 0
    state = _state_bytes(config, layers, settings, zero, partitioner.ranks, half)
    return Memory(state, activations, logits + table * (3 if zero == 3 else 2) + buffers)


def memory_per_worker(
    config: ModelConfig, settings: TrainStage, cluster: Cluster, partitioner: BatchPartitioner, device: str
) -> Memory:
    """It leaves out what Python, torch and CUDA take for themselves."""
    stages = cut_into_stages(layers_of(config), cluster.pipeline_stages)
    by_stage = [
        _memory_of_stage(config, layers, len(stages) - n, settings, cluster, partitioner, device)
        for n, layers in enumerate(stages)
    ]
    return max(by_stage, key=lambda memory: memory.total)


def require_memory(config: ModelConfig, settings: TrainStage, cluster: Cluster) -> None:
    """For CPU workers on this machine, where the kernel would end a process that is too large without a word."""
    needed = memory_per_worker(config, settings, cluster, partitioner_for(config, settings, cluster, None), "cpu").state
    if needed > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise PolymtError(
            f"the model's weights, gradients and optimizer need {needed / 2**30:,.0f} GiB, and this machine has "
            f"{total / 2**30:,.0f}. Choose a smaller model; `polymt check` shows what each layout needs."
        )


def flops_here(device: torch.device) -> float:
    """Of one GPU, or of all of this process's threads."""
    if peak := peak_flops(device):
        return peak
    size, dtype = (4096, torch.float16) if device.type == "cuda" else (768, torch.float32)
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(6):
        began = time.perf_counter()
        float(linear(matrix, matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def training_seconds(config: ModelConfig, stage: TrainStage, flops: float, on_gpus: bool) -> float:
    """`flops` is the rate of all the workers together."""
    step = stage.batch_tokens * stage.passes * flops_per_token(config) / flops
    return stage.total_steps * max(step / (USED_ON_GPUS if on_gpus else _USED_ON_CPUS), _SHORTEST_STEP)
