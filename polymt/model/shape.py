"""Everything that fixes a model's parameters and what it computes with them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from polymt.config.languages import IMAGE, SPEECH, medium_of
from polymt.config.model import ModelSpec
from polymt.config.training import Lora
from polymt.errors import PolymtError
from polymt.stream.tasks import task_named

Activation = Literal["gelu", "gelu_new", "relu", "swish"]
# A norm follows only the first. The others are GPT-2's, M2M100's, Marian's and T5's.
Positions = Literal["learned", "learned_without_norm", "sinusoidal", "sinusoidal_from_0", "relative"]


@dataclass(frozen=True)
class SpeechShape:
    layers: int  # Conformer's
    # Of Whisper's encoder, where that takes the place of the ConvNet.
    whisper_layers: int = 0
    whisper_width: int = 0
    whisper_heads: int = 0


@dataclass(frozen=True)
class ImageShape:
    size: int
    stem_width: int
    depths: tuple[int, ...]  # each of the ResNet's stages
    widths: tuple[int, ...]
    has_bottlenecks: bool

    def __post_init__(self) -> None:
        for name in ("depths", "widths"):  # JSON has only lists
            object.__setattr__(self, name, tuple(getattr(self, name)))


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
    activation: Activation = "gelu"
    scale_embedding: bool = True
    positions: Positions = "learned"
    # The stage's tasks decide these.
    masked_head: bool = False
    span_head: bool = False
    w2v_head: bool = False
    ctc_head: bool = False
    # A model gains a front end when it first trains on that medium.
    speech: SpeechShape | None = None
    image: ImageShape | None = None

    architecture: str = "transformer"
    attention: Literal["luong", "bahdanau", "none"] = "luong"  # an LSTM's
    kernel_width: int = 5  # of a convolution
    window: int | None = None  # of a Transformer's self-attention
    # These too differ only in imported models.
    family: str = ""  # transformers' name for the kind that it was imported from
    norm_epsilon: float = 1e-5
    output_bias: bool = False
    tied: bool = True  # whether the embedding also scores the vocabulary
    scale_output: bool = False  # by 1 / sqrt(width), before it is scored
    gated: bool = False  # the feed-forward's activation multiplies a second projection
    attention_width: int = 0  # of all heads together, where that is not `width`
    distance_buckets: int = 0  # for relative positions, with the distance beyond which all are alike
    farthest_distance: int = 0
    # Only a model that is being trained has these.
    lora_rank: int = 0
    lora_scale: float = 0.0

    @property
    def head_width(self) -> int:
        return (self.attention_width or self.width) // self.heads

    @property
    def is_t5(self) -> bool:
        """Its positions are relative, it has no biases, and its norms only scale."""
        return self.positions == "relative"

    @property
    def suits_compiling(self) -> bool:
        """Whether its work has fixed shapes, with nothing that is planned on the host."""
        return self.architecture == "transformer" and not (self.is_t5 or self.window or self.speech or self.image)

    @property
    def is_joinable(self) -> bool:
        """Whether its stepper is a `JoinableStepper`."""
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
        changes: dict[str, Any] = {
            head: head in needed_by for head in ("masked_head", "span_head", "w2v_head", "ctc_head")
        }
        for stack in ("encoder", "decoder"):
            key = f"{stack}_layers"
            if not getattr(self, key):
                changes[key] = spec.sizes.get(key, (self.encoder_layers + self.decoder_layers) * (stack in needed_by))
                if stack in needed_by and not changes[key]:
                    raise PolymtError(f"the task '{needed_by[stack]}' needs the {stack}, and model.{key} is 0")
        grown = replace(self, **changes)
        if grown.kind != self.kind:  # it has left its family, and exports as MBart or Bart, whose epsilon is fixed
            return replace(grown, family="", norm_epsilon=Shape.norm_epsilon)
        return grown

    def reads(self, source: str) -> bool:
        """Whether it has a front end for that, or needs none."""
        medium = medium_of(source)
        return medium is None or getattr(self, medium) is not None

    @property
    def for_text(self) -> Self:
        return replace(self, speech=None, image=None, w2v_head=False, ctc_head=False)

    def with_lora(self, lora: Lora | None) -> Self:
        rank, scale = (lora.rank, lora.scale) if lora else (0, 0.0)
        return replace(self, lora_rank=rank, lora_scale=scale)

    @classmethod
    def of(cls, spec: ModelSpec, vocab_size: int) -> Self:
        one_head: dict[str, Any] = {} if spec.architecture == "transformer" else {"heads": 1}
        return cls(vocab_size=vocab_size, **spec.traits, **spec.sizes | one_head)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        kinds = {SPEECH: SpeechShape, IMAGE: ImageShape}
        return cls(**saved | {medium: kind(**saved[medium]) for medium, kind in kinds.items() if saved.get(medium)})
