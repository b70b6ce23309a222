"""Evaluations side by side, with paired significance and the spread over a system's seeds."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from tabulate import tabulate

from polymt.core.config.load import Settings
from polymt.core.console import say, warn
from polymt.core.errors import PolymtError, suggest
from polymt.core.files import CONFIG, EVALUATION_RECORD, RUN_FORMAT, RUN_RECORD, fingerprint, read_versioned
from polymt.core.migrations import upgrade_score_row
from polymt.pipeline.evaluation.bootstrap import FEWEST_LINES, METRICS, half_width, p_value
from polymt.pipeline.evaluation.results import (
    NAMES,
    RESAMPLES,
    SCORES,
    Results,
    ScoreRow,
    groups_of,
    mean,
    saved_scores,
    tests_of,
)

_WITHOUT_EFFECT = ("seed", "run_dir", "cluster", "wandb", "tensorboard", "format", "text")

FORMATS = ("markdown", "csv", "latex")
_COMPARED = ("bleu", "chrf", "spbleu", "comet", "off_target")
_MOST_SETTINGS_SHOWN = 40
_TestDirection = tuple[str, str]


@dataclass(frozen=True)
class ComparedSystem:
    seeds: list[Results]
    settings: dict[str, str]  # by dotted key


def _evaluation(path: Path) -> Path:
    """A run stands for its latest evaluation."""
    stages = read_versioned(path / RUN_RECORD, RUN_FORMAT)["stages"] if (path / RUN_RECORD).is_file() else []
    for folder in [path, *(path / name for name in reversed(stages))]:
        if (folder / SCORES).is_file() and saved_scores(folder):
            return folder
    raise PolymtError(f"{path} is neither an evaluation of translations nor a run that has one")


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}".lstrip("."))
    elif value is not None:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _settings(folder: Path) -> dict[str, str]:
    if (folder / EVALUATION_RECORD).is_file():
        values = read_versioned(folder / EVALUATION_RECORD, RUN_FORMAT)
        values = {"model": values.pop("model")[:8], "search": values}
        values["search"] = {key: value for key, value in values["search"].items() if key not in _WITHOUT_EFFECT}
    elif (folder.parent / CONFIG).is_file():
        values = Settings(CONFIG).read(folder.parent / CONFIG) | {"evaluation": folder.name}
        if not isinstance(values.get("stages"), dict):
            raise PolymtError(f"{folder.parent / CONFIG} is damaged, or cut short")
    else:
        values = {"evaluation": str(folder)}
    return dict(_flattened({key: value for key, value in values.items() if key not in _WITHOUT_EFFECT}))


def differing(every: Sequence[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for settings in every for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in every}) > 1]


def _system(name: str, folders: Sequence[Path]) -> ComparedSystem:
    for folder in folders:
        if not (folder / RESAMPLES).is_file():
            raise PolymtError(f"{folder} has no {RESAMPLES}. Evaluate the model again.")
    every = list(map(_settings, folders))
    if keys := [key for key in differing(every) if key != "model"]:
        warn(f"the runs called '{name}' count as seeds, but also differ in {', '.join(keys[:5])}")
    return ComparedSystem(list(map(Results.load, folders)), every[0])


def systems_of(arguments: Sequence[str]) -> dict[str, ComparedSystem]:
    """Runs are one system's seeds if they have the same NAME, or have none and differ only in their seed."""
    names: dict[str, str] = {}
    members: dict[str, dict[Path, bool]] = {}  # whether each was given its name
    for argument in arguments:
        name, _, given = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        folder, is_named = _evaluation(Path(given)).resolve(), bool(name)
        if not name:
            short = Path(given).resolve().name
            is_unique = sum(Path(other).resolve().name == short for other in arguments if Path(other).exists()) == 1
            identity = str(folder) if (folder / EVALUATION_RECORD).is_file() else fingerprint(_settings(folder))
            name = names.setdefault(identity, short if is_unique else given)
        if folder in (others := members.setdefault(name, {})):
            raise PolymtError(f"{folder} is given twice, and would count as two seeds")
        if (not is_named) in others.values():
            raise PolymtError(f"two different systems would be called '{name}'. Name each, as NAME=RUN.")
        others[folder] = is_named
    return {name: _system(name, list(folders)) for name, folders in members.items()}


@dataclass(frozen=True)
class _Mean:
    by_seed: list[float]
    resamples: np.ndarray | None


def _is_same_text(row: ScoreRow, other: ScoreRow) -> bool:
    row, other = upgrade_score_row(row, other), upgrade_score_row(other, row)
    return (row["references"], row["sources"]) == (other["references"], other["sources"])


def _own_name(run: Results, first: Results, test: str) -> str | None:
    """What `run` calls the set that `first` calls `test`. Sets are matched by their text."""
    wanted = {pair: first.rows[at] for pair, at in first.places(test, "direct").items()}
    same, different = Counter[str](), dict[str, str]()
    for row in run.rows:
        if row["method"] == "direct" and (pair := (row["source"], row["target"])) in wanted:
            if _is_same_text(row, wanted[pair]):
                same[row["test"]] += 1
            else:
                different[row["test"]] = "-".join(pair)
    name = max(same, key=lambda name: (same[name], name == test), default=test)
    if name in different:
        raise PolymtError(f"the runs were scored on different text under the name '{test}', in {different[name]}")
    return name if same else None


def _mean_of(seeds: Sequence[Results], places: Sequence[list[int]], metric: str) -> _Mean:
    by_seed, resamples = [], []
    for run, of_run in zip(seeds, places, strict=True):
        values = [value for at in of_run if (value := run.rows[at].get(metric)) is not None]
        by_seed += [fmean(values)] if values else []
        if metric in METRICS and run.resamples is not None:
            resamples.append(run.resamples[of_run, METRICS.index(metric)].mean(0))
    is_enough = all(run.can_resample(of_run) for run, of_run in zip(seeds, places, strict=True))
    return _Mean(by_seed, np.mean(resamples, axis=0) if resamples and is_enough else None)


def _cells(mean: _Mean, first: _Mean, is_first: bool, seeds: int) -> dict[str, float | None]:
    cells: dict[str, float | None] = dict.fromkeys(
        ["", "±", *(["sd"] if seeds > 1 else []), *([] if is_first else ["p"])]
    )
    if mean.by_seed:
        cells[""] = fmean(mean.by_seed)
    if len(mean.by_seed) > 1:
        cells["sd"] = stdev(mean.by_seed)
    if mean.resamples is not None and first.resamples is not None:
        cells["±"] = float(half_width(mean.resamples))
        if not is_first:
            cells["p"] = float(p_value(fmean(mean.by_seed) - fmean(first.by_seed), mean.resamples - first.resamples))
    return cells


def _table(systems: dict[str, list[Results]], each_direction: bool) -> list[dict[str, Any]]:
    runs, table = [run for seeds in systems.values() for run in seeds], []
    for test in tests_of(runs[0].rows):
        names = {id(run): _own_name(run, runs[0], test) or "" for run in runs}
        places = {(id(run), way): run.places(names[id(run)], way) for run in runs for way in ("direct", "pivot")}
        shared = [pair for pair in places[id(runs[0]), "direct"] if all(pair in places[id(r), "direct"] for r in runs)]
        if left_out := len({pair for of_system in places.values() for pair in of_system}) - len(shared):
            warn(f"{test}: left out {left_out} directions that not every run has")
        rows = [runs[0].rows[places[id(runs[0]), "direct"][pair]] for pair in shared]
        if not runs[0].can_resample([places[id(runs[0]), "direct"][pair] for pair in shared]):
            say(f"{test}: with under {FEWEST_LINES} lines in a direction, there is no interval and no p")
        pivot = next((row["pivot"] for row in runs[0].rows if row["pivot"]), None)
        groups: dict[tuple[str, str], list[_TestDirection]] = {
            (f"{label} ({len(members)})", method): members
            for label, members in groups_of(rows, pivot).items()
            for method in ("direct", "pivot")
        }
        groups |= {("-".join(pair), "direct"): [pair] for pair in shared if each_direction}
        for (label, method), members in groups.items():
            if not all(places[id(run), method].keys() >= set(members) for run in runs):
                continue
            for metric in [key for key in NAMES if key in _COMPARED and key in rows[0]]:
                means = [
                    _mean_of(seeds, [[places[id(run), method][pair] for pair in members] for run in seeds], metric)
                    for seeds in systems.values()
                ]
                line: dict[str, Any] = {
                    "set": test,
                    "directions": label + (", by pivot" if method == "pivot" else ""),
                    "metric": NAMES[metric],
                }
                for (name, seeds), its_mean in zip(systems.items(), means, strict=True):
                    cells = _cells(its_mean, means[0], its_mean is means[0], len(seeds))
                    title = name if len(seeds) == 1 else f"{name} (mean of {len(seeds)} seeds)"
                    line |= {f"{name} {part}" if part else title: cell for part, cell in cells.items()}
                copies = (mean([r.rows[places[id(r), "direct"][p]] for p in members], f"copy_{metric}") for r in runs)
                line["copying the source"] = next(map(float, filter(None, copies)), None)
                table.append(line)
    if not table:
        raise PolymtError("the runs have no test set and direction in common")
    return table


def as_text(cell: str, format_: str) -> str:
    if format_ == "csv":
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not _is_number(cell) else cell
    cell = " ".join(cell.split())
    return "".join(f"\\{char}" if char in "\\|*_<[`" else char for char in cell) if format_ == "markdown" else cell


def _is_number(cell: str) -> bool:
    return cell.removeprefix("-").replace(".", "", 1).isdecimal()


def _say_what_differs(systems: dict[str, ComparedSystem]) -> None:
    """As a message, so that the output stays one table."""
    keys = differing([system.settings for system in systems.values()])
    rows = [[key, *(system.settings.get(key, "")[-40:] for system in systems.values())] for key in keys]
    if rows:
        say(tabulate(rows[:_MOST_SETTINGS_SHOWN], ["settings that differ", *systems], disable_numparse=True))
        say(f"and {len(rows) - _MOST_SETTINGS_SHOWN:,} more\n" if len(rows) > _MOST_SETTINGS_SHOWN else "")


def comparison(arguments: Sequence[str], each_direction: bool) -> list[dict[str, Any]]:
    systems = systems_of(arguments)
    table = _table({name: system.seeds for name, system in systems.items()}, each_direction)
    _say_what_differs(systems)
    return table


def _rounded(row: dict[str, Any]) -> Iterator[str]:
    for column, cell in row.items():
        digits = {"sd": 2, "p": 3}.get(column.rpartition(" ")[2], 1) if " " in column else 1
        yield f"{cell:.{digits}f}" if isinstance(cell, float) else cell or ""


def compare(arguments: Sequence[str], format_: str, each_direction: bool) -> str:
    if format_ not in FORMATS:
        raise PolymtError(f"unknown format '{format_}'; {suggest(format_, FORMATS)}")
    table = comparison(arguments, each_direction)
    header, *rows = ([as_text(cell, format_) for cell in line] for line in [table[0], *map(_rounded, table)])
    if format_ == "csv":
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *rows])
        return text.getvalue()
    style = {"markdown": "pipe", "latex": "latex_booktabs"}[format_]
    align = ["left"] * 3 + ["right"] * (len(header) - 3)
    return tabulate(rows, header, style, disable_numparse=True, colalign=align) + "\n"
