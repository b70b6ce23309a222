"""The language models: Llama, SmolLM, Mistral, Qwen 2 and 3, and the text models of Gemma 1 to 3."""

import json
from typing import Any

import regex
import torch

from polymt.convert.families.base import Family, Languages, TensorSource, activation_named, unused_tags
from polymt.core.config.languages import named_languages
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.text.pieces import Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import FULL, ROTARY_BASE, SLIDING, UNROTATED, ModelConfig, rotation

_SIZES = {
    "vocab_size": "vocab_size",
    "decoder_layers": "num_hidden_layers",
    "width": "hidden_size",
    "feed_forward": "intermediate_size",
    "heads": "num_attention_heads",
    "norm_epsilon": "rms_norm_eps",
}
_GEMMA: dict[str, Any] = {"scale_embedding": True}
_TRAITS: dict[str, dict[str, Any]] = {
    "llama": {},
    "smollm3": {},
    "mistral": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"norm": "sandwich"},
    "gemma3_text": _GEMMA | {"norm": "sandwich", "qk_norm": True},
}
_OUTSIDE = {"embedding": "model.embed_tokens", "decoder_final": "model.norm", "output": "lm_head"}
_IN_A_BLOCK = {
    "self_norm": ["input_layernorm"],
    "self_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_query_norm": ["self_attn.q_norm"],
    "self_key_norm": ["self_attn.k_norm"],
    "self_out": ["self_attn.o_proj"],
    "feed_norm": ["post_attention_layernorm"],
    "feed_in": ["mlp.gate_proj", "mlp.up_proj"],
    "feed_out": ["mlp.down_proj"],
}
_IN_A_SANDWICH = _IN_A_BLOCK | {
    "self_result_norm": ["post_attention_layernorm"],
    "feed_norm": ["pre_feedforward_layernorm"],
    "feed_result_norm": ["post_feedforward_layernorm"],
}
_MAX_LENGTH = 16384  # as in a config
# Some tokenizers do not mark these as special, so a text could spell them.
_CONTROL = regex.compile(r"<[|｜].+[|｜]>|</?(think|tool_\w+|(start|end)_of_\w+)>|\[/?[A-Z_]{4,}\]")
_QUESTION, _ANSWER = "Question", "Answer"


def _layer_types(hf_config: Any) -> list[str]:
    count, window = hf_config.num_hidden_layers, getattr(hf_config, "sliding_window", None)
    types = (
        getattr(hf_config, "layer_types", None)
        or [SLIDING if window and hf_config.model_type == "mistral" else FULL] * count
    )
    rotates = getattr(hf_config, "no_rope_layers", None) or [True] * count  # SmolLM3's, in which 1 means that it does
    return [kind if flag else UNROTATED for kind, flag in zip(types, rotates, strict=False)]


def _rotation(hf_config: Any, layer_type: str, head_width: int) -> dict[str, Any]:
    """transformers works out each scaling's frequencies."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if layer_type == UNROTATED:
        return {"frequencies": [0.0] * (head_width // 2), "gain": 1.0}
    by_type = layer_type in hf_config.rope_parameters
    parameters = hf_config.rope_parameters[layer_type] if by_type else hf_config.rope_parameters
    found = rotation(head_width, parameters["rope_theta"])
    if (scaling := parameters["rope_type"]) != "default":
        frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](hf_config, layer_type=layer_type if by_type else None)
        found = {"frequencies": frequencies.tolist(), "gain": gain}
    if len(found["frequencies"]) != head_width // 2:
        raise PolymtError("it rotates only a part of each head")
    # Gemma may divide its scores by another number than the root of the head's width.
    found["gain"] *= (head_width / getattr(hf_config, "query_pre_attn_scalar", head_width)) ** 0.25
    return found


def _max_length(hf_config: Any) -> int:
    """Beyond it, LongRoPE and dynamic scaling would change their frequencies."""
    parameters = hf_config.rope_parameters
    if parameters.get("rope_type") == "longrope":
        return min(parameters["original_max_position_embeddings"], _MAX_LENGTH)
    return min(hf_config.max_position_embeddings, _MAX_LENGTH)


def _chat(tokenizer: Any) -> list[str] | None:
    """Its chat template's text before a user's message, between that and the reply, and after the reply."""
    if not tokenizer.chat_template:
        return None
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    try:
        asked, answered = (
            tokenizer.apply_chat_template(
                turns[:count], tokenize=False, add_generation_prompt=count == 1, enable_thinking=False
            )
            for count in (1, 2)
        )
        before, between = asked.split(_QUESTION)
    except Exception:  # a template may raise anything, as one does that wants other fields than a text
        return None
    thought = "\n</think>\n\n" if between.rstrip().endswith("<think>") else ""
    return [before, between + thought, answered.rpartition(_ANSWER)[2]]


class Llama(Family):
    model_types = (*_TRAITS, "gemma3")

    def config_from(self, hf_config: Any) -> ModelConfig:
        hf_config = hf_config.get_text_config()
        setting = hf_config.to_dict().get
        if setting("use_bidirectional_attention") or (setting("mlp_bias") and not setting("attention_bias")):
            raise PolymtError("it has bidirectional attention, or biases in its feed-forward alone")
        if setting("attention_bias") and not setting("mlp_bias"):
            raise PolymtError("it has a bias in attention's output, and none in its feed-forward")
        head_width = setting("head_dim") or hf_config.hidden_size // hf_config.num_attention_heads
        types, max_length = _layer_types(hf_config), _max_length(hf_config)
        has_window = SLIDING in types and hf_config.sliding_window < max_length
        traits: dict[str, Any] = {"norm": "pre", "scale_embedding": False} | _TRAITS[hf_config.model_type]
        return ModelConfig(
            **{ours: getattr(hf_config, key) for ours, key in _SIZES.items()},
            **traits,
            encoder_layers=0,
            max_length=max_length,
            kv_heads=hf_config.num_key_value_heads,
            attention_width=hf_config.num_attention_heads * head_width,
            norm_type="rmsnorm",
            activation=activation_named(setting("hidden_activation") or hf_config.hidden_act),
            gated=True,
            bias=bool(setting("mlp_bias")),
            positions="rotary",
            rotary={kind: _rotation(hf_config, kind, head_width) for kind in sorted(set(types))},
            layer_types=tuple(types),
            window=hf_config.sliding_window - 1 if has_window else None,  # theirs counts the token itself
            attention_cap=(setting("attn_logit_softcapping") or 0.0) if hf_config.model_type == "gemma2" else 0.0,
            logit_cap=setting("final_logit_softcapping") or 0.0,
            original={k: v for k, v in json.loads(hf_config.to_json_string()).items() if k != "_name_or_path"},
        )

    def text_model(self, transformers: Any, model: Any) -> Any:
        """Without Gemma 3's encoder of pictures."""
        if model.config.model_type != "gemma3":
            return model
        with torch.device("meta"):
            text = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
        text.model, text.lm_head = model.model.language_model, model.lm_head
        return text.eval()

    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        if not config.is_prompted:
            return None
        from_scratch = {
            "model_type": "llama",
            "num_key_value_heads": config.kv_heads or config.heads,
            "max_position_embeddings": config.max_length,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
        }
        settings: dict[str, Any] = config.original or from_scratch
        by_layer = {
            key: settings[key][: config.decoder_layers] for key in ("layer_types", "no_rope_layers") if key in settings
        }
        sizes = {key: getattr(config, ours) for ours, key in _SIZES.items()}
        return settings | sizes | by_layer | {"tie_word_embeddings": config.tied}

    def place_of(self, name: str, config: ModelConfig) -> TensorSource | None:
        layer, *inner, kind = name.split(".")
        offset = 1.0 if config.family.startswith("gemma") and name.endswith("norm.weight") else 0.0
        if layer in _OUTSIDE:
            return TensorSource([f"{_OUTSIDE[layer]}.{kind}"], offset=offset) if kind == "weight" else None
        parts = (_IN_A_SANDWICH if config.norm == "sandwich" else _IN_A_BLOCK)[inner[0]]
        shares = [config.heads, *[config.kv_heads or config.heads] * 2] if inner == ["self_qkv"] else ()
        names = [f"model.layers.{layer.partition('_')[2]}.{part}.{kind}" for part in parts]
        return TensorSource(names, offset=offset, shares=shares)

    def table_of(self, tokenizer: Any) -> Pieces:
        table = super().table_of(tokenizer)
        return table.with_special(filter(_CONTROL.fullmatch, table.added))

    def first_pieces(self, tokenizer: Any) -> list[str]:
        """Its end is the token that closes a reply."""
        closing = tokenizer.tokenize(chat[2].strip())[:1] if (chat := _chat(tokenizer)) else []
        end = closing[0] if closing and closing[0] in tokenizer.get_added_vocab() else tokenizer.eos_token
        unknown = getattr(tokenizer.backend_tokenizer.model, "unk_token", None)
        return ["<|bos|>", "<|pad|>", end, unknown or "<|unk|>"]

    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages:
        opening = tokenizer.convert_ids_to_tokens(tokenizer("").input_ids)[:1]
        if chat := _chat(tokenizer):
            around = [tokenizer.tokenize(text) for text in chat[:2]]
        else:
            around = [opening, tokenizer.tokenize("\n")]
            if tokenizer.chat_template:
                warn("its chat template does not take a plain message, so it is prompted as a base model")
        template = PromptTemplate({}, None, encoder="text", decoder=opening[0] if opening else "end", chat=around)
        return Languages(unused_tags(named_languages()), template, tasks=["lm"])
