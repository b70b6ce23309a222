"""A model's folder: `model.json`, `tokenizer/` and safetensors files of weights by name. Nothing is unpickled."""

import shutil
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from polymt.files import fingerprint, read_versioned, write_json
from polymt.model.network import Model
from polymt.model.shape import Shape
from polymt.store.history import History
from polymt.store.tensors import TensorFile, TensorFiles, TensorReader
from polymt.text.tokenizer import Tokenizer

FORMAT = 2  # 1 had no slices, and no architecture in its shape
DESCRIPTION = "model.json"


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    shape: Shape
    history: History
    files: TensorFiles = field(repr=False)

    @classmethod
    def open(cls, folder: Path) -> Self:
        saved = read_versioned(folder / DESCRIPTION, FORMAT)
        history = History.from_json(saved["trained_on"])
        return cls(folder, Shape(**saved["shape"]), history, {k: TensorFile(**v) for k, v in saved["files"].items()})

    def describe(self, tokenizer: Path) -> None:
        """Complete a folder whose weights have been written."""
        shutil.copytree(tokenizer, self.folder / "tokenizer")
        description = {
            "format": FORMAT,
            "shape": asdict(self.shape),
            "trained_on": self.history.to_json(),
            "files": {name: asdict(file) for name, file in self.files.items()},
        }
        write_json(self.folder / DESCRIPTION, description)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder / "tokenizer")

    @property
    def weights(self) -> TensorReader:
        return TensorReader(self.folder, self.files)

    @property
    def fingerprint(self) -> str:
        return fingerprint([file.checksum for _, file in sorted(self.files.items())])

    def can_write(self, language: str) -> bool:
        """Whether it has been trained to translate into the language, or may have been before it was imported."""
        history = replace(self.history, imported=None) if language in self.tokenizer.scheme.related else self.history
        return history.has_written(language)

    def verify(self) -> None:
        self.weights.verify()
        Tokenizer(self.folder / "tokenizer")

    def load(self, device: torch.device) -> Model:
        self.verify()
        with device:
            model = Model(self.shape)
        model.load(self.weights)
        return model.requires_grad_(False)
