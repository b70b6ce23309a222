"""Export for stock transformers."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polymt.convert.agreement import check_transformers, generation_settings
from polymt.convert.families import family_for
from polymt.convert.families.base import Family
from polymt.convert.library import auto_class, quiet_transformers
from polymt.convert.vocabulary import their_order
from polymt.core.files import read_json, write_bytes, write_json
from polymt.data.text.pieces import BOS, EOS, PAD
from polymt.data.text.tokenizer import JSON_FILE, ORIGINAL, Tokenizer
from polymt.models.config import ModelConfig
from polymt.models.io.edit import BY_PIECE
from polymt.models.io.find import RECORD, RECORD_FORMAT
from polymt.models.io.saved import OWN_TOKENIZER, SavedModel
from polymt.models.io.tensors import in_bf16_if_exact, write_tensors
from polymt.models.weights import parameter_sizes

_GENERIC_CLASS = "PreTrainedTokenizerFast"


def write_tokenizer(tokenizer: Tokenizer, max_length: int, folder: Path, for_encoder: bool = False) -> None:
    """For the generic class, because MBart's and NLLB's impose their own languages."""
    content, names = json.loads(tokenizer.table().guarded().to_json()), tokenizer.pieces()
    if for_encoder:
        content["post_processor"] = {"type": "BertProcessing", "sep": [names[EOS], EOS], "cls": [names[BOS], BOS]}
    write_bytes(folder / JSON_FILE, json.dumps(content, ensure_ascii=False).encode())
    settings = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], names, strict=False))
    settings |= {} if tokenizer.mask is None else {"mask_token": names[tokenizer.mask]}
    behaviour = {
        "tokenizer_class": _GENERIC_CLASS,
        "split_special_tokens": not for_encoder,  # a typed tag stays text, but fill-mask needs a typed mask
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_length,
    }
    write_json(folder / "tokenizer_config.json", settings | behaviour)


def _tensors(saved: SavedModel, family: Family, order: list[int]) -> dict[str, Tensor]:
    read, tensors = saved.weights, dict[str, Tensor]()
    for name in parameter_sizes(saved.config):
        if place := family.place_of(name, saved.config):
            skipped = read(f"{name}/unused") if f"{name}/unused" in read else None
            tensors |= place.scattered(read(name)[order] if name in BY_PIECE else read(name), skipped)
    family.complete(tensors, replace(saved.config, vocab_size=len(order)))
    return tensors


def _special_ids(saved: SavedModel, order: list[int]) -> dict[str, int | None]:
    if saved.config.original:
        return {}
    first = saved.tokenizer.languages[0]
    start = saved.tokenizer.special_tokens(first, first).decoder_prefix[0]
    ids = {"bos": BOS, "pad": PAD, "eos": EOS}
    ids |= (
        {"decoder_start": EOS if start in saved.tokenizer.tags.values() else start}
        if saved.config.is_encoder_decoder
        else {}
    )
    return {f"{name}_token_id": order.index(id_) if id_ in order else None for name, id_ in ids.items()}


def _for_converters(saved: SavedModel) -> dict[str, Any]:
    """CTranslate2's converter reads these keys of an MBart, which transformers itself no longer writes."""
    if (original := saved.tokenizer.folder / ORIGINAL).is_dir():
        name = read_json(original / "tokenizer_config.json").get("tokenizer_class")
    else:  # without a name, it starts the decoder with the tag, as for mBART-25
        name = _GENERIC_CLASS if saved.tokenizer.template.decoder.startswith("end") else None
    keys = {"normalize_before": saved.config.norm == "pre", "tokenizer_class": name}
    return keys if saved.config.is_encoder_decoder and saved.config.positions == "learned" else {}


def _write_config(transformers: Any, config: ModelConfig, settings: dict[str, Any], folder: Path) -> None:
    hf_config = transformers.AutoConfig.for_model(**settings)
    hf_config.architectures = [auto_class(transformers, config)._model_mapping[type(hf_config)].__name__]
    # T5's class rewrites this key as it is built, and would then misread it.
    kept = {key: settings[key] for key in ("tie_word_embeddings",) if key in settings}
    write_json(folder / "config.json", json.loads(hf_config.to_json_string()) | kept)


def write_record(saved: SavedModel, folder: Path, **more: Any) -> None:
    shutil.copytree(saved.tokenizer.folder, folder / OWN_TOKENIZER)
    record = {"scheme": asdict(saved.tokenizer.template), "trained_on": saved.history.to_json()}
    write_json(folder / RECORD, {"format": RECORD_FORMAT} | record | more)


def write_transformers(saved: SavedModel, folder: Path) -> None:
    """A tokenizer that still cuts text as it was imported goes back as it came, and the vocabulary to its old order."""
    order, tokenizer = their_order(saved.tokenizer), saved.tokenizer
    family, settings = family_for(replace(saved.config, vocab_size=len(order)))
    tensors = _tensors(saved, family, order)
    if saved.config.original:
        is_bf16 = all(in_bf16_if_exact(tensor).dtype == torch.bfloat16 for tensor in tensors.values())
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()} if is_bf16 else tensors
        settings |= {"dtype": "bfloat16" if is_bf16 else "float32"}
    with quiet_transformers() as transformers:
        _write_config(
            transformers, saved.config, settings | _special_ids(saved, order) | _for_converters(saved), folder
        )
        if saved.config.decoder_layers:
            transformers.GenerationConfig(**generation_settings(saved)).save_pretrained(folder)
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
        del tensors
        if (tokenizer.folder / ORIGINAL).is_dir():
            shutil.copytree(tokenizer.folder / ORIGINAL, folder, dirs_exist_ok=True)
        else:
            write_tokenizer(tokenizer, saved.config.max_length, folder, for_encoder=not saved.config.decoder_layers)
        write_record(saved, folder)

        model = auto_class(transformers, saved.config).from_pretrained(folder, dtype=torch.float32)
        check_transformers(saved, model, transformers.AutoTokenizer.from_pretrained(folder))
