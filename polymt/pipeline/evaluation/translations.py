"""Translate and score each direction, directly and, where it has no bitext, through the pivot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import sentencepiece
from sacrebleu.metrics import BLEU, CHRF

from polymt.core.config.languages import is_transcription, modality_of
from polymt.core.console import progress, warn
from polymt.core.errors import PolymtError
from polymt.core.files import checksum, write_lines
from polymt.core.parallel import ParallelMap, in_lists_of
from polymt.core.ragged import predecessors
from polymt.core.seeds import generator
from polymt.data.text.identify import languages_found, off_target_percent, percent_off_target
from polymt.data.text.lines import normalize, read_lines
from polymt.data.text.metrics import error_rates, sacrebleu_metric
from polymt.inference.backend import count_problems
from polymt.inference.compose import translate_held_out
from polymt.inference.options import TranslateOptions
from polymt.inference.search.searcher import shared_searcher
from polymt.pipeline.evaluation import bootstrap
from polymt.pipeline.evaluation.comet import checkpoint_of, comet_scores
from polymt.pipeline.evaluation.job import Evaluation, Route
from polymt.pipeline.evaluation.results import ScoreRow

_EXAMPLE_CHARACTERS = range(25, 161)  # enough to be telling, and few enough to draw
_ROUTES_PER_COMET_CALL = 200


@dataclass(frozen=True)
class Scored:
    route: Route
    row: ScoreRow
    resamples: np.ndarray  # [metrics, resamples]
    found: Counter[str]  # the output's languages
    extremes: list[tuple[float, int]]  # the chrF++ and number of the worst line and of the best


@dataclass(frozen=True)
class _Reference:
    lines: list[str]
    metrics: dict[str, BLEU | CHRF]
    identifier_error: float | None


@lru_cache(maxsize=2)
def _reference(lines: tuple[str, ...], language: str, among: tuple[str, ...]) -> _Reference:
    """Routes come in order of their target, so a worker analyses each reference once."""
    metrics = {name: sacrebleu_metric(name, language, lines) for name in bootstrap.METRICS}
    return _Reference(list(lines), metrics, off_target_percent(lines, language, among))


@lru_cache(maxsize=1)
def _pieces(path: str) -> sentencepiece.SentencePieceProcessor:
    try:
        return sentencepiece.SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError):
        raise PolymtError(f"{path} is not a SentencePiece model") from None


def _spbleu(model: str, lines: list[str], references: list[str]) -> float:
    made, wanted = (
        [" ".join(pieces) for pieces in _pieces(model).encode(text, out_type=str)] for text in (lines, references)
    )
    return BLEU(tokenize="none", force=True).corpus_score(made, [wanted]).score


def _texts(folder: Path, route: Route) -> list[list[str]]:
    """The sources, translations and references of the lines that are scored."""
    made, references = list(read_lines(route.path(folder))), route.test.lines(route.target)
    if len(made) != len(references):
        raise PolymtError(f"{route.path(folder)} has {len(made):,} lines, not {len(references):,}. Delete it.")
    rows = route.scored_lines.tolist()
    return [[normalize(text[row]) for row in rows] for text in (route.test.lines(route.source), made, references)]


def _whole(name: str, statistics: np.ndarray) -> float:
    return float(bootstrap.FORMULAS[name](statistics.sum(0, keepdims=True))[0])


def _shuffled(lines: list[str]) -> list[str]:
    """As if each line had been given another's source."""
    return [lines[at] for at in predecessors(generator("shuffled").permutation(len(lines)))]


def score_route(route: Route, folder: Path, among: Sequence[str], spbleu: str | None) -> Scored:
    """The translations that lie in the folder, whatever made them."""
    sources, lines, references = _texts(folder, route)
    reference = _reference(tuple(references), route.target, tuple(among))
    row: ScoreRow = {"test": route.test.name, "source": route.source, "target": route.target}
    row |= {"method": "pivot" if route.pivot else "direct", "pivot": route.pivot}
    row["kind"], resamples = "unknown", []
    for name, metric in reference.metrics.items():
        statistics = bootstrap.line_statistics(metric, lines)
        resamples.append(bootstrap.resampled(name, statistics))
        row[name] = _whole(name, statistics)
        if modality_of(route.source):
            row[f"shuffled_{name}"] = _whole(name, bootstrap.line_statistics(metric, _shuffled(lines)))
        elif not route.pivot:
            row[f"copy_{name}"] = _whole(name, bootstrap.line_statistics(metric, sources))
        row |= {f"{name}_interval": bootstrap.interval(resamples[-1]), f"{name}_signature": str(metric.get_signature())}
    if is_transcription(route.source, route.target):
        row |= error_rates(lines, references)
        row |= {f"shuffled_{name}": rate for name, rate in error_rates(_shuffled(lines), references).items()}
    found = languages_found(lines, route.target, among)
    row |= {"off_target": percent_off_target(found, route.target), "identifier_error": reference.identifier_error}
    row |= {"sources": checksum(route.test.path(route.source)), "references": checksum(route.test.path(route.target))}
    row["lines"] = len(lines)
    if spbleu:
        row["spbleu"] = _spbleu(spbleu, lines, reference.lines)
    every = list(zip(bootstrap.chrf_of(statistics).tolist(), route.scored_lines.tolist(), strict=True))
    by_line = [item for item, text in zip(every, references, strict=True) if len(text) in _EXAMPLE_CHARACTERS] or every
    return Scored(route, row, np.stack(resamples), found, [min(by_line), max(by_line)])


def _score(job: Evaluation, route: Route) -> Scored:
    model = job.model
    scored = score_route(route, job.folder, model.tokenizer.languages, job.stage.spbleu)
    scored.row["kind"] = model.history.kind((route.source, route.target))
    if model.baseline and model.uses_baseline(route.source, route.target) and job.stage.search.is_plain:
        is_reranked = model.reranks(route.source, route.target, job.stage.search)
        scored.row["system"] = model.baseline.config.architecture + (", reranked" if is_reranked else "")
    return scored


def _translate_and_score(job: Evaluation, leg: tuple[Route, bool]) -> tuple[Scored | None, Counter[str]]:
    """The route's scores, unless it only feeds the pivot; and the warnings about its lines."""
    (route, is_scored), warnings = leg, Counter[str]()
    path, test = route.path(job.folder), route.test
    if not path.exists():
        # The first leg through a pivot has been translated and saved as a route of its own.
        first_leg = Route(test, route.source, route.pivot) if route.pivot else None
        lines = list(read_lines(first_leg.path(job.folder))) if first_leg else test.lines(route.source)
        source = route.pivot or route.source
        options = TranslateOptions(source, route.target, job.stage.search, direct=True, key=(path.name,))
        options = replace(options, context=job.stage.context, encoding=job.encoding)
        found = translate_held_out(shared_searcher(job.model, job.device), test, lines, options)
        write_lines(path, (translation.best for translation in found))
        warnings = count_problems(found)
    return _score(job, route) if is_scored else None, warnings


def _comet_of(job: Evaluation, checkpoint: str, routes: Sequence[Route]) -> list[float]:
    return comet_scores(checkpoint, job.device, [_texts(job.folder, route) for route in routes])


def _add_comet(job: Evaluation, checkpoint: str, results: Sequence[Scored], parallel_map: ParallelMap) -> None:
    results = [result for result in results if not modality_of(result.route.source)]  # it reads the source
    routes = [result.route for result in results]
    calls = in_lists_of(_ROUTES_PER_COMET_CALL, routes)
    scores = [score for some in parallel_map(partial(_comet_of, job, checkpoint), calls) for score in some]
    for result, score in zip(results, scores, strict=True):
        result.row["comet"] = score


def score_translations(
    job: Evaluation, direct: Sequence[Route], overlap: Mapping[str, int | None], parallel_map: ParallelMap
) -> list[Scored]:
    """Translations that are already in the folder are kept."""
    folder, pivot = job.folder, job.pivot
    pivoted = [
        Route(route.test, route.source, route.target, pivot)
        for route in direct
        if job.model.history.goes_through(pivot, route.source, route.target, named=bool(job.stage.pivot))
    ]
    # Each source is translated into the pivot once, for all its targets.
    first_legs = [(Route(route.test, route.source, str(pivot)), False) for route in pivoted]
    first = {leg[0].path(folder): leg for leg in [*first_legs, *((route, True) for route in direct)]}
    results, warnings = [], Counter[str]()
    with progress(folder.name, len(first) + len(pivoted)) as advance:
        for legs in (list(first.values()), [(route, True) for route in pivoted]):
            legs.sort(key=lambda leg: (leg[0].test.name, leg[0].target))
            for result, its_warnings in parallel_map(partial(_translate_and_score, job), legs):
                results += [result] if result else []
                warnings += its_warnings
                advance()
    for warning, count in warnings.items():
        warn(f"{count:,} of the scored lines {warning}")
    if job.stage.comet:
        _add_comet(job, checkpoint_of(job.stage.comet), results, parallel_map)
    for result in results:
        result.row["overlap"] = overlap[result.row["test"]]
    return sorted(results, key=lambda result: [result.row[key] for key in ("test", "source", "target", "method")])
