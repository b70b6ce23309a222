"""T5, Flan-T5, mT5, ByT5 and MADLAD-400."""

import math
from dataclasses import replace
from typing import Any

import regex
import tokenizers

from polymt.convert.families.base import (
    Family,
    Languages,
    TensorSource,
    activation_named,
    tags_by_language,
    unused_tags,
)
from polymt.data.text.pieces import BYTES, SPACE, Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import ModelConfig
from polymt.models.layers.parts import EMBEDDING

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
_BYT5_IDS = 384
_MAX_LENGTH, _MAX_BYTES = 512, 1024  # what they were trained on; relative positions set no limit
_MADLAD_TAG = regex.compile(r"<2([\w-]+)>")
_PROMPTED_TASK = regex.compile(r"translation_(\w\w)_to_(\w\w)")


def _byte_table(tokenizer: Any) -> Pieces:
    """ByT5's, as a byte-level vocabulary without merges."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    ids = {sign: byte + tokenizer.offset for byte, sign in bytes_to_unicode().items()}
    special = tokenizer.added_tokens_encoder
    whole = tokenizers.Tokenizer(tokenizers.models.BPE(ids | special, []))
    whole.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole.decoder = tokenizers.decoders.ByteLevel()
    return Pieces.from_json(whole.to_str()).with_special(special)


class T5(Family):
    model_types = ("t5", "mt5")

    def config_from(self, hf_config: Any) -> ModelConfig:
        return ModelConfig(
            **{ours: getattr(hf_config, key) for ours, key in _SIZES.items()},
            norm="pre",
            max_length=getattr(
                hf_config, "n_positions", _MAX_BYTES if hf_config.vocab_size == _BYT5_IDS else _MAX_LENGTH
            ),
            activation=activation_named(hf_config.dense_act_fn),
            scale_embedding=False,
            positions="relative",
            norm_type="rmsnorm",
            bias=False,
            scale_output=getattr(
                hf_config, "scale_decoder_outputs", hf_config.model_type == "t5" and hf_config.tie_word_embeddings
            ),
            gated=hf_config.is_gated_act,
            attention_width=hf_config.num_heads * hf_config.d_kv,
        )

    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        if not config.has_position_bias:
            return None
        activation = "gelu" if config.gated and config.activation == "gelu_new" else config.activation
        return {key: getattr(config, ours) for ours, key in _SIZES.items()} | {
            "model_type": config.family,
            "d_kv": config.head_width,
            "n_positions": config.max_length,
            "feed_forward_proj": ("gated-" if config.gated else "") + activation,
            "tie_word_embeddings": config.scale_output,  # transformers reads this as whether to scale
        }

    def place_of(self, name: str, config: ModelConfig) -> TensorSource | None:
        layer, *inner, kind = name.split(".")
        stack, _, role = layer.partition("_")
        if layer in (EMBEDDING, "output", "predictions"):
            their_name = {f"{EMBEDDING}.weight": "shared.weight", "output.weight": "lm_head.weight"}.get(name)
            return TensorSource([their_name]) if their_name else None
        if role == "final":
            return TensorSource([f"{stack}.final_layer_norm.weight"])
        if inner == ["distances"]:
            return TensorSource([f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"])
        number = {"self": 0, "cross": 1, "feed": 1 if stack == "encoder" else 2}[inner[0].partition("_")[0]]
        parts = _IN_A_BLOCK[inner[0]]
        parts = [f"{parts[0]}_0", f"{parts[0]}_1"] if config.gated and inner == ["feed_in"] else parts
        # T5 does not divide its attention scores, so its queries are that much smaller.
        factor = math.sqrt(config.head_width) if inner[0] in ("self_qkv", "cross_q") else 1.0
        return TensorSource([f"{stack}.block.{role}.layer.{number}.{part}.{kind}" for part in parts], factor=factor)

    def table_of(self, tokenizer: Any) -> Pieces:
        if type(tokenizer).__name__ == "ByT5Tokenizer":
            return _byte_table(tokenizer)
        table = super().table_of(tokenizer)
        if table.scores is None or not table.scores.keys() >= set(BYTES):
            return table
        # mT5 and MADLAD were trained to spell a rare character in bytes, though transformers' class gives <unk>.
        scores = {name: score for name, score in table.scores.items() if name not in BYTES}
        return replace(table, scores=scores).with_byte_fallback().guarded()

    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages:
        start = table.names[hf_config.decoder_start_token_id or 0]
        if tags := {name: match[1] for name in table.names if (match := _MADLAD_TAG.fullmatch(name))}:
            tags = tags_by_language(tags)
            tag = next(iter(tags.values()))
            before = tokenizer.tokenize(f"{tag} a")[0] == SPACE  # as its own tokenizer writes the tag
            return Languages(tags, PromptTemplate({}, None, (f"{SPACE} " if before else "") + "target text end", start))
        tasks = map(_PROMPTED_TASK.fullmatch, getattr(hf_config, "task_specific_params", None) or ())
        directions = [(match[1], match[2]) for match in tasks if match]
        languages = sorted({"en", *(language for direction in directions for language in direction)})
        is_first_t5 = bool(directions) and not hf_config.is_gated_act  # Flan-T5 has learnt many more
        return Languages(
            unused_tags(languages), PromptTemplate({}, None, "prompt text end", start), directions, is_first_t5
        )
