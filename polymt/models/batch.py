"""The batch that a model reads: sequences packed end to end, and which of their tokens predict what."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from polymt.core.ragged import Ragged, first_occurrences, ranges
from polymt.data.batch import NO_LABEL, AttachedSources, Attachment, Batch
from polymt.data.text.pieces import PAD
from polymt.models.layers.dropout import MASKS_PER_LAYER, Dropout, Mask

ROW_MULTIPLE = 64  # libraries choose or compile a kernel for each shape, so numbers of rows are rounded up to this
_SHAPES_PER_DOUBLING = 8

Vector = TypeVar("Vector", np.ndarray, Tensor)


class Tokens(NamedTuple, Generic[Vector]):
    """The encoder's or the decoder's input. Each token is a row of the hidden states, and padding rows come last."""

    ids: Vector
    positions: Vector
    cu_seqlens: Vector  # where each sequence starts. Its size follows from the rows alone, so the last ones are empty
    sequence_ids: Vector  # each row's sequence. Padding rows name an empty one


class Labels(NamedTuple, Generic[Vector]):
    """Those of the decoder come first, then the masked tokens', then the span boundaries'. Padding has the weight 0."""

    ids: Vector
    weights: Vector
    groups: Vector  # the index under which each one's loss is summed
    decoder_rows: Vector  # the rows that predict them, for each of the three kinds
    masked_rows: Vector
    spans: Vector  # the rows before each label's span, then those after it, then the label's place in it
    copied: Vector  # for the consistency loss: the labels that are predicted again from a copy of the target
    copy_rows: Vector  # and the decoder's rows that do so


class SharedPrefixes(NamedTuple, Generic[Vector]):
    """Prompts that begin alike have one row of hidden states for each token of that. Only attention sees them whole.

    Both are empty if nothing is shared.
    """

    tokens: Vector  # for each row, one of the decoder's tokens that it stands for
    rows: Vector  # for each of those tokens, its row


class PlacedAttachment(NamedTuple):
    attachment: Attachment
    rows: np.ndarray  # its placeholder positions in the packed source
    group: int
    target_tokens: int


@dataclass(frozen=True)
class PackedBatch:
    """Its tensors are views of one int32 buffer, so that one copy takes them all to a device."""

    on_host: np.ndarray
    sizes: tuple[int, ...]  # of the vectors in it. Batches with equal sizes have equal shapes throughout the model
    source_lengths: np.ndarray
    target_lengths: np.ndarray
    attachments: Sequence[PlacedAttachment] = ()
    dropout_rate: float = 0.0
    dropout_layers: Sequence[str] = ()
    label_smoothing: float = 0.0
    consistency: float = 0.0
    # `Model.to_device` sets these.
    on_device: Tensor | None = None
    dropout_mask: Mask | None = None

    @cached_property
    def _vectors(self) -> list[Tensor]:
        buffer = torch.from_numpy(self.on_host) if self.on_device is None else self.on_device
        # Detached, or the compiler would also watch the size of the whole.
        return [vector.detach() for vector in buffer.split(self.sizes)]

    @cached_property
    def source(self) -> Tokens[Tensor]:
        return Tokens(*self._vectors[:4])

    @cached_property
    def target(self) -> Tokens[Tensor]:
        return Tokens(*self._vectors[4:8])

    @cached_property
    def labels(self) -> Labels[Tensor]:
        ids, weights, *others = self._vectors[10:-2]
        return Labels(ids, weights.view(torch.float32), *others)

    @cached_property
    def shared(self) -> SharedPrefixes[Tensor] | None:
        return SharedPrefixes(*self._vectors[8:10]) if self.sizes[8] else None

    @cached_property
    def decoder_rows(self) -> Tokens[Tensor]:
        """`target`, with the ids and positions of its hidden states' rows."""
        if self.shared is None:
            return self.target
        ids, positions = (vector[self.shared.tokens] for vector in self.target[:2])
        return self.target._replace(ids=ids, positions=positions)

    @cached_property
    def dropout(self) -> dict[str, Dropout]:
        """By layer."""
        if self.dropout_mask is None:
            return {}
        starts = zip(self.dropout_layers, self._vectors[-2].split(MASKS_PER_LAYER), strict=True)
        return {layer: Dropout(self.dropout_mask, layer_starts.detach()) for layer, layer_starts in starts}

    @property
    def loss_factor(self) -> Tensor:
        """It travels in the buffer, so that a CUDA graph sees it change."""
        return self._vectors[-1].view(torch.float32)[0]

    @property
    def rows(self) -> int:
        """Of its longer side, with the padding."""
        return max(self.sizes[0], self.sizes[4])

    def attached(self, modality: str) -> list[PlacedAttachment]:
        return [placed for placed in self.attachments if placed.attachment.modality == modality]


def rounded_up(count: int, multiple: int = ROW_MULTIPLE) -> int:
    """Always to more than `count`, so that there is a padding row."""
    return (count // multiple + 1) * multiple


def _coarsely_rounded_up(count: int) -> int:
    return rounded_up(count, max((1 << count.bit_length()) // (2 * _SHAPES_PER_DOUBLING), ROW_MULTIPLE))


def _padded(vector: np.ndarray, size: int, padding: int = 0) -> np.ndarray:
    return np.concatenate([vector, np.full(size - len(vector), padding, vector.dtype)])


def _joined(vectors: Sequence[np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
    """A vector of floats keeps its bits."""
    as_ints = [vector.astype(np.float32).view(np.int32) if vector.dtype.kind == "f" else vector for vector in vectors]
    return np.concatenate(as_ints, dtype=np.int32, casting="unsafe"), tuple(map(len, vectors))


def _placed(source: Ragged, attachments: np.ndarray, groups: np.ndarray, tokens: np.ndarray) -> list[PlacedAttachment]:
    placeholders, placed = np.flatnonzero(source.tokens == PAD), []
    for example, attachment in enumerate(attachments):
        if attachment is not None:
            rows = placeholders[np.searchsorted(placeholders, source.starts[example]) :][: attachment.length]
            placed.append(PlacedAttachment(attachment, rows, int(groups[example]), int(tokens[example])))
    return placed


def _tokens(
    text: Ragged, rows: int, attachments: Sequence[PlacedAttachment] = (), given_positions: Ragged | None = None
) -> Tokens[np.ndarray]:
    positions = text.positions
    if attachments:  # a modality's encoder tells its own rows their positions, and the text is counted without them
        is_text = ~np.isin(np.arange(len(positions)), np.concatenate([placed.rows for placed in attachments]))
        positions = np.zeros_like(positions)
        positions[is_text] = text.keep(is_text).positions
    if given_positions:
        positions[_rows_of(given_positions, text)] = given_positions.tokens
    return Tokens(
        ids=_padded(text.tokens, rows, PAD),
        positions=_padded(positions, rows),
        cu_seqlens=_padded(text.starts, rows + ROW_MULTIPLE, len(text.tokens)),
        sequence_ids=_padded(np.arange(len(text)).repeat(text.lengths), rows, len(text)),
    )


def _rows_of(field: Ragged, text: Ragged) -> np.ndarray:
    """Where the tokens of a field that runs beside `text`, for some of its examples, lie in it."""
    return ranges(text.starts[: len(field)], field.lengths)


def _labelled(labels: Ragged, text: Ragged) -> np.ndarray:
    """[3, labels]: each one's row of `text`, its id, and its example."""
    examples = np.repeat(np.arange(len(labels)), labels.lengths)
    return np.stack([_rows_of(labels, text), labels.tokens, examples])[:, labels.tokens != NO_LABEL]


def _spans(rows: np.ndarray) -> np.ndarray:
    """Consecutive rows make a span. The special tokens keep a row without a label on either side of it."""
    opens, closes = np.diff(rows, prepend=-2) > 1, np.diff(rows, append=np.inf) > 1
    span = np.cumsum(opens) - 1
    first, last = rows[opens][span], rows[closes][span]
    return np.stack([first - 1, last + 1, rows - first])


def _shared_prefixes(target: Ragged, size: int) -> SharedPrefixes[np.ndarray]:
    """`size` is the number of tokens with their padding. The last of them, like the last row, is always padding."""
    tokens, rows = np.unique(first_occurrences(target), return_inverse=True)
    row_count = rounded_up(len(tokens))
    return SharedPrefixes(_padded(tokens, row_count, size - 1), _padded(rows, size, row_count - 1))


def pack_sources(sources: Ragged) -> PackedBatch:
    """For the encoder alone."""
    zeros, attachments = np.zeros_like(sources.lengths), []
    if isinstance(sources, AttachedSources):
        attachments = _placed(sources, sources.attachments, zeros, zeros)
    source = _tokens(sources, rounded_up(len(sources.tokens)), attachments)
    return PackedBatch(*_joined(source), sources.lengths, zeros, attachments)


def pack(
    batch: Batch,
    few_shapes: bool = False,
    dropout_starts: np.ndarray | None = None,
    loss_factor: float = 1.0,
    is_prompted: bool = False,
) -> PackedBatch:
    """With `few_shapes`, both sides and the decoder's labels get one size, of which each doubling has eight."""
    batch = batch.prompted() if is_prompted else batch
    nothing = Ragged.empty(len(batch))
    copies = batch.copy or nothing
    has_copy = copies.lengths > 0
    source = Ragged.concatenate([batch.source, copies.take(has_copy)])
    target = Ragged.concatenate([batch.decoder_input, batch.decoder_input.take(has_copy)])

    decoded = _labelled(batch.labels, target)
    masked, spanned = (_labelled(labels or nothing, source) for labels in (batch.masked_labels, batch.span_labels))
    copied = np.flatnonzero(has_copy[decoded[2]])
    copy_rows = len(batch.decoder_input.tokens) + np.flatnonzero(batch.labels.take(has_copy).tokens != NO_LABEL)

    def size_for(count: int) -> int:
        return (_coarsely_rounded_up if few_shapes else rounded_up)(count) if count else 0

    source_size, target_size = size_for(len(source.tokens)), size_for(len(target.tokens))
    decoded_size = size_for(decoded.shape[1]) or ROW_MULTIPLE
    if few_shapes:
        source_size = target_size = max(source_size, target_size)
        if 4 * decoded_size > 3 * target_size:
            decoded_size = target_size
    shared = SharedPrefixes(np.zeros(0, np.int32), np.zeros(0, np.int32))
    if is_prompted:
        shared = _shared_prefixes(target, target_size)
        decoded[0] = shared.rows[decoded[0]]
    kinds = [(decoded, decoded_size), (masked, size_for(masked.shape[1])), (spanned, size_for(spanned.shape[1]))]
    labels = Labels(
        ids=np.concatenate([_padded(kind[1], size) for kind, size in kinds]),
        weights=np.concatenate([_padded(batch.weights[kind[2]].astype(float), size) for kind, size in kinds]),
        groups=np.concatenate([_padded(batch.groups[kind[2]], size) for kind, size in kinds]),
        decoder_rows=_padded(decoded[0], decoded_size),
        masked_rows=_padded(masked[0], kinds[1][1]),
        spans=np.concatenate([_padded(part, kinds[2][1]) for part in _spans(spanned[0])]),
        copied=_padded(copied, size_for(len(copied)), decoded_size - 1),  # the last label is always padding
        copy_rows=_padded(copy_rows, size_for(len(copied))),
    )
    attachments = []
    if batch.attachments is not None:
        attachments = _placed(batch.source, batch.attachments, batch.groups, batch.target_tokens)
    vectors = [
        *_tokens(source if source_size else Ragged.of([]), source_size, attachments, batch.positions),
        *_tokens(target, target_size),
        *shared,
        *labels,
        np.zeros(0, np.int32) if dropout_starts is None else dropout_starts,
        np.array([float(loss_factor)]),
    ]
    return PackedBatch(*_joined(vectors), source.lengths, target.lengths, attachments)
