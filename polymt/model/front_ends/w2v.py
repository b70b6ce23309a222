"""w2v-BERT's two losses on hidden rows of speech (Chung et al. 2021). Each depends on its own recording alone.

Between them a row is carried as a vector of the model's width, since one tensor passes between a pipeline's parts.
It holds the loss so far, and the row's code.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.devices import upload
from polymt.model.front_ends.timeline import Timeline
from polymt.model.parts import Linear, normal
from polymt.ragged import starts_of

LOSS, CODE = 0, 1
_CODES, _CODE_WIDTH = 256, 64
_DISTRACTORS, _TEMPERATURE, _DIVERSITY_WEIGHT = 20, 0.1, 0.1


def _carried(losses: Tensor, codes: Tensor, width: int) -> Tensor:
    return functional.pad(torch.stack([losses, codes.float()], dim=1), (0, width - 2))


def _candidates(lengths: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """[hidden rows, 1 + distractors]: the row itself, and others that are spread evenly over its recording."""
    starts, counts = (each.repeat(lengths)[hidden, None] for each in (starts_of(lengths), lengths))
    return starts + (hidden[:, None] - starts + np.arange(1 + _DISTRACTORS) * counts // (1 + _DISTRACTORS)) % counts


def _mean_of_own_recording(x: Tensor, rows: Timeline) -> Tensor:
    sums = x.new_zeros(len(rows.lengths) + 1, x.shape[1]).index_add(0, rows.owners, x)
    return (sums / torch.bincount(rows.owners)[:, None])[rows.owners]


class Contrast(nn.Module):
    """It gives every row a code. The Conformer's result for a hidden row must pick that out from other rows'."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.choose, self.project = Linear(width, _CODES, bias=False), Linear(width, _CODE_WIDTH)
        self.codebook = nn.Parameter(torch.empty(_CODES, _CODE_WIDTH))

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return normal(size, 1.0, seed)

    def forward(self, heard: Tensor, in_context: Tensor, rows: Timeline, is_hidden: np.ndarray) -> Tensor:
        # Centring, in place of the paper's Gumbel noise, keeps a recording's rows from all taking one code.
        chances = self.choose(heard - _mean_of_own_recording(heard, rows)).float().softmax(1)
        codes = chances.argmax(1)
        chosen = functional.one_hot(codes, _CODES) + chances - chances.detach()  # with the gradient of `chances`
        vectors = functional.normalize(chosen @ self.codebook)

        candidates = upload(_candidates(rows.lengths, np.flatnonzero(is_hidden)), rows.device)
        hidden = candidates[:, 0]
        guesses = functional.normalize(self.project(in_context[hidden]).float())
        scores = torch.einsum("hw,hcw->hc", guesses, functional.embedding(candidates, vectors)) / _TEMPERATURE
        is_twin = functional.pad(codes[candidates[:, 1:]] == codes[hidden, None], (1, 0))
        contrastive = -scores.masked_fill(is_twin, -torch.inf).log_softmax(1)[:, 0]
        usage = _mean_of_own_recording(chances, rows)[hidden]
        codes_in_use = (-usage * (usage + 1e-9).log()).sum(1).exp()
        return _carried(contrastive + _DIVERSITY_WEIGHT * (1 - codes_in_use / _CODES), codes[hidden], heard.shape[1])


class CodePrediction(nn.Module):
    """From the shared encoder's result."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scores = Linear(width, _CODES)

    def forward(self, encoded: Tensor, carried: Tensor) -> Tensor:
        codes = carried[:, CODE].long()
        losses = functional.cross_entropy(self.scores(encoded).float(), codes, reduction="none")
        return _carried(carried[:, LOSS] + losses, codes, carried.shape[1])
