"""`metrics.jsonl`, and its copies elsewhere."""

import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from polymt.files import write_lines

Row = dict[str, Any]
METRICS = "metrics.jsonl"


def read_metrics(run_folder: Path) -> list[Row]:
    path = run_folder / METRICS
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill can tear the last one
    rows = []
    for line in whole_lines:
        with suppress(ValueError):  # the log is only for watching, so a damaged line stops nothing
            rows += [json.loads(line)] if line.startswith(b"{") else []
    return rows


class MetricsLog:
    def __init__(self, run_folder: Path, *mirrors: Callable[[Row], None]) -> None:
        self._path, self._mirrors = run_folder / METRICS, mirrors

    def rewind(self, stage: str, step: int, validated: bool = True) -> None:
        """Forget the stage's rows after `step`, and its validation unless `validated`: they will be written again."""

        def stays(row: Row) -> bool:
            return row["stage"] != stage or row["step"] < step or (row["step"] == step and (validated or "loss" in row))

        write_lines(self._path, map(json.dumps, filter(stays, read_metrics(self._path.parent))))

    def write(self, row: Row) -> None:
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
