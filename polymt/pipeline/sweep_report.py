"""A sweep's ranking, as a table and a plot."""

import csv
import io
import math
from collections import defaultdict
from statistics import fmean, stdev
from typing import NamedTuple

from polymt.core.console import print_table, say
from polymt.core.files import write_bytes
from polymt.pipeline.evaluation.chart import Series, line_chart
from polymt.pipeline.evaluation.compare import as_text
from polymt.pipeline.sweep import Sweep, Trial

TABLE, PLOT = "results.csv", "validation.svg"
_MOST_PLOTTED = 8


class Ranked(NamedTuple):
    """One setting, with a trial for each seed."""

    values: dict[str, str]
    trials: list[Trial]
    scores: list[float]  # of those that have finished


def _score(trial: Trial) -> float:
    """Of the checkpoint that the stage hands on."""
    values = list(trial.curve().values())
    is_best = trial.config.train_stages[trial.judged_stage].result == "best"
    return min(values, key=trial.cost) if is_best else values[-1]


def ranking(sweep: Sweep) -> list[Ranked]:
    """A setting of which a seed did not finish comes after all others, since its mean would flatter it."""
    by_setting = defaultdict(list)
    for trial in sweep.trials:
        by_setting[tuple((key, value) for key, value in trial.values.items() if key != "seed")].append(trial)
    settings = [
        Ranked(dict(values), trials, [_score(t) for t in trials if t.has_finished(t.judged_stage) and t.curve()])
        for values, trials in by_setting.items()
    ]
    cost = sweep.trials[0].cost
    return sorted(
        settings,
        key=lambda one: (len(one.scores) < len(one.trials), cost(fmean(one.scores)) if one.scores else math.inf),
    )


def _mean_curve(trials: list[Trial]) -> list[tuple[float, float]]:
    curves = [trial.curve() for trial in trials]
    return [
        (step, fmean(curve[step] for curve in curves)) for step in curves[0] if all(step in curve for curve in curves)
    ]


def _table(sweep: Sweep) -> list[list[str]]:
    settings, title = ranking(sweep), f"validation {sweep.trials[0].metric}"
    header = ["rank", *settings[0].values, "run", "unfinished", title, "sd", "seeds"]
    rows = [
        [
            str(rank),
            *values.values(),
            trials[0].folder.name,
            ", ".join(t.ending or "not yet" for t in trials if not t.has_finished(t.judged_stage)),
            f"{fmean(scores):.4f}" if scores else "",
            f"{stdev(scores):.4f}" if len(scores) > 1 else "",
            str(len(scores)),
        ]
        for rank, (values, trials, scores) in enumerate(settings, 1)
    ]
    return [header, *rows]


def print_ranking(sweep: Sweep) -> None:
    header, *rows = _table(sweep)
    print_table(str(sweep.folder), header, rows, text_columns=len(header) - 3)


def report_sweep(sweep: Sweep) -> None:
    print_ranking(sweep)
    csv.writer(text := io.StringIO()).writerows([as_text(cell, "csv") for cell in row] for row in _table(sweep))
    write_bytes(sweep.folder / TABLE, text.getvalue().encode())
    plotted = [
        Series(
            f"{rank}. {', '.join(f'{key}={value}' for key, value in one.values.items())}",
            _mean_curve(one.trials),
            has_dots=True,
        )
        for rank, one in enumerate(ranking(sweep)[:_MOST_PLOTTED], 1)
    ]
    if any(series.points for series in plotted):
        write_bytes(sweep.folder / PLOT, line_chart(plotted, f"validation {sweep.trials[0].metric}").encode())
        say(f"The table and the best settings' curves: {sweep.folder / TABLE}, {sweep.folder / PLOT}")
