"""Every use of DeepSpeed's private names, each with its reason. This is why its minor version is pinned.

tests/distributed/test_layouts.py fails without any one of them.
"""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_local_optimizer_state
from torch import Tensor, distributed, nn

from polymt.models.io.tensors import Slice


def adopt_process_group() -> None:
    # On CPUs, start-up would compile a shared-memory op: over a minute, and it fails without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*torch.distributed.* is deprecated", FutureWarning)  # about DeepSpeed's calls
    deepspeed.init_distributed(distributed.get_backend(), auto_mpi_discovery=False, verbose=False)


def partitions(zero_optimizer: Any, zero: int) -> list[Tensor]:
    """For each group, the flat tensor that this rank's optimizer really updates."""
    return zero_optimizer.fp32_partitioned_groups_flat if zero == 3 else zero_optimizer.single_partition_of_fp32_groups


def adopt_state(zero_optimizer: Any, zero: int) -> None:
    """ZeRO 1 and 2 find a parameter's part of the state through links, which they would make after the first step."""
    if zero < 3:
        zero_optimizer._relink_hp_params_optimizer_state()


def whole_size(parameter: nn.Parameter) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def local_slice(parameter: Any, state: str | None = None) -> Slice | None:
    """A view of this rank's part of a weight, or of the optimizer's `state` for it. Public getters gather the whole."""
    size = whole_size(parameter)
    if hasattr(parameter, "ds_tensor"):  # ZeRO-3 cuts each tensor, and pads the last parts
        values = safe_get_local_optimizer_state(parameter, state) if state else parameter.ds_tensor.data
        start = len(values) * distributed.get_rank()
        return Slice(values[: size.numel() - start], start, size) if start < size.numel() else None
    if parameter._hp_mapping is None:
        return None
    return Slice(
        parameter._hp_mapping.get_hp_fragment(state).data, parameter._hp_mapping.lp_fragment_address.start, size
    )


def local_gradient(parameter: Any) -> Slice | None:
    """Under ZeRO 1 or 2, a view of this rank's part of the averaged gradient. It exists just before the step."""
    if (mapping := parameter._hp_mapping) is None:
        return None
    values = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
    return Slice(values.view(-1), mapping.lp_fragment_address.start, parameter.shape)


def gather_in_bf16(zero_optimizer: Any, zero: int, weights: Sequence[Any]) -> None:
    """DeepSpeed's own bf16 mode would round every weight, and the gradients too."""
    if zero == 3:
        for weight in weights:
            weight.comm_dtype = torch.bfloat16
    elif weights:
        gathers = [HalfGather(group, weights) for group in zero_optimizer.bit16_groups]

        def gather(groups_flat: Sequence[Tensor], dp_process_group: Sequence[Any], **_: Any) -> None:
            for gather, flat, ranks in zip(gathers, groups_flat, dp_process_group, strict=True):
                if ranks.size() > 1:
                    gather(flat.data, ranks)

        deepspeed.runtime.zero.stage_1_and_2.all_gather_dp_groups = gather  # a process has only one engine


def set_micro_batches(pipeline: Any, count: int) -> None:
    """Steps are counted in tokens, so their number of micro-batches varies. The config can only fix it."""
    pipeline.micro_batches = count


def is_replica(parameter: nn.Parameter) -> bool:
    """A pipeline's later stages hold copies of the embedding, which a checkpoint needs only once."""
    return getattr(parameter, "ds_pipe_replicated", False)


class HalfGather:
    """For one flat tensor of weights, of which each rank has updated an equal part."""

    def __init__(self, weights: Sequence[nn.Parameter], used_in_bf16: Sequence[Tensor]) -> None:
        rounded = set(map(id, used_in_bf16))
        exact = [weight for weight in weights if id(weight) not in rounded]
        places = [torch.arange(weight.numel()) + int(weight.storage_offset()) for weight in exact]
        self._exact = torch.cat([torch.zeros(0, dtype=torch.int64), *places]).to(weights[0].device)

    def __call__(self, flat: Tensor, group: distributed.ProcessGroup) -> None:
        size, rank = len(flat) // group.size(), group.rank()
        exact = flat[self._exact].where(self._exact // size == rank, 0)
        if len(exact):
            distributed.all_reduce(exact, group=group)
        rounded = torch.empty_like(flat, dtype=torch.bfloat16)
        distributed.all_gather_into_tensor(rounded, flat[rank * size : (rank + 1) * size].bfloat16(), group)
        flat.copy_(rounded)
        flat[self._exact] = exact
