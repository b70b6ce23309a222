"""Everything that fixes a model's parameters and what it computes with them."""

from dataclasses import dataclass
from typing import Literal, Self

from polymt.config.schema import ModelSpec


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    encoder_layers: int
    decoder_layers: int
    width: int
    feed_forward: int
    heads: int
    norm: Literal["pre", "post"]  # transformers' MBart, or its Bart
    max_length: int
    # Only imported models differ in these.
    activation: Literal["gelu", "relu"] = "gelu"
    scale_embedding: bool = True
    positions: Literal["learned", "sinusoidal"] = "learned"  # M2M100's are fixed, and no norm follows them

    @classmethod
    def of(cls, spec: ModelSpec, vocab_size: int) -> Self:
        return cls(vocab_size=vocab_size, **spec.sizes)
