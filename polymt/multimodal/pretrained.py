"""The modality encoders that a train stage adds to its model, and their pretrained parts: Whisper and a ResNet."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from polymt.convert.from_transformers import import_folder, reading
from polymt.convert.library import quiet_transformers
from polymt.core.config.languages import IMAGE, SPEECH
from polymt.core.config.model import ImageSpec, ModelSpec, SpeechSpec
from polymt.core.config.stages import TrainStage
from polymt.core.console import say
from polymt.core.errors import PolymtError, require
from polymt.core.files import atomic_write, read_versioned, write_json
from polymt.models.config import ModelConfig
from polymt.models.io.tensors import TensorFile, TensorReader, write_tensors
from polymt.models.weights import PRETRAINED
from polymt.multimodal.image_encoder import ImageConfig
from polymt.multimodal.speech import BANDS
from polymt.multimodal.speech_encoder import SpeechConfig

FORMAT, _DESCRIPTION = 1, "front-end.json"
_NamedTensors = Iterator[tuple[str, Tensor]]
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
            f"a speech encoder starts from a Whisper with {BANDS} mel bands, which is any before large-v3"
        )
    return {
        "whisper_layers": config.encoder_layers,
        "whisper_width": config.d_model,
        "whisper_heads": config.encoder_attention_heads,
    }


def _whisper_weights(model: Any) -> _NamedTensors:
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
        raise PolymtError("an image encoder starts from a ResNet of transformers', such as microsoft/resnet-50")
    sizes = {"stem_width": config.embedding_size, "depths": config.depths, "widths": config.hidden_sizes}
    return sizes | {"has_bottlenecks": config.layer_type == "bottleneck"}


def _resnet_weights(model: Any) -> _NamedTensors:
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
            with atomic_write(folder) as temporary:
                shutil.copytree(self.folder, temporary)
        return replace(self, folder=folder)


def _import(modality: str, name: str, folder: Path) -> None:
    say(f"Importing {name}")
    sizes_of, weights_of = _READERS[modality]
    with quiet_transformers() as transformers, reading(name):
        sizes = sizes_of(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
        model, report = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("decoder.")):
            raise PolymtError(f"it lacks the weight {missing[0]}")
    tensors = {f"{modality}.{PRETRAINED}.{key}": value.detach().contiguous() for key, value in weights_of(model)}
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        files = {key: asdict(file) for key, file in write_tensors(temporary / "weights.safetensors", tensors).items()}
        write_json(temporary / _DESCRIPTION, {"format": FORMAT, "sizes": sizes, "files": files})


def pretrained(modality: str, name: str) -> Pretrained:
    """It is imported into the cache, once."""
    if (of_text_model := import_folder(name)) is None:
        raise PolymtError(f"model.{modality}.init: {name} is neither a hub name nor a folder with a config.json")
    folder = of_text_model.with_name(modality)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.parent / ".lock"):
        try:
            if not folder.exists():
                require("transformers", "media")
                _import(modality, name, folder)
        except PolymtError as error:
            raise PolymtError(f"model.{modality}.init: cannot use {name}: {error}") from None
    return Pretrained(folder)


def _starting_points(spec: ModelSpec) -> dict[str, str]:
    """By modality, the pretrained models that the config names or has by default."""
    named = {SPEECH: (spec.speech or SpeechSpec()).init, IMAGE: (spec.image or ImageSpec()).init}
    return {modality: name for modality, name in named.items() if name}


def fetch_encoders(modalities: Collection[str], spec: ModelSpec) -> None:
    for modality, name in _starting_points(spec).items():
        if modality in modalities:
            pretrained(modality, name)


def add_encoders(
    modalities: set[str], stage: TrainStage, config: ModelConfig, spec: ModelSpec, run_dir: Path
) -> tuple[ModelConfig, dict[Path, Pretrained]]:
    """The model with an encoder for each, and the new ones' pretrained parts, by where the run keeps its copy."""
    if config.architecture != "transformer":
        raise PolymtError("recordings and pictures need `architecture: transformer`")
    if stage.reads_own_output:
        raise PolymtError(f"{stage.reads_own_output} is for text. Leave out recordings and pictures with `corpora`.")
    new, parts, encoders = modalities - config.modalities.keys(), {}, dict(config.modalities)
    if new and stage.lora:
        raise PolymtError("`lora` cannot train a new encoder for recordings or pictures")
    for modality in new:
        sizes, copy = {}, run_dir / f"initial.{modality}"
        if name := _starting_points(spec).get(modality):
            parts[copy] = Pretrained(copy) if copy.exists() else pretrained(modality, name)
            sizes = parts[copy].sizes
        if modality == SPEECH:
            encoders[SPEECH] = asdict(SpeechConfig((spec.speech or SpeechSpec()).layers, **sizes))
        else:
            encoders[IMAGE] = asdict(ImageConfig((spec.image or ImageSpec()).size, **sizes))
    speech = encoders.get(SPEECH)
    if "codes" in config.task_heads and speech and (speech["whisper_layers"] or not speech["layers"]):
        raise PolymtError("w2v_bert needs the ConvNet and Conformer layers. Whisper would hear what is hidden.")
    return replace(config, modalities=encoders), parts
