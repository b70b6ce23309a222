"""The one batch type of all tasks, and how a step is divided among ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from polymt.corpus.ragged import Ragged
from polymt.text.pieces import EOS
from polymt.text.tokenizer import Frame

NO_LABEL = -1


@dataclass(frozen=True)
class Batch:
    source: Ragged
    decoder_input: Ragged
    labels: Ragged  # what each position of `decoder_input` predicts, or NO_LABEL
    groups: np.ndarray  # [examples], the index under which each one's loss is summed

    @staticmethod
    def of(source: Ragged, target: Ragged, frame: Frame, group: int) -> "Batch":
        return Batch(
            source.framed(frame.before_source, frame.after_source),
            target.framed(before=frame.opening),
            target.framed(before=[NO_LABEL] * (len(frame.opening) - 1), after=[EOS]),
            np.full(len(source), group),
        )

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        return Batch(
            Ragged.concatenate([batch.source for batch in batches]),
            Ragged.concatenate([batch.decoder_input for batch in batches]),
            Ragged.concatenate([batch.labels for batch in batches]),
            np.concatenate([np.zeros(0, np.int64), *(batch.groups for batch in batches)]),
        )

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch(self.source.take(rows), self.decoder_input.take(rows), self.labels.take(rows), self.groups[rows])

    def target_tokens(self) -> np.ndarray:
        """For each example, the tokens that it predicts."""
        return np.add.reduceat(self.labels.tokens != NO_LABEL, self.labels.starts, dtype=np.int64)

    def sizes(self) -> np.ndarray:
        return np.maximum(self.source.lengths, self.decoder_input.lengths)


# Stands in where a rank has no example, because every rank must take part in every backward pass.
_NOTHING_TO_LEARN = Batch(Ragged.of([[EOS]]), Ragged.of([[EOS]]), Ragged.of([[NO_LABEL]]), np.zeros(1, np.int64))


@dataclass(frozen=True)
class Step:
    """One rank's part of an optimizer step."""

    micro_batches: list[Batch]
    group_tokens: np.ndarray  # [groups], the target tokens of the whole step

    @property
    def tokens(self) -> int:
        return int(self.group_tokens.sum())


def cut_evenly(rows: np.ndarray, weights: np.ndarray, parts: int) -> list[np.ndarray]:
    """Consecutive runs of `rows` of about equal weight."""
    middles = np.cumsum(weights) - weights / 2
    bounds = np.searchsorted(middles, np.arange(parts + 1) * (weights.sum() / parts))
    return [rows[start:stop] for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class Split:
    """How steps are divided. It changes neither a step's examples nor its gradient."""

    ranks: int = 1
    micro_batch_tokens: int = 4096
    min_micro_batches: int = 1

    def step(self, batch: Batch, rank: int, groups: int) -> Step:
        """Every rank gets the same number of micro-batches, each sorted by length."""
        sizes = batch.sizes()
        by_size = np.argsort(sizes, kind="stable")
        loads = np.bincount(np.arange(len(batch)) % self.ranks, sizes[by_size], minlength=1)
        count = max(self.min_micro_batches, -(-int(loads.max()) // self.micro_batch_tokens))
        own = by_size[rank :: self.ranks]
        return Step(
            [batch.take(rows) if len(rows) else _NOTHING_TO_LEARN for rows in cut_evenly(own, sizes[own], count)],
            np.bincount(batch.groups, batch.target_tokens(), groups).astype(np.int64),
        )
