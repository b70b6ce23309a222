"""The kinds of stage, by their name in `kind`. Each has its settings in `config/stages.py`."""

from polymt.core.config.schema import Config
from polymt.pipeline.stages.backtranslate import Backtranslate
from polymt.pipeline.stages.base import StageKind
from polymt.pipeline.stages.baseline import BaselineKind
from polymt.pipeline.stages.distill import Distill
from polymt.pipeline.stages.evaluate import Evaluate
from polymt.pipeline.stages.export import Export
from polymt.pipeline.stages.filter import Filter
from polymt.pipeline.stages.mine import Mine
from polymt.pipeline.stages.train import Train

KINDS: dict[str, type[StageKind]] = {
    "train": Train,
    "backtranslate": Backtranslate,
    "distill": Distill,
    "filter": Filter,
    "mine": Mine,
    "baseline": BaselineKind,
    "evaluate": Evaluate,
    "export": Export,
}


def stage_named(name: str, config: Config) -> StageKind:
    return KINDS[config.stages[name].kind](name, config)
