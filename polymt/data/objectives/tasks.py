"""The training objectives. A task turns clean examples into what the model reads and what it predicts."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from polymt.core.config.languages import is_text_to_text, modality_of
from polymt.core.config.training import TrainSettings
from polymt.core.errors import PolymtError
from polymt.core.ragged import Ragged
from polymt.core.registry import MODALITY_TASKS, TEXT_TASKS
from polymt.data.batch import NO_LABEL, Batch
from polymt.data.objectives import noise
from polymt.data.objectives.augment import augmented
from polymt.data.text.pieces import BOS, EOS
from polymt.data.text.template import SpecialTokens
from polymt.data.text.tokenizer import Tokenizer

_SHARE_WITH_LESS = 0.25
FOLLOWS, DOES_NOT_FOLLOW = EOS, BOS  # no masked token is ever one of these, so the same head serves


@dataclass(frozen=True)
class Context:
    tokenizer: Tokenizer
    longest: int  # the most tokens that a text may have, without its special tokens
    settings: TrainSettings
    has_encoder: bool
    source: str
    target: str
    rng: np.random.Generator
    before: Sequence[Ragged] = ()  # for sources and for targets: the sentences before each, which all end in `</s>`
    varies_context: bool = True

    @property
    def special_tokens(self) -> SpecialTokens:
        return self.tokenizer.special_tokens(self.source, self.target)

    @property
    def mask(self) -> int:
        if self.tokenizer.mask is None:
            raise PolymtError("this task needs a mask, and this tokenizer has none. Prepare with tokenizer.adapt.")
        return self.tokenizer.mask

    @property
    def sentinels(self) -> list[int]:
        if not self.tokenizer.sentinels:
            raise PolymtError("this task needs sentinel tokens, which only a tokenizer that polymt trained has")
        return self.tokenizer.sentinels

    def instances(self, documents: Ragged, room: int = 0) -> Ragged:
        return noise.pack_instances(documents, self.longest - room).joined()

    def masked(self, text: Ragged, in_spans: bool = False) -> tuple[Ragged, Ragged]:
        settings, tokenizer = self.settings.masking, self.tokenizer
        units = tokenizer.starts_word if settings.whole_words or in_spans else np.ones(len(tokenizer), bool)
        hide = partial(noise.mask, text, units, settings.share, self.mask, tokenizer.text_ids, self.rng)
        return hide(noise.geometric_spans(self.rng)) if in_spans else hide()


@dataclass(frozen=True)
class Task:
    make_batch: Callable[[Any, Ragged, Context], Batch]  # from sources and targets; for `text`, only the latter
    reads: Literal["text", "pairs", "joined pairs"] = "text"
    needs: tuple[str, ...] = ("encoder", "decoder")  # the model's stacks, and any task heads
    same_language: bool = False  # whether its pairs are a file and the text in that file's own language

    def longest_side(self, longest: int) -> int:
        return (longest - 1) // 2 if self.reads == "joined pairs" else longest


def task(**traits: Any) -> Callable[[Callable[..., Batch]], Task]:
    """Makes a function a `Task`. A config can name it once it is in `core/registry.py`."""
    return partial(Task, **traits)


def _with_context(source: Ragged, context: Context) -> Ragged:
    """Some get fewer sentences, or none, so that the model can also do without."""
    most, special = context.settings.context, context.special_tokens
    counts = np.full(len(source), most)
    if context.varies_context:
        counts = np.where(
            context.rng.random(len(source)) < _SHARE_WITH_LESS, context.rng.integers(most, size=len(source)), most
        )
    (sources, sizes), (targets, _) = (side.split_at(EOS) for side in context.before)
    pairs, prefixes = zip(sources.tolist(), targets.tolist(), strict=True), []
    for size, count, length in zip(sizes.tolist(), counts.tolist(), source.lengths.tolist(), strict=True):
        *before, _nothing = islice(pairs, size)
        prefixes.append(special.pairs(before[max(len(before) - count, 0) :], room=context.longest - length))
    return Ragged.of(prefixes).followed_by(source)


@task(reads="pairs")
def translate(source: Ragged, target: Ragged, context: Context) -> Batch:
    if (shares := context.settings.augment) and not is_text_to_text(context.target):
        languages = context.source, context.target
        source, target = augmented((source, target), languages, shares, context.tokenizer, context.longest, context.rng)
    batch = Batch.of(_with_context(source, context) if context.before else source, target, context.special_tokens)
    if not context.settings.consistency or is_text_to_text(context.target):
        return batch
    special = context.tokenizer.special_tokens(context.target, context.target)
    return replace(batch, copy=target.wrapped(special.before_source, special.after_source))


@task()
def denoise(_: Ragged, text: Ragged, context: Context) -> Batch:
    """mBART's denoising: the model restores a text whose spans are masked and whose sentences are shuffled."""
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
    return Batch.of(
        noised.truncated(context.longest), instances.joined(), context.special_tokens
    )  # masks can lengthen a text


@task()
def span_corruption(_: Ragged, text: Ragged, context: Context) -> Batch:
    settings, text = context.settings.corruption, context.instances(text, room=1)  # for a sentinel before all of it
    sides = noise.corrupt_spans(text, np.array(context.sentinels), settings.share, settings.span_length, context.rng)
    return Batch.of(*sides, context.special_tokens).standing_for(text.lengths)


@task(needs=("decoder",))
def lm(_: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text)
    return Batch.of(Ragged.empty(len(text)), text, context.special_tokens)


@task(needs=("decoder",))
def prefix_lm(_: Ragged, text: Ragged, context: Context) -> Batch:
    """The encoder reads the prefix. Without an encoder, the decoder reads it and is not scored on it."""
    text = context.instances(text)
    cuts = context.rng.integers(np.minimum(text.lengths - 1, 1), text.lengths)
    in_prefix = text.positions < np.repeat(cuts, text.lengths)
    if context.has_encoder:
        return Batch.of(text.keep(in_prefix), text.keep(~in_prefix), context.special_tokens).standing_for(text.lengths)
    nothing, scored = Ragged.empty(len(text)), text.with_tokens(np.where(in_prefix, NO_LABEL, text.tokens))
    batch = replace(
        Batch.of(nothing, text, context.special_tokens), labels=Batch.of(nothing, scored, context.special_tokens).labels
    )
    return batch.standing_for(text.lengths)


@task(needs=("encoder", "masked"))
def mlm(_: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text)
    return Batch.for_encoder(*context.masked(text)).standing_for(text.lengths)


@task(needs=("encoder", "masked", "span"))
def span_boundary(_: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text)
    batch = Batch.for_encoder(*context.masked(text, in_spans=True)).standing_for(text.lengths)
    return replace(batch, span_labels=batch.masked_labels)


@task(reads="joined pairs", needs=("encoder", "masked"))
def tlm(source: Ragged, target: Ragged, context: Context) -> Batch:
    (first, first_labels), (second, second_labels) = context.masked(source), context.masked(target)
    both = first.wrapped(after=[EOS]).followed_by(second)
    labels = first_labels.wrapped(after=[NO_LABEL]).followed_by(second_labels)
    return Batch.for_encoder(both, labels).standing_for(both.lengths)


@task(reads="joined pairs", needs=("encoder", "masked"))
def camlm(source: Ragged, target: Ragged, context: Context) -> Batch:
    """The masks may see only the other language, so the rest of their own sentence is left out, and its places kept."""
    _, labels = context.masked(target)
    hidden = labels.tokens != NO_LABEL
    masks = target.with_tokens(np.where(hidden, context.mask, NO_LABEL))
    no_labels = source.with_tokens(np.full(len(source.tokens), NO_LABEL)).wrapped(after=[NO_LABEL])
    both = source.wrapped(after=[EOS]).followed_by(masks)
    batch = Batch.for_encoder(both, no_labels.followed_by(labels)).standing_for(both.lengths)
    assert batch.masked_labels is not None
    seen, places = batch.source.tokens != NO_LABEL, batch.source.with_tokens(batch.source.positions)
    return replace(
        batch, source=batch.source.keep(seen), masked_labels=batch.masked_labels.keep(seen), positions=places.keep(seen)
    )


@task(needs=("encoder", "masked"))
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
    both = text.keep(is_first).wrapped(after=[EOS]).followed_by(text.keep(~is_first).take(partners))
    both = both.truncated(context.longest)
    batch = Batch.for_encoder(both, both.with_tokens(np.full(len(both.tokens), NO_LABEL)))
    assert batch.masked_labels is not None
    batch.masked_labels.tokens[batch.masked_labels.starts] = np.where(follows, FOLLOWS, DOES_NOT_FOLLOW)
    return batch.standing_for(text.lengths)


@task(needs=("encoder", "masked"))
def btmlm(_: Ragged, text: Ragged, context: Context) -> Batch:
    """Masks without labels follow the masked text. `training/pseudo_words.py` fills them in another language."""
    text = context.instances(text, room=context.longest - (context.longest - 1) * 3 // 4)
    counts = np.maximum(text.lengths // 4, 1)
    (masked, labels), blanks = context.masked(text), Ragged(np.full(counts.sum(), context.mask, np.int32), counts)
    no_labels = blanks.with_tokens(np.full(counts.sum(), NO_LABEL)).wrapped(before=[NO_LABEL])
    both = masked.wrapped(after=[EOS]).followed_by(blanks)
    return Batch.for_encoder(both, labels.followed_by(no_labels)).standing_for(text.lengths)


def _users_task(name: str, function: Callable[..., Any], _: Ragged, text: Ragged, context: Context) -> Batch:
    text = context.instances(text, room=1)
    made = [function(tokens, context) for tokens in text.tolist()]
    sides = [Ragged.of(side) for side in zip(*made, strict=True)]
    for side in sides:
        if side.lengths.max() > context.longest:
            raise PolymtError(f"{name} made a text of {side.lengths.max()} tokens, and only {context.longest} fit")
        if np.any((side.tokens < 0) | (side.tokens >= len(context.tokenizer))):
            raise PolymtError(f"{name} made an id that is not in the vocabulary")
    return Batch.of(sides[0], sides[1], context.special_tokens).standing_for(text.lengths)


def task_named(name: str, source: str = "") -> Task:
    """A task may have one form for text, and another for a `source` that is a file."""
    if name in MODALITY_TASKS and (modality_of(source) or name not in TEXT_TASKS):
        return MODALITY_TASKS[name]
    if name in TEXT_TASKS:
        return TEXT_TASKS[name]
    try:
        return Task(partial(_users_task, name, pkgutil.resolve_name(name)))
    except (ImportError, AttributeError) as error:
        raise PolymtError(f"cannot load the task '{name}': {error}. Is its folder in PYTHONPATH?") from None
