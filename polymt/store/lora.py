"""A LoRA checkpoint holds only what was trained, and names the model that it adapts."""

from dataclasses import dataclass

from torch import Tensor

from polymt.store.tensors import TensorReader, Weights


@dataclass(frozen=True)
class Adapter:
    base: str  # that model's folder, relative to this one's, so that a run can be moved
    base_fingerprint: str
    rank: int
    scale: float


class MergedWeights:
    """The base's weights with the adapter's added, so that no reader needs to know of LoRA."""

    def __init__(self, base: Weights, own: TensorReader, scale: float) -> None:
        self._base, self._own, self._scale = base, own, scale

    def __call__(self, name: str) -> Tensor:
        down, up = (f"{name.removesuffix('weight')}lora_{part}" for part in ("down", "up"))
        weight = self._base(name)
        return weight.addmm(self._own(up), self._own(down), alpha=self._scale) if down in self._own else weight

    def entries(self, name: str, start: int, stop: int) -> Tensor:
        return self(name).flatten()[start:stop]

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def names_by_file(self) -> dict[str, list[str]]:
        return self._base.names_by_file()

    def verify(self) -> None:
        self._own.verify()
        self._base.verify()
