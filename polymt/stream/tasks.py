"""A task turns clean examples into what the model reads and what it predicts."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from polymt.config.languages import is_text_to_text
from polymt.errors import PolymtError
from polymt.ragged import Ragged
from polymt.stream import media_tasks, noise
from polymt.stream.augment import augmented
from polymt.stream.batch import NO_LABEL, Batch
from polymt.stream.context import DOES_NOT_FOLLOW, FOLLOWS, Context
from polymt.stream.media_rows import MediaSources
from polymt.text.pieces import EOS


def translate(source: Ragged, target: Ragged, context: Context) -> Batch:
    if (shares := context.settings.augment) and not is_text_to_text(context.target):
        languages = context.source, context.target
        source, target = augmented((source, target), languages, shares, context.tokenizer, context.longest, context.rng)
    batch = Batch.of(source, target, context.frame)
    if not context.settings.consistency or is_text_to_text(context.target):
        return batch
    frame = context.tokenizer.frame(context.target, context.target)
    return replace(batch, copy=target.framed(frame.before_source, frame.after_source))


def denoise(_: Ragged, text: Ragged, context: Context) -> Batch:
    settings, rng = context.settings.noise, context.rng
    instances = noise.pack_instances(text, context.longest)
    noised = (noise.permute_sentences(instances, rng) if settings.permute_sentences else instances).joined()
    if settings.rotate:
        noised = noise.rotate(noised, rng)
    noised = noise.infill(noised, context.tokenizer.starts_word, context.mask, settings.mask, settings.span_length, rng)
    if settings.mask_tokens:
        chosen = noise.some_tokens(noised, settings.mask_tokens, rng)
        noised = noised.with_tokens(np.where(chosen, context.mask, noised.tokens))
    if settings.delete_tokens:
        noised = noised.keep(~noise.some_tokens(noised, settings.delete_tokens, rng))
    return Batch.of(noised.truncated(context.longest), instances.joined(), context.frame)  # masks can lengthen a text


def span_corruption(_: Ragged, text: Ragged, context: Context) -> Batch:
    settings, text = context.settings.corruption, context.instances(text, room=1)  # for a sentinel before all of it
    sides = noise.corrupt_spans(text, np.array(context.sentinels), settings.share, settings.span_length, context.rng)
    return Batch.of(*sides, context.frame).standing_for(text.lengths)


def lm(_: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text)
    return Batch.of(Ragged.empty(len(text)), text, context.frame)


def prefix_lm(_: Ragged, text: Ragged, context: Context) -> Batch:
    """The encoder reads the prefix. Without an encoder, the decoder reads it and is not scored on it."""
    text = context.instances(text)
    cuts = context.rng.integers(np.minimum(text.lengths - 1, 1), text.lengths)
    in_prefix = text.positions < np.repeat(cuts, text.lengths)
    if context.has_encoder:
        return Batch.of(text.keep(in_prefix), text.keep(~in_prefix), context.frame).standing_for(text.lengths)
    nothing, scored = Ragged.empty(len(text)), text.with_tokens(np.where(in_prefix, NO_LABEL, text.tokens))
    batch = replace(Batch.of(nothing, text, context.frame), labels=Batch.of(nothing, scored, context.frame).labels)
    return batch.standing_for(text.lengths)


def mlm(_: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text)
    return Batch.for_encoder(*context.masked(text)).standing_for(text.lengths)


def span_boundary(_: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text)
    batch = Batch.for_encoder(*context.masked(text, in_spans=True)).standing_for(text.lengths)
    return replace(batch, span_labels=batch.masked_labels)


def tlm(source: Ragged, target: Ragged, context: Context) -> Batch:
    (first, first_labels), (second, second_labels) = context.masked(source), context.masked(target)
    both = first.framed(after=[EOS]).followed_by(second)
    labels = first_labels.framed(after=[NO_LABEL]).followed_by(second_labels)
    return Batch.for_encoder(both, labels).standing_for(both.lengths)


def camlm(source: Ragged, target: Ragged, context: Context) -> Batch:
    """The masks may see only the other language, so the rest of their own sentence is left out, and its places kept."""
    _, labels = context.masked(target)
    hidden = labels.tokens != NO_LABEL
    masks = target.with_tokens(np.where(hidden, context.mask, NO_LABEL))
    no_labels = source.with_tokens(np.full(len(source.tokens), NO_LABEL)).framed(after=[NO_LABEL])
    both = source.framed(after=[EOS]).followed_by(masks)
    batch = Batch.for_encoder(both, no_labels.followed_by(labels)).standing_for(both.lengths)
    assert batch.masked_labels is not None
    seen, places = batch.source.tokens != NO_LABEL, batch.source.with_tokens(batch.source.positions)
    return replace(
        batch, source=batch.source.keep(seen), masked_labels=batch.masked_labels.keep(seen), positions=places.keep(seen)
    )


def next_sentence(_: Ragged, documents: Ragged, context: Context) -> Batch:
    """The first position predicts FOLLOWS or DOES_NOT_FOLLOW. A text of one sentence is cut between words."""
    instances, rng = noise.pack_instances(documents, max(context.longest - 1, 1)), context.rng
    text = instances.joined()
    begins_sentence = np.isin(np.arange(len(text.tokens)), instances.sentences.starts)
    fitness = rng.random(len(text.tokens)) + context.tokenizer.starts_word[text.tokens] + 2 * begins_sentence
    fitness[text.starts] = -1
    is_cut = fitness == np.maximum.reduceat(fitness, text.starts).repeat(text.lengths)
    is_first = text.positions < np.maximum.reduceat(text.positions * is_cut, text.starts).repeat(text.lengths)

    # A wrong second half is that of a distant text, and so of another document.
    follows = (rng.random(len(text)) < 0.5) | (len(text) == 1)
    partners = np.where(follows, np.arange(len(text)), np.roll(np.arange(len(text)), len(text) // 2))
    both = text.keep(is_first).framed(after=[EOS]).followed_by(text.keep(~is_first).take(partners))
    both = both.truncated(context.longest)
    batch = Batch.for_encoder(both, both.with_tokens(np.full(len(both.tokens), NO_LABEL)))
    assert batch.masked_labels is not None
    batch.masked_labels.tokens[batch.masked_labels.starts] = np.where(follows, FOLLOWS, DOES_NOT_FOLLOW)
    return batch.standing_for(text.lengths)


def btmlm(_: Ragged, text: Ragged, context: Context) -> Batch:
    """Masks without labels follow the masked text. `train/pseudo_words.py` fills them in another language."""
    text = context.instances(text, room=context.longest - (context.longest - 1) * 3 // 4)
    counts = np.maximum(text.lengths // 4, 1)
    (masked, labels), blanks = context.masked(text), Ragged(np.full(counts.sum(), context.mask, np.int32), counts)
    no_labels = blanks.with_tokens(np.full(counts.sum(), NO_LABEL)).framed(before=[NO_LABEL])
    both = masked.framed(after=[EOS]).followed_by(blanks)
    return Batch.for_encoder(both, labels.followed_by(no_labels)).standing_for(text.lengths)


@dataclass(frozen=True)
class Task:
    make: Callable[[Ragged, Ragged, Context], Batch] | None  # from source and target; only the latter, for `text`
    reads: Literal["text", "pairs", "joined pairs"] = "text"
    needs: tuple[Literal["encoder", "decoder", "masked_head", "span_head", "w2v_head", "ctc_head"], ...] = (
        "encoder",
        "decoder",
    )
    from_media: Callable[[np.ndarray, Ragged, Context], Batch] | None = None  # with recordings or pictures as sources
    only_transcripts: bool = False  # whether those must be speech, with text in its own language

    def batch(self, source: Ragged, target: Ragged, context: Context) -> Batch:
        if isinstance(source, MediaSources):
            assert self.from_media
            return self.from_media(source.media, target, context)
        assert self.make
        return self.make(source, target, context)

    def longest_side(self, longest: int) -> int:
        return (longest - 1) // 2 if self.reads == "joined pairs" else longest


BUILT_IN = {
    "translate": Task(translate, "pairs", from_media=media_tasks.translate),
    "denoise": Task(denoise),
    "span_corruption": Task(span_corruption),
    "lm": Task(lm, needs=("decoder",)),
    "prefix_lm": Task(prefix_lm, needs=("decoder",)),
    "mlm": Task(mlm, needs=("encoder", "masked_head")),
    "tlm": Task(tlm, "joined pairs", ("encoder", "masked_head"), media_tasks.tlm, only_transcripts=True),
    "camlm": Task(camlm, "joined pairs", ("encoder", "masked_head")),
    "next_sentence": Task(next_sentence, needs=("encoder", "masked_head")),
    "btmlm": Task(btmlm, needs=("encoder", "masked_head")),
    "span_boundary": Task(span_boundary, needs=("encoder", "masked_head", "span_head")),
    "w2v_bert": Task(None, "text", ("encoder", "w2v_head"), media_tasks.w2v_bert),
    "matching": Task(None, "pairs", ("encoder", "masked_head"), media_tasks.matching),
    "ctc": Task(None, "pairs", ("encoder", "ctc_head"), media_tasks.ctc, only_transcripts=True),
}


def _users_task(name: str, function: Callable[..., Any], _: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text, room=1)
    made = [function(tokens, context) for tokens in text.tolist()]
    sides = [Ragged.of(side) for side in zip(*made, strict=True)]
    for side in sides:
        if side.lengths.max() > context.longest:
            raise PolymtError(f"{name} made a text of {side.lengths.max()} tokens, and only {context.longest} fit")
        if np.any((side.tokens < 0) | (side.tokens >= len(context.tokenizer))):
            raise PolymtError(f"{name} made an id that is not in the vocabulary")
    return Batch.of(sides[0], sides[1], context.frame).standing_for(text.lengths)


def task_named(name: str) -> Task:
    if name in BUILT_IN:
        return BUILT_IN[name]
    try:
        return Task(partial(_users_task, name, pkgutil.resolve_name(name)))
    except (ImportError, AttributeError) as error:
        raise PolymtError(f"cannot load the task '{name}': {error}. Is its folder in PYTHONPATH?") from None
