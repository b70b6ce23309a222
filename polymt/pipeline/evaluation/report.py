"""One page about an evaluation, with its best and worst lines. It has no script, and loads nothing."""

import math
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import chain, zip_longest
from pathlib import Path

import jinja2
import numpy as np

from polymt.core.config.languages import modality_of
from polymt.core.files import MIXTURE, RUN_FORMAT, RUN_RECORD, read_json, read_versioned, run_holding
from polymt.core.parallel import ParallelMap
from polymt.core.ragged import Ragged
from polymt.data.shards.manifest import FileLine
from polymt.data.text.lines import read_lines
from polymt.inference.scoring import attention_of
from polymt.inference.search.searcher import shared_searcher
from polymt.pipeline.evaluation.chart import Series, line_chart
from polymt.pipeline.evaluation.job import Evaluation, Route
from polymt.pipeline.evaluation.results import Results, other_tables, score_table, tests_of
from polymt.pipeline.evaluation.translations import Scored
from polymt.training.logging.metrics import MetricsRow, read_metrics

_EACH = 4
_MOST_PIECES = 48

REPORT = "report.html"
_MOST_POINTS, _MOST_SHARES = 300, 24
_DARKEST_CHRF, _DARKEST_GAIN = 100, 10  # fixed, so that a shade means the same in every report


@dataclass(frozen=True)
class Example:
    verdict: str
    route: Route
    line: int
    chrf: float
    texts: dict[str, str]
    source_pieces: list[str]
    attention: list[tuple[str, list[float]]]  # each piece of the output, and its weights on the source's


def _example(job: Evaluation, chosen: tuple[str, Route, float, int]) -> Example:
    (verdict, route, chrf, line), searcher = chosen, shared_searcher(job.model, job.device)
    texts = {
        "source": route.test.lines(route.source)[line],
        "output": list(read_lines(route.path(job.folder)))[line],
        "reference": route.test.lines(route.target)[line],
    }
    if modality_of(route.source):
        texts["source"] = FileLine.of(texts["source"]).file_name
    if not job.model.config.is_encoder_decoder or modality_of(route.source):
        return Example(verdict, route, route.test.line_number(line), chrf, texts, [], [])
    tokenizer, most = searcher.tokenizer, min(searcher.longest, _MOST_PIECES)
    source, output = (
        tokenizer.encode([texts[x]], code)[0][:most] for x, code in (("source", route.source), ("output", route.target))
    )
    special = tokenizer.special_tokens(route.source, route.target)
    wrapped = [*special.before_source, *source, *special.after_source]
    (weights,) = attention_of(searcher, Ragged.of([source]), Ragged.of([output]), route.source, route.target)
    rows = [(tokenizer.pieces()[token], of_token.tolist()) for token, of_token in zip(output, weights, strict=True)]
    return Example(
        verdict,
        route,
        route.test.line_number(line),
        chrf,
        texts,
        [tokenizer.pieces()[token] for token in wrapped],
        rows,
    )


def pick_examples(job: Evaluation, scored: Sequence[Scored], parallel_map: ParallelMap) -> list[Example]:
    """Each from another direction. Those with bitext and those without take turns."""
    direct = [result for result in scored if not result.route.pivot]
    kinds = [[one for one in direct if (one.row["kind"] == "supervised") == is_trained] for is_trained in (True, False)]

    def first_few(key: Callable[[Scored], float]) -> list[Scored]:
        return list(filter(None, chain(*zip_longest(*(sorted(of_kind, key=key) for of_kind in kinds)))))[:_EACH]

    best, worst = first_few(lambda result: -result.extremes[1][0]), first_few(lambda result: result.extremes[0][0])
    chosen = [("best", result.route, *result.extremes[1]) for result in best]
    chosen += [("worst", result.route, *result.extremes[0]) for result in worst]
    return list(parallel_map(partial(_example, job), chosen))


@dataclass(frozen=True)
class Cell:
    value: float
    strength: float  # from -1, bad, to 1
    note: str = ""
    marked: bool = False


@dataclass(frozen=True)
class HeatMap:
    title: str
    caption: str
    cells: Mapping[tuple[str, str], Cell]  # by row and column
    key: Sequence[tuple[str, float]]  # some values, and their strengths

    @property
    def axes(self) -> list[list[str]]:
        return [sorted(set(names)) for names in zip(*self.cells, strict=True)]


@dataclass(frozen=True)
class TrainingCurves:
    stage: str
    chart: str  # SVG
    shares: list[tuple[str, float]]


def _strength_of_share(share: float, is_right: bool) -> float:
    """A few lines in the wrong language must show."""
    return share**4 if is_right else -(share**0.4)


def _heat_maps(results: Results, found: Sequence[Counter[str]], test: str, pivot: str | None) -> list[HeatMap]:
    places = results.places(test, "direct")
    direct = {pair: results.rows[at] for pair, at in places.items()}
    scores = {
        pair: Cell(
            row["chrf"],
            min(row["chrf"] / _DARKEST_CHRF, 1),
            f"BLEU {row['bleu']:.1f}, {row['kind']}",
            row["kind"] == "supervised",
        )
        for pair, row in direct.items()
    }
    gains = {
        pair: direct[pair]["chrf"] - results.rows[at]["chrf"] for pair, at in results.places(test, "pivot").items()
    }

    outputs: dict[str, Counter[str]] = {}
    for (_, target), at in places.items():
        outputs.setdefault(target, Counter()).update(found[at])
    mixed_up = {
        (target, label): Cell(100 * share, _strength_of_share(share, label == target), f"{count:,} lines")
        for target, counts in outputs.items()
        for label, count in counts.items()
        for share in [count / counts.total()]
    }
    maps = [
        HeatMap(
            "chrF++",
            "From the row's language into the column's. Outlined directions had real bitext.",
            scores,
            [(str(score), score / _DARKEST_CHRF) for score in range(0, 101, 20)],
        ),
        HeatMap(
            "Direct against pivot",
            f"chrF++ of the direct route, less that through {pivot}. Blue is a win for the direct route.",
            {pair: Cell(gain, max(-1, min(gain / _DARKEST_GAIN, 1))) for pair, gain in gains.items()},
            [(f"{gain:+d}", gain / _DARKEST_GAIN) for gain in (-10, -5, 0, 5, 10)],
        ),
        HeatMap(
            "Which language came out",
            "The row was asked for; % of lines identified as the column. Red is the wrong one.",
            mixed_up,
            [(str(n), _strength_of_share(n / 100, n > 50)) for n in (1, 10, 50, 75, 90, 100)],
        ),
    ]
    return [heat_map for heat_map in maps if heat_map.cells]


def _curve(rows: Sequence[MetricsRow], key: str) -> list[tuple[float, float]]:
    points = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None])
    parts = np.array_split(points, min(len(points), _MOST_POINTS)) if len(points) else []
    return [tuple(part.mean(0).tolist()) for part in parts]


def _shares(path: Path) -> list[tuple[str, float]]:
    shares: dict[str, float] = {}
    if path.exists():
        for stream in read_json(path):
            name = f"{stream['task']} {stream['languages']}"
            shares[name] = shares.get(name, 0) + stream["share"]
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    rest = [share for _, share in ranked[_MOST_SHARES:]]
    return ranked[:_MOST_SHARES] + ([(f"{len(rest)} others", math.fsum(rest))] if rest else [])


def _training(model: Path) -> list[TrainingCurves]:
    """The stages of the model's run, up to the one that made it."""
    run = run_holding(model)
    stages = read_versioned(run / RUN_RECORD, RUN_FORMAT)["stages"] if run else []
    if run is None or (last := model.resolve().relative_to(run).parts[0]) not in stages:
        return []
    metrics, trained = read_metrics(run), []
    for stage in stages[: stages.index(last) + 1]:
        rows = [row for row in metrics if row["stage"] == stage]
        curves = [
            Series("training", _curve(rows, "loss")),
            Series("validation, without smoothing", _curve(rows, "valid_loss"), True),
        ]
        if curves[0].points:
            chart = line_chart([series for series in curves if series.points], "loss")
            trained.append(TrainingCurves(stage, chart, _shares(run / stage / MIXTURE)))
    return trained


def _with_runs_name(title: str, model: Path) -> str:
    run = run_holding(model)
    return f"{run.name}: {title}" if run and run.name not in Path(title).parts else title


def render_report(
    title: str,
    job: Evaluation,
    results: Results,
    found: Sequence[Counter[str]],
    examples: Sequence[Example],
    warnings: Sequence[str] = (),
) -> str:
    """`found` has the output's languages, for each row."""
    pivot, script = job.pivot, Path(__file__).with_suffix(".js").read_text("utf-8")
    sets = [
        (
            score_table(results, test, pivot, each_direction=False),
            _heat_maps(results, found, test, pivot),
            score_table(results, test, pivot, each_direction=True, means=False),
            sorted((results.rows[at] for at in results.places(test, "direct").values()), key=lambda row: -row["chrf"]),
        )
        for test in tests_of(results.rows)
    ]
    templates = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return templates.from_string(Path(__file__).with_suffix(".html.j2").read_text("utf-8")).render(
        title=_with_runs_name(title, job.model.folder),
        config=job.model.config,
        search=job.stage.search,
        sets=sets,
        tables=other_tables(results),
        training=_training(job.model.folder),
        examples=examples,
        warnings=list(dict.fromkeys(warnings)),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
