"""Evaluating a model, or scoring a file of translations, outside any run."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from polymt.core.config.languages import canonical, known_source
from polymt.core.config.load import check_values
from polymt.core.config.recipe import Reading
from polymt.core.config.schema import Cluster
from polymt.core.config.section import differences
from polymt.core.config.stages import EvaluateStage
from polymt.core.console import recorded_warnings, warn
from polymt.core.errors import PolymtError, suggest
from polymt.core.files import (
    EVALUATION_RECORD,
    RUN_FORMAT,
    checksum,
    fingerprint,
    read_versioned,
    run_holding,
    sweep,
    write_json,
    write_lines,
)
from polymt.core.migrations import upgrade_evaluation
from polymt.core.parallel import ParallelMap
from polymt.core.stopping import stop_at_once
from polymt.data.formats.base import Row
from polymt.data.inputs import read_side_by_side
from polymt.data.prepare.held_out import MOST_SENTENCES_TO_SCAN, count_overlap, save_held_out
from polymt.data.prepare.rows import Run, openings, without_ids
from polymt.data.shards.manifest import MANIFEST, HeldOutSet, PreparedData
from polymt.data.text.identify import off_target_percent
from polymt.data.text.lines import read_lines
from polymt.data.text.metrics import score
from polymt.distributed.workers import workers_for
from polymt.inference.options import check_abilities
from polymt.models.io.find import find_ensemble
from polymt.models.io.saved import SavedModel
from polymt.pipeline.evaluation.job import Evaluation, Route, plan_work
from polymt.pipeline.evaluation.report import REPORT
from polymt.pipeline.evaluation.results import SCORES, Results, print_results
from polymt.pipeline.evaluation.translations import score_route
from polymt.pipeline.folder import exclusive
from polymt.pipeline.stages.evaluate import evaluate

_SUSPECT_REFERENCES = 50  # percent off target


def _overlap(model: SavedModel, test: HeldOutSet, parallel_map: ParallelMap) -> int | None:
    """It can be told while the model lies in its run, beside the data."""
    run = run_holding(model.folder)
    if run is None or not (run / "data" / MANIFEST).is_file():
        return None
    data = PreparedData.load(run / "data")
    if sum(corpus.sentences for corpus in data.corpora) > MOST_SENTENCES_TO_SCAN:
        warn(
            "the training data is too large to search for these lines here. A test set in the recipe is always checked."
        )
        return None
    try:
        for corpus in data.corpora:
            corpus.check_shards()
    except PolymtError:
        warn("the training data is not here, so it cannot be searched for these lines")
        return None
    found = {c.name: count_overlap(c, [test], data.tokenizer.folder, parallel_map)[test.title] for c in data.corpora}
    if lines := max(found.values()):
        warn(f"{lines:,} of these lines occur in '{max(found, key=found.__getitem__)}', which flatters the scores")
    return lines


def _holds(out: Path, languages: list[str], rows: list[list[str]]) -> bool:
    saved = HeldOutSet(out / "references" / "test", languages)
    if not all(saved.path(language).is_file() for language in languages):
        return False
    return list(map(list, zip(*map(saved.lines, languages), strict=False))) == list(filter(any, rows))


def _by_language(files: Sequence[tuple[str, Path]]) -> dict[str, Path]:
    paths = dict(sorted(files))
    if len(paths) < len(files):
        raise PolymtError("--test takes only one file for each language")
    return paths


def _claim(out: Path, identity: dict[str, Any]) -> None:
    taken = [name for name in (SCORES, REPORT, "translations", "references", "vectors") if (out / name).exists()]
    if taken and not (out / EVALUATION_RECORD).exists():
        raise PolymtError(f"{out / taken[0]} exists, and would be overwritten. Use another --out.")
    sweep(out)
    write_json(out / EVALUATION_RECORD, identity)


def evaluate_files(
    model_paths: Sequence[str],
    files: Sequence[tuple[str, Path]],
    out: Path,
    settings: dict[str, Any],
    cluster: dict[str, Any],
    reading: Reading | None = None,
    documents: Path | None = None,
) -> None:
    """`documents` has each line's id. Without it, blank lines part them."""
    reading = reading or Reading()
    model, stage = find_ensemble(model_paths), check_values(EvaluateStage, "evaluate", {"kind": "evaluate"} | settings)
    paths = _by_language([(known_source(code, model.tokenizer.languages), path) for code, path in files])
    plan_work(stage, [HeldOutSet(out, list(paths))], model.tokenizer.languages, model.config, model.history)
    check_abilities(model, stage.search, stage.context)
    rows = read_side_by_side(list(paths.items()), reading)
    given: Sequence[Row] = rows
    if documents:
        if len(ids := list(read_lines(documents))) != len(rows):
            raise PolymtError(f"{documents} has {len(ids):,} lines, and the test set {len(rows):,}")
        given = list(without_ids([*row, id_] for row, id_ in zip(rows, ids, strict=True)))
    identity = {
        "format": RUN_FORMAT,
        "model": model.translators_fingerprint,
        "text": fingerprint([list(paths), rows]),
        "pivot": stage.pivot,
        **stage.search.model_dump(),
        "examples": {code: checksum(Path(file)) for code, file in stage.search.examples.items()},
    }
    if stage.context:
        identity |= {"context": stage.context, "documents": fingerprint(openings(given))}

    with stop_at_once(), exclusive(out), workers_for(check_values(Cluster, "evaluate", cluster)) as workers:
        if (out / EVALUATION_RECORD).exists():
            saved = stage.search.with_added_keys(read_versioned(out / EVALUATION_RECORD, RUN_FORMAT))
            saved = upgrade_evaluation(saved, str(identity["text"]), _holds(out, list(paths), rows))
            if changes := list(differences(saved, identity)):
                raise PolymtError(f"{out} holds another evaluation: {'; '.join(changes)}. Use another --out.")
        _claim(out, identity)
        runs = [Run(list(map(str, paths.values())), 1, given)]
        with workers.for_model() as parallel_map, recorded_warnings() as warnings:
            test = save_held_out(out / "references" / "test", list(paths), runs, has_documents=bool(stage.context))
            overlap = {test.name: _overlap(model, test, parallel_map)}
            job = Evaluation(stage, out, model, workers.device, reading.encoding)
            evaluate(" + ".join(map(str, model_paths)), job, [test], overlap, parallel_map, warnings)


def evaluate_outputs(
    outputs: Sequence[tuple[str, Path]], files: Sequence[tuple[str, Path]], out: Path, reading: Reading
) -> None:
    """Another system's translations, each named by its direction, saved as `compare` reads them."""
    paths = _by_language([(canonical(code), path) for code, path in files])
    pairs = permutations(dict.fromkeys([*(code for code, _ in files), *paths]), 2)
    named = {f"{a}-{b}": (canonical(a), canonical(b)) for a, b in pairs if canonical(a) != canonical(b)}
    for name, _ in outputs:
        if name not in named:
            raise PolymtError(f"--output {name} is no direction among the --test files; {suggest(name, named)}")
    made = {named[name]: path for name, path in outputs}
    if len(made) < len(outputs):
        raise PolymtError("--output takes only one file for each direction")
    rows = read_side_by_side([*paths.items(), *((to, path) for (_, to), path in made.items())], reading)
    rows = [row for row in rows if any(row[: len(paths)])]  # as the references are saved
    texts = [row[: len(paths)] for row in rows]
    identity = {
        "format": RUN_FORMAT,
        "model": fingerprint([list(made), rows]),
        "text": fingerprint([list(paths), texts]),
    }

    with stop_at_once(), exclusive(out):
        if (out / EVALUATION_RECORD).exists() and read_versioned(out / EVALUATION_RECORD, RUN_FORMAT) != identity:
            raise PolymtError(f"{out} holds another evaluation. Use another --out.")
        _claim(out, identity)
        test = save_held_out(out / "references" / "test", list(paths), [Run(list(map(str, paths.values())), 1, texts)])
        scored = []
        for column, direction in enumerate(made, len(paths)):
            route = Route(test, *direction)
            if not len(route.scored_lines):
                raise PolymtError(f"no line of {'-'.join(direction)} has both a source and a reference")
            if left_out := len(rows) - len(route.scored_lines):
                warn(f"{'-'.join(direction)}: {left_out:,} lines with a blank source or reference are not scored")
            write_lines(route.path(out), (row[column] for row in rows))
            scored.append(score_route(route, out, list(paths), None))
        results = Results([result.row for result in scored], np.array([result.resamples for result in scored]))
        results.save(out)
        print_results(str(out), results)


def print_score(
    hypothesis: Path,
    references: Sequence[Path],
    code: str,
    sources: Sequence[tuple[str, Path]],  # one, or none
    reading: Reading,
    as_json: bool,
) -> None:
    language = canonical(code)
    texts = [*((language, path) for path in (hypothesis, *references)), *((canonical(x), path) for x, path in sources)]
    if not (rows := read_side_by_side(texts, reading)):
        raise PolymtError(f"{hypothesis} is empty")
    made, *columns = zip(*rows, strict=True)
    wanted, copied = columns[: len(references)], columns[len(references) :]
    result, copy = score(made, wanted, language), score(copied[0], wanted, language) if copied else None
    if left_out := len(rows) - result.lines:
        warn(f"{left_out:,} of {len(rows):,} lines have no reference, and are not scored")
    if (floor := off_target_percent(wanted[0], language) or 0) > _SUSPECT_REFERENCES:
        warn(f"{floor:.0f}% of {references[0]} does not look like {language} either. Check --lang and its script.")
    if as_json:
        print(json.dumps(asdict(result) | ({"copy_bleu": copy.bleu, "copy_chrf": copy.chrf} if copy else {})))
        return
    print(f"BLEU        {result.bleu:6.2f}  {result.bleu_signature}")
    print(f"chrF++      {result.chrf:6.2f}  {result.chrf_signature}")
    print("off-target  " + ("unknown" if result.off_target is None else f"{result.off_target:6.2f}%"))
    if copy:
        print(f"Copying the source scores {copy.bleu:.2f} BLEU and {copy.chrf:.2f} chrF++.")
