"""Exporting a model, as a command and as a stage."""

from pathlib import Path

from polymt.console import say
from polymt.convert import require
from polymt.convert.card import model_card
from polymt.convert.to_ctranslate2 import write_ctranslate2
from polymt.convert.to_transformers import write_transformers
from polymt.evaluate.table import Row, saved_scores
from polymt.files import write_bytes, written_aside
from polymt.layout import RUN_RECORD, STAGE_RECORD
from polymt.model.store import SavedModel
from polymt.pipeline.folder import STARTING_MODEL, StageRecord

PACKAGES = {"hf": "transformers", "ctranslate2": "ctranslate2"}


def _scores_of(model: SavedModel) -> list[Row]:
    """Those that its run's evaluate stages found for these very weights."""
    run = next((folder for folder in model.folder.resolve().parents[:3] if (folder / RUN_RECORD).is_file()), None)
    records = {path.parent: StageRecord.read(path.parent) for path in (run.glob(f"*/{STAGE_RECORD}") if run else ())}
    return [
        row
        for folder, record in sorted(records.items())
        if record and record.inputs.get(STARTING_MODEL) == model.fingerprint
        for row in (row | {"test": f"{row['test']} ({record.settings['split']})"} for row in saved_scores(folder))
    ]


def export(model: SavedModel, folder: Path, format_: str, quantization: str) -> None:
    require(PACKAGES[format_])
    model.verify()
    with written_aside(folder) as aside:
        aside.mkdir()
        if format_ == "hf":
            write_transformers(model, aside)
        else:
            write_ctranslate2(model, aside, quantization)
        write_bytes(aside / "README.md", model_card(model, format_, quantization, _scores_of(model)).encode())
    say(f"Exported to {folder}, and checked its token ids, logits and greedy output. See its README.md.")
