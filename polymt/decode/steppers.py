"""What a search is asked for, and the steppers that it runs on: a model's own, or steppers over those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from polymt.config.search import Search
from polymt.decode.ensemble import Ensemble
from polymt.decode.vote import VotingStepper
from polymt.model.network import Model
from polymt.model.seams import JoinableStepper, Places, Room, Stepper
from polymt.ragged import Ragged

_LEAST_SHARE_LEFT = 1e-4  # of a token's probability after contrast, so that the order among the worst is kept


@dataclass(frozen=True)
class Request:
    """Sentences to search for. The first framing is the wanted one, and any others are contrasted with it, or vote."""

    framings: Sequence[tuple[Ragged, Ragged]]  # the sources, and the openings, which are all of one length
    limits: np.ndarray  # the most tokens that each may get

    @staticmethod
    def of_one(source: Sequence[int], opening: Sequence[int], limit: int) -> "Request":
        return Request([(Ragged.of([source]), Ragged.of([opening]))], np.array([limit]))

    def __len__(self) -> int:
        return len(self.limits)

    @property
    def sources(self) -> Ragged:
        return self.framings[0][0]

    @property
    def opening(self) -> int:
        return int(self.framings[0][1].lengths[0])

    def take(self, rows: np.ndarray) -> "Request":
        return Request(
            [(sources.take(rows), openings.take(rows)) for sources, openings in self.framings], self.limits[rows]
        )

    def room(self, rows_each: int) -> Room:
        """Just enough for all of it at once."""
        positions, tokens = self.opening + int(self.limits.max()), max(len(each.tokens) for each, _ in self.framings)
        return Room(len(self) * rows_each, positions, len(self), tokens, self.opening)


class ContrastiveStepper:
    """A token loses by its probability when other languages are asked for (Sennrich et al. 2024)."""

    is_normalised = True

    def __init__(self, wanted_and_others: Sequence[Stepper], weight: float) -> None:
        self._steppers, self._weight = wanted_and_others, weight

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        return torch.stack([each.step(tokens, positions, sentences) for each in self._steppers], dim=1)

    def logits(self, vectors: Tensor) -> Tensor:
        pairs = zip(self._steppers, vectors.unbind(1), strict=True)
        wanted, *others = [stepper.logits(own).float().softmax(1) for stepper, own in pairs]
        contrast = wanted - self._weight * sum(others)
        return contrast.maximum(wanted * _LEAST_SHARE_LEFT).clamp(min=torch.finfo(torch.float32).tiny).log()

    def keep(self, rows: Tensor) -> None:
        for stepper in self._steppers:
            stepper.keep(rows)


class Steppers:
    """One for each framing, and `combined`, which the search runs on."""

    def __init__(
        self, model: Model | Ensemble, room: Room, framings: int, search: Search, shortlist: Tensor | None = None
    ) -> None:
        self.each = [model.start(room, shortlist) for _ in range(framings)]
        self.combined: Stepper = self.each[0]
        if framings > 1 and search.vote:
            self.combined = VotingStepper(self.each, room, search.beam)
        elif framings > 1:
            self.combined = ContrastiveStepper(self.each, search.contrast)

    def read(self, request: Request) -> None:
        for stepper, framing in zip(self.each, request.framings, strict=True):
            stepper.read(*framing)

    def read_into(self, request: Request, places: Places) -> None:
        for stepper, framing in zip(cast(list[JoinableStepper], self.each), request.framings, strict=True):
            stepper.read_into(*framing, places)

    def use_rows(self, rows: Tensor) -> None:
        for stepper in cast(list[JoinableStepper], self.each):
            stepper.use_rows(rows)


class Forced:
    """A stepper for one sentence whose output is given."""

    def __init__(self, model: Model, request: Request, contrast: float = 0.0) -> None:
        self.steppers = Steppers(model, request.room(1), len(request.framings), Search(contrast=contrast))
        self._opening = request.opening
        self.steppers.read(request)
        self._device, self._in_one_pass = model.device, model.shape.is_joinable

    def logits(self, output: Sequence[int]) -> Tensor:
        """[output, vocabulary]: what each token was chosen from. Only the last may lie beyond the request's limit."""
        tokens = torch.tensor([*[0] * self._opening, *output[:-1]], device=self._device)
        positions, first = torch.arange(len(tokens), device=self._device), torch.zeros_like(tokens)
        if self._in_one_pass:
            self.steppers.use_rows(first)
        parts = (each.split(len(tokens) if self._in_one_pass else 1) for each in (tokens, positions, first))
        vectors = torch.cat([self.steppers.combined.step(*part) for part in zip(*parts, strict=True)])
        return self.steppers.combined.logits(vectors[self._opening - 1 :]).float()
