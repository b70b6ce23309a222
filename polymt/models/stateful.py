"""Incremental decoding with a state of a fixed size for each hypothesis, as an LSTM and a convolution have."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymt.core.devices import upload
from polymt.core.ragged import Ragged, starts_of
from polymt.models.base import CacheCapacity
from polymt.models.model import Model


class PaddedMemory(NamedTuple):
    """The encoder's states, padded to the longest source."""

    states: Tensor  # [sentences, longest, width]
    is_padding: Tensor  # [sentences, longest]

    @staticmethod
    def of(rows: Tensor, lengths: np.ndarray, order: np.ndarray) -> "PaddedMemory":
        """From packed rows, with the sentences in that order."""
        places = np.arange(lengths.max())
        is_padding = places >= lengths[order, None]
        index = starts_of(lengths)[order, None] + places * ~is_padding
        states = rows.index_select(0, upload(index.ravel(), rows.device)).view(*index.shape, -1)
        return PaddedMemory(states.float(), upload(is_padding, rows.device))

    def take(self, sentences: Tensor | slice) -> "PaddedMemory":
        return PaddedMemory(self.states[sentences], self.is_padding[sentences])

    def dot_products(self, queries: Tensor) -> Tensor:
        return torch.bmm(queries[:, None], self.states.mT)[:, 0]

    def attend(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """For scores of [sentences, longest]: the weighted mean of the states, and the weights."""
        weights = scores.masked_fill(self.is_padding, -torch.inf).softmax(1)
        return torch.bmm(weights[:, None], self.states)[:, 0], weights


class StatefulDecoder:
    """A subclass adds `step`."""

    is_normalised = False

    def __init__(
        self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor], size: tuple[int, ...]
    ) -> None:
        """`size` is that of a row's state, which starts as zeros."""
        self.model, self._predict, self._prefix_length = model, predict, capacity.prefix_length
        self.states = torch.zeros(capacity.rows, *size, device=model.device)
        self.memory: PaddedMemory | None = None
        self.watcher: list[Tensor] | None = None

    def read(self, sources: Ragged, prefixes: Ragged) -> None:
        self._prefixes = upload(prefixes.tokens.reshape(len(sources), -1), self.model.device).long()
        self.states.zero_()
        if self.model.config.encoder_layers:
            self.memory = PaddedMemory.of(self.model.encode(sources), sources.lengths, np.arange(len(sources)))

    def watch_attention(self) -> list[Tensor]:
        self.watcher = []
        return self.watcher

    def embedded(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        forced = self._prefixes[sentences, positions.clamp(max=self._prefix_length - 1)]
        return self.model.embedding(torch.where(positions < self._prefix_length, forced, tokens))

    def logits(self, vectors: Tensor) -> Tensor:
        return self._predict(vectors)

    def reorder_cache(self, rows: Tensor) -> None:
        self.states[: len(rows)] = self.states[rows]
