"""Everything that fixes a model's parameters and what it computes with them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from polymt.config.schema import ModelSpec
from polymt.errors import PolymtError
from polymt.stream.tasks import task_named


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

    # The stage's tasks decide these.
    masked_head: bool = False
    span_head: bool = False

    architecture: str = "transformer"

    @property
    def translates(self) -> bool:
        return bool(self.encoder_layers and self.decoder_layers)

    @property
    def kind(self) -> str:
        return "encoder-decoder" if self.translates else "encoder-only" if self.encoder_layers else "decoder-only"

    def for_tasks(self, tasks: Iterable[str], spec: ModelSpec) -> Self:
        """With the heads that the tasks need. A starting model that lacks a stack may gain it."""
        needed_by = {part: task for task in tasks for part in task_named(task).needs}
        changes: dict[str, Any] = {head: head in needed_by for head in ("masked_head", "span_head")}
        for stack in ("encoder", "decoder"):
            key = f"{stack}_layers"
            if not getattr(self, key):
                changes[key] = spec.sizes.get(key, (self.encoder_layers + self.decoder_layers) * (stack in needed_by))
                if stack in needed_by and not changes[key]:
                    raise PolymtError(f"the task '{needed_by[stack]}' needs the {stack}, and model.{key} is 0")
        return replace(self, **changes)

    @classmethod
    def of(cls, spec: ModelSpec, vocab_size: int) -> Self:
        return cls(vocab_size=vocab_size, architecture=spec.architecture, **spec.sizes)
