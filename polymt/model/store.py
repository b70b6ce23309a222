"""A model's folder: `model.json`, `tokenizer/` and safetensors files of weights by name. Nothing is unpickled."""

import shutil
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from polymt.config.languages import Direction
from polymt.errors import Damaged, PolymtError
from polymt.files import checksum, fingerprint, flush_to_disk, read_versioned, write_json
from polymt.model.shape import Shape
from polymt.model.transformer import Transformer
from polymt.text.tokenizer import Tokenizer

FORMAT = 1
DESCRIPTION = "model.json"


@dataclass(frozen=True)
class TensorFile:
    checksum: str
    tensors: list[str]


TensorFiles = dict[str, TensorFile]  # by file name


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> TensorFiles:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise PolymtError(
            f"cannot write to {path.parent.parent}: {str(error).rpartition('error: ')[2]}. "
            "Once there is room, run it again to continue from the last checkpoint."
        ) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
    flush_to_disk(path)
    return {path.name: TensorFile(checksum(path), list(tensors))}


class TensorReader:
    """Reads one tensor at a time, so that no reader holds more than it keeps."""

    def __init__(self, folder: Path, files: TensorFiles) -> None:
        self._folder, self._files = folder, files
        self._file_of = {name: file for file, content in files.items() for name in content.tensors}

    def __call__(self, name: str, size: torch.Size | None = None) -> Tensor:
        with safe_open(self._folder / self._file_of[name], "pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def verify(self) -> None:
        for name, content in self._files.items():
            path = self._folder / name
            if not path.is_file() or checksum(path) != content.checksum:
                raise Damaged(f"{path} is damaged: {'its checksum has changed' if path.exists() else 'it is missing'}")


@dataclass(frozen=True)
class History:
    """What a model has really been trained on."""

    supervised: frozenset[Direction] = frozenset()
    synthetic: frozenset[Direction] = frozenset()
    corpora: tuple[str, ...] = ()  # a line about each, for the model card
    imported: str | None = None  # the name of the model that it started from, whose training is not known
    tasks: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "History":
        supervised, synthetic = ([(a, b) for a, b in saved[kind]] for kind in ("supervised", "synthetic"))
        return cls(imported=saved["imported"]).plus(supervised, synthetic, saved["corpora"], saved.get("tasks", ()))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"supervised": sorted(self.supervised), "synthetic": sorted(self.synthetic)}

    def kind(self, direction: Direction) -> str:
        if direction in self.supervised:
            return "supervised"
        return "synthetic" if direction in self.synthetic else "unknown" if self.imported else "zero-shot"

    def plus(
        self,
        supervised: Iterable[Direction],
        synthetic: Iterable[Direction],
        corpora: Iterable[str] = (),
        tasks: Iterable[str] = (),
    ) -> "History":
        return replace(
            self,
            supervised=self.supervised.union(supervised),
            synthetic=self.synthetic.union(synthetic),
            corpora=tuple(dict.fromkeys([*self.corpora, *corpora])),
            tasks=tuple(dict.fromkeys([*self.tasks, *tasks])),
        )

    def has_written(self, language: str) -> bool:
        """Whether it has been trained to translate into the language, or may have been."""
        return bool(self.imported) or any(target == language for _, target in self.supervised | self.synthetic)

    def among(self, languages: Collection[str]) -> "History":
        known = set(permutations(languages, 2))
        return replace(self, supervised=self.supervised & known, synthetic=self.synthetic & known)

    def best_pivot(self) -> str | None:
        """The language with the most supervised directions. English wins a tie."""
        ends = [] if self.imported else sorted(language for direction in self.supervised for language in direction)
        return max(dict.fromkeys(ends), key=lambda language: (ends.count(language), language == "en"), default=None)

    def goes_through(self, pivot: str | None, source: str, target: str, named: bool = False) -> bool:
        """Whether a direction has no bitext and, unless the user named the pivot, both its legs have."""
        if pivot in (None, source, target) or (source, target) in self.supervised:
            return False
        return named or {(source, pivot), (pivot, target)} <= self.supervised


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

    def verify(self) -> None:
        self.weights.verify()
        Tokenizer(self.folder / "tokenizer")

    def load(self, device: torch.device) -> Transformer:
        self.verify()
        with device:
            model = Transformer(self.shape)
        model.load(self.weights)
        return model.requires_grad_(False)
