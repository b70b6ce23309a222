"""Tasks whose sources are recordings or pictures. All but `translate` are SLAM's and mSLAM's (Bapna et al. 2021)."""

from dataclasses import replace

import numpy as np

from polymt.config.languages import SPEECH, medium_of
from polymt.corpus.media import tokens_for_frames
from polymt.media.files import as_objects
from polymt.media.speech import BANDS, FRAMES_PER_SECOND
from polymt.ragged import Ragged, predecessors
from polymt.stream.batch import HIDDEN_ROW, MEDIUM_ROW, NO_LABEL, Batch
from polymt.stream.context import DOES_NOT_FOLLOW, FOLLOWS, Context
from polymt.stream.media_rows import places_for
from polymt.stream.spans import interleave_spans, rounded_at_random
from polymt.text.pieces import EOS

_BLANKED_BANDS, _WIDEST_BLANK = 2, 15
_LONGEST_BLANK = 15  # frames, once in each second
_HIDDEN_SHARE, _HIDDEN_SPAN = 0.4, 5  # of the rows


def _blanked(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """SpecAugment (Park et al. 2019). A blank has its band's mean level."""
    is_blank = np.zeros(frames.shape, bool)
    for width in rng.integers(_WIDEST_BLANK + 1, size=_BLANKED_BANDS):
        start = rng.integers(BANDS - width + 1)
        is_blank[:, start : start + width] = True
    for length in rng.integers(_LONGEST_BLANK + 1, size=len(frames) // FRAMES_PER_SECOND):
        start = rng.integers(len(frames) - length + 1)
        is_blank[start : start + length] = True
    return np.where(is_blank, frames.mean(axis=0).round().astype(np.uint8), frames)


def _augmented(media: np.ndarray, context: Context) -> np.ndarray:
    if not context.settings.spec_augment or medium_of(context.source) != SPEECH:
        return media
    return as_objects([_blanked(frames, context.rng) for frames in media])


def _with_hidden_spans(places: Ragged, rng: np.random.Generator) -> Ragged:
    budgets = np.maximum(rounded_at_random(places.lengths * _HIDDEN_SHARE, rng), 1)
    _, rows, is_span = interleave_spans(places.lengths, budgets, lambda count: np.full(count, _HIDDEN_SPAN), rng)
    return places.with_tokens(np.where(is_span.repeat(rows), HIDDEN_ROW, MEDIUM_ROW))


def _unlabelled(text: Ragged) -> Ragged:
    return text.with_tokens(np.full(len(text.tokens), NO_LABEL))


def translate(media: np.ndarray, target: Ragged, context: Context) -> Batch:
    return replace(Batch.of(places_for(media), target, context.frame), media=_augmented(media, context))


def w2v_bert(media: np.ndarray, _: Ragged, context: Context) -> Batch:
    places = _with_hidden_spans(places_for(media), context.rng)
    tokens = tokens_for_frames(np.fromiter(map(len, media), np.int64)) + 1
    return replace(Batch.for_encoder(places, _unlabelled(places)), media=media, target_tokens=tokens)


def tlm(media: np.ndarray, transcript: Ragged, context: Context) -> Batch:
    """The speech is hidden in part too, if the stage trains the heads that predict it."""
    places, (masked, labels) = places_for(media), context.masked(transcript)
    if "w2v_bert" in getattr(context.settings, "tasks", ()):
        places = _with_hidden_spans(places, context.rng)
    places = places.framed(after=[EOS])
    batch = Batch.for_encoder(places.followed_by(masked), _unlabelled(places).followed_by(labels))
    return replace(batch.standing_for(transcript.lengths), media=media)


def matching(media: np.ndarray, text: Ragged, context: Context) -> Batch:
    """Half get another's text. That is its neighbour's by length, so that length alone tells little."""
    neighbours = predecessors(np.argsort(text.lengths, kind="stable"))
    given = text.take(np.where(context.rng.random(len(text)) < 0.5, np.arange(len(text)), neighbours))
    fits = [own == other for own, other in zip(text.tolist(), given.tolist(), strict=True)]
    both = places_for(media).framed(after=[EOS]).followed_by(given)
    batch = Batch.for_encoder(both, _unlabelled(both))
    assert batch.masked_labels is not None
    batch.masked_labels.tokens[batch.masked_labels.starts] = np.where(fits, FOLLOWS, DOES_NOT_FOLLOW)
    return replace(batch.standing_for(text.lengths), media=media)


def ctc(media: np.ndarray, transcript: Ragged, context: Context) -> Batch:
    places = places_for(media)
    batch = Batch.for_encoder(places, _unlabelled(places))
    return replace(
        batch, media=_augmented(media, context), transcripts=transcript, target_tokens=transcript.lengths + 1
    )
