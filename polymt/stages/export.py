"""Exporting a model, for `polymt export` and `kind: export`."""

from dataclasses import replace
from pathlib import Path

from polymt.cluster.workers import Workers
from polymt.config.stages import ExportStage
from polymt.console import say, warn
from polymt.convert.card import model_card
from polymt.convert.families import family_for, require_transformer
from polymt.convert.to_ctranslate2 import write_ctranslate2
from polymt.convert.to_transformers import write_transformers
from polymt.errors import PolymtError, require
from polymt.evaluate.table import Row, saved_scores
from polymt.files import write_bytes, written_aside
from polymt.layout import STAGE_RECORD, run_holding
from polymt.model.shape import Shape
from polymt.stages.record import STARTING_MODEL, Result, StageRecord
from polymt.stages.seam import Plan, StageKind, Start
from polymt.store.saved import SavedModel
from polymt.train.log import MetricsLog

PACKAGES = {"hf": "transformers", "ctranslate2": "ctranslate2"}


def _scores_of(model: SavedModel) -> list[Row]:
    """Those that its run's evaluate stages found for these very weights."""
    run = run_holding(model.folder)
    records = {path.parent: StageRecord.read(path.parent) for path in (run.glob(f"*/{STAGE_RECORD}") if run else ())}
    return [
        row
        for folder, record in sorted(records.items())
        if record and record.inputs.get(STARTING_MODEL) == model.fingerprint
        for row in (row | {"test": f"{row['test']} ({record.settings['split']})"} for row in saved_scores(folder))
    ]


def check_exportable(shape: Shape, format_: str) -> None:
    require_transformer(shape)
    require(PACKAGES[format_])
    if format_ == "ctranslate2" and not shape.translates:
        raise PolymtError(f"this model is {shape.kind}, and so exports only as hf")
    if format_ == "hf":
        family_for(shape)


def export(model: SavedModel, folder: Path, format_: str, quantization: str) -> None:
    check_exportable(model.shape, format_)
    model.verify()
    if model.shape.speech or model.shape.image:
        warn("the export has the model for text, without its front ends for recordings or pictures")
        model = replace(model, shape=model.shape.for_text)
    with written_aside(folder) as aside:
        aside.mkdir()
        if format_ == "hf":
            write_transformers(model, aside)
        else:
            write_ctranslate2(model, aside, quantization)
        write_bytes(aside / "README.md", model_card(model, format_, quantization, _scores_of(model)).encode())
    say(f"Exported to {folder}, and checked it against polymt. See its README.md.")


class Export(StageKind):
    stage: ExportStage
    is_needed_later = False

    def plan(self, before: Plan) -> Plan:
        for format_ in self.stage.formats:
            check_exportable(before.shape, format_)
        return before

    def run(self, start: Start, workers: Workers, log: MetricsLog) -> Result:
        assert start.model
        for format_ in self.stage.formats:
            export(start.model, self.folder / format_, format_, self.stage.quantization)
        return {}
