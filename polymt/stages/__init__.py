"""The kinds of stage, by their name in `kind`. Each has its settings in `config/stages.py`."""

from polymt.config.schema import Config
from polymt.stages.backtranslate import Backtranslate
from polymt.stages.baseline import BaselineKind
from polymt.stages.distill import Distill
from polymt.stages.evaluate import Evaluate
from polymt.stages.export import Export
from polymt.stages.filter import Filter
from polymt.stages.mine import Mine
from polymt.stages.seam import StageKind
from polymt.stages.train import Train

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
