"""A model's weights by name, without building them: sizes, initial values, and which are frozen."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from polymt.errors import PolymtError, suggest
from polymt.model.network import Model
from polymt.model.parts import EMBEDDING
from polymt.model.seams import Layer
from polymt.model.shape import Shape
from polymt.seeds import derive_seed

_SOURCE_NORMS = ("encoder_positions.norm.weight", "speech.norm.weight", "image.norm.weight")
PRETRAINED = "pretrained"  # a front end's Whisper or ResNet
_FREEZE_GROUPS = {
    "embeddings": [EMBEDDING, "output", "*_positions"],
    "encoder": ["encoder_*"],
    "decoder": ["decoder_*"],
}


def _outline(shape: Shape, layers: Sequence[Layer] | None = None) -> Model:
    with torch.device("meta"):
        return Model(shape, layers)


def parameter_sizes(shape: Shape, layers: Sequence[Layer] | None = None) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in _outline(shape, layers).weights().items()}


def count_parameters(shape: Shape, layers: Sequence[Layer] | None = None) -> int:
    return sum(size.numel() for size in parameter_sizes(shape, layers).values())


class InitialWeights:
    """Each is a function of the seed and its name alone, so every layout starts from the same model."""

    def __init__(self, shape: Shape, seed: int, source_gain: float = 1.0) -> None:
        self._model, self._seed = _outline(shape), seed
        # Early steps add much the same vector to every token in each block. A larger input keeps the tokens apart.
        self._gains = dict.fromkeys(_SOURCE_NORMS, source_gain) if shape.translates else {}
        self._paths = {self._model.stored_name(path): path for path, _ in self._model.named_parameters()}

    def __call__(self, name: str) -> Tensor:
        owner, _, own_name = self._paths[name].rpartition(".")
        size, initial = self._model.get_parameter(self._paths[name]).shape, self._model.get_submodule(owner).initial
        assert callable(initial)
        return initial(own_name, size, derive_seed(self._seed, name)).mul_(self._gains.get(name, 1))


def is_lora(name: str) -> bool:
    return ".lora_" in name


def frozen_parameters(shape: Shape, patterns: Sequence[str]) -> set[str]:
    """Patterns match layers' names, such as encoder_0. LoRA trains only its own, and T5's distances never change."""
    if not (patterns or shape.lora_rank or shape.is_t5):
        return set()
    names = list(parameter_sizes(shape))
    layer_of = {name: PRETRAINED if f".{PRETRAINED}." in name else name.partition(".")[0] for name in names}
    layers, named = set(layer_of.values()), set()
    for pattern in patterns:
        meanings = _FREEZE_GROUPS.get(pattern, [pattern])
        if not (matched := {layer for layer in layers if any(fnmatchcase(layer, each) for each in meanings)}):
            raise PolymtError(f"freeze: there is no layer '{pattern}'; {suggest(pattern, [*_FREEZE_GROUPS, *layers])}")
        named |= matched
    frozen = {name for name in names if layer_of[name] in named or ".distances." in name}
    frozen |= {name for name in names if shape.lora_rank and not is_lora(name)}
    if len(frozen) == len(names):
        raise PolymtError("freeze leaves nothing to train")
    return frozen
