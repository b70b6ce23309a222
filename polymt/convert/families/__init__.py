"""The kinds of transformers' models that polymt imports and exports."""

from typing import Any

from polymt.convert.families.bart import Bart
from polymt.convert.families.bert import Bert
from polymt.convert.families.gpt2 import Gpt2
from polymt.convert.families.marian import Marian
from polymt.convert.families.seam import Family
from polymt.convert.families.t5 import T5
from polymt.errors import PolymtError
from polymt.model.shape import Shape

FAMILIES: list[Family] = [Bart(), Marian(), T5(), Gpt2(), Bert()]
TITLES = "MBart, M2M100, NLLB, Bart, Marian, T5, mT5, GPT-2, BERT, RoBERTa and XLM-R"
BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}


def require_transformer(shape: Shape) -> None:
    if shape.architecture != "transformer" or shape.window:
        trait = (
            "a window"
            if shape.window
            else f"the {'method' if shape.is_baseline else 'architecture'} {shape.architecture}"
        )
        raise PolymtError(f"a model with {trait} cannot be exported: transformers and CTranslate2 have nothing like it")


def family_for(shape: Shape) -> tuple[Family, dict[str, Any]]:
    """With its config."""
    require_transformer(shape)
    for family in FAMILIES:
        if config := family.config_of(shape):
            return family, config
    raise PolymtError(f"transformers has no class for this {shape.kind} model, so it cannot be exported")
