"""Telling that training has gone wrong: the loss has exploded, or the model does not read its source."""

import math

from polymt.core.console import warn
from polymt.core.errors import Diverged
from polymt.training.checkpoint import Progress
from polymt.training.job import TrainJob

_WILD_STEPS_TO_STOP, _WILD_STEPS_NOT_TO_SAVE = 25, 2
# Times the loss of guessing, or the stage's first if that is higher. Overfitting alone can double a validation loss.
_WILD, _WILD_IF_OVERFITTED = 2, 10
_LEAST_GAIN_FROM_SOURCES = 0.02  # of the loss


def _starting_loss(job: TrainJob, progress: Progress) -> float:
    return max(math.log(job.model_config.vocab_size), progress.first_loss or 0)


def note_step(job: TrainJob, progress: Progress, loss: float, has_bad_gradient: bool) -> None:
    if math.isfinite(loss):
        progress.first_loss, progress.last_loss = progress.first_loss or loss, loss
    is_wild = has_bad_gradient or not loss <= _WILD * _starting_loss(job, progress)
    progress.wild_in_a_row = progress.wild_in_a_row + 1 if is_wild else 0
    refuse_wild_steps(progress, _WILD_STEPS_TO_STOP)


def refuse_wild_steps(progress: Progress, count: int = _WILD_STEPS_NOT_TO_SAVE) -> None:
    if progress.wild_in_a_row >= count:
        raise Diverged(
            f"the loss or gradient has been far too large, or not finite, for {progress.wild_in_a_row} steps, up to "
            f"step {progress.step}"
        )


def refuse_wild_validation(job: TrainJob, progress: Progress, loss: float) -> None:
    start = _starting_loss(job, progress)
    may_be_overfitted = (progress.last_loss or 0) < start / 2
    if not loss <= (_WILD_IF_OVERFITTED if may_be_overfitted else _WILD) * start:
        raise Diverged(f"the validation loss is {loss:.3g} at step {progress.step}")


def warn_if_sources_are_ignored(job: TrainJob, step: int, right: float, shuffled: float) -> None:
    """Both are validation losses: with each target's own source, and with another line's."""
    if shuffled - right >= _LEAST_GAIN_FROM_SOURCES * right:
        return
    ways = {
        "more steps": job.stage.total_steps < 1000,
        "model.norm=pre": job.model_config.norm == "post" and not job.history.imported,
        "a first stage with `tasks: {denoise: 1}`": "denoise" not in job.history.tasks and not job.history.imported,
        "a pretrained `model.init`": not job.history.imported,
        "a lower lr": True,
    }
    advice = f"Check that the bitext is aligned, and try {', '.join(filter(ways.get, ways))} or more data."
    warn(
        f"{job.name}: at step {step}, the model ignores its source: the validation loss is {right:.2f} with the right "
        f"sources, and {shuffled:.2f} with shuffled ones. "
        + (advice if 3 * step >= job.stage.total_steps else "This early, that may still pass.")
    )
