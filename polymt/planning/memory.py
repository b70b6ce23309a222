"""Memory for a layout, and the micro-batches and producers that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from polymt.config.schema import Cluster
from polymt.config.stages import TrainStage
from polymt.devices import gpu_memory, pick_dtype
from polymt.errors import PolymtError
from polymt.model.loss import chunk_rows
from polymt.model.network import flops_per_token, layers_of
from polymt.model.parts import EMBEDDING
from polymt.model.seams import Layer
from polymt.model.shape import Shape
from polymt.model.weights import frozen_parameters, parameter_sizes
from polymt.optimizers import OPTIMIZERS
from polymt.planning.parts import cut_into_parts
from polymt.stream.batch import Split

_BUCKETS, _SMALLEST_BUCKET, _LARGEST_BUCKET = 8, 1 << 18, 50_000_000
_LIVE_PARAMETERS = 10**9  # ZeRO-3 keeps up to this many gathered, for their next use
_SIZE_PER_TARGET_TOKEN = 1.15  # a micro-batch counts each example's longer side, with its tags
_PRODUCER_TOKENS_PER_SECOND = 1e6
_WORKER_FLOPS = {"cuda": 4e14, "cpu": 1e12}  # generous: 40% of an H100 in bf16, and a whole socket

MICRO_BATCH_ON_CPUS = 4096
_MICRO_BATCHES_ON_GPUS = [size << doubling for doubling in range(7, -1, -1) for size in (512, 384)]  # from 65,536 down
_USABLE_SHARE, _TAKEN_BY_CUDA = 0.8, 2 << 30  # the rest is for fragmentation, and for the estimate's error
_MOST_FLOPS_IN_A_GRAPH = 2e13  # about 50 ms of an H100, beside which Python's time is small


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


def producers_needed(shape: Shape, workers: int, device: str) -> int:
    tokens_per_second = workers * _WORKER_FLOPS[device] / flops_per_token(shape)
    return min(math.ceil(tokens_per_second / _PRODUCER_TOKENS_PER_SECOND), workers)


def _split_of(settings: TrainStage, cluster: Cluster, micro_batch_tokens: int) -> Split:
    """A pipeline stands idle unless it has more micro-batches than parts."""
    at_least = 2 * cluster.pipeline_stages if cluster.pipeline_stages > 1 else 1
    return Split(cluster.data_ranks, max(micro_batch_tokens // settings.passes, 1), at_least)


def _micro_batches(settings: TrainStage, split: Split) -> tuple[int, float]:
    """How many a rank has in a step, and the rows of each."""
    per_rank = _SIZE_PER_TARGET_TOKEN * settings.batch_tokens / split.ranks
    count = max(split.min_micro_batches, math.ceil(per_rank / split.micro_batch_tokens))
    return count, per_rank / count * settings.passes


def split_for(shape: Shape, settings: TrainStage, cluster: Cluster, gpu_bytes: int | None, halvings: int = 0) -> Split:
    """Under `micro_batch_tokens: auto`, a GPU gets the most that fits; each of `halvings` then halves a micro-batch."""
    if settings.micro_batch_tokens != "auto":
        return _split_of(settings, cluster, settings.micro_batch_tokens)
    split = _split_of(settings, cluster, MICRO_BATCH_ON_CPUS)
    for size in _MICRO_BATCHES_ON_GPUS if gpu_bytes else ():
        split = _split_of(settings, cluster, size)
        if memory_per_worker(shape, settings, cluster, split, "cuda").total <= _usable(gpu_bytes or 0):
            break
    return _split_of(settings, cluster, int(_micro_batches(settings, split)[1]) >> halvings) if halvings else split


def _usable(gpu_bytes: int) -> float:
    return _USABLE_SHARE * gpu_bytes - _TAKEN_BY_CUDA


def suits_graphs(shape: Shape, settings: TrainStage, split: Split, device: torch.device) -> bool:
    """For one process. A graph keeps its own memory, and cannot follow samples or fp16's changing loss scale."""
    if settings.reads_own_output or pick_dtype(settings.precision, device) == torch.float16:
        return False
    gpu_bytes, needed = gpu_memory(device), memory_per_worker(shape, settings, Cluster(), split, device.type)
    fits = not gpu_bytes or 2 * needed.total <= _usable(gpu_bytes)
    return fits and _micro_batches(settings, split)[1] * flops_per_token(shape) <= _MOST_FLOPS_IN_A_GRAPH


def _state_bytes(
    shape: Shape, layers: Sequence[Layer], settings: TrainStage, zero: int, ranks: int, half: bool
) -> float:
    sizes, frozen = parameter_sizes(shape, layers), frozen_parameters(shape, settings.freeze)
    trained = {name: size for name, size in sizes.items() if name not in frozen}
    groups = OPTIMIZERS[settings.optimizer].groups(trained)
    kept = 4 * sum(len(group.state) * trained[name].numel() for group in groups for name in group.weights)
    every, whole = (4 * sum(size.numel() for size in some.values()) for some in (sizes, trained))
    if zero == 3:
        return (every + 2 * whole + kept) / ranks
    # Under ZeRO, a rank has its share of the optimizer's state, of a master copy, and of the reduced gradient.
    own = (2 * whole + kept) / ranks if zero else kept
    return every + half * every / 2 + (zero < 2) * whole + own


def _memory_of_part(
    shape: Shape,
    layers: Sequence[Layer],
    in_flight: int,
    settings: TrainStage,
    cluster: Cluster,
    split: Split,
    device: str,
) -> Memory:
    half = settings.precision in ("bf16", "fp16") or (settings.precision == "auto" and device == "cuda")
    zero = max(cluster.zero, cluster.pipeline_stages > 1) if cluster.workers > 1 else 0
    parameters = sum(size.numel() for size in parameter_sizes(shape, layers).values())

    count, rows = _micro_batches(settings, split)
    kept = [4 * layer.kept_floats + (2 if half else 4) * layer.kept_numbers for layer in layers]
    if settings.activation_checkpointing:
        activations = rows * (min(in_flight, count) * len(layers) * 4 * shape.width + max(kept))
    else:
        activations = min(in_flight, count) * rows * sum(kept) + (half and zero == 3) * 2 * parameters

    compiled = (
        zero < 3 and shape.suits_compiling and (device == "cuda" if settings.compile == "auto" else settings.compile)
    )
    on_gpu, logits = device == "cuda", 0.0
    if layers[-1].is_output:
        logits = min(rows, chunk_rows(int(rows), shape.vocab_size, device)) * (2 if on_gpu and half else 4 + 2 * half)
        if settings.consistency:  # it has the logits and the gradients of both predictions
            logits = max(logits, min(rows, chunk_rows(0, shape.vocab_size, device)) * (8 if compiled else 24))
        logits *= shape.vocab_size
    table = 4 * shape.vocab_size * shape.width * any(layer.name == EMBEDDING or layer.is_output for layer in layers)
    buffers = 4 * bucket_elements(parameters) * (cluster.workers > 1) * 3
    buffers += 4 * min(_LIVE_PARAMETERS, parameters) * (zero == 3)
    state = _state_bytes(shape, layers, settings, zero, split.ranks, half)
    return Memory(state, activations, logits + table * (3 if zero == 3 else 2) + buffers)


def memory_per_worker(shape: Shape, settings: TrainStage, cluster: Cluster, split: Split, device: str) -> Memory:
    """It leaves out what Python, torch and CUDA take for themselves."""
    shape = shape.with_lora(settings.lora)
    parts = cut_into_parts(layers_of(shape), cluster.pipeline_stages)
    each = [
        _memory_of_part(shape, own, len(parts) - n, settings, cluster, split, device) for n, own in enumerate(parts)
    ]
    return max(each, key=lambda memory: memory.total)


def require_memory(shape: Shape, settings: TrainStage, cluster: Cluster) -> None:
    """For CPU workers on this machine, where the kernel would end a process that is too large without a word."""
    needed = memory_per_worker(shape, settings, cluster, split_for(shape, settings, cluster, None), "cpu").state
    if needed > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise PolymtError(
            f"the model's weights, gradients and optimizer need {needed / 2**30:,.0f} GiB, and this machine has "
            f"{total / 2**30:,.0f}. Choose a smaller model; `polymt check` shows what each layout needs."
        )
