"""Validation loss for each direction and language that a stage trains, with the same noise every time."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from polymt.config.languages import is_task
from polymt.corpus.ragged import Ragged
from polymt.seeds import generator
from polymt.stream.batch import Batch
from polymt.stream.tasks import TASKS, TaskContext
from polymt.text.tokenizer import Tokenizer
from polymt.train.job import TrainJob

Group = tuple[str, tuple[str, ...]]  # a task, and its direction or its one language


def validation_groups(job: TrainJob) -> list[Group]:
    trained: set[Group] = set()
    for stream in job.plan.streams:
        directions: set[Group] = {(stream.task, (source, stream.target)) for source in stream.sources}
        trained |= directions or {(stream.task, (stream.target,))}
    return sorted(group for group in trained if any(set(group[1]) <= set(valid.languages) for valid in job.valid))


def validation_batch(job: TrainJob) -> Batch:
    tokenizer = Tokenizer(job.plan.tokenizer)
    context = TaskContext(tokenizer, job.plan.longest, job.plan.noise)

    @cache
    def encoded(index: int, language: str) -> Ragged:
        return Ragged.of(tokenizer.encode(job.valid[index].lines(language)))

    batches = []
    for group, (task, languages) in enumerate(validation_groups(job)):
        for index, valid in enumerate(job.valid):
            if set(languages) <= set(valid.languages):
                source, target = encoded(index, languages[0]), encoded(index, languages[-1])
                source = source.truncated(job.plan.longest) if is_task(languages[-1]) else source
                filled = (source.lengths > 0) & (target.lengths > 0)
                sides = TASKS[task](
                    source.take(filled), target.take(filled), context, generator(valid.name, *languages)
                )
                batches.append(Batch.of(*sides, tokenizer.frame(languages[0], languages[-1]), group))
    return Batch.concatenate(batches)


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
