"""Losses that hold the logits of one chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

from polymt.model.matmul import ROW_MULTIPLE, add_weight_gradient, times_transposed

_LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 28}
_MIN_CHUNK_ROWS = 256


def chunk_rows(vocab_size: int, device_type: str) -> int:
    return max(_MIN_CHUNK_ROWS, _LOGITS_PER_CHUNK[device_type] // vocab_size // ROW_MULTIPLE * ROW_MULTIPLE)


def _in_chunks(hidden: Tensor, embedding: Tensor) -> tuple[Tensor, list[slice]]:
    """The table in the precision of the products, and the chunks' rows."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    size = chunk_rows(len(embedding), device)
    return embedding.to(dtype), [slice(start, start + size) for start in range(0, len(hidden), size)]


class _ChunkedLoss(torch.autograd.Function):
    """The gradient is computed while a chunk's logits exist. The backward pass only scales it, in float32."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, embedding: Tensor, labels: Tensor, weights: Tensor, smoothing: float, training: bool
    ) -> tuple[Tensor, Tensor]:
        table, chunks = _in_chunks(hidden, embedding)
        dtype, mean_row = table.dtype, embedding.mean(0)
        weighted = hidden * weights[:, None]
        losses = torch.empty_like(weights, dtype=hidden.dtype)
        if training:
            hidden_gradient = torch.empty_like(hidden)
            # Smoothing pulls equally on every row of the table, which needs no pass over the logits.
            embedding_gradient = (weighted.sum(0) * (-smoothing / len(table))).expand_as(embedding).clone()
        for rows in chunks:
            logits, label = times_transposed(hidden[rows].to(dtype), table).to(hidden.dtype), labels[rows, None]
            losses[rows] = logits.amax(1) - (1 - smoothing) * logits.gather(1, label)[:, 0]
            probabilities = torch.softmax(logits, 1, out=logits)
            losses[rows] -= probabilities.amax(1).log()  # completes the log-sum-exp, without a second exp
            if training:
                probabilities.scatter_(1, label, probabilities.gather(1, label) - (1 - smoothing))
                logit_gradient = probabilities.to(dtype)
                hidden_gradient[rows] = times_transposed(logit_gradient, table.T)
                if ctx.needs_input_grad[1]:
                    add_weight_gradient(embedding_gradient, logit_gradient, weighted[rows].to(dtype))
        losses = (losses - smoothing * (hidden * mean_row).sum(1)) * weights
        if training:
            ctx.save_for_backward((hidden_gradient - smoothing * mean_row) * weights[:, None], embedding_gradient)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, embedding_gradient = ctx.saved_tensors
        return hidden_gradient * scale, embedding_gradient * scale, None, None, None, None


def cross_entropy(
    hidden: Tensor, embedding: Tensor, labels: Tensor, weights: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' losses, and each row's weighted loss without a gradient."""
    return _ChunkedLoss.apply(
        hidden.to(embedding.dtype), embedding, labels, weights, smoothing, torch.is_grad_enabled()
    )


class _ChunkedDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, embedding: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        table, chunks = _in_chunks(first, embedding)
        losses, gradients = torch.empty_like(weights), [*map(torch.zeros_like, (first, second, embedding))]
        for rows in chunks:
            sides = [side[rows].to(table.dtype) for side in (first, second)]
            log_p, log_q = (times_transposed(side, table).to(first.dtype).log_softmax(1) for side in sides)
            ratio = log_p - log_q
            p = log_p.exp_()
            losses[rows] = ratio.mul_(p).sum(1)
            to_logits = ratio.addcmul_(p, losses[rows, None], value=-1), log_q.exp_().sub_(p)
            for side, gradient, to_side in zip(sides, to_logits, gradients, strict=False):
                gradient = gradient.to(table.dtype)
                to_side[rows] = times_transposed(gradient, table.T) * weights[rows, None]
                add_weight_gradient(gradients[2], gradient, (side * weights[rows, None]).to(table.dtype))
        ctx.save_for_backward(*gradients)
        losses *= weights
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None


def divergence(first: Tensor, second: Tensor, embedding: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Like `cross_entropy`, for KL(the first's prediction || the second's). Both get a gradient."""
    return _ChunkedDivergence.apply(first.to(embedding.dtype), second.to(embedding.dtype), embedding, weights)
