"""Tensors by name in safetensors files, each whole in one file or in slices across several."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from polymt.core.errors import Damaged, PolymtError
from polymt.core.files import checksum, flush_to_disk


class Slice(NamedTuple):
    """Consecutive entries of a flattened tensor."""

    values: Tensor
    start: int
    whole_size: torch.Size


@dataclass(frozen=True)
class TensorFile:
    checksum: str
    tensors: list[str]
    slices: dict[str, list[int]] = field(
        default_factory=dict
    )  # for those that are one: its start, and the whole's size


TensorFiles = dict[str, TensorFile]  # by file name


def in_bf16_if_exact(tensor: Tensor) -> Tensor:
    """Most language models' weights are, and so take half the room."""
    narrow = tensor.bfloat16()
    return narrow if torch.equal(narrow.float(), tensor) else tensor


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor | Slice], notes: dict[str, str] | None = None
) -> TensorFiles:
    slices = {name: part for name, part in tensors.items() if isinstance(part, Slice)}
    try:
        save_file(
            {name: part.values if isinstance(part, Slice) else part for name, part in tensors.items()}, path, notes
        )
    except SafetensorError as error:
        raise PolymtError(
            f"cannot write to {path.parent.parent}: {str(error).rpartition('error: ')[2]}. "
            "Once there is room, run it again to continue."
        ) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
    flush_to_disk(path)
    places = {name: [part.start, *part.whole_size] for name, part in slices.items()}
    return {path.name: TensorFile(checksum(path), list(tensors), places)}


class Weights(Protocol):
    def __call__(self, name: str) -> Tensor: ...

    def entries(self, name: str, start: int, stop: int) -> Tensor: ...

    def __contains__(self, name: str) -> bool: ...

    def names_by_file(self) -> dict[str, list[str]]: ...

    def verify(self) -> None: ...


class TensorReader:
    """Reads one tensor at a time, or a part of one, so that no reader holds more than it keeps."""

    def __init__(self, folder: Path, files: TensorFiles) -> None:
        self._folder, self._files = folder, files
        self._files_of: dict[str, list[str]] = defaultdict(list)
        for file, content in sorted(files.items()):
            for name in content.tensors:
                self._files_of[name].append(file)
        self._files_of = dict(self._files_of)

    def _read(self, file: str, name: str) -> Tensor:
        with safe_open(self._folder / file, "pt") as opened:
            tensor = opened.get_tensor(name)
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def __call__(self, name: str) -> Tensor:
        first = self._files_of[name][0]
        if name not in self._files[first].slices:
            return self._read(first, name)
        size = torch.Size(self._files[first].slices[name][1:])
        return self.entries(name, 0, size.numel()).view(size)

    def entries(self, name: str, start: int, stop: int) -> Tensor:
        """Of the flattened tensor. Only the files that hold them are opened."""
        starts = sorted((self._files[file].slices.get(name, [0])[0], file) for file in self._files_of[name])
        ends = [*(begins for begins, _ in starts[1:]), stop]
        parts = [
            self._read(file, name).flatten()[max(start - begins, 0) : stop - begins]
            for (begins, file), end in zip(starts, ends, strict=True)
            if begins < stop and end > start
        ]
        if sum(map(len, parts)) != stop - start:
            raise Damaged(f"{self._folder} is damaged: it lacks a part of {name}")
        return torch.cat(parts)

    def __contains__(self, name: str) -> bool:
        return name in self._files_of

    def names_by_file(self) -> dict[str, list[str]]:
        """Every name once, under the first file that has any of it."""
        names = defaultdict(list)
        for name, files in self._files_of.items():
            names[files[0]].append(name)
        return names

    def verify(self) -> None:
        for name, content in self._files.items():
            path = self._folder / name
            if not path.is_file() or checksum(path) != content.checksum:
                raise Damaged(f"{path} is damaged: {'its checksum has changed' if path.exists() else 'it is missing'}")
