"""`kind: evaluate`: measure, save, print and report."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from polymt.core.config.languages import known_language, modality_of
from polymt.core.config.stages import EvaluateStage
from polymt.core.console import recorded_warnings, say, warn
from polymt.core.errors import Damaged, PolymtError
from polymt.core.files import checksum, fingerprint, write_bytes, write_lines
from polymt.core.parallel import ParallelMap
from polymt.data.prepare.report import warn_of_overlap
from polymt.data.shards.manifest import HeldOutSet
from polymt.data.text.lines import read_lines
from polymt.distributed.workers import Workers
from polymt.inference.examples import examples_for
from polymt.inference.options import check_abilities, check_examples
from polymt.pipeline.evaluation.job import Evaluation, Route, Work, plan_work
from polymt.pipeline.evaluation.measures import perplexity_row, retrieval_rows
from polymt.pipeline.evaluation.report import REPORT, pick_examples, render_report
from polymt.pipeline.evaluation.results import Results, print_results
from polymt.pipeline.evaluation.translations import score_translations
from polymt.pipeline.stages.base import STARTING_MODEL, Fingerprints, Plan, StageKind, StageResult, StageStart
from polymt.training.logging.metrics import MetricsLog


def _beginning(test: HeldOutSet, lines: int, folder: Path) -> HeldOutSet:
    shorter = HeldOutSet(folder / "references" / test.name, test.languages, test.has_documents)
    for path in filter(Path.exists, (test.documents_path, test.numbers_path)):
        write_lines(shorter.folder / path.name, islice(read_lines(path), lines))
    for language in test.languages:
        write_lines(shorter.path(language), test.lines(language)[:lines])
    if test.media_path in test.files:
        write_bytes(shorter.media_path, test.media_path.read_bytes())
    return shorter


def _without_blanks(work: Work) -> Work:
    routes = work.translation or work.retrieval
    counts = {route.path(Path()): len(route.scored_lines) for route in routes}
    for test in {route.test.name: route.test for route in routes}.values():
        lines = len(test.lines(test.languages[0]))
        if fewer := [count for route in routes if route.test is test and (count := counts[route.path(Path())]) < lines]:
            warn(
                f"{test.name}: lines with a blank source or reference are not scored, which in {len(fewer):,} "
                f"directions leaves {min(fewer):,} to {max(fewer):,} of {lines:,}"
            )
    if routes and not any(counts.values()):
        raise PolymtError("there is nothing to evaluate: no line has both a source and a reference")
    translation, retrieval = (
        [r for r in routes if counts[r.path(Path())]] for routes in (work.translation, work.retrieval)
    )
    return Work(translation, retrieval, work.perplexity)


def _check_prompts(job: Evaluation, routes: Sequence[Route]) -> None:
    search = job.stage.search
    check_abilities(job.model, search, job.stage.context)
    if job.stage.context and not any(route.test.has_documents for route in routes):
        raise PolymtError("`context` needs a set whose entry in the recipe has `documents`")
    for route in routes:
        check_examples(search, route.source, route.target, job.encoding)
        if examples := examples_for(search.examples, route.source, route.target, job.encoding):
            sources = {source for source, _ in examples.pairs}
            if seen := sum(line in sources for line in route.test.lines(route.source)):
                warn(f"{seen:,} of the lines in {route.source} are among the examples, which flatters the scores")


def evaluate(
    title: str,
    job: Evaluation,
    sets: Sequence[HeldOutSet],
    overlap: Mapping[str, int | None],
    parallel_map: ParallelMap,
    warnings: Sequence[str],
) -> None:
    """`overlap` has each set's lines that occur in the training data, or None where that is not known.

    `warnings` are being recorded, and go into the report.
    """
    model, languages = job.model, job.model.tokenizer.languages
    for test in sets:
        if unknown := sorted(
            x for x in test.languages if not (model.config.reads(x) if modality_of(x) else x in languages)
        ):
            shown = ", ".join(unknown) if len(unknown) < 10 else f"{len(unknown)} of its languages"
            warn(f"{test.name}: the model does not know {shown}, which cannot be scored")
    sets = [_beginning(test, job.stage.lines, job.folder) for test in sets] if job.stage.lines else sets
    work = plan_work(job.stage, sets, languages, model.config, model.history)
    work = _without_blanks(work)
    if work.translation:
        _check_prompts(job, work.translation)
    if unwritten := sorted({route.target for route in work.translation if not model.can_write(route.target)}):
        warn(f"this model was never trained to translate into {', '.join(unwritten)}")
    scored = score_translations(job, work.translation, overlap, parallel_map) if work.translation else []
    results = Results(
        [result.row for result in scored],
        np.array([result.resamples for result in scored]),
        retrieval_rows(job, work.retrieval, parallel_map),
        list(parallel_map(partial(perplexity_row, job), work.perplexity)),
    )
    page = render_report(
        title, job, results, [result.found for result in scored], pick_examples(job, scored, parallel_map), warnings
    )
    write_bytes(job.folder / REPORT, page.encode())
    results.save(job.folder)
    print_results(title, results, job.pivot)
    say(f"Report: {job.folder / REPORT}")


class Evaluate(StageKind):
    stage: EvaluateStage
    is_needed_later = False
    takes_new_inputs = True  # only the added sets are translated

    def inputs(self, start: StageStart) -> Fingerprints:
        sets = getattr(start.data, self.stage.split)
        texts = {
            held_out.title: fingerprint([(x, checksum(held_out.path(x))) for x in held_out.languages])
            for held_out in sets
        }
        model = start.baseline or start.model
        return super().inputs(start) | {STARTING_MODEL: model.translators_fingerprint if model else None} | texts

    def damage(self, result: StageResult) -> str | None:
        try:
            Results.load(self.folder)
        except Damaged as error:
            return str(error)
        return None

    def plan(self, before: Plan) -> Plan:
        if self.stage.pivot:
            known_language(self.stage.pivot, before.languages)
        model_config, history = before.baseline or (before.model_config, before.history)
        plan_work(self.stage, before.held_out[self.stage.split], sorted(before.languages), model_config, history)
        return before

    def run(self, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
        model = start.baseline or start.model
        assert model
        say(f"{self.name}: evaluating", style="bold")
        sets = getattr(start.data, self.stage.split)
        none_found = None if self.config.model.init else 0  # a starting model's own data is not searched
        overlap = {
            held_out.name: max(start.data.overlap(held_out).values(), default=0) or none_found for held_out in sets
        }
        with workers.for_model() as parallel_map, recorded_warnings() as warnings:
            for held_out in sets:
                warn_of_overlap(start.data, held_out)
            job = Evaluation(self.stage, self.folder, model, workers.device)
            evaluate(self.name, job, sets, overlap, parallel_map, warnings)
        return {}
