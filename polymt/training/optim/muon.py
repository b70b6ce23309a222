"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for all other weights.

A matrix moves along its momentum with every singular value brought near 1. That is scaled to the size of AdamW's
steps (Liu et al. 2025), so that one rate can serve both.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import regex
import torch
from torch import Tensor, nn

from polymt.core.config.training import TrainSettings
from polymt.training.optim.adamw import MOMENTS, AdamW, AdamWSteps
from polymt.training.optim.base import ParameterGroup, ParameterLayout, ParameterSlice

_IN_A_BLOCK = regex.compile(r"((en|de)coder_|\w+\.blocks\.)\d+\.")
_FUSED = {"self_qkv.weight": 3, "cross_kv.weight": 2}  # projections that lie in one matrix, and are treated apart
_MOMENTUM, _SIZE_OF_ADAMS_STEPS = 0.95, 0.2
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, rows, columns], by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, dtype).mT
    linear, cubic, quintic = _COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(dtype)
    for _ in range(_ITERATIONS):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _size_of_parts(place: ParameterSlice) -> tuple[int, int]:
    rows, columns = place.whole_size
    return rows // _FUSED.get(place.name.partition(".")[2], 1), columns


class _MuonAndAdamW(AdamWSteps):
    layout: ParameterLayout

    def update(self, group: dict[str, Any]) -> None:
        if not group["is_muon"]:
            return super().update(group)
        tensors, lr = group["params"], group["lr"] * self.settings.muon_scale
        gradients, momenta = [tensor.grad for tensor in tensors], [self.state[tensor]["momentum"] for tensor in tensors]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, _MOMENTUM)  # Nesterov's
        torch._foreach_mul_(tensors, 1 - lr * self.settings.weight_decay)

        alike: dict[tuple[tuple[int, int], bool], list[ParameterSlice]] = defaultdict(list)
        for place in self.layout.places[group["number"]]:
            if place.is_cut or place.in_tensor.stop > place.in_tensor.start:
                alike[_size_of_parts(place), place.is_cut].append(place)
        for (size, is_cut), places in sorted(alike.items()):  # all ranks must sum in one order
            wholes = directions[0].new_zeros(sum(place.whole_size.numel() for place in places))
            torch._foreach_copy_(_in_wholes(wholes, places), _in_tensors(directions, places))
            if is_cut:
                self.layout.sum_over_ranks(wholes)
            rate = lr * _SIZE_OF_ADAMS_STEPS * max(size) ** 0.5
            dtype = torch.float32 if wholes.is_cpu and self.settings.precision != "bf16" else torch.bfloat16
            updates = orthogonalized(wholes.view(-1, *size), dtype).flatten().float().mul_(rate)
            torch._foreach_sub_(_in_tensors(tensors, places), _in_wholes(updates, places))


def _in_wholes(wholes: Tensor, places: Sequence[ParameterSlice]) -> list[Tensor]:
    """This rank's entries, among whole weights that lie end to end."""
    parts = wholes.split([place.whole_size.numel() for place in places])
    return [part[place.in_weight] for part, place in zip(parts, places, strict=True)]


def _in_tensors(tensors: Sequence[Tensor], places: Sequence[ParameterSlice]) -> list[Tensor]:
    return [tensors[place.tensor].view(-1)[place.in_tensor] for place in places]


class Muon(AdamW):
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[ParameterGroup]:
        is_matrix = {name: len(size) == 2 and bool(_IN_A_BLOCK.match(name)) for name, size in sizes.items()}
        matrices = ParameterGroup([name for name in sizes if is_matrix[name]], ["momentum"])
        others = ParameterGroup([name for name in sizes if not is_matrix[name]], MOMENTS)
        return [group for group in (matrices, others) if group.weights]

    def build(
        self, groups: Sequence[ParameterGroup], weights: Mapping[str, nn.Parameter], settings: TrainSettings
    ) -> torch.optim.Optimizer:
        described = [
            {"params": [weights[name] for name in group.weights], "is_muon": group.state != MOMENTS, "number": number}
            for number, group in enumerate(groups)
        ]
        return _MuonAndAdamW(described, settings)

    def momentum(self, group: ParameterGroup, settings: TrainSettings) -> float:
        return settings.beta1 if group.state == MOMENTS else _MOMENTUM

    def note_layout(self, optimizer: torch.optim.Optimizer, layout: ParameterLayout) -> None:
        assert isinstance(optimizer, _MuonAndAdamW)
        optimizer.layout = layout
