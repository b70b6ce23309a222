"""GPT-2."""

from typing import Any

from polymt.convert.families.base import Family, Languages, TensorSource, activation_named, unused_tags
from polymt.core.errors import PolymtError
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import ModelConfig

_SIZES = {
    "vocab_size": "vocab_size",
    "decoder_layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "max_length": "n_positions",
    "norm_epsilon": "layer_norm_epsilon",
}
_IN_A_BLOCK = {
    "self_norm": "ln_1",
    "self_qkv": "attn.c_attn",
    "self_out": "attn.c_proj",
    "feed_norm": "ln_2",
    "feed_in": "mlp.c_fc",
    "feed_out": "mlp.c_proj",
}
_OUTSIDE = {"embedding": "wte.weight", "decoder_positions": "wpe.weight", "decoder_final": "ln_f.{}"}


class Gpt2(Family):
    model_types = ("gpt2",)

    def config_from(self, hf_config: Any) -> ModelConfig:
        if not hf_config.scale_attn_weights or hf_config.scale_attn_by_inverse_layer_idx:
            raise PolymtError("it scales its attention scores unlike GPT-2")
        return ModelConfig(
            **{ours: getattr(hf_config, key) for ours, key in _SIZES.items()},
            encoder_layers=0,
            feed_forward=hf_config.n_inner or 4 * hf_config.n_embd,
            norm="pre",
            activation=activation_named(hf_config.activation_function),
            scale_embedding=False,
            positions="learned_without_norm",
        )

    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        if config.positions != "learned_without_norm" or config.encoder_layers:
            return None
        sizes = {key: getattr(config, ours) for ours, key in _SIZES.items()}
        return {"model_type": "gpt2", **sizes, "n_inner": config.feed_forward, "activation_function": config.activation}

    def place_of(self, name: str, config: ModelConfig) -> TensorSource | None:
        layer, *inner, kind = name.split(".")
        if layer in _OUTSIDE:
            return TensorSource([f"transformer.{_OUTSIDE[layer].format(kind)}"])
        if not layer.startswith("decoder"):
            return None
        their_name = f"transformer.h.{layer.partition('_')[2]}.{_IN_A_BLOCK[inner[0]]}.{kind}"
        return TensorSource([their_name], transposed=kind == "weight" and not inner[0].endswith("norm"))

    def first_pieces(self, tokenizer: Any) -> list[str]:
        return ["<|bos|>", "<|pad|>", tokenizer.eos_token, "<|unk|>"]

    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages:
        return Languages(unused_tags(["en"]), PromptTemplate({}, None, decoder="end"), tasks=["lm"])
