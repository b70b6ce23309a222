"""How a polymt model is written in transformers' MBart, Bart and M2M100."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polymt.errors import PolymtError, require
from polymt.model.parts import EMBEDDING
from polymt.model.shape import Shape
from polymt.model.weights import parameter_sizes
from polymt.text.pieces import BOS, EOS, PAD

FAMILIES = {"mbart": ("pre", "learned"), "bart": ("post", "learned"), "m2m_100": ("pre", "sinusoidal")}
UNUSED_POSITIONS = 2  # rows at the start of a learned table
ORIGINAL = "original"  # in an imported tokenizer's folder: its files as transformers writes them
RECORD, RECORD_FORMAT = "polymt.json", 1  # in an export: what importing it again needs

_IN_A_BLOCK = {
    "self_norm": ["self_attn_layer_norm"],
    "self_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_out": ["self_attn.out_proj"],
    "cross_norm": ["encoder_attn_layer_norm"],
    "cross_q": ["encoder_attn.q_proj"],
    "cross_kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_out": ["encoder_attn.out_proj"],
    "feed_norm": ["final_layer_norm"],
    "feed_in": ["fc1"],
    "feed_out": ["fc2"],
}
_SIZES = {
    "vocab_size": ["vocab_size"],
    "encoder_layers": ["encoder_layers"],
    "decoder_layers": ["decoder_layers"],
    "width": ["d_model"],
    "feed_forward": ["encoder_ffn_dim", "decoder_ffn_dim"],
    "heads": ["encoder_attention_heads", "decoder_attention_heads"],
    "max_length": ["max_position_embeddings"],
    "activation": ["activation_function"],
    "scale_embedding": ["scale_embedding"],
}


def _their_names(name: str) -> list[str]:
    layer, *inner, kind = name.split(".")
    stack, _, role = layer.partition("_")
    if layer == EMBEDDING:
        return ["model.shared.weight"]
    if kind == "table":
        return [f"model.{stack}.embed_positions.weight"]
    if role in ("positions", "final"):
        return [f"model.{stack}.{'layer_norm' if role == 'final' else 'layernorm_embedding'}.{kind}"]
    return [f"model.{stack}.layers.{role}.{part}.{kind}" for part in _IN_A_BLOCK[inner[0]]]


def tensor_names(shape: Shape) -> dict[str, list[str]]:
    """For each of polymt's parameters, the tensors that are stacked in it. The encoder's heads have no place."""
    return {name: _their_names(name) for name in parameter_sizes(shape) if not name.startswith("predictions")}


def config_of(shape: Shape) -> dict[str, Any]:
    (kind,) = (kind for kind, traits in FAMILIES.items() if traits == (shape.norm, shape.positions))
    sizes = {key: getattr(shape, own) for own, keys in _SIZES.items() for key in keys}
    ids = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS}
    # M2M100's defaults would drop layers and attention weights in fine-tuning.
    unused = dict.fromkeys(["encoder_layerdrop", "decoder_layerdrop", "attention_dropout"], 0.0)
    return {"model_type": kind, **sizes, **ids, **unused}


def shape_of(config: Any) -> Shape:
    for keys in _SIZES.values():
        if len({getattr(config, key) for key in keys}) > 1:
            raise PolymtError(f"its {' and '.join(keys)} differ")
    if config.activation_function not in ("gelu", "relu"):
        raise PolymtError(f"its activation is {config.activation_function}, and polymt has gelu and relu")
    traits: dict[str, Any] = dict(zip(["norm", "positions"], FAMILIES[config.model_type], strict=True))
    return Shape(**{own: getattr(config, keys[0]) for own, keys in _SIZES.items()}, **traits)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    require("transformers")
    import transformers

    log = transformers.utils.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()
