"""Everything that fixes a model's parameters and what it computes with them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from polymt.core.config.languages import modality_of
from polymt.core.config.model import ModelSpec
from polymt.core.errors import PolymtError
from polymt.data.objectives.tasks import task_named

Activation = Literal["gelu", "gelu_new", "relu", "swish"]
# A norm follows only the first. The others are GPT-2's, M2M100's, Marian's, T5's and Llama's.
PositionType = Literal["learned", "learned_without_norm", "sinusoidal", "sinusoidal_from_0", "relative", "rotary"]

FULL, SLIDING, UNROTATED = "full_attention", "sliding_attention", "unrotated"  # the types of layer
ROTARY_BASE = 10_000.0
# Models that another program runs. As a baseline's method does, each stands in place of an architecture.
SERVER, CTRANSLATE2, SENTENCE_ENCODER = "server", "ctranslate2", "sentence encoder"
_RUN_ELSEWHERE = {SERVER: "a server", CTRANSLATE2: "an export to CTranslate2", SENTENCE_ENCODER: "a sentence encoder"}
_TASKS_WITHOUT_ENCODER = ("translate", "lm", "prefix_lm")


def rotation(head_width: int, base: float = ROTARY_BASE) -> dict[str, Any]:
    """An entry of `ModelConfig.rotary`. Queries and keys are also multiplied by its gain."""
    return {"frequencies": [base ** (-at / head_width) for at in range(0, head_width, 2)], "gain": 1.0}


@dataclass(frozen=True)
class ModelConfig:
    """`model.json` stores these names, so changing one needs a migration."""

    vocab_size: int
    encoder_layers: int
    decoder_layers: int
    width: int
    feed_forward: int
    heads: int
    norm: Literal["pre", "post", "sandwich"]  # as in MBart, Bart, or Gemma, which also norms each branch's result
    max_length: int
    architecture: str = "transformer"
    norm_type: str = "layernorm"  # one of `NORMS`
    attention: Literal["luong", "bahdanau", "none"] = "luong"  # an LSTM's
    kernel_width: int = 5  # of a convolution
    window: int | None = None  # of a Transformer's self-attention
    task_heads: tuple[str, ...] = ()  # sorted. The stage's tasks decide them
    modalities: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # each one's encoder's settings
    kv_heads: int = 0  # under grouped-query attention

    # Only imported models, and those of a `family`, differ in the rest.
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
    qkv_bias: bool = False  # even without `bias`
    qk_norm: bool = False  # of each head's query and key
    attention_cap: float = 0.0  # a score becomes cap * tanh(score / cap)
    logit_cap: float = 0.0  # the same for the logits
    layer_types: tuple[str, ...] = ()  # of each block, if they differ. Then only the SLIDING have the `window`
    rotary: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # a `rotation` for each type of layer
    original: dict[str, Any] = field(default_factory=dict, hash=False)  # a language model's config.json, for export

    @classmethod
    def of(cls, spec: ModelSpec, vocab_size: int) -> Self:
        one_head: dict[str, Any] = {} if spec.architecture == "transformer" else {"heads": 1}
        config = cls(vocab_size=vocab_size, **spec.traits, **spec.sizes | one_head)
        if not spec.family:
            return config
        return replace(
            config,
            norm_type="rmsnorm",
            activation="swish",
            gated=True,
            bias=False,
            positions="rotary",
            rotary={FULL: rotation(config.head_width)},
            scale_embedding=False,
        )

    @classmethod
    def without_layers(cls, architecture: str, vocab_size: int, max_length: int = 1 << 14) -> Self:
        return cls(vocab_size, 0, 0, 0, 0, 0, "pre", max_length, architecture)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return replace(
            cls(**saved), task_heads=tuple(saved["task_heads"]), layer_types=tuple(saved.get("layer_types", ()))
        )

    @property
    def head_width(self) -> int:
        return (self.attention_width or self.width) // self.heads

    def layer_type(self, number: int) -> str:
        return self.layer_types[number] if self.layer_types else FULL

    @property
    def is_prompted(self) -> bool:
        """Whether it is decoder-only, and reads a source as the prompt that comes before its output."""
        return self.positions == "rotary"

    @property
    def has_position_bias(self) -> bool:
        return self.positions == "relative"

    @property
    def overflows_fp16(self) -> bool:
        """T5 and Gemma were trained in bf16, and their activations need that range."""
        return self.has_position_bias or self.norm == "sandwich"

    @property
    def suits_compiling(self) -> bool:
        """Whether its work has fixed shapes, with nothing that is planned on the host."""
        is_planned_on_host = self.has_position_bias or self.window or self.attention_cap or self.modalities
        return self.architecture == "transformer" and not is_planned_on_host

    @property
    def is_joinable(self) -> bool:
        """Whether its incremental decoder is a `JoinableDecoder`."""
        return self.architecture == "transformer" and not self.is_prompted

    @property
    def has_weights(self) -> bool:
        return bool(self.encoder_layers or self.decoder_layers)

    @property
    def is_baseline(self) -> bool:
        """It has tables in place of layers, and `architecture` is its method."""
        return not self.has_weights and self.architecture not in _RUN_ELSEWHERE

    @property
    def is_sentence_encoder(self) -> bool:
        return self.architecture == SENTENCE_ENCODER

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.encoder_layers and self.decoder_layers)

    @property
    def translates(self) -> bool:
        return (
            self.is_encoder_decoder or self.is_prompted
            if self.has_weights
            else self.architecture not in ("ngram", SENTENCE_ENCODER)
        )

    @property
    def rates_pairs(self) -> bool:
        return self.is_sentence_encoder or self.architecture == CTRANSLATE2 or (self.has_weights and self.translates)

    @property
    def embeds(self) -> bool:
        return self.is_sentence_encoder or self.encoder_layers > 0

    @property
    def kind(self) -> str:
        if not self.has_weights:
            return _RUN_ELSEWHERE.get(self.architecture, f"a baseline ({self.architecture})")
        if self.is_encoder_decoder:
            return "encoder-decoder"
        return "encoder-only" if self.encoder_layers else "decoder-only"

    def for_tasks(self, tasks: Iterable[str], spec: ModelSpec) -> Self:
        """With the heads that the tasks need. A starting model that lacks a stack may gain it."""
        if self.is_prompted:
            for task in sorted({*tasks} - {*_TASKS_WITHOUT_ENCODER}):
                raise PolymtError(
                    f"a language model trains on {', '.join(_TASKS_WITHOUT_ENCODER)}, and not on '{task}'"
                )
            return self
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
