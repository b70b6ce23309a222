"""Evaluating a model on loose files, outside any run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polymt.cluster.workers import workers_for
from polymt.config.differences import differences
from polymt.config.languages import known_language
from polymt.config.load import check_values
from polymt.config.schema import Cluster, EvaluateStage, Search
from polymt.corpus.held_out import save_held_out
from polymt.corpus.rows import Run
from polymt.errors import PolymtError
from polymt.evaluate.stage import evaluate
from polymt.evaluate.table import SCORES, print_scores
from polymt.files import fingerprint, read_versioned, sweep, write_json
from polymt.layout import RUN_FORMAT
from polymt.model.find import find_model
from polymt.pipeline.folder import exclusive
from polymt.stopping import stop_at_once
from polymt.text.lines import read_aligned

_RECORD = "evaluation.json"


def evaluate_files(
    model_path: Path, files: Sequence[tuple[str, Path]], out: Path, beam: int, cluster: dict[str, Any]
) -> None:
    model = find_model(model_path)
    paths = dict(sorted((known_language(code, model.tokenizer.languages), path) for code, path in files))
    if len(paths) < max(len(files), 2):
        raise PolymtError("--test needs files in at least two languages, and only one for each")
    rows = list(read_aligned(list(paths.values())))
    identity = {
        "format": RUN_FORMAT,
        "model": model.fingerprint,
        "text": fingerprint([list(paths), rows]),
        "beam": beam,
    }

    with stop_at_once(), exclusive(out), workers_for(check_values(Cluster, "evaluate", cluster)) as workers:
        if (out / _RECORD).exists():
            if changes := list(differences(read_versioned(out / _RECORD, RUN_FORMAT), identity)):
                raise PolymtError(f"{out} holds another evaluation: {'; '.join(changes)}. Use another --out.")
        elif taken := [name for name in (SCORES, "translations", "references") if (out / name).exists()]:
            raise PolymtError(f"{out / taken[0]} exists, and would be overwritten. Use another --out.")
        sweep(out)
        write_json(out / _RECORD, identity)
        test = save_held_out(out / "references" / "test", list(paths), [Run(list(map(str, paths.values())), 1, rows)])
        stage = EvaluateStage(kind="evaluate", search=Search(beam=beam))
        with workers.for_model() as task_map:
            print_scores(str(model_path), evaluate(stage, out, model, [test], workers.device, task_map))
