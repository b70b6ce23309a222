"""A model's weights by name, without building them: sizes, initial values, and which are frozen."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from polymt.core.config.training import Lora
from polymt.core.errors import PolymtError, suggest
from polymt.core.seeds import derive_seed
from polymt.models.config import ModelConfig
from polymt.models.layers.parts import EMBEDDING
from polymt.models.model import Model, build_model, stored_name
from polymt.models.pipeline import Layer, keep_only

PRETRAINED = "pretrained"  # the part of a modality's encoder that was imported
_FREEZE_GROUPS = {
    "embeddings": [EMBEDDING, "output", "*_positions"],
    "encoder": ["encoder_*"],
    "decoder": ["decoder_*"],
}


def _outline(config: ModelConfig, lora: Lora | None) -> Model:
    with torch.device("meta"):
        return build_model(config, lora)


def parameter_sizes(
    config: ModelConfig, lora: Lora | None = None, layers: Sequence[Layer] | None = None
) -> dict[str, torch.Size]:
    """Of the whole model, or of those layers."""
    model = _outline(config, lora)
    if layers:
        keep_only(model, layers)
    return {name: parameter.shape for name, parameter in model.weights().items()}


def count_parameters(config: ModelConfig) -> int:
    return sum(size.numel() for size in parameter_sizes(config).values())


class InitialWeights:
    """Each is a function of the seed and its name alone, so every layout starts from the same model."""

    def __init__(self, config: ModelConfig, seed: int, source_gain: float = 1.0, lora: Lora | None = None) -> None:
        self._model, self._seed = _outline(config, lora), seed
        # Early steps add much the same vector to every token in each block. A larger input keeps the tokens apart.
        inputs = ["encoder_positions", *config.modalities] if config.is_encoder_decoder else []
        self._gains = {f"{layer}.norm": source_gain for layer in inputs}  # for all of that module's weights
        self._paths = {stored_name(path): path for path, _ in self._model.named_parameters()}

    def __call__(self, name: str) -> Tensor:
        module, _, attribute = self._paths[name].rpartition(".")
        size, initial = self._model.get_parameter(self._paths[name]).shape, self._model.get_submodule(module).initial
        assert callable(initial)
        return initial(attribute, size, derive_seed(self._seed, name)).mul_(self._gains.get(name.rpartition(".")[0], 1))


def is_trained_by_lora(name: str, lora: Lora) -> bool:
    return ".lora_" in name or (lora.embeddings is True and name.partition(".")[0] in (EMBEDDING, "output"))


def frozen_parameters(config: ModelConfig, patterns: Sequence[str], lora: Lora | None = None) -> set[str]:
    """Patterns match layers' names, such as encoder_0. LoRA trains only its own, and a position bias never changes."""
    if not (patterns or lora or config.has_position_bias):
        return set()
    names = list(parameter_sizes(config, lora))
    layer_of = {name: PRETRAINED if f".{PRETRAINED}." in name else name.partition(".")[0] for name in names}
    layers, named = set(layer_of.values()), set()
    for pattern in patterns:
        meanings = _FREEZE_GROUPS.get(pattern, [pattern])
        matched = {layer for layer in layers if any(fnmatchcase(layer, meaning) for meaning in meanings)}
        if not matched:
            raise PolymtError(f"freeze: there is no layer '{pattern}'; {suggest(pattern, [*_FREEZE_GROUPS, *layers])}")
        named |= matched
    frozen = {name for name in names if layer_of[name] in named or ".distances." in name}
    frozen |= {name for name in names if lora and not is_trained_by_lora(name, lora)}
    if len(frozen) == len(names):
        raise PolymtError("freeze leaves nothing to train")
    return frozen
