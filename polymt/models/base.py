"""What an architecture tells the rest of polymt: its layers' costs, and how it decodes one token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from polymt.core.ragged import Ragged

StackName = Literal["encoder", "decoder"]


class LayerCost(NamedTuple):
    """For each token."""

    multiply_adds: int = 0
    # What the layer keeps for the backward pass: numbers in float32, and in the precision of the matmuls.
    kept_floats: int = 0
    kept_numbers: int = 0


@dataclass(frozen=True)
class CacheCapacity:
    """The most that an incremental decoder must hold. It allocates no cache afterwards."""

    rows: int  # hypotheses at a time
    positions: int  # of each, with its decoder prefix
    sentences: int
    source_tokens: int
    prefix_length: int  # the forced ids that each output begins with


class CachePlaces(NamedTuple):
    """Where in its cache a decoder is to keep some sentences."""

    sentences: np.ndarray
    first_slots: np.ndarray  # of each one's source


class IncrementalDecoder(Protocol):
    """A decoder that goes one token at a time. Each row is a hypothesis, and its past lives here.

    Tokens, positions and sentences are int64 [rows]. If the config `suits_compiling`, no method may read a tensor's
    value on the host, or replace a tensor that it keeps, so that a step can be replayed as a CUDA graph.
    """

    is_normalised: bool  # whether `logits` gives final scores

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        """Add a token to each row; within the decoder prefix, that replaces it. Returns a vector for each row."""

    def logits(self, vectors: Tensor) -> Tensor:
        """For any of those vectors, the next token's: [rows, vocabulary]."""

    def reorder_cache(self, rows: Tensor) -> None:
        """Continue with the pasts of these rows, which may repeat."""


class ModelDecoder(IncrementalDecoder, Protocol):
    """One model's own."""

    def read(self, sources: Ragged, prefixes: Ragged) -> None:
        """Take the sentences, with their special tokens, in place of any before them."""

    def watch_attention(self) -> Sequence[Tensor]:
        """A list to which each step adds its weights on the sources' tokens: [rows, the longest source]."""


class JoinableDecoder(ModelDecoder, Protocol):
    """Sentences can join it while others are being searched. A Transformer's is one."""

    before_blocks: Callable[[], None]  # each step calls it just before its long arithmetic

    def read_into(self, sources: Ragged, prefixes: Ragged, places: CachePlaces) -> None:
        """Take the sentences, beside those that it has."""

    def use_rows(self, rows: Tensor) -> None:
        """Later steps are for these rows, and `reorder_cache` gives them their pasts. At first they are 0, 1, 2...

        A step may name a row several times, with rising positions. So it takes a whole prefix in one pass.
        """
