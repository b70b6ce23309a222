"""Export of encoder-only models as transformers' RoBERTa, and of decoder-only ones as its causal MBart or Bart."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polymt.convert.agreement import TOLERANCE, Disagreement, Reference, check_ids, generation_settings
from polymt.convert.names import UNUSED_POSITIONS, config_of, quiet_transformers, tensor_names
from polymt.convert.to_transformers import save_tensors, write_tokenizer
from polymt.model.parts import EMBEDDING
from polymt.model.weights import InitialWeights
from polymt.ragged import Ragged
from polymt.store.saved import SavedModel
from polymt.text.backends import JSON_FILE
from polymt.text.pieces import BOS, EOS, PAD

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


def _roberta(saved: SavedModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    shape, read = saved.shape, saved.weights
    kind = "roberta-prelayernorm" if shape.norm == "pre" else "roberta"
    base = kind.replace("-", "_")
    parts = {
        "encoder_positions.norm": [f"{base}.embeddings.LayerNorm"],
        "predictions.masked.dense": ["lm_head.dense"],
        "predictions.masked.norm": ["lm_head.layer_norm"],
        **({"encoder_final.norm": [f"{base}.LayerNorm"]} if shape.norm == "pre" else {}),
    }
    for n in range(shape.encoder_layers):
        for own, theirs in (_IN_A_BLOCK | _NORMS[shape.norm]).items():
            parts[f"encoder_{n}.{own}"] = [f"{base}.encoder.layer.{n}.{name}" for name in theirs]
    tensors = {
        f"{name}.{role}": part.clone()
        for own, names in parts.items()
        for role in ("weight", "bias")
        for name, part in zip(names, read(f"{own}.{role}").chunk(len(names)), strict=True)
    }
    # RoBERTa does not scale its embeddings. So the table carries the factor, and the head's last norm undoes it.
    scale = math.sqrt(shape.width)
    tensors |= {name: tensors[name] / scale for name in ("lm_head.layer_norm.weight", "lm_head.layer_norm.bias")}
    positions = torch.cat([torch.zeros(UNUSED_POSITIONS, shape.width), read("encoder_positions.table")])
    tensors |= {
        f"{base}.embeddings.word_embeddings.weight": read(f"{EMBEDDING}.weight") * scale,
        f"{base}.embeddings.position_embeddings.weight": positions,
        f"{base}.embeddings.token_type_embeddings.weight": torch.zeros(1, shape.width),
        "lm_head.bias": torch.zeros(shape.vocab_size),
    }
    config = {
        "model_type": kind,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.encoder_layers,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.feed_forward,
        "max_position_embeddings": len(positions),
        "type_vocab_size": 1,
        "layer_norm_eps": 1e-5,
        "attention_probs_dropout_prob": 0.0,
    }
    return config | {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}, tensors


def _causal(saved: SavedModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The class builds cross-attention, and never runs it. It gets fresh weights, so that loading reports no gap."""
    read, whole = saved.weights, replace(saved.shape, encoder_layers=1)
    fresh, tensors = InitialWeights(whole, 0), dict[str, Tensor]()
    for name, theirs in tensor_names(whole).items():
        if not name.startswith("encoder"):
            tensor = read(name) if name in read else fresh(name)
            if name.endswith(".table"):
                tensor = torch.cat([torch.zeros(UNUSED_POSITIONS, whole.width), tensor])
            tensors |= {key: part.clone() for key, part in zip(theirs, tensor.chunk(len(theirs)), strict=True)}
    tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
    # transformers sizes its cache by encoder_layers.
    config = config_of(replace(whole, encoder_layers=whole.decoder_layers))
    return config | {"is_decoder": True, "is_encoder_decoder": False}, tensors


def _frame_like_roberta(path: Path) -> None:
    content, names = json.loads(path.read_bytes()), {"sep": ["</s>", EOS], "cls": ["<s>", BOS]}
    content["post_processor"] = {"type": "BertProcessing", **names}
    path.write_text(json.dumps(content, ensure_ascii=False), "utf-8")


@torch.inference_mode()
def _check(saved: SavedModel, model: Any, tokenizer: Any) -> None:
    check_ids(saved.tokenizer, lambda line: tokenizer(line, add_special_tokens=False).input_ids, "transformers")
    reference = Reference(saved)
    for probe in reference.probes():
        text = probe.source[1:-1][: probe.new_tokens]
        if saved.shape.encoder_layers:
            ids, own = [BOS, *text, EOS], reference.model
            head = own.get_submodule("predictions.masked")
            ours = head(own.encode(Ragged.of([ids]))[: len(ids)]) @ own.get_parameter(f"{EMBEDDING}.weight").T
        else:
            ids, ours = [*probe.opening, *text[:-1]], reference.logits(probe, text)
        if not (gap := (ours - model(torch.tensor([ids])).logits[0, -len(ours) :]).abs().max()) <= TOLERANCE:
            raise Disagreement("transformers", f"the logits differ by {gap:.2g}")


def write_single_stack(saved: SavedModel, folder: Path) -> None:
    is_encoder = saved.shape.encoder_layers > 0
    settings, tensors = (_roberta if is_encoder else _causal)(saved)
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.for_model(**settings)
        classes = transformers.MODEL_FOR_MASKED_LM_MAPPING if is_encoder else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        config.architectures = [classes[type(config)].__name__]
        config.save_pretrained(folder)
        save_tensors(tensors, folder)
        write_tokenizer(saved.tokenizer, saved.shape.max_length, folder, typed_mask=is_encoder)
        if is_encoder:
            _frame_like_roberta(folder / JSON_FILE)
        else:
            rules = generation_settings(saved)
            kept = ("eos_token_id", "pad_token_id", "bad_words_ids", "max_length")
            transformers.GenerationConfig(**{key: rules[key] for key in kept}).save_pretrained(folder)
        model = classes[type(config)].from_pretrained(folder, dtype=torch.float32)
        _check(saved, model, transformers.AutoTokenizer.from_pretrained(folder))
