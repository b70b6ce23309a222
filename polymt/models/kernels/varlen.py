"""torch's variable-length flash attention, for long sequences, and for GPUs on which polymt's own kernel does not run.

These are the operators under `torch.nn.attention.varlen`. That module's backward pass is not repeatable.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor


@contextmanager
def _repeatable() -> Iterator[None]:
    """Otherwise the queries' gradient is summed in any order, and a resumed run differs from an unbroken one."""
    options: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        options.fill_uninitialized_memory = filled


def forward(
    parts: Sequence[Tensor], bounds: Sequence[Tensor], longest: Sequence[int], causal: bool
) -> tuple[Tensor, Tensor]:
    """`parts` are the queries, keys and values. The bounds of the queries and of the keys must cover every row."""
    output, totals, *_ = torch.ops.aten._flash_attention_forward(*parts, *bounds, *longest, 0.0, causal, False)
    return output.contiguous(), totals.reshape(output.shape[:2])  # in flash attention's order, which is by head


def backward(
    parts: Sequence[Tensor],
    output: Tensor,
    totals: Tensor,
    to_output: Tensor,
    bounds: Sequence[Tensor],
    longest: Sequence[int],
    causal: bool,
) -> tuple[Tensor, ...]:
    by_head, no_dropout = totals.view(totals.shape[::-1]), totals.new_empty(2, dtype=torch.uint64)
    with _repeatable():
        return torch.ops.aten._flash_attention_backward(
            to_output, *parts, output, by_head, *bounds, *longest, 0.0, causal, no_dropout, no_dropout[:0]
        )
