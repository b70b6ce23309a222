"""Evaluating a model on loose files, outside any run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polymt.cluster.workers import workers_for
from polymt.config.differences import differences
from polymt.config.entries import Reading
from polymt.config.languages import known_language
from polymt.config.load import check_values
from polymt.config.schema import Cluster
from polymt.config.stages import EvaluateStage
from polymt.console import warn
from polymt.corpus.held_out import count_overlap, save_held_out
from polymt.corpus.loose import read_side_by_side
from polymt.corpus.manifest import MANIFEST, HeldOutSet, PreparedData
from polymt.corpus.rows import Run
from polymt.errors import PolymtError
from polymt.evaluate.job import Evaluation, plan_work
from polymt.evaluate.report import REPORT
from polymt.evaluate.stage import evaluate
from polymt.evaluate.table import SCORES
from polymt.files import fingerprint, read_versioned, sweep, write_json
from polymt.layout import EVALUATION_RECORD, RUN_FORMAT, run_holding
from polymt.parallel import ParallelMap
from polymt.pipeline.folder import exclusive
from polymt.stopping import stop_at_once
from polymt.store.find import find_ensemble
from polymt.store.saved import SavedModel

_MOST_SENTENCES_TO_SCAN = 2_000_000


def _overlap(model: SavedModel, test: HeldOutSet, parallel_map: ParallelMap) -> int | None:
    """It can be told while the model lies in its run, beside the data."""
    run = run_holding(model.folder)
    if run is None or not (run / "data" / MANIFEST).is_file():
        return None
    data = PreparedData.load(run / "data")
    if sum(corpus.sentences for corpus in data.corpora) > _MOST_SENTENCES_TO_SCAN:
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


def evaluate_files(
    model_paths: Sequence[Path],
    files: Sequence[tuple[str, Path]],
    out: Path,
    settings: dict[str, Any],
    cluster: dict[str, Any],
    reading: Reading | None = None,
) -> None:
    model, stage = find_ensemble(model_paths), check_values(EvaluateStage, "evaluate", {"kind": "evaluate"} | settings)
    paths = dict(sorted((known_language(code, model.tokenizer.languages), path) for code, path in files))
    if len(paths) < len(files):
        raise PolymtError("--test takes only one file for each language")
    plan_work(stage, [HeldOutSet(out, list(paths))], model.tokenizer.languages, model.shape, model.history)
    rows = read_side_by_side(list(paths.items()), reading or Reading())
    identity = {
        "format": RUN_FORMAT,
        "model": model.fingerprint,
        "text": fingerprint([list(paths), rows]),
        "pivot": stage.pivot,
        **stage.search.model_dump(),
    }

    with stop_at_once(), exclusive(out), workers_for(check_values(Cluster, "evaluate", cluster)) as workers:
        if (out / EVALUATION_RECORD).exists():
            saved = stage.search.completing(read_versioned(out / EVALUATION_RECORD, RUN_FORMAT))
            if saved["text"] != identity["text"] and _holds(out, list(paths), rows):
                saved["text"] = identity["text"]  # the first release noted the text before it was normalized
            if changes := list(differences(saved, identity)):
                raise PolymtError(f"{out} holds another evaluation: {'; '.join(changes)}. Use another --out.")
        elif taken := [
            name for name in (SCORES, REPORT, "translations", "references", "vectors") if (out / name).exists()
        ]:
            raise PolymtError(f"{out / taken[0]} exists, and would be overwritten. Use another --out.")
        sweep(out)
        write_json(out / EVALUATION_RECORD, identity)
        test = save_held_out(out / "references" / "test", list(paths), [Run(list(map(str, paths.values())), 1, rows)])
        with workers.for_model() as parallel_map:
            overlap = {test.name: _overlap(model, test, parallel_map)}
            evaluate(
                " + ".join(map(str, model_paths)),
                Evaluation(stage, out, model, workers.device),
                [test],
                overlap,
                parallel_map,
            )
