"""The training loop. It commands a team of ranks, and knows nothing of how they are laid out."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import fmean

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
from polymt.train.log import MetricsLog
from polymt.train.rank import Launch, Rank, StepReport, Team
from polymt.train.rows import Meter, training_row
from polymt.train.validation import scored_directions, validation_groups, validation_metrics

MAX_SKIPPED_IN_A_ROW = 25  # fp16 may need 16 to bring its loss scale down


def train(job: TrainJob, folder: Path, launch: Launch, log: MetricsLog) -> None:
    """Run or resume a stage, until its last checkpoint is in `folder`."""
    job = replace(job, resume=checkpoint.latest_intact(folder))
    if job.resume:
        _check_resumable(job, job.resume)
    progress = deepcopy(job.resume.progress) if job.resume else Progress()
    total, every = job.stage.total_steps, job.stage.checkpoint_every
    log.rewind(job.name, progress.step)

    def goes_on() -> bool:
        return progress.step < total and progress.since_best < (job.stage.patience or math.inf)

    if goes_on():
        with (
            launch(job) as team,
            stop_when_ready() as stopping,
            console.progress(job.name, total, progress.step) as advance,
        ):
            while goes_on() and not stopping():
                until = min(total, (progress.step // every + 1) * every)
                meter, note = Meter(job), ""
                for reports in _steps(team, range(progress.step + 1, until + 1), stopping):
                    _account(job, progress, reports)
                    meter.add(reports)
                    if progress.step % job.stage.log_every == 0 or progress.step == total:
                        log.write(row := training_row(job, progress, reports[0].grad_norm) | meter.read())
                        note = f"loss {row['loss']:.3f}, {row['tokens_per_s']:,.0f} tokens/s"
                    advance(note=note)
                _validate_and_save(job, team, folder, progress, log, scheduled=progress.step == until)
                checkpoint.prune(folder, job.stage.keep_checkpoints)
    if progress.step < total:
        console.say(f"{job.name}: stopped early at step {progress.step}: {progress.since_best} validations set no best")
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
            sums = progress.unlogged.setdefault(f"{stream.task}/{stream.target}", [0.0, 0])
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


def _validate(job: TrainJob, team: Team, model: SavedModel, step: int, log: MetricsLog) -> float | None:
    """Lower is better."""
    answers = team(Rank.validate)() if validation_groups(job) else []
    metrics = answers and validation_metrics(job, np.sum([sums for sums, _ in answers], axis=0), answers[0][1])
    if not metrics:
        return None
    cost, name = metrics["valid_loss"], job.stage.valid_metric
    shown = f"loss {cost:.3f}"
    if scored_directions(job):
        scores = dict(sorted(item for own in team(Rank.score, model, len(answers))() for item in own.items()))
        cost = -fmean(scores.values())
        metrics, shown = metrics | {f"valid_{name}": -cost} | scores, f"{shown}, {name} {-cost:.1f}"
    log.write({"stage": job.name, "step": step, **metrics})
    console.say(f"{job.name}: validation {shown} at step {step}")
    return cost if math.isfinite(cost) else None


def _validate_and_save(
    job: TrainJob, team: Team, folder: Path, progress: Progress, log: MetricsLog, scheduled: bool
) -> None:
    with written_aside(checkpoint_folder(folder, progress.step)) as aside:
        aside.mkdir()
        weights: TensorFiles = {}
        moments: TensorFiles = {}
        for its_weights, its_moments in team(Rank.save, aside)():
            weights |= its_weights
            moments |= its_moments
        model, cost = SavedModel(aside, job.shape, job.history, weights), None
        model.describe(job.plan.tokenizer)
        if scheduled:
            progress.validated(cost := _validate(job, team, model, progress.step, log))
        log.flush_to_disk()
        Checkpoint(model, progress, scheduled, cost, job.data_fingerprint, windows.VERSION, moments).describe()
