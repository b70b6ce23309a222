"""`metrics.jsonl`, and its copy for TensorBoard."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from polymt.core.config.schema import Config
from polymt.core.errors import require
from polymt.core.files import write_lines

MetricsRow = dict[str, Any]
METRICS = "metrics.jsonl"


def read_metrics(run_folder: Path) -> list[MetricsRow]:
    path = run_folder / METRICS
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill can tear the last one
    rows = []
    for line in whole_lines:
        with suppress(ValueError):  # the log is only for watching, so a damaged line stops nothing
            rows += [json.loads(line)] if line.startswith(b"{") else []
    return rows


class MetricsLog:
    def __init__(self, run_folder: Path, *mirrors: Callable[[MetricsRow], None]) -> None:
        self._path, self._mirrors = run_folder / METRICS, mirrors

    def rewind(self, stage: str, step: int, validated: bool = True) -> None:
        """Forget the stage's rows after `step`, and its validation unless `validated`: they will be written again."""

        def stays(row: MetricsRow) -> bool:
            return row["stage"] != stage or row["step"] < step or (row["step"] == step and (validated or "loss" in row))

        write_lines(self._path, map(json.dumps, filter(stays, read_metrics(self._path.parent))))

    def write(self, row: MetricsRow) -> None:
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        for mirror in self._mirrors:
            mirror(row)

    def flush_to_disk(self) -> None:
        with self._path.open("a") as file:
            os.fsync(file.fileno())


@contextmanager
def tensorboard_mirror(config: Config) -> Iterator[Callable[[MetricsRow], None]]:
    """Each stage is a run of TensorBoard's, in RUN/tensorboard/STAGE."""
    if not config.tensorboard:
        yield lambda row: None
        return
    require("tensorboard", extra="tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    writers: dict[str, Any] = {}

    def write(row: MetricsRow) -> None:
        stage, step = row["stage"], row["step"]
        if stage not in writers:  # after a restart, what was logged beyond the checkpoint is hidden
            folder, first_new = config.run_dir / "tensorboard" / stage, step + ("loss" not in row)
            writers[stage] = cleanup.enter_context(SummaryWriter(folder, purge_step=first_new, flush_secs=10))
        for key, value in row.items():
            if key not in ("stage", "step") and value is not None:
                writers[stage].add_scalar(key, value, step)

    with ExitStack() as cleanup:
        yield write
