"""A batch as the model reads it: tokens end to end, and which of them predict what, all in one array."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from polymt.ragged import Ragged, ranges
from polymt.stream.batch import MEDIUM_ROW, NO_LABEL, Batch
from polymt.stream.media_rows import NO_MEDIA, MediaSources, PackedMedia
from polymt.text.pieces import PAD

ROW_MULTIPLE = 64  # libraries choose or compile a kernel for each shape, so numbers of rows are rounded up to this
_SHAPES_PER_DOUBLING = 8

Fields = dict[str, np.ndarray]


@dataclass(frozen=True)
class Packed:
    """Named vectors, joined so that one copy takes them to a device. Equal `sizes` mean equal shapes throughout."""

    numbers: np.ndarray  # int32; a vector of floats keeps its bits
    sizes: tuple[tuple[str, int], ...]
    lengths: Mapping[str, np.ndarray]  # of each side's sequences, for attention that is planned on the host
    media: PackedMedia

    def __getitem__(self, name: str) -> np.ndarray:
        names, sizes = zip(*self.sizes, strict=True)
        return np.split(self.numbers, np.cumsum(sizes))[names.index(name)]

    @staticmethod
    def of(fields: Fields, lengths: Mapping[str, np.ndarray], media: PackedMedia = NO_MEDIA) -> "Packed":
        vectors = [
            field.astype(np.float32).view(np.int32) if field.dtype.kind == "f" else field for field in fields.values()
        ]
        numbers = np.concatenate(vectors, dtype=np.int32, casting="unsafe")
        return Packed(numbers, tuple((name, len(field)) for name, field in fields.items()), lengths, media)


def rounded_up(count: int, multiple: int = ROW_MULTIPLE) -> int:
    """Always to more than `count`, so that there is a filler row."""
    return (count // multiple + 1) * multiple


def _coarsely_rounded_up(count: int) -> int:
    return rounded_up(count, max((1 << count.bit_length()) // (2 * _SHAPES_PER_DOUBLING), ROW_MULTIPLE))


def _padded(vector: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([vector, np.full(size - len(vector), filler, vector.dtype)])


def _side(name: str, text: Ragged, rows: int, own_positions: Ragged | None = None) -> Fields:
    positions = text.positions
    if (is_medium := text.tokens <= MEDIUM_ROW).any():  # a front end tells its rows their positions
        positions = np.zeros_like(positions)
        positions[~is_medium] = text.keep(~is_medium).positions
        text = text.with_tokens(np.where(is_medium, PAD, text.tokens))
    if own_positions:
        positions[_rows_of(own_positions, text)] = own_positions.tokens
    return {
        f"{name}_tokens": _padded(text.tokens, rows, PAD),
        f"{name}_positions": _padded(positions, rows),
        f"{name}_bounds": _padded(text.starts, rows + ROW_MULTIPLE, len(text.tokens)),
        f"{name}_owners": _padded(np.arange(len(text)).repeat(text.lengths), rows, len(text)),
    }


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


def pack_sources(sources: Ragged) -> Packed:
    media = PackedMedia.of(sources, sources.media) if isinstance(sources, MediaSources) else NO_MEDIA
    return Packed.of(_side("source", sources, rounded_up(len(sources.tokens))), {"source": sources.lengths}, media)


def pack(batch: Batch, few_shapes: bool = False, more: Fields | None = None) -> Packed:
    """Every vector is padded, and a label that is padding has the weight 0.

    With `few_shapes`, both sides and the decoder's labels get one size, of which there are eight in each doubling.
    """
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
    kinds = [(decoded, decoded_size), (masked, size_for(masked.shape[1])), (spanned, size_for(spanned.shape[1]))]
    fields = {
        **_side("source", source, source_size, batch.positions),
        **_side("target", target, target_size),
        "decoder_rows": _padded(decoded[0], decoded_size),
        "masked_rows": _padded(masked[0], kinds[1][1]),
        "spans": np.concatenate([_padded(part, kinds[2][1]) for part in _spans(spanned[0])]),
        "labels": np.concatenate([_padded(kind[1], size) for kind, size in kinds]),
        "label_weights": np.concatenate([_padded(batch.weights[kind[2]].astype(float), size) for kind, size in kinds]),
        "label_groups": np.concatenate([_padded(batch.groups[kind[2]], size) for kind, size in kinds]),
        "copied": _padded(copied, size_for(len(copied)), decoded_size - 1),  # the last label is always padding
        "copy_rows": _padded(copy_rows, size_for(len(copied))),
    }
    media = NO_MEDIA
    if batch.media is not None:
        media = PackedMedia.of(batch.source, batch.media, batch.transcripts, batch.target_tokens)
        fields["label_groups"] = np.concatenate([fields["label_groups"], batch.groups[media.owners]])
    return Packed.of(fields | (more or {}), {"source": source.lengths, "target": target.lengths}, media)
