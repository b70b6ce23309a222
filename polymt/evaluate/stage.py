"""The evaluate stage: measure, save, print and report."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from polymt.config.languages import medium_of
from polymt.console import say, warn
from polymt.corpus.manifest import HeldOutSet
from polymt.errors import PolymtError
from polymt.evaluate.examples import pick_examples
from polymt.evaluate.job import Evaluation, Work, plan_work
from polymt.evaluate.perplexity import perplexity_row
from polymt.evaluate.report import REPORT, render_report
from polymt.evaluate.retrieval import retrieval_rows
from polymt.evaluate.table import Results, print_results
from polymt.evaluate.translations import score_translations
from polymt.files import write_bytes, write_lines
from polymt.parallel import ParallelMap


def _beginning(test: HeldOutSet, lines: int, folder: Path) -> HeldOutSet:
    shorter = HeldOutSet(folder / "references" / test.name, test.languages)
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
    translation, retrieval = ([r for r in own if counts[r.path(Path())]] for own in (work.translation, work.retrieval))
    return Work(translation, retrieval, work.perplexity)


def evaluate(
    title: str,
    job: Evaluation,
    sets: Sequence[HeldOutSet],
    overlap: Mapping[str, int | None],
    parallel_map: ParallelMap,
) -> None:
    """`overlap` has each set's lines that occur in the training data, or None where that is not known."""
    model, languages = job.model, job.model.tokenizer.languages
    for test in sets:
        if unknown := sorted(
            x for x in test.languages if not (model.shape.reads(x) if medium_of(x) else x in languages)
        ):
            shown = ", ".join(unknown) if len(unknown) < 10 else f"{len(unknown)} of its languages"
            warn(f"{test.name}: the model does not know {shown}, which cannot be scored")
    sets = [_beginning(test, job.stage.lines, job.folder) for test in sets] if job.stage.lines else sets
    work = plan_work(job.stage, sets, languages, model.shape, model.history)
    work = _without_blanks(work)
    if unwritten := sorted({route.target for route in work.translation if not model.can_write(route.target)}):
        warn(f"this model was never trained to translate into {', '.join(unwritten)}")
    scored = score_translations(job, work.translation, overlap, parallel_map) if work.translation else []
    results = Results(
        [each.row for each in scored],
        np.array([each.resamples for each in scored]),
        retrieval_rows(job, work.retrieval, parallel_map),
        list(parallel_map(partial(perplexity_row, job), work.perplexity)),
    )
    page = render_report(title, job, results, [each.found for each in scored], pick_examples(job, scored, parallel_map))
    write_bytes(job.folder / REPORT, page.encode())
    results.save(job.folder)
    print_results(title, results, job.pivot)
    say(f"Report: {job.folder / REPORT}")
