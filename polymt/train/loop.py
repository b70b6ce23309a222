"""The training loop. It commands a team of ranks, and knows nothing of how they are laid out."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from polymt import console
from polymt.errors import PolymtError
from polymt.files import written_aside
from polymt.layout import checkpoint_folder
from polymt.model.store import SavedModel, TensorFiles
from polymt.stopping import stop_when_ready
from polymt.stream import windows
from polymt.train import checkpoint
from polymt.train.checkpoint import Checkpoint, Progress
from polymt.train.job import TrainJob
from polymt.train.log import MetricsLog, Row
from polymt.train.rank import Launch, Rank, StepReport, Team
from polymt.train.schedule import learning_rate
from polymt.train.validation import validation_groups, validation_metrics

MAX_SKIPPED_IN_A_ROW = 25  # fp16 may need 16 to bring its loss scale down


def train(job: TrainJob, folder: Path, launch: Launch, log: MetricsLog) -> None:
    """Run or resume a stage, until its last checkpoint is in `folder`."""
    job = replace(job, resume=checkpoint.latest_intact(folder))
    if job.resume:
        _check_resumable(job, job.resume)
    progress = deepcopy(job.resume.progress) if job.resume else Progress()
    total, every = job.stage.total_steps, job.stage.checkpoint_every
    log.rewind(job.name, progress.step)
    if progress.step < total:
        with (
            launch(job) as team,
            stop_when_ready() as stopping,
            console.progress(job.name, total, progress.step) as advance,
        ):
            while progress.step < total and not stopping():
                until = min(total, (progress.step // every + 1) * every)
                meter, note = _Meter(progress.tokens), ""
                for reports in _steps(team, range(progress.step + 1, until + 1), stopping):
                    _account(job, progress, reports)
                    if progress.step % job.stage.log_every == 0 or progress.step == total:
                        log.write(row := _row(job, progress, reports[0].grad_norm, meter.rate(progress.tokens)))
                        note = f"loss {row['loss']:.3f}, {row['tokens_per_s']:,.0f} tokens/s"
                    advance(note=note)
                scheduled = progress.step == until
                valid_loss = _validate(job, team, progress.step, log) if scheduled else None
                log.flush_to_disk()
                _save(job, team, folder, progress, scheduled, valid_loss)
                checkpoint.prune(folder, job.stage.keep_checkpoints)
    checkpoint.prune(folder, job.stage.keep_checkpoints)


def _check_resumable(job: TrainJob, saved: Checkpoint) -> None:
    changed = {
        "the model's shape": saved.model.shape != job.shape,
        "the data": saved.data_fingerprint != job.data_fingerprint,
        "the stream's algorithm": saved.stream_version != windows.VERSION,
    }
    if any(changed.values()):
        raise PolymtError(f"{' and '.join(filter(changed.get, changed))} changed since {saved.folder} was written")


def _steps(team: Team, numbers: range, stopping: Callable[[], bool]) -> Iterator[list[StepReport]]:
    """Ranks are always told the next step before they finish this one, so they never wait for the loop."""
    started: deque[Callable[[], list[StepReport]]] = deque()
    for number in numbers:
        started.append(team(Rank.train, number))
        if len(started) == 2:
            yield started.popleft()()
        if stopping():
            break
    while started:
        yield started.popleft()()


def _account(job: TrainJob, progress: Progress, reports: list[StepReport]) -> None:
    first = reports[0]
    progress.step += 1
    progress.tokens += int(first.tokens.sum())
    progress.optimization = first.optimization
    if math.isfinite(first.grad_norm):
        progress.skipped_in_a_row = 0
        losses = np.sum([report.loss_sums for report in reports], axis=0)
        for stream, loss, tokens in zip(job.plan.streams, losses.tolist(), first.tokens.tolist(), strict=True):
            sums = progress.unlogged.setdefault(stream.task, [0.0, 0])
            sums[0] += loss
            sums[1] += tokens
        return
    progress.skipped_in_a_row += 1
    if progress.skipped_in_a_row == 1:
        console.warn(f"{job.name}: skipped step {progress.step}, because its loss or gradient was not finite")
    if progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        raise PolymtError(
            f"{job.name}: the loss or gradient has not been finite for {MAX_SKIPPED_IN_A_ROW} steps, up to step "
            f"{progress.step}. Try a lower lr, a longer warmup, model.norm=pre, or bf16 in place of fp16."
        )


class _Meter:
    def __init__(self, tokens: int) -> None:
        self._time, self._tokens = time.perf_counter(), tokens

    def rate(self, tokens: int) -> float:
        """Tokens a second since the last call."""
        since, before = self._time, self._tokens
        self._time, self._tokens = time.perf_counter(), tokens
        return (tokens - before) / (self._time - since)


def _row(job: TrainJob, progress: Progress, grad_norm: float, tokens_per_s: float) -> Row:
    by_task = {task: sums for task, sums in progress.unlogged.items() if sums[1]}
    progress.unlogged = {}
    tokens = sum(count for _, count in by_task.values())
    return {
        "stage": job.name,
        "step": progress.step,
        "tokens": progress.tokens,
        "loss": sum(loss for loss, _ in by_task.values()) / tokens if tokens else math.nan,
        "grad_norm": grad_norm,
        "lr": learning_rate(job.stage, progress.step),
        "tokens_per_s": round(tokens_per_s, 1),
        "skipped_steps": progress.step - progress.optimization.updates,
        **{f"loss/{task}": loss / count for task, (loss, count) in by_task.items()},
    }


def _validate(job: TrainJob, team: Team, step: int, log: MetricsLog) -> float | None:
    if not validation_groups(job):
        return None
    answers = team(Rank.validate)()
    metrics = validation_metrics(job, np.sum([sums for sums, _ in answers], axis=0), answers[0][1])
    if not metrics:
        return None
    log.write({"stage": job.name, "step": step, **metrics})
    console.say(f"{job.name}: validation loss {metrics['valid_loss']:.3f} at step {step}")
    return metrics["valid_loss"] if math.isfinite(metrics["valid_loss"]) else None


def _save(
    job: TrainJob, team: Team, folder: Path, progress: Progress, scheduled: bool, valid_loss: float | None
) -> None:
    with written_aside(checkpoint_folder(folder, progress.step)) as aside:
        aside.mkdir()
        weights: TensorFiles = {}
        moments: TensorFiles = {}
        for its_weights, its_moments in team(Rank.save, aside)():
            weights |= its_weights
            moments |= its_moments
        model = SavedModel(aside, job.shape, job.history, weights)
        saved = Checkpoint(model, progress, scheduled, valid_loss, job.data_fingerprint, windows.VERSION, moments)
        saved.describe(job.plan.tokenizer)
