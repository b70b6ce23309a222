"""Translate and score each direction, directly and, where it has no bitext, through the pivot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

from polymt.config.languages import known_language
from polymt.config.schema import EvaluateStage, Search
from polymt.console import progress, warn
from polymt.corpus.manifest import HeldOutSet
from polymt.decode.decoder import shared_decoder
from polymt.decode.lines import translate_lines
from polymt.errors import PolymtError
from polymt.evaluate.table import SCORES
from polymt.files import write_json, write_lines
from polymt.model.store import SavedModel
from polymt.stream.mixture import allowed_directions, names_matching
from polymt.taskmap import TaskMap
from polymt.text.lines import read_lines
from polymt.text.metrics import score


@dataclass(frozen=True)
class Route:
    test: HeldOutSet
    source: str
    target: str
    pivot: str | None = None

    def path(self, folder: Path) -> Path:
        via = f".via-{self.pivot}" if self.pivot else ""
        return folder / "translations" / self.test.name / f"{self.source}.to-{self.target}{via}.txt"


@dataclass(frozen=True)
class _Task:
    route: Route
    folder: Path
    model: SavedModel
    device: str
    search: Search


def _translate_and_score(task: _Task) -> tuple[dict[str, Any] | None, Counter[str]]:
    """The route's row, unless it only feeds the pivot; and what its lines lost."""
    route, losses = task.route, Counter[str]()
    path = route.path(task.folder)
    if not path.exists():
        source = (
            Route(route.test, route.source, route.pivot).path(task.folder)
            if route.pivot
            else route.test.path(route.source)
        )
        decoder, lines = shared_decoder(task.model, task.device), list(read_lines(source))
        done = translate_lines(decoder, lines, route.pivot or route.source, route.target, task.search, (path.name,))
        write_lines(path, done.lines)
        losses = done.losses
    if route.target not in route.test.languages:
        return None, losses
    scores = score(
        list(read_lines(path)), [route.test.lines(route.target)], route.target, task.model.tokenizer.languages
    )
    row = {"test": route.test.name, "source": route.source, "target": route.target}
    row |= {
        "method": "pivot" if route.pivot else "direct",
        "kind": task.model.history.kind((route.source, route.target)),
    }
    return row | asdict(scores) | {"pivot": route.pivot}, losses


def direct_routes(stage: EvaluateStage, sets: Sequence[HeldOutSet], languages: Sequence[str]) -> list[Route]:
    """Here `corpora` names test sets."""
    names = [test.name for test in sets]
    if stage.corpora:
        names = [name for pattern in stage.corpora for name in names_matching(pattern, names, f"{stage.split} set")]
    directions = allowed_directions(stage, languages)
    routes = [
        Route(test, *direction)
        for test in sets
        if test.name in names
        for direction in permutations(test.languages, 2)
        if direction in directions
    ]
    if not routes:
        raise PolymtError(f"there is nothing to evaluate: no {stage.split} set has two of the model's languages")
    return routes


def evaluate(
    stage: EvaluateStage, folder: Path, model: SavedModel, sets: Sequence[HeldOutSet], device: str, task_map: TaskMap
) -> list[dict[str, Any]]:
    """Translations that are already in `folder` are kept."""
    languages = model.tokenizer.languages
    for test in sets:
        if unknown := sorted(set(test.languages) - set(languages)):
            shown = ", ".join(unknown) if len(unknown) < 10 else f"{len(unknown)} of its languages"
            warn(f"{test.name}: the model does not know {shown}, which cannot be scored")
    pivot = known_language(stage.pivot, languages) if stage.pivot else model.history.best_pivot()
    direct = direct_routes(stage, sets, languages)
    pivoted = [
        Route(route.test, route.source, route.target, pivot)
        for route in direct
        if model.history.goes_through(pivot, route.source, route.target)
    ]
    # Each source is translated into the pivot once, for all its targets.
    first_legs = [Route(route.test, route.source, str(pivot)) for route in pivoted]
    first = list({route.path(folder): route for route in direct + first_legs}.values())
    wanted = {route.path(folder) for route in direct + pivoted}

    rows, losses = [], Counter[str]()
    with progress(folder.name, len(first) + len(pivoted)) as advance:
        for routes in (first, pivoted):
            tasks = [_Task(route, folder, model, device, stage.search) for route in routes]
            for route, (row, its_losses) in zip(routes, task_map(_translate_and_score, tasks), strict=True):
                rows += [row] if row and route.path(folder) in wanted else []
                losses += its_losses
                advance()
    for loss, count in losses.items():
        warn(f"{count:,} of the scored lines {loss}")
    rows.sort(key=lambda row: (row["test"], row["source"], row["target"], row["method"]))
    write_json(folder / SCORES, rows)
    return rows
