"""The optimizers, by their name in `train.optimizer`."""

from polymt.optimizers.adamw import AdamW
from polymt.optimizers.seam import OptimizerKind

OPTIMIZERS: dict[str, OptimizerKind] = {"adamw": AdamW()}
