"""Micro-batches, packed with all else that the device needs for them."""

from dataclasses import dataclass

import numpy as np

from polymt.model.dropout import draw_starts
from polymt.model.network import layers_of
from polymt.model.shape import Shape
from polymt.stream.batch import Batch
from polymt.stream.packing import Packed, pack


@dataclass(frozen=True)
class MicroBatch:
    packed: Packed
    dropout: float = 0.0


def layers_with_dropout(shape: Shape) -> list[str]:
    return [layer.name for layer in layers_of(shape) if layer.drops_out]


class Packer:
    def __init__(self, shape: Shape, few_shapes: bool) -> None:
        self._layers, self._few_shapes = layers_with_dropout(shape), few_shapes

    def __call__(self, batch: Batch, key: tuple[int | str, ...], dropout: float, loss_factor: float) -> MicroBatch:
        """`key` seeds the dropout. The factor travels with the batch, so that a replayed graph sees it change."""
        more = {"dropout_starts": draw_starts(self._layers, key)} if dropout else {}
        return MicroBatch(
            pack(batch, self._few_shapes, more | {"loss_factor": np.array([float(loss_factor)])}), dropout
        )
