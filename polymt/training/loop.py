"""The training loop. It commands a group of workers, whatever their layout, and commits their checkpoints."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from polymt.core import console
from polymt.core.errors import Diverged, PolymtError
from polymt.core.files import atomic_write, checkpoint_folder, committed
from polymt.core.stopping import stop_when_ready
from polymt.data.loader import windows
from polymt.models.io.saved import Adapter, SavedModel
from polymt.training import checkpoint, divergence
from polymt.training.checkpoint import Checkpoint, Progress
from polymt.training.job import TrainJob
from polymt.training.logging.meter import Meter, training_row
from polymt.training.logging.metrics import MetricsLog
from polymt.training.validation import scored_directions, validation_groups, validation_metrics
from polymt.training.worker import Futures, Launch, Report, TrainWorker, WorkerGroup, WrittenShard

_SECONDS_PER_RANGE = 2.0  # a signal to stop waits for two ranges


class PendingCheckpoint:
    """The ranks begin to write at once. If `cleanup` ends before `commit`, their files are deleted."""

    def __init__(
        self,
        job: TrainJob,
        worker_group: WorkerGroup,
        folder: Path,
        progress: Progress,
        scheduled: bool,
        cleanup: ExitStack,
    ) -> None:
        self._job = job
        self._worker_group = worker_group
        self._progress = deepcopy(progress)
        self._scheduled = scheduled
        self._final, self._renaming = checkpoint_folder(folder, progress.step), cleanup.enter_context(ExitStack())
        self._aside = self._renaming.enter_context(atomic_write(self._final))
        self._aside.mkdir()
        self._written: list[WrittenShard] = []
        self._ranks = len(worker_group.start(TrainWorker.begin_writing, self._aside).wait())

    def note(self, written: Sequence[WrittenShard | None]) -> bool:
        """Whether all ranks have now finished."""
        self._written += filter(None, written)
        return len(self._written) == self._ranks

    def _adapter(self) -> Adapter | None:
        base, lora = self._job.init, self._job.stage.lora
        if not (base and lora):
            return None
        return Adapter(
            os.path.relpath(base.folder.resolve(), self._final.resolve()), base.fingerprint, lora.rank, lora.scale
        )

    def commit(self, log: MetricsLog, awaits_validation: bool = False) -> Checkpoint:
        """It waits for the ranks, unless they have finished. Then they must have no other work."""
        if len(self._written) < self._ranks:
            self.note(self._worker_group.start(TrainWorker.finish_writing).wait())
        weights, state = (
            {name: file for files in kind for name, file in sorted(files.items())}
            for kind in zip(*self._written, strict=True)
        )
        job = self._job
        with self._renaming:
            model = SavedModel(
                self._aside, job.model_config, job.history, dict(sorted(weights.items())), self._adapter()
            )
            model.save_metadata(job.plan.tokenizer)
            log.flush_to_disk()
            stream = job.data_fingerprint, windows.VERSION
            Checkpoint(model, self._progress, self._scheduled, None, *stream, state, awaits_validation).save_metadata()
        return Checkpoint.open(self._final)


def train(job: TrainJob, folder: Path, launch: Launch, log: MetricsLog) -> None:
    """Run or resume a stage, until its last checkpoint is in `folder`."""
    job = replace(job, resume=checkpoint.latest_intact(folder, job.stage))
    if job.resume:
        _check_resumable(job, job.resume)
    progress = deepcopy(job.resume.progress) if job.resume else Progress()
    unvalidated = job.resume if job.resume and job.resume.awaits_validation else None
    log.rewind(job.name, progress.step, validated=not unvalidated)
    if unvalidated or _goes_on(job, progress):
        with ExitStack() as cleanup, launch(job) as worker_group, stop_when_ready() as stopping:
            loop = _Loop(job, worker_group, folder, progress, log, cleanup)
            if unvalidated:
                loop.validate(unvalidated)
            loop.run(stopping)
    if progress.step < job.stage.total_steps:
        reason = "the time is up" if _goes_on(job, progress) else f"{progress.since_best} validations set no best"
        console.say(f"{job.name}: stopped early at step {progress.step}: {reason}")
    checkpoint.prune(folder, job.stage.keep_checkpoints)


def _goes_on(job: TrainJob, progress: Progress) -> bool:
    return progress.step < job.stage.total_steps and progress.since_best < (job.stage.patience or math.inf)


class _Loop:
    def __init__(
        self,
        job: TrainJob,
        worker_group: WorkerGroup,
        folder: Path,
        progress: Progress,
        log: MetricsLog,
        cleanup: ExitStack,
    ) -> None:
        self._job = job
        self._worker_group = worker_group
        self._folder = folder
        self._progress = progress
        self._log = log
        self._cleanup, self._validates = cleanup, bool(validation_groups(job))
        self._pending: PendingCheckpoint | None = None
        self._steps_per_range = 1

    def run(self, stopping: Callable[[], bool]) -> None:
        job, progress = self._job, self._progress
        total, every = job.stage.total_steps, job.stage.checkpoint_every

        def is_late() -> bool:
            return time.time() > job.deadline

        with console.progress(job.name, total, progress.step) as advance:
            while _goes_on(job, progress) and not stopping():
                until = min(total, (progress.step // every + 1) * every)
                meter, note = Meter(job), ""
                for reports in self._ranges(until, lambda: stopping() or is_late()):
                    _account(job, progress, reports)
                    meter.add(reports)
                    if progress.step % job.stage.log_every == 0 or progress.step == total:
                        self._log.write(row := training_row(job, progress, reports[0].grad_norms[-1]) | meter.read())
                        note = f"loss {row['loss']:.3f}, {row['tokens_per_s']:,.0f} tokens/s"
                    advance(len(reports[0].grad_norms), note=note)
                    if self._pending and self._pending.note([report.written for report in reports]):
                        self._commit()
                is_last = is_late()
                self._save(scheduled=progress.step == until or is_last)
                if is_last:
                    break
        self._commit()

    def _ranges(self, until: int, stopping: Callable[[], bool]) -> Iterator[list[Report]]:
        """Ranks are told a range of steps, and the next before they finish it, so they never wait for the loop."""
        started, told, every = deque[Futures](), self._progress.step, self._job.stage.log_every
        since = time.monotonic()
        while started or told < until:
            while len(started) < 2 and told < until:
                last = min(until, told + self._steps_per_range, (told // every + 1) * every)
                started.append(self._worker_group.start(TrainWorker.train, range(told + 1, last + 1)))
                told = last
            reports = started.popleft().wait()
            seconds, since = time.monotonic() - since, time.monotonic()
            self._steps_per_range = max(int(_SECONDS_PER_RANGE * len(reports[0].grad_norms) / seconds), 1)
            yield reports
            until = told if stopping() else until

    def _save(self, scheduled: bool) -> None:
        """Training goes on while it is written, unless it is to be validated: that must wait for the commit."""
        self._commit()
        divergence.refuse_wild_steps(self._progress)
        self._pending = PendingCheckpoint(
            self._job, self._worker_group, self._folder, self._progress, scheduled, self._cleanup
        )
        if scheduled and self._validates:
            pending, self._pending = self._pending, None
            self.validate(pending.commit(self._log, awaits_validation=True))

    def _commit(self) -> None:
        if self._pending:
            self._pending.commit(self._log)
            self._pending = None
            checkpoint.prune(self._folder, self._job.stage.keep_checkpoints)
            committed()

    def validate(self, saved: Checkpoint) -> None:
        try:
            cost = _validate(self._job, self._worker_group, saved.model, self._progress, self._log)
        except Diverged:
            checkpoint.set_aside(saved.folder, "diverged")
            raise
        self._progress.validated(cost)
        self._log.flush_to_disk()
        replace(saved, progress=self._progress, valid_loss=cost, awaits_validation=False).save_metadata()
        checkpoint.prune(self._folder, self._job.stage.keep_checkpoints)
        committed()


def _check_resumable(job: TrainJob, saved: Checkpoint) -> None:
    changed = {
        "the model's shape": saved.model.config != job.model_config,
        "the data": saved.data_fingerprint != job.data_fingerprint,
        "the stream's algorithm": saved.stream_version != windows.VERSION,
    }
    if any(changed.values()):
        raise PolymtError(f"{' and '.join(filter(changed.get, changed))} changed since {saved.folder} was written")


def _account(job: TrainJob, progress: Progress, reports: list[Report]) -> None:
    first, loss_sums = reports[0], np.sum([report.loss_sums for report in reports], axis=0)
    steps = zip(loss_sums.tolist(), first.tokens.tolist(), first.grad_norms, first.optimizations, strict=True)
    for losses, tokens, grad_norm, optimization in steps:
        is_skipped = not math.isfinite(grad_norm)
        finds_loss_scale = optimization.loss_scale < progress.optimization.loss_scale
        progress.step, progress.optimization = progress.step + 1, optimization
        progress.tokens += sum(tokens)
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if is_skipped else 0
        if progress.skipped_in_a_row == 1:
            console.warn(f"{job.name}: skipped step {progress.step}, because its loss or gradient was not finite")
        divergence.note_step(job, progress, sum(losses) / max(sum(tokens), 1), is_skipped and not finds_loss_scale)
        if is_skipped:
            continue
        for (task, target), loss, count in zip(job.plan.groups, losses, tokens, strict=True):
            sums = progress.unlogged.setdefault(f"{task}/{target}", [0.0, 0])
            sums[0] += loss
            sums[1] += count


def _summed(
    worker_group: WorkerGroup, method: Callable[[TrainWorker], tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, int]:
    """Each group's loss and tokens, and the number of ranks."""
    answers = worker_group.start(method).wait()
    return np.sum([sums for sums, _ in answers], axis=0), answers[0][1], len(answers)


def _validate(
    job: TrainJob, worker_group: WorkerGroup, model: SavedModel, progress: Progress, log: MetricsLog
) -> float | None:
    """Lower is better."""
    (sums, tokens, ranks), step = _summed(worker_group, TrainWorker.validate), progress.step
    metrics = validation_metrics(job, sums, tokens.tolist())
    if not metrics:
        return None
    cost, name = metrics["valid_loss"], job.stage.valid_metric
    divergence.refuse_wild_validation(job, progress, cost)
    shown = f"loss {cost:.3f}"
    if scored_directions(job):
        scores = dict(
            sorted(
                item
                for of_worker in worker_group.start(TrainWorker.score, model, ranks).wait()
                for item in of_worker.items()
            )
        )
        cost = -fmean(scores.values())
        metrics, shown = metrics | {f"valid_{name}": -cost} | scores, f"{shown}, {name} {-cost:.1f}"
    log.write({"stage": job.name, "step": step, **metrics})
    console.say(f"{job.name}: validation {shown} at step {step}")
    sums, tokens, _ = _summed(worker_group, TrainWorker.validate_with_shuffled_sources)
    if tokens.all():
        divergence.warn_if_sources_are_ignored(job, step, *sums / tokens)
    return cost
