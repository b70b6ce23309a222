"""A grid of settings, each point of which is an ordinary run: a trial.

Trials know of each other only through their folders. So they run alike in one process, on Ray and as a SLURM array.
"""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import filelock
import regex

from polymt.core.config.load import check_values, read_config, save_config
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Cluster, Config
from polymt.core.console import say, warn
from polymt.core.errors import Diverged, PolymtError, redacted
from polymt.core.files import RUN_FORMAT, atomic_write, fingerprint, read_versioned, write_json, write_lines
from polymt.core.stopping import stop_at_once
from polymt.data.shards.manifest import MANIFEST
from polymt.data.shards.remote import open_prepared
from polymt.distributed.workers import workers_for
from polymt.pipeline.check import outlook_of
from polymt.pipeline.folder import checked_config, refuse_changes
from polymt.pipeline.run import PREPARE, run_config
from polymt.pipeline.stages.base import StageRecord
from polymt.training.logging.metrics import METRICS, MetricsRow, read_metrics

RECORD = "sweep.json"
MOST_TRIALS = 1000
_ENDED = "ended.json"  # in the folder of a trial that will not finish
_FEWEST_TO_COMPARE = 2
_VALUE = regex.compile(r"""(?:[^,\[\]{}'"]|'[^']*'|"[^"]*"|(?<nested>[\[{](?:[^\[\]{}]|(?&nested))*[\]}]))*""")


def _values(argument: str) -> tuple[str, list[str]]:
    """A comma within brackets or quotes belongs to its value."""
    key, equals, written = argument.partition("=")
    values = [found[0] for found in _VALUE.finditer(written) if found[0]]
    if not (key and equals) or ",".join(values) != written or len(set(values)) < len(values) or not values:
        raise PolymtError(f"'{argument}' is not KEY=VALUE,VALUE with distinct values, as in train.lr=0.001,0.003")
    if key == "run_dir":
        raise PolymtError("--out names the sweep's folder: leave out run_dir")
    return key, values


def _name_of(values: dict[str, str]) -> str:
    plain = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
    is_safe = regex.fullmatch(r"[\w.+-]{1,80}", plain)
    return plain if is_safe else f"trial-{fingerprint(values)[:10]}"


@dataclass(frozen=True)
class Trial:
    folder: Path
    values: dict[str, str]  # of the keys that are swept

    @property
    def config_file(self) -> Path:
        return self.folder.parent / "configs" / f"{self.folder.name}.yaml"

    @cached_property
    def config(self) -> Config:
        return checked_config(read_config(self.config_file))

    @property
    def judged_stage(self) -> str:
        return list(self.config.train_stages)[-1]

    @property
    def metric(self) -> str:
        return self.config.train_stages[self.judged_stage].valid_metric

    def curve(self) -> dict[int, float]:
        """Its last train stage's validations, by step."""
        key, rows = f"valid_{self.metric}", read_metrics(self.folder)
        return {row["step"]: row[key] for row in rows if row["stage"] == self.judged_stage and row.get(key) is not None}

    def cost(self, value: float) -> float:
        return value if self.metric == "loss" else -value

    def has_finished(self, stage: str) -> bool:
        if stage == PREPARE:
            return (self.folder / PREPARE / MANIFEST).exists()
        return (record := StageRecord.read(self.folder / stage)) is not None and record.result is not None

    @property
    def ending(self) -> str | None:
        """Why it will not finish."""
        return read_versioned(self.folder / _ENDED, RUN_FORMAT)["why"] if (self.folder / _ENDED).exists() else None

    @cached_property
    def lineage(self) -> dict[str, str]:
        """For the data and each stage, a fingerprint of all that decides it."""
        whole = self.config.model_dump(mode="json")
        so_far: list[Any] = [whole["data"], whole["model"]["init"]]
        found = {PREPARE: fingerprint(so_far)}
        so_far += [whole["seed"], whole["model"], whole["cluster"]]
        for name, stage in whole["stages"].items():
            so_far.append([name, stage])
            found[name] = fingerprint(so_far)
        return found


class StoppedEarly(Exception):
    pass


@dataclass(frozen=True)
class Sweep:
    folder: Path
    trials: list[Trial]
    stops_early: bool

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        saved = read_versioned(folder / RECORD, RUN_FORMAT)
        return cls(
            folder, [Trial(folder / name, values) for name, values in saved["trials"].items()], saved["stops_early"]
        )

    def _stop_if_behind(self, trial: Trial, row: MetricsRow) -> None:
        """The median rule, from a third of the stage on: at first the lower rates always seem worse."""
        stage, value = trial.config.train_stages[trial.judged_stage], row.get(f"valid_{trial.metric}")
        if (
            row["stage"] != trial.judged_stage
            or value is None
            or not stage.total_steps / 3 <= row["step"] < (stage.total_steps or math.inf)
        ):
            return
        setting = {key: value for key, value in trial.values.items() if key != "seed"}
        rivals = [other for other in self.trials if not setting.items() <= other.values.items()]
        others = [trial.cost(curve[row["step"]]) for curve in map(Trial.curve, rivals) if row["step"] in curve]
        if len(others) >= _FEWEST_TO_COMPARE and trial.cost(value) > median(others):
            raise StoppedEarly(f"stopped at step {row['step']}")

    def _share(self, trial: Trial, stage: str, twins: Sequence[Trial], overrides: Sequence[str]) -> None:
        """The first of the trials that have it in common does it, and the others link to its files."""
        with filelock.FileLock(self.folder / "configs" / f".{trial.lineage[stage][:16]}.lock"):
            done = next((twin for twin in twins if twin.has_finished(stage)), None)
            if done and not (trial.folder / stage).exists():
                rows = [row for row in read_metrics(trial.folder) if row["stage"] != stage]
                if rows := rows + [row for row in read_metrics(done.folder) if row["stage"] == stage]:
                    write_lines(trial.folder / METRICS, map(json.dumps, rows))
                with atomic_write(trial.folder / stage) as temporary:
                    shutil.copytree(done.folder / stage, temporary, copy_function=os.link)
            run_config(checked_config(read_config(trial.config_file, overrides)), only=stage)

    def run_trial(self, number: int, overrides: Sequence[str] = ()) -> None:
        trial = self.trials[number]
        if trial.ending:
            return
        say(f"Trial {number + 1} of {len(self.trials)}: {trial.folder.name}", style="bold")
        try:
            for stage, key in trial.lineage.items():
                twins = [other for other in self.trials if other is not trial and other.lineage.get(stage) == key]
                if twins and (stage != PREPARE or isinstance(trial.config.data, Recipe)):
                    self._share(trial, stage, twins, overrides)
            watchers = [partial(self._stop_if_behind, trial)] if self.stops_early else []
            run_config(checked_config(read_config(trial.config_file, overrides)), watchers=watchers)
        except (StoppedEarly, Diverged) as error:
            why = str(error) if isinstance(error, StoppedEarly) else "diverged"
            (say if isinstance(error, StoppedEarly) else warn)(f"{trial.folder.name}: {error}")
            write_json(trial.folder / _ENDED, {"format": RUN_FORMAT, "why": why})


def _require_comparable(configs: Sequence[Config]) -> None:
    if not all(config.train_stages for config in configs):
        raise PolymtError("a sweep ranks its trials by their last train stage, and this config has none")
    metrics = {list(config.train_stages.values())[-1].valid_metric for config in configs}
    if len(metrics) > 1:
        raise PolymtError("trials with different `valid_metric`s cannot be ranked")
    data = [config.data.model_dump() if isinstance(config.data, Recipe) else config.data for config in configs]
    units = {fingerprint([one, config.model.init]) for one, config in zip(data, configs, strict=True)}
    if metrics == {"loss"} and len(units) > 1:
        raise PolymtError(
            "these trials have different tokenizers, so their losses do not compare. Add train.valid_metric=chrf"
        )
    for config in configs:
        if not (config.data if isinstance(config.data, Recipe) else open_prepared(config.data)).valid:
            raise PolymtError("a sweep ranks its trials on a validation set, and this data has none")


def plan_sweep(config: Path, arguments: Sequence[str], folder: Path, stops_early: bool) -> Sweep:
    """Every trial is checked before any runs. Values may be added to a sweep that has begun."""
    grid = dict(map(_values, arguments))
    if len(grid) < len(arguments):
        raise PolymtError("a key is given twice. Give all its values at once, as in train.lr=0.001,0.003")
    if not 1 < (count := math.prod(map(len, grid.values()))) <= MOST_TRIALS:
        raise PolymtError(f"a sweep has 2 to {MOST_TRIALS:,} trials, and this has {count:,}. Give values as KEY=A,B")
    if folder.exists() and any(path.name != ".lock" for path in folder.iterdir()) and not (folder / RECORD).exists():
        raise PolymtError(f"{folder} exists, and `polymt sweep` did not make it. Name another folder in --out.")
    trials, configs = [], []
    for point in product(*grid.values()):
        values = dict(zip(grid, point, strict=True))
        swept = redacted({key: value for key, value in values.items() if len(grid[key]) > 1})
        trials.append(Trial(folder / _name_of(swept), swept))
        overrides = [*(f"{key}={value}" for key, value in values.items()), f"run_dir={trials[-1].folder}"]
        configs.append(checked_config(read_config(config, overrides)))
        refuse_changes(configs[-1])
    for name, same in Counter(trial.folder.name.lower() for trial in trials).items():
        if same > 1:
            raise PolymtError(f"{same} trials would be called {name}")
    _require_comparable(configs)
    for one in configs:
        outlook_of(one)
    names = {trial.folder.name: trial.values for trial in trials}
    write_json(folder / RECORD, {"format": RUN_FORMAT, "trials": names, "stops_early": stops_early})
    for trial, one in zip(trials, configs, strict=True):
        save_config(one, trial.config_file)
    return Sweep(folder, trials, stops_early)


def _run_trial_of(folder: Path, number: int) -> None:
    Sweep.open(folder).run_trial(number)


def run_sweep(sweep: Sweep, workers: int) -> None:
    """With several workers, each runs one trial at a time, on its own cores and GPU."""
    device = sweep.trials[0].config.cluster.device
    if workers > 1 and any(trial.config.cluster.workers > 1 or trial.config.cluster.address for trial in sweep.trials):
        raise PolymtError("with --workers, each trial has one worker. Leave out cluster.workers, or use --site.")
    cluster = check_values(Cluster, "sweep", {"workers": workers, "device": device})
    with stop_at_once(), workers_for(cluster) as group, group.for_model() as parallel_map:
        for _ in parallel_map(partial(_run_trial_of, sweep.folder), range(len(sweep.trials))):
            pass
