"""LoRA's adapters in PEFT's format."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from polymt.convert.agreement import check_transformers
from polymt.convert.families import family_for
from polymt.convert.library import auto_class, quiet_transformers
from polymt.convert.to_transformers import write_transformers
from polymt.core.errors import PolymtError
from polymt.data.text.tokenizer import ORIGINAL
from polymt.models.io.saved import SavedModel
from polymt.models.io.tensors import write_tensors

_DOWN = ".lora_down"


def _require_adapter_alone(saved: SavedModel) -> None:
    if saved.adapter is None:
        raise PolymtError(f"{saved.folder} was not trained with LoRA, so it has no adapter. Export it as hf.")
    base = saved.base
    if base.history.corpora or not base.history.imported:
        raise PolymtError(
            "this adapter is for a model that polymt trained, and not for a published one. Export it as hf."
        )
    has_embeddings = any(".lora_" not in name for file in saved.files.values() for name in file.tensors)
    if has_embeddings or not (saved.tokenizer.folder / ORIGINAL).is_dir():
        raise PolymtError(
            "this model's vocabulary or embeddings have changed, which an adapter cannot hold. Export it as hf."
        )


def _tensors(saved: SavedModel) -> tuple[dict[str, Tensor], bool]:
    """And whether the family stores its matrices transposed. Layers that polymt joins each get their one A."""
    family, read, tensors, is_transposed = family_for(saved.config)[0], saved.stored_tensors, dict[str, Tensor](), False
    for layer in (
        name.removesuffix(_DOWN) for names in read.names_by_file().values() for name in names if name.endswith(_DOWN)
    ):
        place = family.place_of(f"{layer}.weight", saved.config)
        assert place, layer
        is_transposed |= place.transposed
        for name, up in replace(place, transposed=False).scattered(read(f"{layer}.lora_up"), None).items():
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": read(layer + _DOWN), f"{module}.lora_B.weight": up}
    return tensors, is_transposed


def write_peft(saved: SavedModel, folder: Path) -> None:
    _require_adapter_alone(saved)
    assert saved.adapter
    tensors, is_transposed = _tensors(saved)
    write_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
    with quiet_transformers() as transformers, TemporaryDirectory(dir=folder) as temporary:
        import peft

        peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM"
            if saved.config.is_encoder_decoder
            else None
            if saved.config.encoder_layers
            else "CAUSAL_LM",
            base_model_name_or_path=saved.history.imported,
            r=saved.adapter.rank,
            lora_alpha=saved.adapter.scale * saved.adapter.rank,
            target_modules=sorted({name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors}),
            fan_in_fan_out=is_transposed,
            inference_mode=True,
        ).save_pretrained(str(folder))
        write_transformers(saved.base, Path(temporary))
        base = auto_class(transformers, saved.config).from_pretrained(temporary, dtype=torch.float32)
        merged = peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
        check_transformers(saved, merged, transformers.AutoTokenizer.from_pretrained(temporary))
