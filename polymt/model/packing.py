"""A batch on its device: tokens end to end, and where each sequence lies."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from polymt.corpus.ragged import Ragged, ranges
from polymt.model.matmul import ROW_MULTIPLE
from polymt.stream.batch import NO_LABEL, Batch
from polymt.text.pieces import PAD

_GROUP_GROWTH = 1.3  # a length group's longest sequence over its shortest
_MIN_GROUP_LENGTH = 16  # one vector register: softmax is several times slower on shorter rows
_MIN_GROUP_TOKENS = 256  # below this, one more kernel call costs more than the padding it saves


@dataclass(frozen=True)
class Offsets:
    """For the variable-length kernel. The filler rows are one more sequence."""

    bounds: Tensor  # int32 [sequences + 2]
    longest: int


@dataclass(frozen=True)
class LengthGroups:
    """For kernels that need rectangles: runs of sequences of similar length, each run padded to its longest.

    Padding slots copy a filler row, and filler rows come back from one spare slot at the end.
    """

    row_of_slot: Tensor
    slot_of_row: Tensor
    key_masks: list[Tensor]  # bool [sequences, 1, 1, length] for each group


@dataclass(frozen=True)
class Side:
    """The encoder's or decoder's input. At least one filler row follows the tokens, to round their number up."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    layout: Offsets | LengthGroups


@dataclass(frozen=True)
class Packed:
    source: Side
    target: Side
    label_rows: Tensor  # [labels, rounded up], the decoder's rows that predict something
    labels: Tensor
    label_weights: Tensor  # 1, or 0 for those that only round the number up
    label_groups: Tensor


def _upload(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(array, dtype=dtype).to(device, non_blocking=True)


def _group_bounds(sizes: np.ndarray) -> list[int]:
    bounds, shortest, tokens = [0], int(sizes[0]), 0
    for index, size in enumerate(sizes.tolist()):
        if size > max(shortest * _GROUP_GROWTH, _MIN_GROUP_LENGTH) and tokens >= _MIN_GROUP_TOKENS:
            bounds.append(index)
            shortest, tokens = size, 0
        tokens += size
    return [*bounds, len(sizes)]


def _length_groups(text: Ragged, rows: int, bounds: list[int], device: torch.device) -> LengthGroups:
    masks = [
        np.arange(text.lengths[a:b].max(initial=_MIN_GROUP_LENGTH)) < text.lengths[a:b, None]
        for a, b in pairwise(bounds)
    ]
    filled = np.concatenate([*(mask.ravel() for mask in masks), [False]])
    row_of_slot = np.where(filled, np.cumsum(filled) - 1, rows - 1)
    slot_of_row = np.full(rows, len(filled) - 1)
    slot_of_row[: len(text.tokens)] = np.flatnonzero(filled)
    key_masks = [_upload(mask[:, None, None], device, torch.bool) for mask in masks]
    return LengthGroups(_upload(row_of_slot, device), _upload(slot_of_row, device), key_masks)


def pack_side(text: Ragged, sizes: np.ndarray, device: torch.device) -> Side:
    """`sizes` decides the length groups, and is the same for both sides of a batch. Ascending sizes pad least."""
    filler = ROW_MULTIPLE - len(text.tokens) % ROW_MULTIPLE
    rows = len(text.tokens) + filler
    layout: Offsets | LengthGroups
    if _has_varlen_kernel(device):
        bounds = _upload(np.cumsum([0, *text.lengths, filler]), device, torch.int32)
        layout = Offsets(bounds, max(int(text.lengths.max()), filler))
    else:
        layout = _length_groups(text, rows, _group_bounds(sizes), device)
    positions = ranges(np.zeros_like(text.lengths), text.lengths)
    tokens = np.pad(text.tokens, (0, filler), constant_values=PAD)
    return Side(_upload(tokens, device), _upload(np.pad(positions, (0, filler)), device), layout)


def _has_varlen_kernel(device: torch.device) -> bool:
    """Flash attention needs half precision, and Ampere or later."""
    return (
        device.type == "cuda" and torch.is_autocast_enabled("cuda") and torch.cuda.get_device_capability(device)[0] >= 8
    )


def pack(batch: Batch, device: torch.device) -> Packed:
    """Call this under the autocast that the model will run in, which decides the attention kernel."""
    source, target = (pack_side(text, batch.sizes(), device) for text in (batch.source, batch.decoder_input))
    rows = np.flatnonzero(batch.labels.tokens != NO_LABEL)
    extra = (0, -len(rows) % ROW_MULTIPLE if len(rows) else ROW_MULTIPLE)
    return Packed(
        source,
        target,
        label_rows=_upload(np.pad(rows, extra), device),
        labels=_upload(np.pad(batch.labels.tokens[rows], extra), device),
        label_weights=_upload(np.pad(np.ones(len(rows)), extra), device, torch.float32),
        label_groups=_upload(np.pad(np.repeat(batch.groups, batch.labels.lengths)[rows], extra), device),
    )
