"""What a stepper needs if it keeps a state of a fixed size for each row, as an LSTM and a convolution do."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polymt.devices import upload
from polymt.model.seams import Room
from polymt.ragged import Ragged, starts_of

if TYPE_CHECKING:
    from polymt.model.network import Model


class Memory(NamedTuple):
    """The encoder's states, padded to the longest source."""

    states: Tensor  # [sentences, longest, width]
    is_padding: Tensor  # [sentences, longest]

    @staticmethod
    def of(rows: Tensor, lengths: np.ndarray, order: np.ndarray) -> "Memory":
        """From packed rows, with the sentences in that order."""
        places = np.arange(lengths.max())
        is_padding = places >= lengths[order, None]
        index = starts_of(lengths)[order, None] + places * ~is_padding
        states = rows.index_select(0, upload(index.ravel(), rows.device)).view(*index.shape, -1)
        return Memory(states.float(), upload(is_padding, rows.device))

    def take(self, sentences: Tensor | slice) -> "Memory":
        return Memory(self.states[sentences], self.is_padding[sentences])

    def dot_products(self, queries: Tensor) -> Tensor:
        return torch.bmm(queries[:, None], self.states.mT)[:, 0]

    def attend(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """For scores of [sentences, longest]: the weighted mean of the states, and the weights."""
        weights = scores.masked_fill(self.is_padding, -torch.inf).softmax(1)
        return torch.bmm(weights[:, None], self.states)[:, 0], weights


class StatefulStepper:
    """A subclass adds `step`."""

    is_normalised = False

    def __init__(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor], size: tuple[int, ...]) -> None:
        """`size` is that of a row's state, which starts as zeros."""
        self.model, self._predict, self._opening = model, predict, room.opening
        self.states = torch.zeros(room.rows, *size, device=model.device)
        self.memory: Memory | None = None
        self.watcher: list[Tensor] | None = None

    def read(self, sources: Ragged, openings: Ragged) -> None:
        self._openings = upload(openings.tokens.reshape(len(sources), -1), self.model.device).long()
        self.states.zero_()
        if self.model.shape.encoder_layers:
            self.memory = Memory.of(self.model.encode(sources), sources.lengths, np.arange(len(sources)))

    def watch_attention(self) -> list[Tensor]:
        self.watcher = []
        return self.watcher

    def embedded(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        forced = self._openings[sentences, positions.clamp(max=self._opening - 1)]
        return self.model.embedding(torch.where(positions < self._opening, forced, tokens))

    def logits(self, vectors: Tensor) -> Tensor:
        return self._predict(vectors)

    def keep(self, rows: Tensor) -> None:
        self.states[: len(rows)] = self.states[rows]
