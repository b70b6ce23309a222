"""Losses that hold the logits of one chunk of rows at a time.

The gradient is computed while a chunk's logits exist. The backward pass only scales it, in float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from polymt.devices import upload
from polymt.kernels import cpu
from polymt.kernels.matmul import add_weight_gradient, times_transposed
from polymt.kernels.tuning import Tuning, compile_whole
from polymt.ragged import Ragged
from polymt.stream.packing import ROW_MULTIPLE
from polymt.text.pieces import PAD

_LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 28}
_MIN_CHUNK_ROWS = 256
_MOST_CHUNKS_ON_GPU = 8  # each chunk makes a pass over the table's whole gradient


class Table(NamedTuple):
    weight: Tensor  # float32 [vocabulary, width], which gets the gradient
    for_products: Tensor  # the same in the precision of the products, perhaps with more rows
    tuning: Tuning


def chunk_rows(fused_rows: int, vocab_size: int, device_type: str) -> int:
    """Compiled arithmetic keeps no float32 copy of the logits, so its chunks may grow with the rows that it gets."""
    if device_type == "cpu":
        size = _LOGITS_PER_CHUNK["cpu"] // vocab_size
    else:
        size = max(_LOGITS_PER_CHUNK["cuda"] // vocab_size, fused_rows // _MOST_CHUNKS_ON_GPU + ROW_MULTIPLE)
    return max(_MIN_CHUNK_ROWS, size // ROW_MULTIPLE * ROW_MULTIPLE)


def _chunks(hidden: Tensor, vocab_size: int, is_fused: bool) -> list[slice]:
    size = chunk_rows(len(hidden) * is_fused, vocab_size, hidden.device.type)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = compile_whole(function, dynamic=True)

    def with_fixed_vocabulary(*arguments: Any) -> Any:
        """Only the rows vary. A width that is known lets the compiler load whole vectors."""
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.dim() == 2:
                torch._dynamo.mark_static(argument, 1)
        return compiled(*arguments)

    return with_fixed_vocabulary


def _log_probabilities(logits: Tensor, vocab_size: int) -> Tensor:
    """Columns beyond the vocabulary are padding, and get a probability of 0."""
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= vocab_size
    return (
        logits.float().masked_fill(is_padding, -1e30) if logits.shape[1] > vocab_size else logits.float()
    ).log_softmax(1)


def _entropy_of_chunk(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp less `on_label` times its label's logit, and the gradient of that."""
    log_probabilities, of_label = (
        _log_probabilities(logits, vocab_size),
        logits.gather(1, labels[:, None])[:, 0].float(),
    )
    losses = (1 - on_label) * of_label - log_probabilities.gather(1, labels[:, None])[:, 0]
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return losses, log_probabilities.exp_().sub_(is_label * on_label).to(logits.dtype)


def _entropy_of_chunk_in_c(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float) -> tuple[Tensor, Tensor]:
    losses, stride = torch.empty(len(logits), dtype=torch.float32), logits.stride(0)
    arguments = len(logits), vocab_size, stride, labels, float(on_label), losses
    if logits.dtype == torch.bfloat16 and stride % ROW_MULTIPLE == 0:
        cpu.call("cross_entropy_bf16", logits, losses.new_empty(torch.get_num_threads(), stride), *arguments)
        return losses, logits
    cpu.call("cross_entropy", gradient := logits.float(), *arguments)
    return losses, gradient.to(logits.dtype)  # the padding's logits were 0, and still are


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, table: Table, labels: Tensor, weights: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        of_chunk: Callable[..., tuple[Tensor, Tensor]] = _entropy_of_chunk
        if table.tuning.compiled:
            of_chunk = _compiled(_entropy_of_chunk)
        elif table.tuning.kernels and hidden.is_cpu:
            of_chunk = _entropy_of_chunk_in_c
        rows_of_table, mean_row = table.for_products, weight.mean(0)
        dtype, (to_hidden, to_table) = rows_of_table.dtype, ctx.needs_input_grad[:2]
        weighted, losses = hidden * weights[:, None], torch.empty_like(weights)
        hidden_gradient, table_gradient = torch.empty_like(hidden), None
        if to_table:  # smoothing pulls equally on every row of the table, which needs no pass over the logits
            table_gradient = (weighted.sum(0) * (-smoothing / len(weight))).expand_as(weight).clone()
        for rows in _chunks(hidden, len(weight), table.tuning.compiled):
            logits = times_transposed(hidden[rows].to(dtype), rows_of_table)
            losses[rows], logit_gradient = of_chunk(logits, len(weight), labels[rows].detach(), 1 - smoothing)
            if to_hidden:
                hidden_gradient[rows] = times_transposed(logit_gradient, rows_of_table.T)
            if table_gradient is not None:
                add_weight_gradient(table_gradient, logit_gradient, weighted[rows].to(dtype))
        losses = (losses - smoothing * (hidden * mean_row).sum(1)) * weights
        hidden_gradient = hidden_gradient.sub_(smoothing * mean_row).mul_(weights[:, None])
        ctx.save_for_backward(hidden_gradient if to_hidden else None, table_gradient)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 4


def cross_entropy(
    hidden: Tensor, table: Table, labels: Tensor, weights: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' losses, and each row's weighted loss without a gradient."""
    weight = table.weight if torch.is_grad_enabled() else table.weight.detach()
    return _CrossEntropy.apply(hidden, weight, table, labels, weights, smoothing)


def _divergence_of_chunk(first: Tensor, second: Tensor, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's divergence, and its gradients for both logits."""
    log_p, log_q = _log_probabilities(first, vocab_size), _log_probabilities(second, vocab_size)
    ratio = log_p - log_q
    p = log_p.exp_()
    losses = ratio.mul_(p).sum(1)
    return losses, ratio.addcmul_(p, losses[:, None], value=-1).to(first.dtype), log_q.exp_().sub_(p).to(first.dtype)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor, weight: Tensor, table: Table, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        of_chunk = _compiled(_divergence_of_chunk) if table.tuning.compiled else _divergence_of_chunk
        rows_of_table, losses = table.for_products, torch.empty_like(weights)
        *side_gradients, table_gradient = map(torch.zeros_like, (first, second, weight))
        for rows in _chunks(first, len(weight), table.tuning.compiled):
            sides = [side[rows].to(rows_of_table.dtype) for side in (first, second)]
            first_logits, second_logits = (times_transposed(side, rows_of_table) for side in sides)
            losses[rows], *to_logits = of_chunk(first_logits, second_logits, len(weight))
            for side, gradient, side_gradient in zip(sides, to_logits, side_gradients, strict=True):
                side_gradient[rows] = times_transposed(gradient, rows_of_table.T) * weights[rows, None]
                add_weight_gradient(table_gradient, gradient, (side * weights[rows, None]).to(side.dtype))
        ctx.save_for_backward(*side_gradients, table_gradient)
        losses *= weights
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None


def divergence(first: Tensor, second: Tensor, table: Table, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Like `cross_entropy`, for KL(the first's prediction || the second's). Both get a gradient."""
    return _Divergence.apply(first, second, table.weight, table, weights)


def connectionist(logits: Tensor, rows: np.ndarray, transcripts: Ragged) -> Tensor:
    """CTC's loss for each transcript, from so many `rows` of logits. It is 0 for one that they are too few for."""
    padded = pad_sequence(list(logits.log_softmax(1).split(rows.tolist())))
    labels, lengths = upload(transcripts.tokens, logits.device).long(), tuple(transcripts.lengths.tolist())
    return functional.ctc_loss(padded, labels, tuple(rows.tolist()), lengths, PAD, "none", zero_infinity=True)  # type: ignore[arg-type]
