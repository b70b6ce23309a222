"""The kinds of transformers' models that polymt imports and exports."""

from typing import Any

from polymt.convert.families.bart import Bart
from polymt.convert.families.base import Family
from polymt.convert.families.bert import Bert
from polymt.convert.families.gpt2 import Gpt2
from polymt.convert.families.llama import Llama
from polymt.convert.families.marian import Marian
from polymt.convert.families.t5 import T5
from polymt.core.errors import PolymtError
from polymt.models.config import ModelConfig

FAMILIES: list[Family] = [Llama(), Bart(), Marian(), T5(), Gpt2(), Bert()]
TITLES = "MBart, M2M100, NLLB, Bart, Marian, T5, mT5, ByT5, GPT-2, BERT, RoBERTa, XLM-R, "
TITLES += "Llama, SmolLM, Mistral, Qwen 2 and 3, and Gemma 1 to 3"
BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}


def require_transformer(hf_config: ModelConfig) -> None:
    if hf_config.is_prompted:
        return
    if not (hf_config.has_weights or hf_config.is_baseline):
        raise PolymtError(f"this model is {hf_config.kind}, and cannot be exported")
    if hf_config.architecture != "transformer":
        trait = f"the {'method' if hf_config.is_baseline else 'architecture'} {hf_config.architecture}"
    elif hf_config.window:
        trait = "a window"
    elif hf_config.norm_type != ("rmsnorm" if hf_config.has_position_bias else "layernorm"):
        trait = f"the norm_type {hf_config.norm_type}"
    elif hf_config.modalities:
        trait = f"an encoder for {' and '.join(sorted(hf_config.modalities))}"
    else:
        return
    raise PolymtError(f"a model with {trait} cannot be exported: transformers and CTranslate2 have nothing like it")


def family_for(config: ModelConfig) -> tuple[Family, dict[str, Any]]:
    """With its config."""
    require_transformer(config)
    for family in FAMILIES:
        if hf_config := family.hf_config_of(config):
            return family, hf_config
    raise PolymtError(f"transformers has no class for this {config.kind} model, so it cannot be exported")
