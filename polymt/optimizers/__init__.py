"""The optimizers, by their name in `train.optimizer`."""

from polymt.optimizers.adamw import AdamW
from polymt.optimizers.muon import Muon
from polymt.optimizers.seam import OptimizerKind

OPTIMIZERS: dict[str, OptimizerKind] = {"adamw": AdamW(), "muon": Muon()}
