"""Every use of DeepSpeed's private names, each with its reason. This is why its minor version is pinned.

tests/cluster/test_layouts.py fails without any one of them.
"""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from polymt.train.engine import fresh_adam_state


def adopt_process_group() -> None:
    # On CPUs, start-up would compile a shared-memory op: over a minute, and it fails without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated", FutureWarning)  # about DeepSpeed's calls
    deepspeed.init_distributed(distributed.get_backend(), auto_mpi_discovery=False, verbose=False)


def create_adam_state(zero_optimizer: Any, stage: int, updates: int) -> None:
    """Adam makes its state in the first step, and until then DeepSpeed's getters and setters fail."""
    flat = zero_optimizer.fp32_partitioned_groups_flat if stage == 3 else zero_optimizer.single_partition_of_fp32_groups
    for partition in flat:
        zero_optimizer.optimizer.state[partition] = fresh_adam_state(partition, updates)
    if stage < 3:
        zero_optimizer._relink_hp_params_optimizer_state()


def own_partition(parameter: Any, whole: Tensor) -> Tensor:
    """ZeRO-3's setters for whole tensors crash unless the ranks divide the size, so this cuts and pads by hand."""
    size = parameter.ds_tensor.numel()
    part = whole.flatten()[size * distributed.get_rank() :][:size]
    return functional.pad(part, (0, size - len(part))).to(parameter.ds_tensor.device)


def whole_size(parameter: nn.Parameter) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def set_partitioned_weight(parameter: Any, whole: Tensor) -> None:
    parameter.ds_tensor.data.copy_(own_partition(parameter, whole))


def set_micro_batches(pipeline: Any, count: int) -> None:
    """Steps are counted in tokens, so their number of micro-batches varies. The config can only fix it."""
    pipeline.micro_batches = count


def not_replicas(parameters: Iterable[tuple[str, nn.Parameter]]) -> list[tuple[str, nn.Parameter]]:
    """A pipeline's later stages hold copies of the embedding, which a checkpoint needs only once."""
    return [(name, parameter) for name, parameter in parameters if not getattr(parameter, "ds_pipe_replicated", False)]
