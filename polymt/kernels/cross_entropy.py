"""The loss of each row of logits, and its gradient in their place. The plain twin is in `model/loss.py`."""

from typing import Any

import torch
from torch import Tensor

from polymt.kernels import cpu
from polymt.kernels.operators import as_operator
from polymt.stream.packing import ROW_MULTIPLE


def _empty_losses(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def _cross_entropy_in_place(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float) -> Tensor:
    """Columns beyond the vocabulary must be 0, and stay so."""
    losses, stride = _empty_losses(logits), logits.stride(0)
    arguments = len(logits), vocab_size, stride, labels, float(on_label), losses
    if not logits.is_cpu:
        from polymt.kernels import triton_loss

        triton_loss.cross_entropy(logits, vocab_size, labels, on_label, losses)
    elif logits.dtype == torch.bfloat16 and stride % ROW_MULTIPLE == 0:
        cpu.call("cross_entropy_bf16", logits, losses.new_empty(torch.get_num_threads(), stride), *arguments)
    else:
        cpu.call("cross_entropy", wide := logits.float(), *arguments)
        logits.copy_(wide)
    return losses


cross_entropy_in_place = as_operator(_cross_entropy_in_place, _empty_losses, writes=["logits"])
