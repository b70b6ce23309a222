"""BERT, mBERT, RoBERTa and XLM-R. polymt's own encoders are RoBERTa, or its variant with the norm first."""

import math
from typing import Any

import torch
from torch import Tensor

from polymt.convert.families.base import Family, Languages, TensorSource, activation_named, unused_tags
from polymt.core.errors import PolymtError
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import ModelConfig

_SIZES = {
    "vocab_size": "vocab_size",
    "encoder_layers": "num_hidden_layers",
    "width": "hidden_size",
    "feed_forward": "intermediate_size",
    "heads": "num_attention_heads",
    "norm_epsilon": "layer_norm_eps",
}
_IN_A_BLOCK = {
    "self_qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "self_out": ["attention.output.dense"],
    "feed_in": ["intermediate.dense"],
    "feed_out": ["output.dense"],
}
_NORMS = {
    "pre": {"self_norm": ["attention.LayerNorm"], "feed_norm": ["intermediate.LayerNorm"]},
    "post": {"self_norm": ["attention.output.LayerNorm"], "feed_norm": ["output.LayerNorm"]},
}
_BERTS_HEAD = {
    "dense": "cls.predictions.transform.dense",
    "norm": "cls.predictions.transform.LayerNorm",
    "output": "cls.predictions",
}
_ROBERTAS_HEAD = {"dense": "lm_head.dense", "norm": "lm_head.layer_norm", "output": "lm_head"}
_PRE_NORM = "roberta-prelayernorm"


def _model_type(config: ModelConfig) -> str:
    return config.family or (_PRE_NORM if config.norm == "pre" else "roberta")


def _base(config: ModelConfig) -> str:
    return _model_type(config).removeprefix("xlm-").replace("-", "_")


def _unused_positions(model_type: str) -> int:
    return 0 if model_type == "bert" else 2


class Bert(Family):
    model_types = ("bert", "roberta", "xlm-roberta", _PRE_NORM)

    def config_from(self, hf_config: Any) -> ModelConfig:
        if hf_config.hidden_act != "gelu" or getattr(hf_config, "position_embedding_type", "absolute") != "absolute":
            raise PolymtError("polymt reads such encoders only with gelu and absolute positions")
        return ModelConfig(
            **{ours: getattr(hf_config, key) for ours, key in _SIZES.items()},
            decoder_layers=0,
            norm="pre" if hf_config.model_type == _PRE_NORM else "post",
            max_length=hf_config.max_position_embeddings - _unused_positions(hf_config.model_type),
            activation=activation_named(hf_config.hidden_act),
            scale_embedding=False,
            task_heads=("masked",),
        )

    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        if config.decoder_layers:
            return None
        return {key: getattr(config, ours) for ours, key in _SIZES.items()} | {
            "model_type": _model_type(config),
            "max_position_embeddings": config.max_length + _unused_positions(_model_type(config)),
            "type_vocab_size": 2 if config.family == "bert" else 1,
            "attention_probs_dropout_prob": 0.0,
        }

    def place_of(self, name: str, config: ModelConfig) -> TensorSource | None:
        (layer, *inner, kind), base = name.split("."), _base(config)
        head = _BERTS_HEAD if config.family == "bert" else _ROBERTAS_HEAD
        # These do not scale their embeddings. So their table carries the factor, and their head's last norm undoes it.
        scale = math.sqrt(config.width) if config.scale_embedding else 1.0
        if layer == "embedding":
            return TensorSource([f"{base}.embeddings.word_embeddings.weight"], factor=1 / scale)
        if layer == "output":
            return TensorSource([f"{head['output']}.bias"]) if kind == "bias" else None
        if layer == "predictions":
            is_masked = inner[0] == "masked"
            return (
                TensorSource([f"{head[inner[1]]}.{kind}"], factor=scale if inner[1] == "norm" else 1)
                if is_masked
                else None
            )
        if kind == "table":
            skipped = _unused_positions(_model_type(config))
            return TensorSource([f"{base}.embeddings.position_embeddings.weight"], skipped_rows=skipped)
        if layer in ("encoder_positions", "encoder_final"):
            return TensorSource([f"{base}.{'embeddings.' if layer == 'encoder_positions' else ''}LayerNorm.{kind}"])
        parts = (_IN_A_BLOCK | _NORMS[config.norm])[inner[0]]
        return TensorSource([f"{base}.encoder.layer.{layer.partition('_')[2]}.{part}.{kind}" for part in parts])

    def simplify(self, theirs: dict[str, Tensor], config: ModelConfig) -> None:
        """Every token is of the first type, whose vector can be part of each position's."""
        positions, types = (
            f"{_base(config)}.embeddings.{name}_embeddings.weight" for name in ("position", "token_type")
        )
        theirs[positions] = theirs[positions] + theirs[types][0]

    def complete(self, theirs: dict[str, Tensor], config: ModelConfig) -> None:
        head = _BERTS_HEAD if config.family == "bert" else _ROBERTAS_HEAD
        theirs.setdefault(f"{head['output']}.bias", torch.zeros(config.vocab_size))
        types = torch.zeros(2 if config.family == "bert" else 1, config.width)
        theirs[f"{_base(config)}.embeddings.token_type_embeddings.weight"] = types

    def first_pieces(self, tokenizer: Any) -> list[str]:
        first, last = tokenizer.cls_token or tokenizer.bos_token, tokenizer.sep_token or tokenizer.eos_token
        return [first, tokenizer.pad_token, last, tokenizer.unk_token]

    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages:
        return Languages(unused_tags(["en"]), PromptTemplate({}, None), tasks=["mlm"])
