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
from polymt.kernels.cross_entropy import cross_entropy_in_place
from polymt.kernels.matmul import add_weight_gradient, times_transposed
from polymt.kernels.tuning import Tuning, compile_whole
from polymt.ragged import Ragged
from polymt.stream.packing import ROW_MULTIPLE
from polymt.text.pieces import PAD

_LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 28}
_MIN_CHUNK_ROWS = 256
_MOST_CHUNKS_ON_GPU = 4  # each chunk makes a pass over the table's whole gradient
_MOST_LOGITS = (1 << 31) - 1  # so that libraries can count them in 32 bits


class Table(NamedTuple):
    weight: Tensor  # float32 [vocabulary, width], which gets the gradient
    for_products: Tensor  # the same in the precision of the products, perhaps with more rows
    tuning: Tuning


def chunk_rows(fused_rows: int, vocab_size: int, device_type: str) -> int:
    """The kernel keeps no copy of the logits, so its chunks may grow with the rows that it gets."""
    if device_type == "cpu":
        size = _LOGITS_PER_CHUNK["cpu"] // vocab_size
    else:
        grown = min(fused_rows // _MOST_CHUNKS_ON_GPU + ROW_MULTIPLE, _MOST_LOGITS // vocab_size)
        size = max(_LOGITS_PER_CHUNK["cuda"] // vocab_size, grown)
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


def plain_cross_entropy_in_place(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float) -> Tensor:
    """Each row's log-sum-exp less `on_label` times its label's logit. The logits become the gradient of that."""
    log_probabilities, places = _log_probabilities(logits, vocab_size), labels[:, None]
    losses = (1 - on_label) * logits.gather(1, places).float() - log_probabilities.gather(1, places)
    logits.copy_(log_probabilities.exp_().scatter_add_(1, places, torch.full_like(losses, -on_label)))
    return losses[:, 0]


def _scaled_gradients(ctx: Any, scale: Tensor) -> list[Tensor | None]:
    """In place, and given away, so that autograd need not copy the table's."""
    gradients, ctx.gradients = ctx.gradients, None
    return [None if gradient is None else gradient.mul_(scale) for gradient in gradients]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, table: Table, labels: Tensor, weights: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        in_place = cross_entropy_in_place if table.tuning.kernels else plain_cross_entropy_in_place
        rows_of_table, (to_hidden, to_table) = table.for_products, ctx.needs_input_grad[:2]
        dtype, mean_row = rows_of_table.dtype, rows_of_table[: len(weight)].mean(0, dtype=torch.float32)
        weighted, losses = hidden * weights[:, None], torch.empty_like(weights)
        hidden_gradient, table_gradient = torch.empty_like(hidden), None
        if to_table:  # smoothing pulls equally on every row of the table, which needs no pass over the logits
            table_gradient = (weighted.sum(0) * (-smoothing / len(weight))).expand_as(weight).clone()
        for rows in _chunks(hidden, len(weight), table.tuning.kernels):
            logits = times_transposed(hidden[rows].to(dtype), rows_of_table)
            losses[rows] = in_place(logits, len(weight), labels[rows], 1 - smoothing)
            if to_hidden:
                hidden_gradient[rows] = times_transposed(logits, rows_of_table.T)
            if table_gradient is not None:
                add_weight_gradient(table_gradient, logits, weighted[rows].to(dtype))
            del logits  # before the next are made
        losses = (losses - smoothing * (hidden @ mean_row)) * weights
        hidden_gradient = hidden_gradient.sub_(smoothing * mean_row).mul_(weights[:, None])
        ctx.gradients = hidden_gradient if to_hidden else None, table_gradient
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_scaled_gradients(ctx, scale), *[None] * 4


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
        for rows in _chunks(first, len(weight), is_fused=False):
            sides = [side[rows].to(rows_of_table.dtype) for side in (first, second)]
            first_logits, second_logits = (times_transposed(side, rows_of_table) for side in sides)
            losses[rows], *to_logits = of_chunk(first_logits, second_logits, len(weight))
            for side, gradient, side_gradient in zip(sides, to_logits, side_gradients, strict=True):
                side_gradient[rows] = times_transposed(gradient, rows_of_table.T) * weights[rows, None]
                add_weight_gradient(table_gradient, gradient, (side * weights[rows, None]).to(side.dtype))
        ctx.gradients = *side_gradients, table_gradient
        losses *= weights
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_scaled_gradients(ctx, scale), None, None


def divergence(first: Tensor, second: Tensor, table: Table, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Like `cross_entropy`, for KL(the first's prediction || the second's). Both get a gradient."""
    return _Divergence.apply(first, second, table.weight, table, weights)


def connectionist(logits: Tensor, rows: np.ndarray, transcripts: Ragged) -> Tensor:
    """CTC's loss for each transcript, from so many `rows` of logits. It is 0 for one that they are too few for."""
    padded = pad_sequence(list(logits.log_softmax(1).split(rows.tolist())))
    labels, lengths = upload(transcripts.tokens, logits.device).long(), tuple(transcripts.lengths.tolist())
    return functional.ctc_loss(padded, labels, tuple(rows.tolist()), lengths, PAD, "none", zero_infinity=True)  # type: ignore[arg-type]
