"""What a train stage hands on. The validation sets decide each direction's route, and which system translates it."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from polymt.core.config.languages import Direction, is_text_to_text, modality_of
from polymt.core.config.stages import START, Search
from polymt.core.console import say
from polymt.core.parallel import ParallelMap
from polymt.data.shards.manifest import HeldOutSet, held_out_pairs
from polymt.data.text.identify import off_target_percent
from polymt.data.text.metrics import sacrebleu_metric
from polymt.distributed.workers import Workers
from polymt.inference.backend import numbered
from polymt.inference.compose import corpus_backend, first_attempts
from polymt.inference.options import TranslateOptions
from polymt.inference.search.searcher import shared_searcher
from polymt.models.io.find import find_model
from polymt.models.io.saved import SavedModel
from polymt.pipeline.stages.base import StageResult
from polymt.training.job import TrainJob

_MORE_OFF_TARGET = 1.0  # percent, that a direct route may have beyond its rival
_MOSTLY = 50.0  # percent
_LEAD_OVER_COPYING = 5.0  # chrF++
_MOST_GAIN = 3.0  # chrF++, that reranking may bring

FEWEST_LINES, MOST_LINES = 30, 200  # in a direction
SHARE_FOR_TRIALS = 0.05  # of the stage's own cost
COST_OF_BEAM = 2.2  # for each token, in tokens of training
_SEARCHES_FOR_A_ROUTE = 3


class Outcome(NamedTuple):
    chrf: float
    off_target: float


@dataclass(frozen=True)
class Trials:
    valid: Sequence[HeldOutSet]
    lines: int  # the most, in each direction
    device: str
    parallel_map: ParallelMap

    def outcomes(self, model: SavedModel, routes: Sequence[Sequence[str]]) -> list[Outcome]:
        """Each route has its languages, from the source to the target."""
        return list(self.parallel_map(partial(_outcome, model, self.valid, self.lines, self.device), routes))


def validated_directions(valid: Sequence[HeldOutSet], model: SavedModel) -> list[Direction]:
    """Of text."""
    known = model.tokenizer.tags
    pairs = {(a, b) for held_out in valid for a, b in permutations(held_out.languages, 2) if a in known and b in known}
    return sorted(
        (a, b) for a, b in pairs if not (modality_of(a) or is_text_to_text(a)) and held_out_pairs(valid, a, b, 1)
    )


def _scored(made: Sequence[str], references: Sequence[str], to: str, among: Sequence[str]) -> Outcome:
    chrf = sacrebleu_metric("chrf", to, references).corpus_score(made, None).score
    return Outcome(chrf, off_target_percent(made, to, among) or 0.0)


def _outcome(model: SavedModel, valid: Sequence[HeldOutSet], lines: int, device: str, route: Sequence[str]) -> Outcome:
    sources, references = zip(*held_out_pairs(valid, route[0], route[-1], lines), strict=True)
    source, *pivots, to = route  # one with several pivots is the model's own
    options = TranslateOptions(source, to, Search(), pivots[0] if len(pivots) == 1 else None, direct=len(pivots) < 2)
    found = corpus_backend(shared_searcher(model, device)).translate(numbered(sources), options)
    return _scored([translation.best for translation in found], references, to, model.tokenizer.languages)


def _off_target(model: SavedModel, device: str, probe: tuple[Direction, list[str]]) -> float:
    (source, to), lines = probe
    options = TranslateOptions(source, to, Search(beam=1))
    found = first_attempts(shared_searcher(model, device)).translate(numbered(lines), options)
    return off_target_percent([translation.best for translation in found], to, model.tokenizer.languages) or 0.0


def forgotten_languages(model: SavedModel, neglected: Collection[str], trials: Trials) -> frozenset[str]:
    """Those of the `neglected` languages that it no longer writes when asked to. That needs no references."""
    texts = {code: held_out for held_out in trials.valid for code in held_out.languages if not modality_of(code)}
    directions = {
        to: (source, to) for source, to in sorted(model.history.supervised) if to in neglected and source in texts
    }
    probes = [
        (direction, list(filter(None, texts[direction[0]].lines(direction[0])))[: trials.lines])
        for direction in directions.values()
    ]
    shares = trials.parallel_map(partial(_off_target, model, trials.device), probes)
    return frozenset(to for to, share in zip(directions, shares, strict=True) if share > _MOSTLY)


def open_directions(valid: Sequence[HeldOutSet], model: SavedModel) -> list[Direction]:
    """Those without bitext, where it is not known beforehand whether the direct route is the best."""
    history = model.history
    without = [direction for direction in validated_directions(valid, model) if direction not in history.supervised]
    without = [direction for direction in without if direction[1] not in history.forgotten]
    return [direction for direction in without if history.is_whole or history.real_pivot(*direction)]


def best_routes(model: SavedModel, trials: Trials) -> dict[Direction, list[str]]:
    """The pivots of each open direction. One that has no other way is direct only if that clearly beats copying."""
    history, directions = model.history, open_directions(trials.valid, model)
    others = {
        direction: [pivot] if (pivot := history.real_pivot(*direction)) else model.pivots(*direction)
        for direction in directions
    }
    routes = [(source, *pivots, to) for (source, to), pivots in others.items() if pivots]
    rivals = dict(zip([(route[0], route[-1]) for route in routes], trials.outcomes(model, routes), strict=True))
    best: dict[Direction, list[str]] = {}
    for direction, direct in zip(directions, trials.outcomes(model, directions), strict=True):
        if (rival := rivals.get(direction)) is None:
            sources, references = zip(*held_out_pairs(trials.valid, *direction, trials.lines), strict=True)
            copied, floor = (
                _scored(side, references, direction[1], model.tokenizer.languages) for side in (sources, references)
            )
            rival = Outcome(copied.chrf + _LEAD_OVER_COPYING, floor.off_target)
        if direct.chrf >= rival.chrf and direct.off_target <= rival.off_target + _MORE_OFF_TARGET:
            best[direction] = []
        elif pivots := others[direction]:
            best[direction] = pivots
    return best


def _lines_for(job: TrainJob, searches: int) -> int:
    streams = job.plan.streams
    line_tokens = sum(stream.tokens for stream in streams) / sum(stream.corpus.examples for stream in streams)
    tokens = SHARE_FOR_TRIALS * job.stage.total_steps * job.stage.batch_tokens
    return min(int(tokens / (COST_OF_BEAM * line_tokens * max(searches, 1))), MOST_LINES)


def _scores(model: SavedModel, directions: list[Direction], trials: Trials) -> dict[Direction, float]:
    return {
        direction: found.chrf for direction, found in zip(directions, trials.outcomes(model, directions), strict=True)
    }


def _with_best_baseline(
    job: TrainJob, model: SavedModel, run: Path, network: dict[Direction, float], trials: Trials
) -> StageResult:
    """The baseline among the rivals, with the directions in which it wins, alone or reranked by the network."""
    for name in set(job.stage.rivals) - {START}:
        baseline = find_model(run / name)
        directions = [direction for direction in network if direction in baseline.history.supervised]
        theirs, reranked = _scores(baseline, directions, trials), []
        contested = [direction for direction in directions if theirs[direction] + _MOST_GAIN > network[direction]]
        if baseline.config.architecture == "phrases" and contested:
            both = replace(model, baseline=baseline, baseline_directions=frozenset(contested))
            together = _scores(replace(both, reranked=both.baseline_directions), contested, trials)
            # The gain is smaller than one direction's noise, so the mean decides.
            if (gain := fmean(together[direction] - theirs[direction] for direction in contested)) > 0:
                say(f"{job.name}: {name} gains {gain:.1f} chrF++ when the network reranks its translations")
                theirs, reranked = theirs | together, contested
        for direction, score in theirs.items():
            scores = f"{network[direction]:.1f} chrF++, and {name} at {score:.1f}"
            say(f"{job.name}: {'-'.join(direction)} validates at {scores}")
        if won := [direction for direction, score in theirs.items() if score > network[direction]]:
            chosen = {"directions": won, "reranked": [direction for direction in won if direction in reranked]}
            return {"baseline": {"model": os.path.relpath(baseline.folder, run)} | chosen}
    return {}


def _against_rivals(job: TrainJob, model: SavedModel, run: Path, trials: Trials) -> tuple[SavedModel, StageResult]:
    directions = [
        direction for direction in validated_directions(job.valid, model) if direction in model.history.supervised
    ]
    start = job.init if START in job.stage.rivals and job.init and job.init.config.translates else None
    if start and not all(start.pivots(*direction) == [] for direction in directions):
        start = None  # it lacks what this stage was to teach
    if not (directions and (start or set(job.stage.rivals) - {START})):
        return model, {}
    network = _scores(model, directions, trials)
    if start:
        start = SavedModel.open(start.folder)  # without a baseline of its own
        before = _scores(start, directions, trials)
        if (then := fmean(before.values())) > (now := fmean(network.values())):
            say(f"{job.name}: validation fell from {then:.1f} to {now:.1f} chrF++, so it keeps the model it began with")
            model, network = start, before
    return model, _with_best_baseline(job, model, run, network, trials)


def _with_routes(job: TrainJob, model: SavedModel, workers: Workers) -> SavedModel:
    neglected = {to for _, to in model.history.supervised} - {stream.target for stream in job.plan.streams}
    searches = _SEARCHES_FOR_A_ROUTE * len(open_directions(job.valid, model)) + len(neglected)
    if not (job.valid and searches) or (lines := _lines_for(job, searches)) < FEWEST_LINES:
        return model
    with workers.for_model() as parallel_map:
        trials = Trials(job.valid, lines, workers.device, parallel_map)
        if forgotten := forgotten_languages(model, neglected, trials):
            say(
                f"{job.name}: the model no longer writes {', '.join(sorted(forgotten))}. Mix in such text to keep that."
            )
        model = replace(model, history=replace(model.history, forgotten=forgotten))
        if routes := best_routes(model, trials):
            direct = sum(not pivots for pivots in routes.values())
            say(f"{job.name}: of {len(routes):,} directions without bitext, {direct:,} do best without a pivot")
    return replace(model, history=replace(model.history, measured=routes))


def handed_on(job: TrainJob, model: SavedModel, folder: Path, is_last: bool, workers: Workers) -> StageResult:
    """Routes are tried after the `is_last` train stage, unless that was too short to spare the time."""
    result, trained = StageResult(), model
    if job.stage.rivals and model.config.translates:
        lines = _lines_for(job, len(validated_directions(job.valid, model)) * (1 + len(job.stage.rivals)))
        with workers.for_model() as parallel_map:
            trials = Trials(job.valid, max(lines, FEWEST_LINES), workers.device, parallel_map)
            model, result = _against_rivals(job, model, folder.parent, trials)
    if is_last and model is trained and model.config.translates and "translate" in model.history.tasks:
        _with_routes(job, replace(model, history=model.history.plus((), ())), workers).save_description()
    return {"model": os.path.relpath(model.folder, folder)} | result
