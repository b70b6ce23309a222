"""Runs side by side, with paired significance and the spread over seeds."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from ruamel.yaml import YAML
from tabulate import tabulate

from polymt.console import warn
from polymt.errors import PolymtError, suggest
from polymt.evaluate.bootstrap import METRICS, half_width, p_value
from polymt.evaluate.table import NAMES, RESAMPLES, SCORES, Results, groups_of, saved_scores, tests_of
from polymt.files import fingerprint, read_versioned
from polymt.layout import RUN_FORMAT, RUN_RECORD
from polymt.pipeline.folder import CONFIG

FORMATS = ("markdown", "csv", "latex")
Direction = tuple[str, str]


@dataclass(frozen=True)
class _Mean:
    by_seed: list[float]
    resamples: np.ndarray | None


def _evaluation(path: Path) -> Path:
    """A run stands for its latest evaluation."""
    stages = read_versioned(path / RUN_RECORD, RUN_FORMAT)["stages"] if (path / RUN_RECORD).is_file() else []
    for folder in [path, *(path / name for name in reversed(stages))]:
        if (folder / SCORES).is_file() and saved_scores(folder):
            return folder
    raise PolymtError(f"{path} is neither an evaluation of translations nor a run that has one")


def _apart_from_seed(folder: Path) -> str:
    if not (folder.parent / CONFIG).is_file():
        return str(folder)
    config = YAML(typ="safe").load(folder.parent / CONFIG)
    kept = {key: value for key, value in config.items() if key not in ("seed", "run_dir", "cluster", "wandb")}
    return fingerprint([folder.name, kept])


def _systems(arguments: Sequence[str]) -> dict[str, list[Results]]:
    """Runs are one system's seeds if they have the same NAME, or have none and differ only in their seed."""
    systems: dict[str, list[Results]] = {}
    names: dict[str, str] = {}
    members: dict[str, dict[Path, bool]] = {}  # whether each was given its name
    for argument in arguments:
        name, _, given = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        folder, is_named = _evaluation(Path(given)).resolve(), bool(name)
        if not name:
            short = Path(given).resolve().name
            is_unique = sum(Path(other).resolve().name == short for other in arguments if Path(other).exists()) == 1
            name = names.setdefault(_apart_from_seed(folder), short if is_unique else given)
        if folder in (others := members.setdefault(name, {})):
            raise PolymtError(f"{folder} is given twice, and would count as two seeds")
        if (not is_named) in others.values():
            raise PolymtError(f"two different systems would be called '{name}'. Name each, as NAME=RUN.")
        others[folder] = is_named
        if not (folder / RESAMPLES).is_file():
            raise PolymtError(f"{folder} has no {RESAMPLES}. Evaluate the model again.")
        systems.setdefault(name, []).append(Results(saved_scores(folder), np.load(folder / RESAMPLES, mmap_mode="r")))
    return systems


def _mean(seeds: Sequence[Results], places: Sequence[list[int]], metric: str) -> _Mean:
    by_seed, resamples = [], []
    for run, own in zip(seeds, places, strict=True):
        values = [value for at in own if (value := run.rows[at].get(metric)) is not None]
        by_seed += [fmean(values)] if values else []
        if metric in METRICS and run.resamples is not None:
            resamples.append(run.resamples[own, METRICS.index(metric)].mean(0))
    return _Mean(by_seed, np.mean(resamples, axis=0) if resamples else None)


def _cells(mean: _Mean, first: _Mean, is_first: bool, seeds: int) -> dict[str, str]:
    cells = {"": "", "±": ""} | ({"sd": ""} if seeds > 1 else {}) | ({} if is_first else {"p": ""})
    if mean.by_seed:
        cells[""] = f"{fmean(mean.by_seed):.1f}"
    if len(mean.by_seed) > 1:
        cells["sd"] = f"{stdev(mean.by_seed):.2f}"
    if mean.resamples is not None and first.resamples is not None:
        cells["±"] = f"{half_width(mean.resamples):.1f}"
        if not is_first:
            cells["p"] = f"{p_value(fmean(mean.by_seed) - fmean(first.by_seed), mean.resamples - first.resamples):.3f}"
    return cells


def _table(systems: dict[str, list[Results]], each_direction: bool) -> list[dict[str, str]]:
    runs, table = [run for seeds in systems.values() for run in seeds], []
    for test in tests_of(runs[0].rows):
        places = {(id(run), method): run.places(test, method) for run in runs for method in ("direct", "pivot")}
        shared = [pair for pair in places[id(runs[0]), "direct"] if all(pair in places[id(r), "direct"] for r in runs)]
        if left_out := len({pair for own in places.values() for pair in own}) - len(shared):
            warn(f"{test}: left out {left_out} directions that not every run has")
        for pair in shared:
            if len({run.rows[places[id(run), "direct"][pair]]["references"] for run in runs}) > 1:
                raise PolymtError(f"the runs were scored on different text under the name '{test}', in {pair[1]}")
        rows = [runs[0].rows[places[id(runs[0]), "direct"][pair]] for pair in shared]
        pivot = next((row["pivot"] for row in runs[0].rows if row["pivot"]), None)
        groups: dict[tuple[str, str], list[Direction]] = {
            (f"{label} ({len(members)})", method): members
            for label, members in groups_of(rows, pivot).items()
            for method in ("direct", "pivot")
        }
        groups |= {("-".join(pair), "direct"): [pair] for pair in shared if each_direction}
        for (label, method), members in groups.items():
            if not all(places[id(run), method].keys() >= set(members) for run in runs):
                continue
            for metric in [key for key in NAMES if key != "identifier_error" and key in rows[0]]:
                means = [
                    _mean(seeds, [[places[id(run), method][pair] for pair in members] for run in seeds], metric)
                    for seeds in systems.values()
                ]
                line = {"set": test, "directions": label + ", by pivot" * (method == "pivot"), "metric": NAMES[metric]}
                for (name, seeds), mean in zip(systems.items(), means, strict=True):
                    cells = _cells(mean, means[0], mean is means[0], len(seeds))
                    line |= {f"{name} {part}".strip(): cell for part, cell in cells.items()}
                table.append(line)
    if not table:
        raise PolymtError("the runs have no test set and direction in common")
    return table


def _as_text(cell: str, format_: str) -> str:
    if format_ == "csv":
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not _is_number(cell) else cell
    cell = " ".join(cell.split())
    return "".join(f"\\{char}" if char in "\\|*_<[`" else char for char in cell) if format_ == "markdown" else cell


def _is_number(cell: str) -> bool:
    return cell.removeprefix("-").replace(".", "", 1).isdecimal()


def compare(arguments: Sequence[str], format_: str, each_direction: bool) -> str:
    if format_ not in FORMATS:
        raise PolymtError(f"unknown format '{format_}'; {suggest(format_, FORMATS)}")
    table = _table(_systems(arguments), each_direction)
    header, *rows = ([_as_text(cell, format_) for cell in line] for line in [table[0], *map(dict.values, table)])
    if format_ == "csv":
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *rows])
        return text.getvalue()
    style, align = (
        {"markdown": "pipe", "latex": "latex_booktabs"}[format_],
        ["left"] * 3 + ["right"] * (len(header) - 3),
    )
    return tabulate(rows, header, style, disable_numparse=True, colalign=align) + "\n"
