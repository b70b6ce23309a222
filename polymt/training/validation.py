"""Validation of each direction and language that a stage trains, with the same noise every time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress

import numpy as np

from polymt.core.config.languages import is_text_to_text, modality_of
from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.batch import Batch
from polymt.data.modalities import attached_sources
from polymt.data.objectives.tasks import Context, task_named
from polymt.data.text.lines import normalize
from polymt.data.text.metrics import sacrebleu_metric
from polymt.data.text.pieces import EOS
from polymt.data.text.tokenizer import Tokenizer
from polymt.inference.compose import translate_held_out
from polymt.inference.options import TranslateOptions
from polymt.inference.search.searcher import Searcher
from polymt.models.io.saved import SavedModel
from polymt.training.job import TrainJob

ValidationGroup = tuple[str, tuple[str, ...]]  # a task, and its direction or its one language
_MICRO_BATCHES_AT_ONCE = 16  # enough to sort by length
_DIRECTIONS_TO_SHUFFLE, _LINES_TO_SHUFFLE = 8, 128


def validation_groups(job: TrainJob) -> list[ValidationGroup]:
    trained: set[ValidationGroup] = set()
    for stream in job.plan.streams:
        directions: set[ValidationGroup] = {(stream.task, (source, stream.target)) for source in stream.sources}
        trained |= directions or {(stream.task, (stream.target,))}
    covered = [set(valid.languages) for valid in job.valid]
    return sorted(group for group in trained if any(languages.issuperset(group[1]) for languages in covered))


def _sentences_before(lines: Ragged, starts: frozenset[int], count: int) -> Ragged:
    """As a shard's column of context has them."""
    before, contexts = list[list[int]](), []
    for number, ids in enumerate(lines.tolist()):
        before = [] if number in starts else before[-count:]
        contexts.append([id_ for sentence in before for id_ in (*sentence, EOS)])
        before.append(ids)
    return Ragged.of(contexts)


def _validation_parts(job: TrainJob, groups: Sequence[ValidationGroup]) -> Iterator[Batch]:
    plan, tokenizer = job.plan, Tokenizer(job.plan.tokenizer)
    settings = job.stage.model_copy(update={"consistency": 0, "augment": None, "spec_augment": False})

    @cache
    def encoded(index: int, language: str) -> Ragged:
        """A file has one token, which shows that it is there."""
        lines = job.valid[index].lines(language)
        return Ragged.of(
            [[0] if line else [] for line in lines] if modality_of(language) else tokenizer.encode(lines, language)
        )

    for group, (name, languages) in enumerate(groups):
        task = task_named(name, languages[0])
        for index, valid in enumerate(job.valid):
            if not set(languages) <= set(valid.languages):
                continue
            rng = generator(valid.name, *languages)
            context = Context(tokenizer, plan.longest, settings, plan.has_encoder, languages[0], languages[-1], rng)
            source, target = encoded(index, languages[0]), encoded(index, languages[-1])
            if is_text_to_text(languages[-1]) and not modality_of(languages[0]):
                source = source.truncated(plan.longest)
            usable = (source.lengths > 0) & (target.lengths > 0)
            if task.reads != "text":
                usable &= np.maximum(source.lengths, target.lengths) <= task.longest_side(plan.longest)
            if usable.any():
                if job.stage.context and valid.has_documents:
                    starts = valid.document_starts()
                    before = [
                        _sentences_before(side, starts, job.stage.context).take(usable) for side in (source, target)
                    ]
                    context = replace(context, before=before, varies_context=False)
                source = source.take(usable)
                if modality_of(languages[0]):
                    stored = valid.stored(compress(valid.lines(languages[0]), usable))
                    source = attached_sources(languages[0], stored, plan.modalities)
                yield task.make_batch(source, target.take(usable), context).in_group(group)


def validation_batches(job: TrainJob, tokens_at_once: int) -> Iterator[Batch]:
    """A few directions at a time, since all of them may not fit in memory."""
    parts, tokens = [], 0
    for part in _validation_parts(job, validation_groups(job)):
        parts.append(part)
        tokens += int(part.sizes().sum())
        if tokens >= _MICRO_BATCHES_AT_ONCE * tokens_at_once:
            yield Batch.concatenate(parts)
            parts, tokens = [], 0
    if parts:
        yield Batch.concatenate(parts)


def right_and_shuffled(job: TrainJob) -> Iterator[Batch]:
    """Some pairs in group 0; and in group 1 their targets, each with another source of about the same length."""
    groups = [group for group in validation_groups(job) if group[0] == "translate"]
    for part in _validation_parts(job, groups[:: len(groups) // _DIRECTIONS_TO_SHUFFLE + 1]):
        rows = np.arange(len(part))[:: len(part) // _LINES_TO_SHUFFLE + 1]
        right = part.take(rows[np.argsort(part.source.lengths[rows], kind="stable")]).in_group(0)
        if len(right) > 1:
            others = right.take(np.roll(np.arange(len(right)), 1))
            shuffled = replace(right, source=others.source, attachments=others.attachments)
            yield Batch.concatenate([right, shuffled.in_group(1)])


def scored_directions(job: TrainJob) -> list[tuple[str, ...]]:
    translated = [languages for task, languages in validation_groups(job) if task == "translate"]
    return translated if job.stage.valid_metric != "loss" else []


def validation_scores(
    job: TrainJob, model: SavedModel, directions: Sequence[tuple[str, ...]], device: str
) -> dict[str, float]:
    """Of greedy translations, over all the validation sets that have the direction."""
    if not directions:
        return {}
    searcher, scores = Searcher(model, device), {}
    for source, target in directions:
        translated, references = list[str](), list[str]()
        for valid in job.valid:
            if {source, target} <= set(valid.languages):
                wanted = valid.lines(target)
                lines = [line if reference else "" for line, reference in zip(valid.lines(source), wanted, strict=True)]
                options = TranslateOptions(source, target, Search(beam=1), direct=True, context=model.history.context)
                made = translate_held_out(searcher, valid, lines, options, retries=False)
                translated += [normalize(translation.best) for translation in compress(made, lines)]
                references += compress(wanted, lines)
        if references:
            # Lines of two words have no 4-grams, and would all score 0.
            metric = sacrebleu_metric(job.stage.valid_metric, target, references, effective_order=True)
            found = metric.corpus_score(translated, None)
            scores[f"valid_{job.stage.valid_metric}/{source}-{target}"] = found.score
    return scores


def validation_metrics(job: TrainJob, sums: np.ndarray, tokens: Sequence[int]) -> dict[str, float]:
    """`valid_loss` is the mean over each task's directions or languages, weighted as the stage weights its tasks."""
    metrics: dict[str, float] = {}
    by_task: dict[str, list[float]] = {}
    for (task, languages), total, count in zip(validation_groups(job), sums, tokens, strict=True):
        if count:
            loss = float(total / count)
            by_task.setdefault(task, []).append(loss)
            if task == "translate":
                metrics[f"valid_perplexity/{'-'.join(languages)}"] = math.exp(min(loss, 700))
            else:
                metrics[f"valid_{task}_loss/{'-'.join(languages)}"] = loss
    if not by_task:
        return {}
    means, weights = [np.mean(losses) for losses in by_task.values()], [job.stage.tasks[task] for task in by_task]
    return {"valid_loss": float(np.average(means, weights=weights)), **metrics}
