"""What an architecture gives to the rest of polymt: layers to train, and a stepper to search with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from polymt.model.dropout import Dropout
from polymt.model.inputs import Inputs
from polymt.model.shape import Shape
from polymt.ragged import Ragged

if TYPE_CHECKING:
    from polymt.model.network import Model

Stack = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Flow:
    """What passes from layer to layer."""

    hidden: Tensor  # [rows, width]
    memory: Tensor | None = None  # the encoder's result, while the decoder runs
    carried: Tensor | None = None  # [hidden rows of speech, width], for the loss. `Model` takes it past other layers

    def to(self, dtype: torch.dtype) -> "Flow":
        return Flow(self.hidden.to(dtype), None if self.memory is None else self.memory.to(dtype), self.carried)


@dataclass(frozen=True)
class Pass:
    """One micro-batch's way through the layers."""

    inputs: Inputs
    dropout: Mapping[str, Dropout] = field(default_factory=dict)  # by layer
    label_smoothing: float = 0.0
    consistency: float = 0.0


@dataclass(frozen=True)
class Layer:
    """A named module, and how it is called. A pipeline may be cut before any layer that has a `cost`."""

    name: str  # it opens its weights' names. Layers of one name share their module
    build: Callable[[], nn.Module]
    run: Callable[[Any, Flow, Pass, Dropout | None], Flow]  # it takes the module first
    stack: Stack | None = None
    cost: int = 0  # multiply-adds for each token
    drops_out: bool = False
    is_output: bool = False  # it stands for scoring the vocabulary
    is_block: bool = False  # its submodules are compiled, and it is recomputed under activation checkpointing
    # What it keeps of each token for the backward pass: numbers in float32, and in the precision of the products.
    kept_floats: int = 0
    kept_numbers: int = 0
    stored_names: Mapping[str, str] = field(default_factory=dict)  # of submodules that files call otherwise


@dataclass(frozen=True)
class Room:
    """The most that a stepper must hold. It allocates no cache afterwards."""

    rows: int  # hypotheses at a time
    positions: int  # of each, with its opening
    sentences: int
    source_tokens: int
    opening: int  # the ids that open each sentence


class Places(NamedTuple):
    """Where in its room a stepper is to keep some sentences."""

    sentences: np.ndarray
    first_slots: np.ndarray  # of each one's source


class Stepper(Protocol):
    """A decoder that goes one token at a time. Each row is a hypothesis, and its past lives here.

    Tokens, positions and sentences are int64 [rows]. If the shape `suits_compiling`, no method may read a tensor's
    value on the host, or replace a tensor that it keeps, so that a step can be replayed as a CUDA graph.
    """

    is_normalised: bool  # whether `logits` gives final scores

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        """Add a token to each row; within the opening, that replaces it. Returns a vector for each row."""

    def logits(self, vectors: Tensor) -> Tensor:
        """For any of those vectors, the next token's: [rows, vocabulary]."""

    def keep(self, rows: Tensor) -> None:
        """Continue with the pasts of these rows, which may repeat."""


class ModelStepper(Stepper, Protocol):
    """One model's own."""

    def read(self, sources: Ragged, openings: Ragged) -> None:
        """Take the sentences, framed, in place of any before them."""

    def watch_attention(self) -> Sequence[Tensor]:
        """A list to which each step adds its weights on the sources' tokens: [rows, the longest source]."""


class JoinableStepper(ModelStepper, Protocol):
    """Sentences can join it while others are being searched. A Transformer's is one."""

    before_blocks: Callable[[], None]  # each step calls it just before its long arithmetic

    def read_into(self, sources: Ragged, openings: Ragged, places: Places) -> None:
        """Take the sentences, beside those that it has."""

    def use_rows(self, rows: Tensor) -> None:
        """Later steps are for these rows, and `keep` gives them their pasts. At first they are 0, 1, 2...

        A step may name a row several times, with rising positions. So it takes a whole prefix in one pass.
        """


class Architecture(Protocol):
    def layers(self, shape: Shape) -> list[Layer]:
        """From the tokens to each stack's last vectors. `Model` adds the heads and the loss."""

    def start(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> ModelStepper:
        """`predict` turns the decoder's last vectors into logits."""

    def cache_numbers(self, shape: Shape) -> int:
        """What a stepper keeps for each position of a hypothesis, or of a source."""
