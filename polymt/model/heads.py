"""The last two layers of every model: the vectors from which labels are predicted, and the loss on them."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.devices import upload
from polymt.kernels.int8 import Int8Linear
from polymt.kernels.matmul import linear
from polymt.kernels.tuning import PLAIN
from polymt.model.front_ends import w2v
from polymt.model.loss import Table, connectionist, cross_entropy, divergence
from polymt.model.parts import Embedding, Linear, Norm, normal, padded_table, sinusoids
from polymt.model.seams import Flow, Pass
from polymt.model.shape import Shape

_PLACES_IN_A_SPAN = 64  # later tokens share the last
_MORE_COLUMNS = 8  # for a bias; fewer would take half-precision products off their fast kernels


class _Transform(nn.Module):
    """RoBERTa's head, up to the embedding."""

    def __init__(self, inputs: int, width: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.dense, self.norm = Linear(inputs, width), Norm(width, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(functional.gelu(self.dense(x)).float())


class _SpanBoundary(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(_PLACES_IN_A_SPAN, width))
        self.first, self.second = _Transform(3 * width, width), _Transform(width, width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, memory: Tensor, spans: Tensor) -> Tensor:
        """`spans` has the rows before each label's span, then those after it, then the label's place in it."""
        before, after, places = spans.view(3, len(spans) // 3)
        place_vectors = functional.embedding(places.clamp(max=_PLACES_IN_A_SPAN - 1), self.table)
        parts = [memory.index_select(0, before), memory.index_select(0, after), place_vectors]
        return self.second(self.first(torch.cat(parts, dim=1)))


class Predictions(nn.Module):
    """One vector for each label, and then one for each label that a copy of the target predicts again.

    Those for CTC follow, one for each row of a transcribed recording.

    A head runs even on no rows, because the engines agree only if every parameter gets a gradient.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.masked = _Transform(shape.width, shape.width, shape.norm_epsilon) if shape.masked_head else None
        self.span = _SpanBoundary(shape.width) if shape.span_head else None
        self.ctc = _Transform(shape.width, shape.width) if shape.ctc_head else None
        self.codes = w2v.CodePrediction(shape.width) if shape.w2v_head else None

    def forward(self, flow: Flow, run: Pass) -> Flow:
        inputs, encoded = run.inputs, flow.hidden if flow.memory is None else flow.memory
        parts = [flow.hidden.index_select(0, inputs["decoder_rows"])]  # without a decoder, these are all padding
        if self.masked:
            parts.append(self.masked(encoded.index_select(0, inputs["masked_rows"])))
        if self.span:
            parts.append(self.span(encoded, inputs["spans"]))
        if len(inputs["copy_rows"]):
            parts.append(flow.hidden.index_select(0, inputs["copy_rows"]))
        speech, carried = inputs.media.speech, None
        if self.ctc:
            parts.append(self.ctc(encoded[upload(inputs.media.transcribed.tokens, inputs.device)]))
        if self.codes:
            carried = self.codes(encoded[upload(speech.rows[speech.is_hidden], inputs.device)], flow.carried)
        return Flow(torch.cat(parts) if len(parts) > 1 else parts[0], carried=carried)


class Loss(NamedTuple):
    total: Tensor
    by_label: Tensor  # weighted, and without a gradient


class Output(nn.Module):
    """It scores the vocabulary, with the embedding's own weight unless the shape unties them."""

    def __init__(self, embedding: Embedding | None, shape: Shape) -> None:
        super().__init__()
        self.weight = embedding.weight if embedding else nn.Parameter(torch.empty(shape.vocab_size, shape.width))
        self.bias = nn.Parameter(torch.empty(shape.vocab_size)) if shape.output_bias else None
        self._vocab_size = shape.vocab_size
        self.precision, self.tuning, self.int8 = torch.float32, PLAIN, False
        self.copy: Tensor | None = None  # what `cast_weight` gave; without it each use casts
        self.packed: Callable[[Tensor], Tensor] | None = None  # in search, a faster product with that copy
        self.fused: Callable[[Tensor], Tensor] | None = None  # or else this, which also adds the bias

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return torch.zeros(size) if name == "bias" else normal(size, size[1] ** -0.5, seed)

    def cast_weight(self) -> Tensor:
        return padded_table(self.weight, self.precision)

    def _for_products(self) -> Tensor:
        return self.cast_weight() if self.copy is None else self.copy

    def predictor(self, shortlist: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """A function from vectors to logits: of the whole vocabulary, or of those ids."""
        if self.int8 and shortlist is None:
            return self._whole_in_int8
        if self.fused and shortlist is None and self.tuning.kernels:
            return self.fused
        table = self._for_products() if shortlist is None else self._for_products()[shortlist]
        bias = self.bias if self.bias is None or shortlist is None else self.bias[shortlist]
        if self.int8:
            return Int8Linear(table, bias)
        packed = self.packed if shortlist is None and self.tuning.kernels else None
        return partial(_logits, packed or partial(_product, table), bias, self._vocab_size)

    @cached_property
    def _whole_in_int8(self) -> Int8Linear:
        return Int8Linear(self.weight, self.bias)

    def forward(self, flow: Flow, run: Pass) -> Loss:
        media = run.inputs.media
        if flow.carried is None and not len(media.transcripts):
            return self._of_labels(flow.hidden, run)
        predictions, for_ctc = flow.hidden.tensor_split([len(flow.hidden) - len(media.transcribed.tokens)])
        losses = [] if flow.carried is None else [flow.carried[:, w2v.LOSS]]
        if len(media.transcripts):
            logits = functional.linear(for_ctc, self.weight, self.bias)
            losses.append(connectionist(logits, media.transcribed.lengths, media.transcripts))
        weighted, (total, by_label) = (
            torch.cat(losses) * upload(media.weights, run.inputs.device),
            self._of_labels(predictions, run),
        )
        return Loss(total + weighted.sum(), torch.cat([by_label, weighted.detach()]))

    def _of_labels(self, predictions: Tensor, run: Pass) -> Loss:
        if self.bias is None:
            table = Table(self.weight, self._for_products(), self.tuning)
        else:  # the bias is one more column of the table, which meets a column of ones
            weight = torch.cat([self.weight, functional.pad(self.bias[:, None], (0, _MORE_COLUMNS - 1))], dim=1)
            table = Table(weight, padded_table(weight, self.precision), self.tuning)
            predictions = functional.pad(predictions, (0, _MORE_COLUMNS), value=1.0)
        inputs = run.inputs
        labels, weights, copied = inputs["labels"].long(), inputs.floats("label_weights"), inputs["copied"]
        hidden, from_copies = predictions.split([len(labels), len(copied)])
        total, by_label = cross_entropy(hidden, table, labels, weights, run.label_smoothing)
        if not len(copied):
            return Loss(total, by_label)
        weights = weights.index_select(0, copied) * run.consistency
        extra, extra_by_label = divergence(hidden.index_select(0, copied), from_copies, table, weights)
        return Loss(total + extra, by_label.index_add(0, copied, extra_by_label))


def _product(table: Tensor, hidden: Tensor) -> Tensor:
    return linear(hidden.to(table.dtype), table)


def _logits(product: Callable[[Tensor], Tensor], bias: Tensor | None, vocab_size: int, hidden: Tensor) -> Tensor:
    logits = product(hidden)[:, :vocab_size]
    return logits if bias is None else logits.add_(bias)
