"""Several models of one tokenizer as one: each token gets the mean of their probabilities."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from polymt.model.network import Model
from polymt.model.seams import JoinableStepper, ModelStepper, Places, Room
from polymt.ragged import Ragged


class Ensemble:
    """To a search, it is a model."""

    def __init__(self, members: Sequence[Model]) -> None:
        self._members = members
        self.shape, self.device, self.tuning = members[0].shape, members[0].device, members[0].tuning

    def start(self, room: Room, shortlist: Tensor | None = None) -> ModelStepper:
        steppers = [member.start(room, shortlist) for member in self._members]
        return _EnsembleStepper(steppers, [member.shape.width for member in self._members])


class _EnsembleStepper:
    is_normalised = True

    def __init__(self, steppers: Sequence[ModelStepper], widths: list[int]) -> None:
        self._steppers, self._widths = steppers, widths
        self.before_blocks: Callable[[], None] = lambda: None

    def read(self, sources: Ragged, openings: Ragged) -> None:
        for stepper in self._steppers:
            stepper.read(sources, openings)

    def read_into(self, sources: Ragged, openings: Ragged, places: Places) -> None:
        for stepper in cast(Sequence[JoinableStepper], self._steppers):
            stepper.read_into(sources, openings, places)

    def use_rows(self, rows: Tensor) -> None:
        for stepper in cast(Sequence[JoinableStepper], self._steppers):
            stepper.use_rows(rows)

    def watch_attention(self) -> Sequence[Tensor]:
        return self._steppers[0].watch_attention()

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        self.before_blocks()
        return torch.cat([stepper.step(tokens, positions, sentences) for stepper in self._steppers], dim=1)

    def logits(self, vectors: Tensor) -> Tensor:
        pairs = zip(self._steppers, vectors.split(self._widths, dim=1), strict=True)
        each = torch.stack([stepper.logits(own.contiguous()).float().log_softmax(1) for stepper, own in pairs])
        return each.logsumexp(0) - math.log(len(each))

    def keep(self, rows: Tensor) -> None:
        for stepper in self._steppers:
            stepper.keep(rows)
