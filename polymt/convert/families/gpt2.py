"""GPT-2."""

from typing import Any

from polymt.convert.families.seam import Family, Languages, Place, activation_named, unused_tags
from polymt.errors import PolymtError
from polymt.model.shape import Shape
from polymt.text.pieces import Pieces
from polymt.text.tokenizer import Scheme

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

    def shape_of(self, config: Any) -> Shape:
        if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
            raise PolymtError("it scales its attention scores unlike GPT-2")
        return Shape(
            **{own: getattr(config, key) for own, key in _SIZES.items()},
            encoder_layers=0,
            feed_forward=config.n_inner or 4 * config.n_embd,
            norm="pre",
            activation=activation_named(config.activation_function),
            scale_embedding=False,
            positions="learned_without_norm",
        )

    def config_of(self, shape: Shape) -> dict[str, Any] | None:
        if shape.positions != "learned_without_norm" or shape.encoder_layers:
            return None
        sizes = {key: getattr(shape, own) for own, key in _SIZES.items()}
        return {"model_type": "gpt2", **sizes, "n_inner": shape.feed_forward, "activation_function": shape.activation}

    def place_of(self, name: str, shape: Shape) -> Place | None:
        layer, *inner, kind = name.split(".")
        if layer in _OUTSIDE:
            return Place([f"transformer.{_OUTSIDE[layer].format(kind)}"])
        if not layer.startswith("decoder"):
            return None
        own = f"transformer.h.{layer.partition('_')[2]}.{_IN_A_BLOCK[inner[0]]}.{kind}"
        return Place([own], transposed=kind == "weight" and not inner[0].endswith("norm"))

    def first_pieces(self, tokenizer: Any) -> list[str]:
        return ["<|bos|>", "<|pad|>", tokenizer.eos_token, "<|unk|>"]

    def languages_of(self, tokenizer: Any, table: Pieces, config: Any) -> Languages:
        return Languages(unused_tags(["en"]), Scheme({}, None, decoder="end"), tasks=["lm"])
