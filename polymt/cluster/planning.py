"""Memory and producers for a layout, calculated from the model's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from polymt.cluster.stages import cut_into_stages
from polymt.config.schema import Cluster, TrainStage
from polymt.model.loss import chunk_rows
from polymt.model.shape import Shape
from polymt.model.transformer import EMBEDDING, Layer, flops_per_token, frozen_parameters, layers_of, parameter_sizes
from polymt.stream.batch import Split

BUCKET_ELEMENTS = 50_000_000  # of the buffer in which DeepSpeed reduces gradients

_LIVE_PARAMETERS = 10**9  # ZeRO-3 keeps up to this many gathered, for their next use
_SIZE_PER_TARGET_TOKEN = 1.15  # a micro-batch counts each example's longer side, with its tags
_PRODUCER_TOKENS_PER_SECOND = 1e6
_WORKER_FLOPS = {"cuda": 4e14, "cpu": 1e12}  # generous: 40% of an H100 in bf16, and a whole socket


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest worker."""

    state: float  # weights, gradients and Adam's moments
    activations: float
    workspace: float  # the loss's chunk, and DeepSpeed's buffers

    @property
    def total(self) -> float:
        return self.state + self.activations + self.workspace


def split_for(settings: TrainStage, cluster: Cluster) -> Split:
    """A pipeline stands idle unless it has more micro-batches than stages."""
    at_least = 2 * cluster.pipeline_stages if cluster.pipeline_stages > 1 else 1
    return Split.of(settings, cluster.data_ranks, at_least)


def count_parameters(shape: Shape, layers: Sequence[Layer] | None = None) -> int:
    return sum(size.numel() for size in parameter_sizes(shape, layers).values())


def producers_needed(shape: Shape, workers: int, device: str) -> int:
    tokens_per_second = workers * _WORKER_FLOPS[device] / flops_per_token(shape)
    return min(math.ceil(tokens_per_second / _PRODUCER_TOKENS_PER_SECOND), workers)


def _kept_per_token(shape: Shape, layer: Layer, device: str, half: bool) -> float:
    """Bytes that a layer keeps for the backward pass."""
    number, mask = (2 if half else 4), (1 if device == "cuda" else 0)
    if not layer.is_block:
        return shape.width * (4 + mask) if layer.module != EMBEDDING else 0
    attentions = 2 if layer.module.startswith("decoder") and shape.encoder_layers else 1
    each_branch = shape.width * (4 + number + mask)  # its input, that input normed, and its dropout mask
    attention = 4.0 * shape.width * number  # query, key, value and output
    if device == "cpu":
        attention *= 1.5  # length groups add padding, and attention weights
    return (attentions + 1) * each_branch + attentions * attention + 2 * shape.feed_forward * number


def _stage_memory(
    shape: Shape, layers: Sequence[Layer], in_flight: int, settings: TrainStage, cluster: Cluster, device: str
) -> Memory:
    half = settings.precision in ("bf16", "fp16") or (settings.precision == "auto" and device == "cuda")
    split, parameters = split_for(settings, cluster), count_parameters(shape, layers)
    zero = max(cluster.zero, cluster.pipeline_stages > 1) if cluster.workers > 1 else 0
    frozen = frozen_parameters(shape, settings.freeze)
    fixed = sum(size.numel() for name, size in parameter_sizes(shape, layers).items() if name in frozen)
    whole, share = 4 * (parameters - fixed), 4 * (parameters - fixed) / split.ranks
    # Under ZeRO, a rank has its share of the moments, of a master copy, and of the reduced gradient.
    state = [4 * whole, 2 * whole + 4 * share, whole + 4 * share, 5 * share][zero]
    state += 4 * fixed / (split.ranks if zero == 3 else 1)

    per_rank = _SIZE_PER_TARGET_TOKEN * settings.batch_tokens / split.ranks
    micro_batches = max(split.min_micro_batches, math.ceil(per_rank / split.micro_batch_tokens))
    tokens = per_rank / micro_batches * settings.micro_batch_tokens / split.micro_batch_tokens
    kept = [_kept_per_token(shape, layer, device, half) for layer in layers]
    if settings.activation_checkpointing:
        activations = tokens * (min(in_flight, micro_batches) * len(layers) * 4 * shape.width + max(kept))
    else:
        activations = min(in_flight, micro_batches) * (tokens * sum(kept) + half * 2 * parameters)

    table = 4 * shape.vocab_size * shape.width * any(layer.module == EMBEDDING for layer in layers)
    logits = min(tokens, chunk_rows(shape.vocab_size, device)) * shape.vocab_size * (layers[-1].module == EMBEDDING)
    buffers = 4 * min(BUCKET_ELEMENTS, parameters) * (cluster.workers > 1) * (2 if zero > 1 else 1)
    buffers += 4 * min(_LIVE_PARAMETERS, parameters) * (zero == 3)
    return Memory(state, activations, logits * (8 if half else 4) + table * (3 if zero == 3 else 2) + buffers)


def memory_per_worker(shape: Shape, settings: TrainStage, cluster: Cluster, device: str) -> Memory:
    """It leaves out what Python, torch and CUDA take for themselves."""
    stages = cut_into_stages(layers_of(shape), cluster.pipeline_stages)
    each = [_stage_memory(shape, own, len(stages) - n, settings, cluster, device) for n, own in enumerate(stages)]
    return max(each, key=lambda memory: memory.total)
