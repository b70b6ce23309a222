"""The model's last layer: the vectors from which labels are predicted, their logits, and the loss.

The losses hold the logits of one chunk of tokens at a time, and compute the gradient while those exist. The backward
pass only scales it, in float32.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from polymt.core.devices import upload
from polymt.core.registry import AUXILIARY_HEADS
from polymt.models.base import LayerCost
from polymt.models.batch import ROW_MULTIPLE, Labels, PackedBatch
from polymt.models.config import ModelConfig
from polymt.models.kernels import cpu
from polymt.models.kernels.cpu import as_operator
from polymt.models.kernels.matmul import add_weight_gradient, linear, packed_matmul, times_transposed
from polymt.models.kernels.options import REFERENCE, KernelOptions, compile_whole
from polymt.models.layers.norms import LayerNorm
from polymt.models.layers.parts import Embedding, Linear, normal, padded_table, sinusoids

_LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 28}
_MIN_CHUNK_ROWS = 256
_MOST_CHUNKS_ON_GPU = 4  # each chunk makes a pass over the table's whole gradient
_MOST_LOGITS = (1 << 31) - 1  # so that libraries can count them in 32 bits

_PLACES_IN_A_SPAN = 64  # later tokens share the last
_MORE_COLUMNS = 8  # for a bias; fewer would take half-precision matmuls off their fast kernels


def _empty_losses(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def _cross_entropy_in_place(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float) -> Tensor:
    """Columns beyond the vocabulary must be 0, and stay so."""
    losses, stride = _empty_losses(logits), logits.stride(0)
    arguments = len(logits), vocab_size, stride, labels, float(on_label), losses
    if not logits.is_cpu:
        from polymt.models.kernels import triton_loss

        triton_loss.cross_entropy(logits, vocab_size, labels, on_label, losses)
    elif logits.dtype == torch.bfloat16 and stride % ROW_MULTIPLE == 0:
        cpu.call("cross_entropy_bf16", logits, losses.new_empty(torch.get_num_threads(), stride), *arguments)
    else:
        cpu.call("cross_entropy", wide := logits.float(), *arguments)
        logits.copy_(wide)
    return losses


cross_entropy_in_place = as_operator(_cross_entropy_in_place, _empty_losses, writes=["logits"])


class OutputTable(NamedTuple):
    weight: Tensor  # float32 [vocabulary, width], which gets the gradient
    for_matmuls: Tensor  # the same in the precision of the matmuls, perhaps with more rows
    kernel_options: KernelOptions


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


def reference_cross_entropy_in_place(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float) -> Tensor:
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
        ctx: Any, hidden: Tensor, weight: Tensor, table: OutputTable, labels: Tensor, weights: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        in_place = cross_entropy_in_place if table.kernel_options.kernels else reference_cross_entropy_in_place
        rows_of_table, (to_hidden, to_table) = table.for_matmuls, ctx.needs_input_grad[:2]
        dtype, mean_row = rows_of_table.dtype, rows_of_table[: len(weight)].mean(0, dtype=torch.float32)
        weighted, losses = hidden * weights[:, None], torch.empty_like(weights)
        hidden_gradient, table_gradient = torch.empty_like(hidden), None
        if to_table:  # smoothing pulls equally on every row of the table, which needs no pass over the logits
            table_gradient = (weighted.sum(0) * (-smoothing / len(weight))).expand_as(weight).clone()
        for rows in _chunks(hidden, len(weight), table.kernel_options.kernels):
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
    hidden: Tensor, table: OutputTable, labels: Tensor, weights: Tensor, smoothing: float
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
        ctx: Any, first: Tensor, second: Tensor, weight: Tensor, table: OutputTable, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        of_chunk = _compiled(_divergence_of_chunk) if table.kernel_options.compiled else _divergence_of_chunk
        rows_of_table, losses = table.for_matmuls, torch.empty_like(weights)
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


def divergence(first: Tensor, second: Tensor, table: OutputTable, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Like `cross_entropy`, for KL(the first's prediction || the second's). Both get a gradient."""
    return _Divergence.apply(first, second, table.weight, table, weights)


def capped(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits.float() / cap)


def _capped_cross_entropy(
    hidden: Tensor, table: Tensor, labels: Tensor, weights: Tensor, smoothing: float, cap: float
) -> tuple[Tensor, Tensor]:
    """For Gemma 2. The backward pass makes each chunk's logits again."""

    def of_chunk(rows: slice) -> Tensor:
        logits = capped(functional.linear(hidden[rows].to(table.dtype), table), cap)
        return functional.cross_entropy(logits, labels[rows], reduction="none", label_smoothing=smoothing)

    chunks = [checkpoint(of_chunk, rows, use_reentrant=False) for rows in _chunks(hidden, len(table), is_fused=False)]
    losses = torch.cat(chunks) * weights
    return losses.sum(), losses.detach()


class Transform(nn.Module):
    """RoBERTa's head, up to the embedding."""

    def __init__(self, inputs: int, width: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.dense, self.norm = Linear(inputs, width), LayerNorm(width, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(functional.gelu(self.dense(x)).float())


class _SpanBoundary(nn.Module):
    """SpanBERT's head: a token is predicted from the two around its span."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(_PLACES_IN_A_SPAN, width))
        self.first, self.second = Transform(3 * width, width), Transform(width, width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, memory: Tensor, spans: Tensor) -> Tensor:
        before, after, places = spans.view(3, len(spans) // 3)
        place_vectors = functional.embedding(places.clamp(max=_PLACES_IN_A_SPAN - 1), self.table)
        parts = [memory.index_select(0, before), memory.index_select(0, after), place_vectors]
        return self.second(self.first(torch.cat(parts, dim=1)))


class Loss(NamedTuple):
    total: Tensor
    by_label: Tensor  # weighted, and without a gradient
    groups: Tensor  # the index under which each of those is summed


class Head(nn.Module):
    """It scores the vocabulary, with the embedding's own weight unless the config unties them."""

    def __init__(self, config: ModelConfig, embedding: Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight if config.tied else nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.bias = nn.Parameter(torch.empty(config.vocab_size)) if config.output_bias else None
        self.task_heads = nn.ModuleDict({name: _task_head(name, config) for name in config.task_heads})
        self.vocab_size, self.cost = config.vocab_size, LayerCost(config.width * config.vocab_size, config.width)
        self.precision, self.kernel_options = torch.float32, REFERENCE
        self.logit_cap = config.logit_cap
        self.weight_copy: Tensor | None = None  # what `cast_weight` gave; without it each use casts
        self.fast_predictor: Callable[[Tensor], Tensor] | None = None  # for search, on its own copy of the weight

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else normal(size, size[1] ** -0.5, seed)

    def forward(
        self, hidden: Tensor | None, memory: Tensor | None, auxiliary: Tensor | None, batch: PackedBatch
    ) -> Loss:
        """`hidden` is the decoder's output, and `memory` the encoder's. `auxiliary` is from a modality's encoder.

        A task head runs even on no rows, because the engines agree only if every parameter gets a gradient.
        """
        total, by_label = self._loss_on(self._predictions(hidden, memory, batch.labels), batch)
        groups = batch.labels.groups
        for name, head in self.task_heads.items():
            if name in AUXILIARY_HEADS:
                losses, their_groups = head(memory, auxiliary, batch, self._logits_in_float32)
                total, by_label = total + losses.sum(), torch.cat([by_label, losses.detach()])
                groups = torch.cat([groups, upload(their_groups, groups.device)])
        return Loss(total, by_label, groups)

    def _predictions(self, hidden: Tensor | None, memory: Tensor | None, labels: Labels[Tensor]) -> Tensor:
        """One vector for each label, and then one for each label that a copy of the target predicts again."""
        hidden = memory if hidden is None else hidden  # without a decoder, its labels are all padding
        assert hidden is not None
        parts = [hidden.index_select(0, labels.decoder_rows)]
        if memory is not None and "masked" in self.task_heads:
            parts.append(self.task_heads["masked"](memory.index_select(0, labels.masked_rows)))
        if "span" in self.task_heads:
            parts.append(self.task_heads["span"](memory, labels.spans))
        if len(labels.copy_rows):
            parts.append(hidden.index_select(0, labels.copy_rows))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _loss_on(self, predictions: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        ids, weights, copied = batch.labels.ids.long(), batch.labels.weights, batch.labels.copied
        if cap := self.logit_cap:
            weight = self.weight.to(self.precision)
            return _capped_cross_entropy(predictions, weight, ids, weights, batch.label_smoothing, cap)
        if self.bias is None:
            table = OutputTable(self.weight, self._for_matmuls(), self.kernel_options)
        else:  # the bias is one more column of the table, which meets a column of ones
            weight = torch.cat([self.weight, functional.pad(self.bias[:, None], (0, _MORE_COLUMNS - 1))], dim=1)
            table = OutputTable(weight, padded_table(weight, self.precision), self.kernel_options)
            predictions = functional.pad(predictions, (0, _MORE_COLUMNS), value=1.0)
        hidden, from_copies = predictions.split([len(ids), len(copied)])
        total, by_label = cross_entropy(hidden, table, ids, weights, batch.label_smoothing)
        if not len(copied):
            return total, by_label
        weights = weights.index_select(0, copied) * batch.consistency
        extra, extra_by_label = divergence(hidden.index_select(0, copied), from_copies, table, weights)
        return total + extra, by_label.index_add(0, copied, extra_by_label)

    def _logits_in_float32(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight, self.bias)

    def cast_weight(self) -> Tensor:
        return padded_table(self.weight, self.precision)

    def _for_matmuls(self) -> Tensor:
        return self.cast_weight() if self.weight_copy is None else self.weight_copy

    def pack_for_search(self) -> None:
        if matmul := packed_matmul(self._for_matmuls()):
            self.fast_predictor = partial(_logits, matmul, self.bias, self.vocab_size)

    def predictor(self, shortlist: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """For search: a function from vectors to logits, of the whole vocabulary or of those ids."""
        if self.fast_predictor and shortlist is None and self.kernel_options.kernels:
            return self.fast_predictor
        table = self._for_matmuls() if shortlist is None else self._for_matmuls()[shortlist]
        bias = self.bias if self.bias is None or shortlist is None else self.bias[shortlist]
        return partial(_logits, lambda hidden: linear(hidden.to(table.dtype), table), bias, self.vocab_size)


def _task_head(name: str, config: ModelConfig) -> nn.Module:
    if name == "masked":
        return Transform(config.width, config.width, config.norm_epsilon)
    return _SpanBoundary(config.width) if name == "span" else AUXILIARY_HEADS[name](config)


def _logits(matmul: Callable[[Tensor], Tensor], bias: Tensor | None, vocab_size: int, hidden: Tensor) -> Tensor:
    logits = matmul(hidden)[:, :vocab_size]
    return logits if bias is None else logits.add_(bias)
