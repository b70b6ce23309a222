"""The architectures, by their name in `model.architecture`."""

from polymt.model.seams import Architecture
from polymt.model.transformer import Transformer

ARCHITECTURES: dict[str, Architecture] = {"transformer": Transformer()}
