"""Export for stock transformers."""

import shutil
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from polymt.convert.agreement import check_transformers, generation_settings
from polymt.convert.names import (
    ORIGINAL,
    RECORD,
    RECORD_FORMAT,
    UNUSED_POSITIONS,
    config_of,
    quiet_transformers,
    tensor_names,
)
from polymt.files import write_bytes, write_json
from polymt.store.saved import SavedModel
from polymt.store.tensors import write_tensors
from polymt.text.backends import JSON_FILE
from polymt.text.tokenizer import Tokenizer


def write_tokenizer(tokenizer: Tokenizer, max_length: int, folder: Path, typed_mask: bool = False) -> None:
    """For the generic class, because MBart's and NLLB's impose their own languages. fill-mask needs `typed_mask`."""
    write_bytes(folder / JSON_FILE, tokenizer.table().to_json().encode())
    names = tokenizer.pieces()
    settings = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], names, strict=False))
    settings |= {} if tokenizer.mask is None else {"mask_token": names[tokenizer.mask]}
    behaviour = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "split_special_tokens": not typed_mask,  # a typed tag stays text
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_length,
    }
    write_json(folder / "tokenizer_config.json", settings | behaviour)


def _tensors(saved: SavedModel) -> dict[str, Tensor]:
    read = saved.weights
    tensors: dict[str, Tensor] = {}
    for name, theirs in tensor_names(saved.shape).items():
        tensor = read(name)
        if name.endswith(".table"):
            unused = f"{name}/unused"
            first = read(unused) if unused in read else torch.zeros(UNUSED_POSITIONS, saved.shape.width)
            tensor = torch.cat([first, tensor])
        tensors |= {key: part.clone() for key, part in zip(theirs, tensor.chunk(len(theirs)), strict=True)}
    if saved.shape.positions == "learned":
        tensors["final_logits_bias"] = torch.zeros(1, saved.shape.vocab_size)
    return tensors


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})


def write_transformers(saved: SavedModel, folder: Path) -> None:
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.for_model(**config_of(saved.shape))
        config.architectures = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.save_pretrained(folder)
        transformers.GenerationConfig(**generation_settings(saved)).save_pretrained(folder)
        save_tensors(_tensors(saved), folder)
        if (saved.tokenizer.folder / ORIGINAL).is_dir():
            shutil.copytree(saved.tokenizer.folder / ORIGINAL, folder, dirs_exist_ok=True)
        else:
            write_tokenizer(saved.tokenizer, saved.shape.max_length, folder)
        record = {
            "format": RECORD_FORMAT,
            "scheme": asdict(saved.tokenizer.scheme),
            "trained_on": saved.history.to_json(),
        }
        write_json(folder / RECORD, record)

        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        check_transformers(saved, model, transformers.AutoTokenizer.from_pretrained(folder))
