"""What a training row of `metrics.jsonl` holds."""

import math
import time

import numpy as np

from polymt.models.pipeline import flops_per_token
from polymt.training.checkpoint import Progress
from polymt.training.job import TrainJob
from polymt.training.logging.metrics import MetricsRow
from polymt.training.optim.base import learning_rate
from polymt.training.worker import Report

TIMING_KEYS = ("tokens_per_s", "data_wait", "tflops", "mfu")  # all that differs when a run is repeated


class Meter:
    def __init__(self, job: TrainJob) -> None:
        self._flops_per_token = flops_per_token(job.model_config)
        self._since, self._tokens, self._waited, self._peak = time.perf_counter(), 0, 0.0, 0.0

    def add(self, reports: list[Report]) -> None:
        self._tokens += int(reports[0].tokens.sum())
        self._waited += max(report.waited for report in reports)
        self._peak = sum(report.peak_flops or 0 for report in reports)

    def read(self) -> MetricsRow:
        """The rates since the last call."""
        seconds = time.perf_counter() - self._since
        flops = self._flops_per_token * self._tokens / seconds
        rates = [round(self._tokens / seconds, 1), round(self._waited / seconds, 4), float(f"{flops / 1e12:.3g}")]
        self._since, self._tokens, self._waited = self._since + seconds, 0, 0.0
        return dict(zip(TIMING_KEYS, rates + ([round(flops / self._peak, 3)] if self._peak else []), strict=False))


def training_row(job: TrainJob, progress: Progress, grad_norm: float) -> MetricsRow:
    """It takes the losses that `progress` has summed since the last row."""
    sums: dict[str, np.ndarray] = {}
    for name, (loss, tokens) in sorted(progress.unlogged.items()):
        if tokens:
            for key in ("loss", f"loss/{name.partition('/')[0]}", f"loss/{name}"):
                sums[key] = sums.get(key, 0) + np.array([loss, tokens])
    progress.unlogged = {}
    return {
        "stage": job.name,
        "step": progress.step,
        "tokens": progress.tokens,
        "loss": math.nan,
        "grad_norm": grad_norm,
        "lr": learning_rate(job.stage, progress.step),
        "skipped_steps": progress.step - progress.optimization.updates,
    } | {key: float(loss / tokens) for key, (loss, tokens) in sums.items()}
