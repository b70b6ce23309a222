"""Sources that are recordings or pictures, and where a batch's lie among its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polymt.config.languages import IMAGE, SPEECH
from polymt.media.files import medium_in, rows_of
from polymt.ragged import Ragged
from polymt.stream.batch import HIDDEN_ROW, MEDIUM_ROW


def places_for(media: np.ndarray) -> Ragged:
    lengths = np.fromiter(map(rows_of, media), np.int64, len(media))
    return Ragged(np.full(lengths.sum(), MEDIUM_ROW, np.int32), lengths)


@dataclass(frozen=True)
class MediaSources(Ragged):
    """Search frames and picks sources as it does any text, and each takes its medium along."""

    media: np.ndarray

    @staticmethod
    def holding(media: np.ndarray) -> "MediaSources":
        places = places_for(media)
        return MediaSources(places.tokens, places.lengths, media)

    def take(self, rows: np.ndarray) -> "MediaSources":
        taken = super().take(rows)
        return MediaSources(taken.tokens, taken.lengths, self.media[rows])

    def framed(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> "MediaSources":
        framed = super().framed(before, after)
        return MediaSources(framed.tokens, framed.lengths, self.media)


@dataclass(frozen=True)
class MediumRows:
    """All of a batch's recordings, or all of its pictures."""

    values: list[np.ndarray]
    examples: np.ndarray  # [values], whose each is
    lengths: np.ndarray  # [values], in rows
    rows: np.ndarray  # [sum of lengths], in the packed source
    is_hidden: np.ndarray  # [sum of lengths]

    @staticmethod
    def of(medium: str, source: Ragged, media: Sequence[np.ndarray | None] | np.ndarray) -> "MediumRows":
        own = {at: values for at, values in enumerate(media) if values is not None and medium_in(values) == medium}
        examples, lengths = np.fromiter(own, np.int64), np.fromiter(map(rows_of, own.values()), np.int64)
        is_own = np.isin(np.arange(len(source)), examples).repeat(source.lengths)
        rows = np.flatnonzero(is_own & (source.tokens <= MEDIUM_ROW))
        return MediumRows(list(own.values()), examples, lengths, rows, source.tokens[rows] == HIDDEN_ROW)


@dataclass(frozen=True)
class PackedMedia:
    """It stays on the host, where the front ends plan their work."""

    speech: MediumRows
    image: MediumRows
    transcripts: Ragged  # for CTC, of those recordings that have one
    transcribed: Ragged  # their rows in the packed source
    weights: np.ndarray  # of each hidden row's loss, and then of each transcript's
    owners: np.ndarray  # the examples of the same losses

    @staticmethod
    def of(
        source: Ragged, media: np.ndarray, transcripts: Ragged | None = None, tokens: np.ndarray | None = None
    ) -> "PackedMedia":
        """An example's hidden rows together weigh as much as its `tokens`."""
        speech, image = (MediumRows.of(medium, source, media) for medium in (SPEECH, IMAGE))
        transcripts = (transcripts or Ragged.empty(len(source))).take(speech.examples)
        has_one = transcripts.lengths > 0
        of_hidden = speech.examples.repeat(speech.lengths)[speech.is_hidden]
        shares = 1 / np.bincount(of_hidden)[of_hidden] * (1 if tokens is None else tokens[of_hidden])
        return PackedMedia(
            speech,
            image,
            transcripts.take(has_one),
            Ragged(speech.rows, speech.lengths).take(has_one),
            np.concatenate([shares, np.ones(has_one.sum())], dtype=np.float32),
            np.concatenate([of_hidden, speech.examples[has_one]]),
        )


NO_MEDIA = PackedMedia.of(Ragged.of([]), np.empty(0, object))
