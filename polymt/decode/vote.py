"""A vote among routes to one translation, such as the direct one and that through the pivot (Wen et al. 2024).

Each route votes for its own best few continuations of the beam, with its own probability of the whole hypothesis. So
a route need not agree to every token, as it must when probabilities are averaged.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from polymt.model.seams import Room, Stepper

_WITHOUT_A_VOTE = math.log(1e-4)  # such continuations keep their order, and a hypothesis can always end


class VotingStepper:
    """A sentence's rows must be adjacent, and all sentences must have as many. A row's vector is its scores."""

    is_normalised = True

    def __init__(self, routes: Sequence[Stepper], room: Room, beam: int) -> None:
        self._routes, self._opening, self._beam = routes, room.opening, beam
        self._by_route = torch.empty(0)  # [routes, rows, vocabulary]: each continuation's log-probability, as a whole
        self._votes = torch.empty(0)  # [rows, vocabulary]
        self._parents = torch.empty(0)

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        vectors = [route.step(tokens, positions, sentences) for route in self._routes]
        by_route = torch.stack([route.logits(own).float() for route, own in zip(self._routes, vectors, strict=True)])
        by_route, votes_so_far = by_route.log_softmax(2), torch.zeros_like(by_route[0, :, 0])
        if int(positions[0]) >= self._opening:
            by_route += self._by_route[:, self._parents, tokens, None]
            votes_so_far = self._votes[self._parents, tokens]

        by_sentence = by_route.view(len(by_route), len(sentences.unique_consecutive()), -1)
        least = by_sentence.topk(min(self._beam, by_route.shape[2])).values[:, :, -1:]
        counted = torch.where(by_sentence >= least, by_sentence, by_sentence + _WITHOUT_A_VOTE).view_as(by_route)
        self._by_route, self._votes = by_route, counted.logsumexp(0) - math.log(len(by_route))
        self._parents = torch.arange(len(tokens), device=tokens.device)
        return self._votes - votes_so_far[:, None]  # the search adds that again

    def logits(self, vectors: Tensor) -> Tensor:
        return vectors.clone()

    def keep(self, rows: Tensor) -> None:
        self._parents = self._parents[rows]
        for route in self._routes:
            route.keep(rows)
