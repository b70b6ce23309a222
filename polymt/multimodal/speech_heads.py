"""The auxiliary losses on speech: w2v-BERT's two (Chung et al. 2021), and CTC. Each depends on one recording alone.

w2v-BERT's first loss arises in the speech encoder, and its second after the shared encoder. Between them, each masked
position travels as a vector of the model's width, since one tensor passes between a pipeline's stages. That vector
holds the loss so far, and the position's code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from polymt.core.config.languages import SPEECH
from polymt.core.devices import upload
from polymt.core.ragged import Ragged, starts_of
from polymt.data.batch import Attachment
from polymt.data.text.pieces import PAD
from polymt.models.batch import PackedBatch
from polymt.models.config import ModelConfig
from polymt.models.head import Transform
from polymt.models.layers.parts import Linear, normal
from polymt.multimodal.timeline import Timeline

LOSS, CODE = 0, 1
_CODES, _CODE_WIDTH = 256, 64
_DISTRACTORS, _TEMPERATURE, _DIVERSITY_WEIGHT = 20, 0.1, 0.1


def masked_positions(speech: Attachment) -> np.ndarray:
    return np.zeros(speech.length, bool) if speech.is_masked is None else speech.is_masked


def _candidates(lengths: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """[hidden rows, 1 + distractors]: the row itself, and others that are spread evenly over its recording."""
    starts, counts = (vector.repeat(lengths)[hidden, None] for vector in (starts_of(lengths), lengths))
    return starts + (hidden[:, None] - starts + np.arange(1 + _DISTRACTORS) * counts // (1 + _DISTRACTORS)) % counts


def _mean_of_own_recording(x: Tensor, rows: Timeline) -> Tensor:
    sums = x.new_zeros(len(rows.lengths) + 1, x.shape[1]).index_add(0, rows.sequence_ids, x)
    return (sums / torch.bincount(rows.sequence_ids)[:, None])[rows.sequence_ids]


class ContrastiveLoss(nn.Module):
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
        losses = contrastive + _DIVERSITY_WEIGHT * (1 - codes_in_use / _CODES)
        return functional.pad(torch.stack([losses, codes[hidden].float()], dim=1), (0, heard.shape[1] - 2))


class CodePrediction(nn.Module):
    """A recording's masked positions together weigh as much as its target tokens."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.scores = Linear(config.width, _CODES)

    def forward(self, memory: Tensor, auxiliary: Tensor, batch: PackedBatch, _: object) -> tuple[Tensor, np.ndarray]:
        rows, weights, groups = [], [], []
        for placed in batch.attached(SPEECH):
            masked = placed.rows[masked_positions(placed.attachment)].tolist()
            rows += masked
            weights += [placed.target_tokens / len(masked) for _ in masked]
            groups += [placed.group] * len(masked)
        scores = self.scores(memory[upload(np.array(rows, np.int64), memory.device)]).float()
        losses = auxiliary[:, LOSS] + functional.cross_entropy(scores, auxiliary[:, CODE].long(), reduction="none")
        return losses * upload(np.array(weights, np.float32), memory.device), np.array(groups, np.int32)


class CtcHead(Transform):
    """The CTC loss of each transcript. It is 0 for one that its recording has too few positions for."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.width, config.width)

    def forward(  # type: ignore[override]
        self, memory: Tensor, _: Tensor | None, batch: PackedBatch, logits_of: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, np.ndarray]:
        rows, transcripts, groups = [], [], []
        for placed in batch.attached(SPEECH):
            if placed.attachment.labels is not None and len(placed.attachment.labels):
                rows.append(placed.rows.tolist())
                transcripts.append(placed.attachment.labels.tolist())
                groups.append(placed.group)
        heard, labels = Ragged.of(rows), Ragged.of(transcripts)
        vectors = super().forward(memory[upload(heard.tokens, memory.device)])
        if not groups:
            return vectors.sum(1), np.array(groups, np.int32)
        padded = pad_sequence(list(logits_of(vectors).log_softmax(1).split(heard.lengths.tolist())))
        lengths: Any = tuple(heard.lengths.tolist()), tuple(labels.lengths.tolist())
        ids = upload(labels.tokens, memory.device).long()
        losses = functional.ctc_loss(padded, ids, lengths[0], lengths[1], PAD, "none", zero_infinity=True)
        return losses, np.array(groups, np.int32)
