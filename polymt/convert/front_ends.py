"""Whisper's encoder and a ResNet, from transformers' models, as the pretrained part of a front end."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from polymt.config.languages import IMAGE, SPEECH
from polymt.console import say
from polymt.convert.from_transformers import reading
from polymt.convert.library import quiet_transformers
from polymt.convert.named import import_folder
from polymt.errors import PolymtError, require
from polymt.files import read_versioned, write_json, written_aside
from polymt.media.speech import BANDS
from polymt.model.weights import PRETRAINED
from polymt.store.tensors import TensorFile, TensorReader, write_tensors

FORMAT, _DESCRIPTION = 1, "front-end.json"
Weights = Iterator[tuple[str, Tensor]]
_WHISPER_NAMES = {
    "self_attention.norm": "self_attn_layer_norm",
    "self_attention.out": "self_attn.out_proj",
    "feed_forward.norm": "final_layer_norm",
    "feed_forward.widen": "fc1",
    "feed_forward.narrow": "fc2",
}


def _whisper_sizes(config: Any) -> dict[str, Any]:
    if config.model_type != "whisper" or config.num_mel_bins != BANDS:
        raise PolymtError(
            f"a speech front end starts from a Whisper with {BANDS} mel bands, which is any before large-v3"
        )
    return {
        "whisper_layers": config.encoder_layers,
        "whisper_width": config.d_model,
        "whisper_heads": config.encoder_attention_heads,
    }


def _whisper_weights(model: Any) -> Weights:
    encoder = model.encoder
    yield "table", encoder.embed_positions.weight
    for name, convolution in (("first", encoder.conv1), ("second", encoder.conv2)):
        yield from ((f"{name}.weight", convolution.weight.mT.flatten(1)), (f"{name}.bias", convolution.bias))
    yield from encoder.layer_norm.named_parameters("norm")
    for number, block in enumerate(encoder.layers):
        for ours, theirs in _WHISPER_NAMES.items():
            yield from block.get_submodule(theirs).named_parameters(f"blocks.{number}.{ours}")
        query, key, value = block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj
        fused = f"blocks.{number}.self_attention.query_key_value"
        yield f"{fused}.weight", torch.cat([query.weight, key.weight, value.weight])
        yield f"{fused}.bias", torch.cat([query.bias, torch.zeros_like(query.bias), value.bias])


def _resnet_sizes(config: Any) -> dict[str, Any]:
    is_resnet = config.model_type == "resnet" and (config.num_channels, len(config.depths), config.hidden_act) == (
        3,
        4,
        "relu",
    )
    if not is_resnet or config.downsample_in_first_stage or config.downsample_in_bottleneck:
        raise PolymtError("an image front end starts from a ResNet of transformers', such as microsoft/resnet-50")
    sizes = {"stem_width": config.embedding_size, "depths": config.depths, "widths": config.hidden_sizes}
    return sizes | {"has_bottlenecks": config.layer_type == "bottleneck"}


def _resnet_weights(model: Any) -> Weights:
    parts = {"stem": model.embedder.embedder}
    for number, block in enumerate(block for stage in model.encoder.stages for block in stage.layers):
        parts |= {
            f"blocks.{number}.{name}": part for name, part in block.named_modules() if hasattr(part, "convolution")
        }
    for name, part in parts.items():
        norm = part.normalization
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        yield f"{name}.weight", part.convolution.weight
        yield from ((f"{name}.scale", scale), (f"{name}.bias", norm.bias - norm.running_mean * scale))


_READERS = {SPEECH: (_whisper_sizes, _whisper_weights), IMAGE: (_resnet_sizes, _resnet_weights)}


@dataclass(frozen=True)
class Pretrained:
    folder: Path

    @property
    def sizes(self) -> dict[str, Any]:
        return read_versioned(self.folder / _DESCRIPTION, FORMAT)["sizes"]

    @property
    def weights(self) -> TensorReader:
        files = read_versioned(self.folder / _DESCRIPTION, FORMAT)["files"]
        return TensorReader(self.folder, {name: TensorFile(**file) for name, file in files.items()})

    def kept_in(self, folder: Path) -> "Pretrained":
        if not folder.exists():
            with written_aside(folder) as aside:
                shutil.copytree(self.folder, aside)
        return replace(self, folder=folder)


def _import(medium: str, name: str, folder: Path) -> None:
    say(f"Importing {name}")
    sizes_of, weights_of = _READERS[medium]
    with quiet_transformers() as transformers, reading(name):
        sizes = sizes_of(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
        model, report = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("decoder.")):
            raise PolymtError(f"it lacks the weight {missing[0]}")
    tensors = {f"{medium}.{PRETRAINED}.{key}": value.detach().contiguous() for key, value in weights_of(model)}
    with written_aside(folder) as aside:
        aside.mkdir()
        files = {key: asdict(file) for key, file in write_tensors(aside / "weights.safetensors", tensors).items()}
        write_json(aside / _DESCRIPTION, {"format": FORMAT, "sizes": sizes, "files": files})


def pretrained(medium: str, name: str) -> Pretrained:
    """It is imported into the cache, once."""
    if (of_text_model := import_folder(name)) is None:
        raise PolymtError(f"model.{medium}.init: {name} is neither a hub name nor a folder with a config.json")
    folder = of_text_model.with_name(medium)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.parent / ".lock"):
        try:
            if not folder.exists():
                require("transformers", "media")
                _import(medium, name, folder)
        except PolymtError as error:
            raise PolymtError(f"model.{medium}.init: cannot use {name}: {error}") from None
    return Pretrained(folder)
