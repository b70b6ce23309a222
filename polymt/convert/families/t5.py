"""T5, Flan-T5, mT5 and MADLAD-400."""

import math
from typing import Any

import regex

from polymt.convert.families.seam import Family, Languages, Place, activation_named, tags_by_language, unused_tags
from polymt.model.parts import EMBEDDING
from polymt.model.shape import Shape
from polymt.text.pieces import SPACE, Pieces
from polymt.text.tokenizer import Scheme

_SIZES = {
    "vocab_size": "vocab_size",
    "encoder_layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "width": "d_model",
    "feed_forward": "d_ff",
    "heads": "num_heads",
    "norm_epsilon": "layer_norm_epsilon",
    "distance_buckets": "relative_attention_num_buckets",
    "farthest_distance": "relative_attention_max_distance",
}
_IN_A_BLOCK = {
    "self_norm": ["layer_norm"],
    "self_qkv": ["SelfAttention.q", "SelfAttention.k", "SelfAttention.v"],
    "self_out": ["SelfAttention.o"],
    "cross_norm": ["layer_norm"],
    "cross_q": ["EncDecAttention.q"],
    "cross_kv": ["EncDecAttention.k", "EncDecAttention.v"],
    "cross_out": ["EncDecAttention.o"],
    "feed_norm": ["layer_norm"],
    "feed_in": ["DenseReluDense.wi"],
    "feed_out": ["DenseReluDense.wo"],
}
_MAX_LENGTH = 512  # what they were trained on; relative positions set no limit
_MADLAD_TAG = regex.compile(r"<2([\w-]+)>")
_PROMPTED_TASK = regex.compile(r"translation_(\w\w)_to_(\w\w)")


class T5(Family):
    model_types = ("t5", "mt5")

    def shape_of(self, config: Any) -> Shape:
        return Shape(
            **{own: getattr(config, key) for own, key in _SIZES.items()},
            norm="pre",
            max_length=getattr(config, "n_positions", _MAX_LENGTH),
            activation=activation_named(config.dense_act_fn),
            scale_embedding=False,
            positions="relative",
            scale_output=getattr(
                config, "scale_decoder_outputs", config.model_type == "t5" and config.tie_word_embeddings
            ),
            gated=config.is_gated_act,
            attention_width=config.num_heads * config.d_kv,
        )

    def config_of(self, shape: Shape) -> dict[str, Any] | None:
        if not shape.is_t5:
            return None
        activation = "gelu" if shape.gated and shape.activation == "gelu_new" else shape.activation
        return {key: getattr(shape, own) for own, key in _SIZES.items()} | {
            "model_type": shape.family,
            "d_kv": shape.head_width,
            "n_positions": shape.max_length,
            "feed_forward_proj": "gated-" * shape.gated + activation,
            "tie_word_embeddings": shape.scale_output,  # transformers reads this as whether to scale
        }

    def place_of(self, name: str, shape: Shape) -> Place | None:
        layer, *inner, kind = name.split(".")
        stack, _, role = layer.partition("_")
        if layer in (EMBEDDING, "output", "predictions"):
            own = {f"{EMBEDDING}.weight": "shared.weight", "output.weight": "lm_head.weight"}.get(name)
            return Place([own]) if own else None
        if role == "final":
            return Place([f"{stack}.final_layer_norm.weight"])
        if inner == ["distances"]:
            return Place([f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"])
        number = {"self": 0, "cross": 1, "feed": 1 if stack == "encoder" else 2}[inner[0].partition("_")[0]]
        parts = _IN_A_BLOCK[inner[0]]
        parts = [f"{parts[0]}_0", f"{parts[0]}_1"] if shape.gated and inner == ["feed_in"] else parts
        # T5 does not divide its attention scores, so its queries are that much smaller.
        factor = math.sqrt(shape.head_width) if inner[0] in ("self_qkv", "cross_q") else 1.0
        return Place([f"{stack}.block.{role}.layer.{number}.{part}.{kind}" for part in parts], factor=factor)

    def languages_of(self, tokenizer: Any, table: Pieces, config: Any) -> Languages:
        start = table.names[config.decoder_start_token_id or 0]
        if tags := {name: match[1] for name in table.names if (match := _MADLAD_TAG.fullmatch(name))}:
            tags = tags_by_language(tags)
            tag = next(iter(tags.values()))
            before = tokenizer.tokenize(f"{tag} a")[0] == SPACE  # as its own tokenizer writes the tag
            return Languages(tags, Scheme({}, None, f"{SPACE} " * before + "target text end", start))
        tasks = map(_PROMPTED_TASK.fullmatch, getattr(config, "task_specific_params", None) or ())
        directions = [(match[1], match[2]) for match in tasks if match]
        languages = sorted({"en", *(language for direction in directions for language in direction)})
        is_first_t5 = bool(directions) and not config.is_gated_act  # Flan-T5 has learnt many more
        return Languages(unused_tags(languages), Scheme({}, None, "prompt text end", start), directions, is_first_t5)
