"""The one batch type of all tasks, and how a step is divided among ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from polymt.core.ragged import Ragged
from polymt.data.text.pieces import BOS, EOS, PAD
from polymt.data.text.template import SpecialTokens

NO_LABEL = -1
ENCODER_TOKENS = SpecialTokens((BOS,), (EOS,), (EOS,))  # as RoBERTa's, with no language tag


@dataclass(frozen=True, eq=False)
class Attachment:
    """An input that is not text. Its example's source reserves `length` placeholder positions, whose id is PAD."""

    modality: str
    values: np.ndarray
    length: int
    is_masked: np.ndarray | None = None  # [length], for a task that predicts those positions
    labels: np.ndarray | None = None  # token ids, for an auxiliary head


def as_objects(attachments: Sequence[Attachment]) -> np.ndarray:
    """An array of them, so that they are picked and joined like a batch's other fields."""
    return np.fromiter(attachments, object, len(attachments))


@dataclass(frozen=True)
class AttachedSources(Ragged):
    """Sources of placeholder positions. They are handled like any text, and each takes its attachment along."""

    attachments: np.ndarray

    @staticmethod
    def holding(attachments: Sequence[Attachment]) -> "AttachedSources":
        lengths = np.array([attachment.length for attachment in attachments], np.int64)
        return AttachedSources(np.full(lengths.sum(), PAD, np.int32), lengths, as_objects(attachments))

    def take(self, rows: np.ndarray) -> "AttachedSources":
        taken = super().take(rows)
        return AttachedSources(taken.tokens, taken.lengths, self.attachments[rows])

    def wrapped(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> "AttachedSources":
        wrapped = super().wrapped(before, after)
        return AttachedSources(wrapped.tokens, wrapped.lengths, self.attachments)


@dataclass(frozen=True)
class Batch:
    """Every example has both sides, though one may be a stub. An optional field may be empty for any example."""

    source: Ragged
    decoder_input: Ragged
    labels: Ragged  # what each position of `decoder_input` predicts, or NO_LABEL
    target_tokens: np.ndarray  # [examples], what each counts for in budgets and in the loss
    weights: np.ndarray  # [examples], of each of its labels
    groups: np.ndarray  # [examples], the index under which its loss is summed
    masked_labels: Ragged | None = None  # what each position of `source` predicts
    span_labels: Ragged | None = None  # the same, from the two positions around its run of labels
    positions: Ragged | None = None  # of `source`, where they are not 0, 1, 2...
    copy: Ragged | None = None  # the target, wrapped as a source: the consistency loss reads both
    attachments: np.ndarray | None = None  # [examples], each an `Attachment` or None

    @staticmethod
    def of(source: Ragged, target: Ragged, special: SpecialTokens) -> "Batch":
        return Batch(
            source.wrapped(special.before_source, special.after_source),
            target.wrapped(before=special.decoder_prefix),
            target.wrapped(before=[NO_LABEL] * (len(special.decoder_prefix) - 1), after=[EOS]),
            target_tokens=target.lengths + 1,
            weights=np.ones(len(source)),
            groups=np.zeros(len(source), np.int64),
        )

    @staticmethod
    def for_encoder(text: Ragged, labels: Ragged) -> "Batch":
        """The decoder's side is a stub."""
        batch = Batch.of(text, Ragged.empty(len(text)), ENCODER_TOKENS)
        no_labels = Ragged.empty(len(text)).wrapped(after=[NO_LABEL])
        return replace(batch, labels=no_labels, masked_labels=labels.wrapped([NO_LABEL], [NO_LABEL]))

    def standing_for(self, clean_lengths: np.ndarray) -> "Batch":
        """Each example weighs as much as its clean text, however few tokens it predicts."""
        predicted = self.labels.count(self.labels.tokens != NO_LABEL)
        if self.masked_labels:
            predicted += self.masked_labels.count(self.masked_labels.tokens != NO_LABEL)
        return replace(self, target_tokens=clean_lengths + 1, weights=(clean_lengths + 1) / predicted)

    def prompted(self) -> "Batch":
        """For a model without an encoder: each source opens its decoder input, and is not scored."""
        no_labels = self.source.with_tokens(np.full(len(self.source.tokens), NO_LABEL))
        return replace(
            self,
            source=Ragged.empty(len(self)),
            decoder_input=self.source.followed_by(self.decoder_input),
            labels=no_labels.followed_by(self.labels),
            masked_labels=None,
        )

    def in_group(self, group: int) -> "Batch":
        return self.in_groups(np.full(len(self), group))

    def in_groups(self, groups: np.ndarray) -> "Batch":
        return replace(self, groups=groups)

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        batches = batches or [NOTHING_TO_LEARN.take(np.arange(0))]
        joined: dict[str, Any] = {}
        for name in vars(batches[0]):
            parts = [getattr(batch, name) for batch in batches]
            if all(part is None for part in parts):
                continue
            if any(isinstance(part, np.ndarray) for part in parts):
                pairs = zip(parts, batches, strict=True)
                joined[name] = np.concatenate([np.full(len(b), None) if part is None else part for part, b in pairs])
            else:
                filled = [part or Ragged.empty(len(batch)) for part, batch in zip(parts, batches, strict=True)]
                joined[name] = Ragged.concatenate(filled)
        return Batch(**joined)

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, rows: np.ndarray) -> "Batch":
        """The examples that `rows` picks, by index."""
        return Batch(**{name: field.take(rows) for name, field in vars(self).items() if field is not None})

    def sizes(self) -> np.ndarray:
        return np.maximum(self.source.lengths, self.decoder_input.lengths)


# Stands in where a rank has no example, because every rank must take part in every backward pass.
NOTHING_TO_LEARN = Batch.for_encoder(Ragged.empty(1), Ragged.empty(1))


@dataclass(frozen=True)
class Step:
    """One rank's part of an optimizer step."""

    micro_batches: list[Batch]
    group_tokens: np.ndarray  # [groups], the target tokens of the whole step

    @property
    def tokens(self) -> int:
        return int(self.group_tokens.sum())


@dataclass(frozen=True)
class Steps:
    """One rank's part of many steps, in a few large arrays, which travel far faster than many small ones."""

    examples: Batch
    counts: list[list[int]]  # for each step, each micro-batch's examples
    group_tokens: np.ndarray  # [steps, groups]

    def after(self, skipped: int) -> Iterator[Step]:
        start = sum(map(sum, self.counts[:skipped]))
        for counts, tokens in zip(self.counts[skipped:], self.group_tokens[skipped:], strict=True):
            bounds = pairwise(accumulate(counts, initial=start))
            yield Step([self.examples.take(np.arange(a, b)) if a < b else NOTHING_TO_LEARN for a, b in bounds], tokens)
            start += sum(counts)


def cut_evenly(rows: np.ndarray, weights: np.ndarray, parts: int) -> list[np.ndarray]:
    """Consecutive runs of `rows` of about equal weight."""
    middles = np.cumsum(weights) - weights / 2
    bounds = np.searchsorted(middles, np.arange(parts + 1) * (weights.sum() / parts))
    return [rows[start:stop] for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class BatchPartitioner:
    """How steps are divided. It changes neither a step's examples nor its gradient."""

    ranks: int = 1
    micro_batch_tokens: int = 4096
    min_micro_batches: int = 1

    def _by_rank(self, rows: np.ndarray, sizes: np.ndarray) -> list[list[np.ndarray]]:
        """A step's rows. Every rank gets the same number of micro-batches, each sorted by length."""
        by_size = rows[np.argsort(sizes[rows], kind="stable")]
        loads = np.bincount(np.arange(len(rows)) % self.ranks, sizes[by_size], minlength=1)
        count = max(self.min_micro_batches, -(-int(loads.max()) // self.micro_batch_tokens))
        shares = [by_size[rank :: self.ranks] for rank in range(self.ranks)]
        return [cut_evenly(rank_rows, sizes[rank_rows], count) if count > 1 else [rank_rows] for rank_rows in shares]

    def steps(self, batch: Batch, rows_by_step: Sequence[np.ndarray], groups: int) -> list[Steps]:
        """For each rank."""
        sizes = batch.sizes()
        tokens = np.array(
            [np.bincount(batch.groups[r], batch.target_tokens[r], groups) for r in rows_by_step], np.int64
        )
        return [
            Steps(batch.take(np.concatenate(list(chain(*of_rank)))), [list(map(len, step)) for step in of_rank], tokens)
            for of_rank in zip(*(self._by_rank(rows, sizes) for rows in rows_by_step), strict=True)
        ]

    def step(self, batch: Batch, rank: int, groups: int) -> Step:
        of_rank = self._by_rank(np.arange(len(batch)), batch.sizes())[rank]
        tokens = np.bincount(batch.groups, batch.target_tokens, groups).astype(np.int64)
        return Step([batch.take(rows) if len(rows) else NOTHING_TO_LEARN for rows in of_rank], tokens)
