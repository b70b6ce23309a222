"""MBart, Bart and M2M100, which NLLB is too. polymt's own models are the first two, or their decoders alone."""

from dataclasses import replace
from typing import Any, ClassVar

import regex
import torch
from torch import Tensor

from polymt.convert.families.base import Family, Languages, TensorSource, activation_named, tags_by_language
from polymt.core.errors import PolymtError
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import ModelConfig
from polymt.models.layers.parts import EMBEDDING
from polymt.models.weights import InitialWeights, parameter_sizes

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
_TRAITS = {
    "mbart": ("pre", "learned"),
    "bart": ("post", "learned"),
    "m2m_100": ("pre", "sinusoidal"),
    "marian": ("post", "sinusoidal_from_0"),
}
# By tokenizer class: what its tags look like, and where they go in the encoder's and decoder's input.
_SCHEMES = {
    "MBartTokenizer": (r"([a-z]{2}_[A-Z]{2})", "text end source", "target"),
    "MBart50Tokenizer": (r"([a-z]{2}_[A-Z]{2})", "source text end", "end target"),
    "NllbTokenizer": (r"([a-z]{3}_[A-Z][a-z]{3})", "source text end", "end target"),
    "M2M100Tokenizer": (r"__([a-z]{2,3})__", "source text end", "end target"),
}
_MEANT = {"ns": "nso"}  # M2M100's code for Northern Sotho


class Bart(Family):
    model_types: ClassVar[tuple[str, ...]] = ("mbart", "bart", "m2m_100")

    def config_from(self, hf_config: Any) -> ModelConfig:
        for keys in _SIZES.values():
            if len({getattr(hf_config, key) for key in keys}) > 1:
                raise PolymtError(f"its {' and '.join(keys)} differ")
        sizes = {ours: getattr(hf_config, keys[0]) for ours, keys in _SIZES.items()}
        sizes |= dict(zip(["norm", "positions"], _TRAITS[hf_config.model_type], strict=True))
        sizes |= {"activation": activation_named(hf_config.activation_function)}
        sizes |= {} if hf_config.is_encoder_decoder else {"encoder_layers": 0}
        return ModelConfig(**sizes)

    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        kinds = [kind for kind in self.model_types if _TRAITS[kind] == (config.norm, config.positions)]
        if not (kinds and config.decoder_layers):
            return None
        # Without an encoder, transformers still sizes its cache by encoder_layers.
        whole = replace(config, encoder_layers=config.encoder_layers or config.decoder_layers)
        sizes = {key: getattr(whole, ours) for ours, keys in _SIZES.items() for key in keys}
        # M2M100's defaults would drop layers and attention weights in fine-tuning.
        unused = dict.fromkeys(["encoder_layerdrop", "decoder_layerdrop", "attention_dropout"], 0.0)
        alone = {} if config.encoder_layers else {"is_decoder": True, "is_encoder_decoder": False}
        return {"model_type": kinds[0], **sizes, **unused, **alone}

    def place_of(self, name: str, config: ModelConfig) -> TensorSource | None:
        layer, *inner, kind = name.split(".")
        stack, _, role = layer.partition("_")
        if layer == EMBEDDING:
            return TensorSource(
                ["model.shared.weight" if config.encoder_layers else "model.decoder.embed_tokens.weight"]
            )
        if layer in ("output", "predictions"):
            return TensorSource(["final_logits_bias"]) if name == "output.bias" else None
        if kind == "table":
            return TensorSource([f"model.{stack}.embed_positions.weight"], skipped_rows=2)
        if role in ("positions", "final"):
            return TensorSource([f"model.{stack}.{'layer_norm' if role == 'final' else 'layernorm_embedding'}.{kind}"])
        return TensorSource([f"model.{stack}.layers.{role}.{part}.{kind}" for part in _IN_A_BLOCK[inner[0]]])

    def simplify(self, theirs: dict[str, Tensor], config: ModelConfig) -> None:
        theirs["final_logits_bias"] = theirs.get("final_logits_bias", torch.zeros(1, 1))[0]

    def complete(self, theirs: dict[str, Tensor], config: ModelConfig) -> None:
        if config.encoder_layers and config.positions != "sinusoidal":
            theirs["final_logits_bias"] = theirs.get("final_logits_bias", torch.zeros(config.vocab_size))[None]
        if not config.encoder_layers:  # the class builds cross-attention, and never runs it
            fresh = InitialWeights(whole := replace(config, encoder_layers=1), 0)
            for name in parameter_sizes(whole):
                if ".cross_" in name and (place := self.place_of(name, whole)):
                    theirs |= place.scattered(fresh(name), None)

    def table_of(self, tokenizer: Any) -> Pieces:
        if hasattr(tokenizer, "backend_tokenizer") or not hasattr(tokenizer, "lang_token_to_id"):
            return super().table_of(tokenizer)
        vocabulary = tokenizer.encoder | tokenizer.lang_token_to_id
        table = Pieces.from_sentencepiece(tokenizer.sp_model.serialized_model_proto(), vocabulary)
        return table.with_special(tokenizer.lang_token_to_id)

    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages:
        kind = type(tokenizer).__name__.removesuffix("Fast")
        if kind not in _SCHEMES:
            if hf_config.model_type != "bart":
                raise PolymtError(f"polymt does not know how its tokenizer, {kind}, marks languages")
            return Languages({"en": "<s>"}, PromptTemplate({}, None))  # Bart's <s> stands just where a tag would
        pattern, encoder, decoder = _SCHEMES[kind]
        matches = filter(None, map(regex.compile(pattern).fullmatch, table.names))
        tags = tags_by_language({match[0]: _MEANT.get(match[1], match[1]) for match in matches})
        is_legacy = getattr(tokenizer, "legacy_behaviour", False)
        return Languages(tags, PromptTemplate({}, None, "text end source" if is_legacy else encoder, decoder))
