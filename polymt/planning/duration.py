"""A rough guess at how long training takes."""

import time

import torch

from polymt.config.stages import TrainStage
from polymt.devices import peak_flops
from polymt.kernels.matmul import linear
from polymt.model.network import flops_per_token
from polymt.model.shape import Shape

H100_FLOPS = 989e12
_USED_ON_CPUS, USED_ON_GPUS = 0.6, 0.25  # of the rate of large products. The GPU's share is an aim, not measured
_SHORTEST_STEP = 0.01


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


def training_seconds(shape: Shape, stage: TrainStage, flops: float, on_gpus: bool) -> float:
    """`flops` is the rate of all the workers together."""
    step = stage.batch_tokens * stage.passes * flops_per_token(shape) / flops
    return stage.total_steps * max(step / (USED_ON_GPUS if on_gpus else _USED_ON_CPUS), _SHORTEST_STEP)
