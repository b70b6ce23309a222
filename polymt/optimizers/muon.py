"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for all other weights.

A matrix moves along its momentum with every singular value brought near 1. That is scaled to the size of AdamW's
steps (Liu et al. 2025), so that one rate serves both.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import regex
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from polymt.config.schema import TrainSettings
from polymt.optimizers.adamw import MOMENTS, AdamW
from polymt.optimizers.seam import Group, Layout, Place

_IN_A_BLOCK = regex.compile(r"(en|de)coder_\d+\.")
_FUSED = {"self_qkv.weight": 3, "cross_kv.weight": 2}  # projections that lie in one matrix, and are treated apart
_MOMENTUM, _SIZE_OF_ADAMS_STEPS = 0.95, 0.2
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


def orthogonalized(matrices: Tensor) -> Tensor:
    """[count, rows, columns], by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x if x.is_cpu else x.bfloat16()
    for _ in range(_ITERATIONS):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _size_of_parts(place: Place) -> tuple[int, int]:
    rows, columns = place.whole_size
    return rows // _FUSED.get(place.name.partition(".")[2], 1), columns


class _MuonAndAdamW(torch.optim.Optimizer):
    layout: Layout

    def __init__(self, groups: list[dict[str, Any]], settings: TrainSettings) -> None:
        super().__init__(groups, {"lr": settings.lr})
        self._settings, self.found_inf = settings, torch.zeros(())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in () if self.found_inf else self.param_groups:
            if group["params"]:  # ZeRO-3 steps one group at a time
                (self._muon_step if group["is_muon"] else self._adamw_step)(group)

    def _adamw_step(self, group: dict[str, Any]) -> None:
        weights, settings = [weight for weight in group["params"] if weight.grad is not None], self._settings
        first, second, steps = ([self.state[weight][key] for weight in weights] for key in (*MOMENTS, "step"))
        adamw(
            weights,
            [weight.grad for weight in weights],
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=group["lr"],
            weight_decay=settings.weight_decay,
            eps=settings.epsilon,
            maximize=False,
        )

    def _muon_step(self, group: dict[str, Any]) -> None:
        tensors, directions = group["params"], []
        for tensor in tensors:
            momentum = self.state[tensor]["momentum"].lerp_(tensor.grad, 1 - _MOMENTUM)
            directions.append(tensor.grad.lerp(momentum, _MOMENTUM).view(-1))  # Nesterov's
            tensor.mul_(1 - group["lr"] * self._settings.weight_decay)

        alike: dict[tuple[tuple[int, int], bool], list[Place]] = defaultdict(list)
        for place in self.layout.places[group["number"]]:
            if place.is_cut or place.in_tensor.stop > place.in_tensor.start:
                alike[_size_of_parts(place), place.is_cut].append(place)
        for (size, is_cut), places in sorted(alike.items()):  # all ranks must sum in one order
            counts = [place.whole_size.numel() for place in places]
            wholes = directions[0].new_zeros(sum(counts))
            for place, whole in zip(places, wholes.split(counts), strict=True):
                whole[place.in_weight] = directions[place.tensor][place.in_tensor]
            if is_cut:
                self.layout.sum_over_ranks(wholes)
            rate = group["lr"] * _SIZE_OF_ADAMS_STEPS * max(size) ** 0.5
            updates = orthogonalized(wholes.view(-1, *size)).flatten().split(counts)
            for place, update in zip(places, updates, strict=True):
                tensors[place.tensor].view(-1)[place.in_tensor].sub_(update[place.in_weight], alpha=rate)


class Muon(AdamW):
    def groups(self, sizes: Mapping[str, torch.Size]) -> list[Group]:
        is_matrix = {name: len(size) == 2 and bool(_IN_A_BLOCK.match(name)) for name, size in sizes.items()}
        matrices = Group([name for name in sizes if is_matrix[name]], ["momentum"])
        others = Group([name for name in sizes if not is_matrix[name]], MOMENTS)
        return [group for group in (matrices, others) if group.weights]

    def build(
        self, groups: Sequence[Group], weights: Mapping[str, nn.Parameter], settings: TrainSettings
    ) -> torch.optim.Optimizer:
        described = [
            {"params": [weights[name] for name in group.weights], "is_muon": group.state != MOMENTS, "number": number}
            for number, group in enumerate(groups)
        ]
        return _MuonAndAdamW(described, settings)

    def note_layout(self, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        assert isinstance(optimizer, _MuonAndAdamW)
        optimizer.layout = layout
