"""Exporting a model, for `polymt export` and `kind: export`."""

from pathlib import Path

from polymt.convert.card import model_card
from polymt.convert.families import family_for, require_transformer
from polymt.convert.peft import write_peft
from polymt.convert.to_ctranslate2 import write_ctranslate2
from polymt.convert.to_transformers import write_transformers
from polymt.core.config.stages import ExportStage
from polymt.core.console import say
from polymt.core.errors import PolymtError, require
from polymt.core.files import STAGE_RECORD, atomic_write, run_holding, write_bytes
from polymt.distributed.workers import Workers
from polymt.models.config import ModelConfig
from polymt.models.io.saved import SavedModel
from polymt.pipeline.evaluation.results import ScoreRow, saved_scores
from polymt.pipeline.stages.base import STARTING_MODEL, Plan, StageKind, StageRecord, StageResult, StageStart
from polymt.training.logging.metrics import MetricsLog

PACKAGES = {"hf": ("transformers", "export"), "ctranslate2": ("ctranslate2", "export"), "peft": ("peft", "llm")}


def _scores_of(model: SavedModel) -> list[ScoreRow]:
    """Those that its run's evaluate stages found for these very weights."""
    run = run_holding(model.folder)
    records = {path.parent: StageRecord.read(path.parent) for path in (run.glob(f"*/{STAGE_RECORD}") if run else ())}
    return [
        row
        for folder, record in sorted(records.items())
        if record and record.inputs.get(STARTING_MODEL) == model.fingerprint
        for row in (row | {"test": f"{row['test']} ({record.settings['split']})"} for row in saved_scores(folder))
    ]


def check_exportable(model_config: ModelConfig, format_: str) -> None:
    require_transformer(model_config)
    require(*PACKAGES[format_])
    if format_ == "ctranslate2" and not model_config.is_encoder_decoder:
        raise PolymtError(f"this model is {model_config.kind}, and so exports only as hf")
    if format_ != "ctranslate2":
        family_for(model_config)


def export(model: SavedModel, folder: Path, format_: str, quantization: str) -> None:
    check_exportable(model.config, format_)
    model.verify()
    if model.baseline:
        say("The export has the network alone. The run does better with its phrase system, which has no such form.")
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        if format_ == "hf":
            write_transformers(model, temporary)
        elif format_ == "peft":
            write_peft(model, temporary)
        else:
            write_ctranslate2(model, temporary, quantization)
        write_bytes(temporary / "README.md", model_card(model, format_, quantization, _scores_of(model)).encode())
    say(f"Exported to {folder}, and checked it against polymt. See its README.md.")


class Export(StageKind):
    stage: ExportStage
    is_needed_later = False

    def plan(self, before: Plan) -> Plan:
        if "peft" in self.stage.formats and not any(mixture.stage.lora for mixture in before.mixtures.values()):
            raise PolymtError("the format peft needs a train stage with `lora` before it")
        for format_ in self.stage.formats:
            check_exportable(before.model_config, format_)
        return before

    def run(self, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
        assert start.model
        for format_ in self.stage.formats:
            export(start.model, self.folder / format_, format_, self.stage.quantization)
        return {}
