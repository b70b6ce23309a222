"""Everything that fixes a model's parameters and what it computes with them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from polymt.core.config.languages import modality_of
from polymt.core.config.model import ModelSpec
from polymt.core.errors import PolymtError
from polymt.data.objectives.tasks import task_named

Activation = Literal["gelu", "gelu_new", "relu", "swish"]
# A norm follows only the first. The others are GPT-2's, M2M100's, Marian's and T5's.
PositionType = Literal["learned", "learned_without_norm", "sinusoidal", "sinusoidal_from_0", "relative"]


@dataclass(frozen=True)
class ModelConfig:
    """`model.json` stores these names, so changing one needs a migration."""

    vocab_size: int
    encoder_layers: int
    decoder_layers: int
    width: int
    feed_forward: int
    heads: int
    norm: Literal["pre", "post"]  # as in transformers' MBart, or its Bart
    max_length: int
    architecture: str = "transformer"
    norm_type: str = "layernorm"  # one of `NORMS`
    attention: Literal["luong", "bahdanau", "none"] = "luong"  # an LSTM's
    kernel_width: int = 5  # of a convolution
    window: int | None = None  # of a Transformer's self-attention
    task_heads: tuple[str, ...] = ()  # sorted. The stage's tasks decide them
    modalities: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # each one's encoder's settings

    # Only imported models differ in the rest.
    family: str = ""  # transformers' name for the kind that it was imported from
    activation: Activation = "gelu"
    gated: bool = False  # the feed-forward's activation multiplies a second projection
    bias: bool = True  # in a block's linear layers
    norm_epsilon: float = 1e-5
    attention_width: int = 0  # of all heads together, where that is not `width`
    positions: PositionType = "learned"
    distance_buckets: int = 0  # of the relative position bias
    farthest_distance: int = 0  # beyond it, all distances share a bucket
    scale_embedding: bool = True
    tied: bool = True  # whether the embedding also scores the vocabulary
    scale_output: bool = False  # by 1 / sqrt(width), before it is scored
    output_bias: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, vocab_size: int) -> Self:
        one_head: dict[str, Any] = {} if spec.architecture == "transformer" else {"heads": 1}
        return cls(vocab_size=vocab_size, **spec.traits, **spec.sizes | one_head)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), task_heads=tuple(saved["task_heads"]))

    @property
    def head_width(self) -> int:
        return (self.attention_width or self.width) // self.heads

    @property
    def has_position_bias(self) -> bool:
        return self.positions == "relative"

    @property
    def overflows_fp16(self) -> bool:
        """T5 was trained in bf16, and its activations need that range."""
        return self.has_position_bias

    @property
    def suits_compiling(self) -> bool:
        """Whether its work has fixed shapes, with nothing that is planned on the host."""
        return self.architecture == "transformer" and not (self.has_position_bias or self.window or self.modalities)

    @property
    def is_joinable(self) -> bool:
        """Whether its incremental decoder is a `JoinableDecoder`."""
        return self.architecture == "transformer"

    @property
    def is_baseline(self) -> bool:
        """It has tables in place of layers, and `architecture` is its method."""
        return not (self.encoder_layers or self.decoder_layers)

    @property
    def translates(self) -> bool:
        return self.architecture != "ngram" if self.is_baseline else bool(self.encoder_layers and self.decoder_layers)

    @property
    def kind(self) -> str:
        if self.is_baseline:
            return f"a baseline ({self.architecture})"
        return "encoder-decoder" if self.translates else "encoder-only" if self.encoder_layers else "decoder-only"

    def for_tasks(self, tasks: Iterable[str], spec: ModelSpec) -> Self:
        """With the heads that the tasks need. A starting model that lacks a stack may gain it."""
        needed_by = {part: task for task in tasks for part in task_named(task).needs}
        changes: dict[str, Any] = {"task_heads": tuple(sorted(needed_by.keys() - {"encoder", "decoder"}))}
        for stack in ("encoder", "decoder"):
            key = f"{stack}_layers"
            if not getattr(self, key):
                changes[key] = spec.sizes.get(
                    key, self.encoder_layers + self.decoder_layers if stack in needed_by else 0
                )
                if stack in needed_by and not changes[key]:
                    raise PolymtError(f"the task '{needed_by[stack]}' needs the {stack}, and model.{key} is 0")
        grown = replace(self, **changes)
        if grown.kind != self.kind:  # it has left its family, and exports as MBart or Bart, whose epsilon is fixed
            return replace(grown, family="", norm_epsilon=ModelConfig.norm_epsilon)
        return grown

    def reads(self, source: str) -> bool:
        """Whether it has an encoder for that source's modality, or needs none."""
        return modality_of(source) in (None, *self.modalities)
