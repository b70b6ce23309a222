"""A batch on its device: tokens end to end, and which of them predict what."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from polymt.corpus.ragged import Ragged, ranges
from polymt.model import short_attention
from polymt.model.devices import upload
from polymt.model.groups import Layout, LengthGroups, Offsets
from polymt.model.matmul import ROW_MULTIPLE
from polymt.stream.batch import NO_LABEL, Batch
from polymt.text.pieces import PAD


@dataclass(frozen=True)
class Side:
    """The encoder's or decoder's input. At least one filler row follows the tokens, to round their number up."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    layout: Layout


@dataclass(frozen=True)
class Packed:
    """The labels are those of `decoder_rows`, `masked_rows` and `spans`, and then some of weight 0 to round up."""

    source: Side
    target: Side
    decoder_rows: Tensor
    masked_rows: Tensor  # of the encoder
    spans: Tensor  # [3, labels]: the encoder's rows before and after the label's span, and its place in the span
    labels: Tensor
    label_weights: Tensor
    label_groups: Tensor
    copied: Tensor  # the labels that are predicted a second time, from a copy of the target
    copy_rows: Tensor  # the decoder's rows that do so


def _has_varlen_kernel(device: torch.device, longest: int) -> bool:
    if device.type == "cpu":
        return longest <= short_attention.LONGEST and short_attention.kernel() is not None
    # Flash attention needs half precision, and Ampere or later.
    return torch.is_autocast_enabled("cuda") and torch.cuda.get_device_capability(device)[0] >= 8


def pack_side(
    text: Ragged, sizes: np.ndarray, heads: int, device: torch.device, own_positions: Ragged | None = None
) -> Side:
    """`sizes` decides the length groups, and is the same for both sides of a batch. Ascending sizes pad least."""
    filler = ROW_MULTIPLE - len(text.tokens) % ROW_MULTIPLE
    layout: Layout
    if _has_varlen_kernel(device, sizes.max()):
        bounds = upload(np.cumsum([0, *text.lengths, filler]), device, torch.int32)
        layout = Offsets(bounds, max(int(text.lengths.max()), filler))
    else:
        layout = LengthGroups(text.lengths, sizes, len(text.tokens) + filler, heads, device)
    positions = text.positions
    if own_positions:
        positions[_rows_of(own_positions, text)] = own_positions.tokens
    tokens = np.pad(text.tokens, (0, filler), constant_values=PAD)
    return Side(upload(tokens, device), upload(np.pad(positions, (0, filler)), device), layout)


def _rows_of(field: Ragged, text: Ragged) -> np.ndarray:
    """Where the tokens of a field that runs beside `text`, for some of its examples, lie in it."""
    return ranges(text.starts[: len(field)], field.lengths)


def _labelled(labels: Ragged, text: Ragged) -> np.ndarray:
    """[3, labels]: each one's row of `text`, its id, and its example."""
    examples = np.repeat(np.arange(len(labels)), labels.lengths)
    return np.stack([_rows_of(labels, text), labels.tokens, examples])[:, labels.tokens != NO_LABEL]


def _spans(rows: np.ndarray) -> np.ndarray:
    """Consecutive rows make a span. The frame keeps a row without a label on either side of it."""
    opens, closes = np.diff(rows, prepend=-2) > 1, np.diff(rows, append=np.inf) > 1
    span = np.cumsum(opens) - 1
    first, last = rows[opens][span], rows[closes][span]
    return np.stack([first - 1, last + 1, rows - first])


def pack(batch: Batch, heads: int, device: torch.device) -> Packed:
    """Call this under the autocast that the model will run in, which decides the attention kernel."""
    nothing = Ragged.empty(len(batch))
    copies = batch.copy or nothing
    has_copy = copies.lengths > 0
    source = Ragged.concatenate([batch.source, copies.take(has_copy)])
    target = Ragged.concatenate([batch.decoder_input, batch.decoder_input.take(has_copy)])
    sizes = np.concatenate([batch.sizes(), batch.sizes()[has_copy]])

    decoded = _labelled(batch.labels, target)
    masked, spanned = (_labelled(labels or nothing, source) for labels in (batch.masked_labels, batch.span_labels))
    _, labels, examples = np.concatenate([decoded, masked, spanned], axis=1)
    extra = (0, -len(labels) % ROW_MULTIPLE if len(labels) else ROW_MULTIPLE)
    copy_rows = len(batch.decoder_input.tokens) + np.flatnonzero(batch.labels.take(has_copy).tokens != NO_LABEL)
    return Packed(
        pack_side(source, sizes, heads, device, batch.positions),
        pack_side(target, sizes, heads, device),
        decoder_rows=upload(decoded[0], device),
        masked_rows=upload(masked[0], device),
        spans=upload(_spans(spanned[0]), device),
        labels=upload(np.pad(labels, extra), device),
        label_weights=upload(np.pad(batch.weights[examples], extra), device, torch.float32),
        label_groups=upload(np.pad(batch.groups[examples], extra), device),
        copied=upload(np.flatnonzero(has_copy[decoded[2]]), device),
        copy_rows=upload(copy_rows, device),
    )
