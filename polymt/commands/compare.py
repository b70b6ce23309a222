"""Runs side by side, with paired significance and the spread over seeds."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from tabulate import tabulate

from polymt.commands.systems import System, differing, systems_of
from polymt.console import say, warn
from polymt.errors import PolymtError, suggest
from polymt.evaluate.bootstrap import METRICS, half_width, p_value
from polymt.evaluate.table import NAMES, Results, Row, groups_of, mean, tests_of

FORMATS = ("markdown", "csv", "latex")
_COMPARED = ("bleu", "chrf", "spbleu", "comet", "off_target")
_MOST_SETTINGS_SHOWN = 40
Direction = tuple[str, str]


@dataclass(frozen=True)
class _Mean:
    by_seed: list[float]
    resamples: np.ndarray | None


def _is_same_text(row: Row, other: Row) -> bool:
    """The first release kept no checksum of the sources."""
    sources = {each["sources"] for each in (row, other) if "sources" in each}
    return row["references"] == other["references"] and len(sources) < 2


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
    for run, own in zip(seeds, places, strict=True):
        values = [value for at in own if (value := run.rows[at].get(metric)) is not None]
        by_seed += [fmean(values)] if values else []
        if metric in METRICS and run.resamples is not None:
            resamples.append(run.resamples[own, METRICS.index(metric)].mean(0))
    return _Mean(by_seed, np.mean(resamples, axis=0) if resamples else None)


def _cells(own: _Mean, first: _Mean, is_first: bool, seeds: int) -> dict[str, str]:
    cells = {"": "", "±": ""} | ({"sd": ""} if seeds > 1 else {}) | ({} if is_first else {"p": ""})
    if own.by_seed:
        cells[""] = f"{fmean(own.by_seed):.1f}"
    if len(own.by_seed) > 1:
        cells["sd"] = f"{stdev(own.by_seed):.2f}"
    if own.resamples is not None and first.resamples is not None:
        cells["±"] = f"{half_width(own.resamples):.1f}"
        if not is_first:
            cells["p"] = f"{p_value(fmean(own.by_seed) - fmean(first.by_seed), own.resamples - first.resamples):.3f}"
    return cells


def _table(systems: dict[str, list[Results]], each_direction: bool) -> list[dict[str, str]]:
    runs, table = [run for seeds in systems.values() for run in seeds], []
    for test in tests_of(runs[0].rows):
        names = {id(run): _own_name(run, runs[0], test) or "" for run in runs}
        places = {(id(run), way): run.places(names[id(run)], way) for run in runs for way in ("direct", "pivot")}
        shared = [pair for pair in places[id(runs[0]), "direct"] if all(pair in places[id(r), "direct"] for r in runs)]
        if left_out := len({pair for own in places.values() for pair in own}) - len(shared):
            warn(f"{test}: left out {left_out} directions that not every run has")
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
            for metric in [key for key in NAMES if key in _COMPARED and key in rows[0]]:
                means = [
                    _mean_of(seeds, [[places[id(run), method][pair] for pair in members] for run in seeds], metric)
                    for seeds in systems.values()
                ]
                line = {"set": test, "directions": label + ", by pivot" * (method == "pivot"), "metric": NAMES[metric]}
                for (name, seeds), own in zip(systems.items(), means, strict=True):
                    cells = _cells(own, means[0], own is means[0], len(seeds))
                    title = name if len(seeds) == 1 else f"{name} (mean of {len(seeds)} seeds)"
                    line |= {f"{name} {part}" if part else title: cell for part, cell in cells.items()}
                copies = (mean([r.rows[places[id(r), "direct"][p]] for p in members], f"copy_{metric}") for r in runs)
                line["copying the source"] = next(filter(None, copies), "")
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


def _say_what_differs(systems: dict[str, System]) -> None:
    """As a message, so that the output stays one table."""
    keys = differing([system.settings for system in systems.values()])
    rows = [[key, *(system.settings.get(key, "")[-40:] for system in systems.values())] for key in keys]
    if rows:
        say(tabulate(rows[:_MOST_SETTINGS_SHOWN], ["settings that differ", *systems], disable_numparse=True))
        say(f"and {len(rows) - _MOST_SETTINGS_SHOWN:,} more\n" if len(rows) > _MOST_SETTINGS_SHOWN else "")


def compare(arguments: Sequence[str], format_: str, each_direction: bool) -> str:
    if format_ not in FORMATS:
        raise PolymtError(f"unknown format '{format_}'; {suggest(format_, FORMATS)}")
    systems = systems_of(arguments)
    table = _table({name: system.seeds for name, system in systems.items()}, each_direction)
    _say_what_differs(systems)
    header, *rows = ([_as_text(cell, format_) for cell in line] for line in [table[0], *map(dict.values, table)])
    if format_ == "csv":
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *rows])
        return text.getvalue()
    style, align = (
        {"markdown": "pipe", "latex": "latex_booktabs"}[format_],
        ["left"] * 3 + ["right"] * (len(header) - 3),
    )
    return tabulate(rows, header, style, disable_numparse=True, colalign=align) + "\n"
