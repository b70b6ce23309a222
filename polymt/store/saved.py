"""A model's folder: `model.json`, `tokenizer/` and safetensors files of weights by name. Nothing is unpickled."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from polymt.errors import PolymtError
from polymt.files import fingerprint, read_versioned, write_json
from polymt.model.network import Model
from polymt.model.shape import Shape
from polymt.store.history import History
from polymt.store.lora import Adapter, MergedWeights
from polymt.store.tensors import TensorFile, TensorFiles, TensorReader, Weights
from polymt.text.tokenizer import Tokenizer

FORMAT = 2  # 1 had no slices, no adapter, and fewer traits in its shape
DESCRIPTION = "model.json"


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    shape: Shape
    history: History
    files: TensorFiles = field(repr=False)
    adapter: Adapter | None = None
    partners: tuple["SavedModel", ...] = ()  # with them, it searches and rates as an ensemble

    @classmethod
    def open(cls, folder: Path) -> Self:
        saved = read_versioned(folder / DESCRIPTION, FORMAT)
        history = History.from_json(saved["trained_on"])
        files = {name: TensorFile(**file) for name, file in saved["files"].items()}
        return cls(
            folder,
            Shape.from_json(saved["shape"]),
            history,
            files,
            saved.get("adapter") and Adapter(**saved["adapter"]),
        )

    def together_with(self, partners: Sequence["SavedModel"]) -> Self:
        history, members = self.history, list[SavedModel]([self, *partners])
        for partner in partners:
            tokenizers = [(each.tokenizer.fingerprint, each.tokenizer.scheme) for each in (self, partner)]
            if tokenizers[0] != tokenizers[1]:
                raise PolymtError(f"an ensemble needs one tokenizer, and {self.folder} and {partner.folder} have two")
            history = history.plus(partner.history.supervised, partner.history.synthetic)
        for member in members if partners else ():
            if not (member.shape.encoder_layers and member.shape.decoder_layers):
                raise PolymtError(f"{member.folder} is {member.shape.kind}, and cannot be in an ensemble")
        return replace(self, history=history, partners=tuple(partners))

    @property
    def members(self) -> list["SavedModel"]:
        return [self, *self.partners]

    def describe(self, tokenizer: Path) -> None:
        """Complete a folder whose weights have been written."""
        shutil.copytree(tokenizer, self.folder / "tokenizer")
        description = {
            "format": FORMAT,
            "shape": asdict(self.shape),
            "trained_on": self.history.to_json(),
            "files": {name: asdict(file) for name, file in self.files.items()},
            "adapter": self.adapter and asdict(self.adapter),
        }
        write_json(self.folder / DESCRIPTION, description)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder / "tokenizer")

    @property
    def own_tensors(self) -> TensorReader:
        return TensorReader(self.folder, self.files)

    def require_weights(self) -> None:
        if self.shape.is_baseline:
            raise PolymtError(f"this needs a neural model, and {self.folder} is {self.shape.kind}")

    @property
    def weights(self) -> Weights:
        self.require_weights()
        if self.adapter is None:
            return self.own_tensors
        folder = (self.folder / self.adapter.base).resolve()
        base = SavedModel.open(folder) if (folder / DESCRIPTION).is_file() else None
        if base is None or base.fingerprint != self.adapter.base_fingerprint:
            raise PolymtError(f"{self.folder} holds only LoRA's weights, and the model that they adapt is not {folder}")
        return MergedWeights(base.weights, self.own_tensors, self.adapter.scale)

    @property
    def fingerprint(self) -> str:
        base = [self.adapter.base_fingerprint] if self.adapter else []
        partners = [partner.fingerprint for partner in self.partners]
        return fingerprint([file.checksum for _, file in sorted(self.files.items())] + base + partners)

    def can_write(self, language: str) -> bool:
        """Whether it has been trained to translate into the language, or may have been before it was imported."""
        history = replace(self.history, imported=None) if language in self.tokenizer.scheme.related else self.history
        return history.has_written(language)

    def verify(self) -> None:
        (self.own_tensors if self.shape.is_baseline else self.weights).verify()
        Tokenizer(self.folder / "tokenizer")

    def load(self, device: torch.device, precision: torch.dtype = torch.float32) -> Model:
        """For search."""
        self.require_weights()
        self.verify()
        model = Model(self.shape)
        model.load_for_search(self.weights, device, precision)
        return model
