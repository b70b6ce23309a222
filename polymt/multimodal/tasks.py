"""Tasks whose sources are recordings or pictures. All but `translate` are SLAM's and mSLAM's (Bapna et al. 2021)."""

from dataclasses import replace

import numpy as np

from polymt.core.config.languages import SPEECH, modality_of
from polymt.core.ragged import Ragged, predecessors
from polymt.data.batch import NO_LABEL, AttachedSources, Attachment, Batch, as_objects
from polymt.data.objectives.noise import interleave_spans, rounded_at_random
from polymt.data.objectives.tasks import DOES_NOT_FOLLOW, FOLLOWS, Context, task
from polymt.data.text.pieces import EOS
from polymt.multimodal.speech import BANDS, FRAMES_PER_ROW, FRAMES_PER_SECOND, FRAMES_PER_TOKEN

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


def _augmented(sources: AttachedSources, context: Context) -> list[Attachment]:
    if not context.settings.spec_augment or modality_of(context.source) != SPEECH:
        return list(sources.attachments)
    return [replace(speech, values=_blanked(speech.values, context.rng)) for speech in sources.attachments]


def _with_masked_spans(sources: AttachedSources, rng: np.random.Generator) -> np.ndarray:
    budgets = np.maximum(rounded_at_random(sources.lengths * _HIDDEN_SHARE, rng), 1)
    _, rows, is_span = interleave_spans(sources.lengths, budgets, lambda count: np.full(count, _HIDDEN_SPAN), rng)
    masks = np.split(is_span.repeat(rows), sources.starts[1:])
    pairs = zip(sources.attachments, masks, strict=True)
    return as_objects([replace(speech, is_masked=mask) for speech, mask in pairs])


def _placeholders(sources: AttachedSources) -> Ragged:
    return Ragged(sources.tokens, sources.lengths)


def _unlabelled(text: Ragged) -> Ragged:
    return text.with_tokens(np.full(len(text.tokens), NO_LABEL))


@task(reads="pairs")
def translate(sources: AttachedSources, target: Ragged, context: Context) -> Batch:
    batch = Batch.of(_placeholders(sources), target, context.special_tokens)
    return replace(batch, attachments=as_objects(_augmented(sources, context)))


@task(needs=("encoder", "codes"))
def w2v_bert(sources: AttachedSources, _: Ragged, context: Context) -> Batch:
    batch = Batch.for_encoder(_placeholders(sources), _unlabelled(sources))
    tokens = sources.lengths * FRAMES_PER_ROW // FRAMES_PER_TOKEN + 1
    return replace(batch, attachments=_with_masked_spans(sources, context.rng), target_tokens=tokens)


@task(reads="joined pairs", needs=("encoder", "masked"), same_language=True)
def tlm(sources: AttachedSources, transcript: Ragged, context: Context) -> Batch:
    """The speech is masked in part too, if the stage trains the heads that predict it."""
    (masked, labels), attachments = context.masked(transcript), sources.attachments
    if "w2v_bert" in getattr(context.settings, "tasks", ()):
        attachments = _with_masked_spans(sources, context.rng)
    places = _placeholders(sources).wrapped(after=[EOS])
    batch = Batch.for_encoder(places.followed_by(masked), _unlabelled(places).followed_by(labels))
    return replace(batch.standing_for(transcript.lengths), attachments=attachments)


@task(reads="pairs", needs=("encoder", "masked"))
def matching(sources: AttachedSources, text: Ragged, context: Context) -> Batch:
    """Half get another's text. That is its neighbour's by length, so that length alone tells little."""
    neighbours = predecessors(np.argsort(text.lengths, kind="stable"))
    given = text.take(np.where(context.rng.random(len(text)) < 0.5, np.arange(len(text)), neighbours))
    fits = [right == other for right, other in zip(text.tolist(), given.tolist(), strict=True)]
    both = _placeholders(sources).wrapped(after=[EOS]).followed_by(given)
    batch = Batch.for_encoder(both, _unlabelled(both))
    assert batch.masked_labels is not None
    batch.masked_labels.tokens[batch.masked_labels.starts] = np.where(fits, FOLLOWS, DOES_NOT_FOLLOW)
    return replace(batch.standing_for(text.lengths), attachments=sources.attachments)


@task(reads="pairs", needs=("encoder", "ctc"), same_language=True)
def ctc(sources: AttachedSources, transcript: Ragged, context: Context) -> Batch:
    batch = Batch.for_encoder(_placeholders(sources), _unlabelled(sources))
    pairs = zip(_augmented(sources, context), np.split(transcript.tokens, transcript.starts[1:]), strict=True)
    attachments = as_objects([replace(speech, labels=ids) for speech, ids in pairs])
    return replace(batch, attachments=attachments, target_tokens=transcript.lengths + 1)
