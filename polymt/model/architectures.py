"""The architectures, by their name in `model.architecture`."""

from polymt.model.conv import ConvS2S
from polymt.model.lstm import Lstm
from polymt.model.seams import Architecture
from polymt.model.transformer import Transformer

ARCHITECTURES: dict[str, Architecture] = {"transformer": Transformer(), "lstm": Lstm(), "conv": ConvS2S()}
