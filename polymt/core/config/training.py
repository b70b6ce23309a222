"""The settings of every train stage. The objectives' defaults are their papers'."""

from typing import Annotated, Any, Literal

import regex
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from polymt.core.config.section import Count, OneOf, Section
from polymt.core.registry import OPTIMIZERS

Fraction = Annotated[float, Field(ge=0, lt=1)]

BUDGETS = ("tokens", "steps", "epochs")
MOST_CONTEXT = 3  # the pairs before it that a shard keeps with each


def is_users_task(name: str) -> bool:
    """A user's own objective is named as MODULE:FUNCTION."""
    return regex.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


class Noise(Section, stored_as="Noise"):
    """For `denoise`."""

    mask: Fraction = 0.35
    """The share of words that infilling removes."""
    span_length: Annotated[float, Field(ge=1)] = 3.5
    """The mean words of a span, which becomes one mask."""
    permute_sentences: bool = True
    """Shuffles a text's sentences."""
    mask_tokens: Fraction = 0.0
    """The share of single tokens that are masked."""
    delete_tokens: Fraction = 0.0
    """The share of single tokens that are deleted."""
    rotate: bool = False
    """Begins the text at a random token."""


class Corruption(Section, stored_as="Corruption"):
    """For `span_corruption`."""

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.15
    """Of the tokens that are hidden."""
    span_length: Annotated[float, Field(ge=1)] = 3.0
    """Their spans' mean length."""


class Masking(Section, stored_as="Masking"):
    """For the encoder's tasks."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Of the tokens that are predicted."""
    whole_words: bool = False
    """Chooses words, and not tokens."""


Rate = Annotated[float, Field(ge=0, le=1)]


class Augment(Section, stored_as="Augment"):
    """For `translate`. Each is the share of pairs that are changed."""

    upper_case: Rate = 0.02
    """Both sides are in capitals."""
    title_case: Rate = 0.01
    """Each word of the source begins with a capital."""
    typos: Rate = 0.1
    """About every seventh word of the source gets a letter dropped, added, swapped or replaced."""
    no_final_punctuation: Rate = 0.03
    """Both sides lose it."""
    copied_tokens: Rate = 0.02
    """Both sides get the same placeholder or number, at about the same place."""


class MinimumRisk(Section, stored_as="MinimumRisk"):
    metric: Literal["chrf", "bleu", "simile"] = "chrf"
    """The reward, for each sentence. `simile` is the similarity of mean embeddings, times a penalty for length."""
    samples: Annotated[int, Field(ge=2, le=256)] = 8
    """For each sentence."""
    cross_entropy: NonNegativeFloat = 0.1
    """The weight of the usual loss beside it."""


def _or_auto(given: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """One message for both members of the union."""
    try:
        return check(given)
    except ValidationError as failure:
        raise ValueError(f"{failure.errors()[0]['msg']}, or `auto`") from None


_OR_AUTO = WrapValidator(_or_auto)


class Lora(Section, stored_as="Lora"):
    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    """Of the two small matrices that are trained beside each of a block's."""
    alpha: PositiveFloat | None = None
    """Their product is scaled by alpha / rank. By default it is twice the rank."""
    embeddings: Annotated[bool | Literal["auto"], _OR_AUTO] = "auto"
    """Trains the embeddings too. `auto` does if a language is new, since its tag must be learnt."""

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank


class TrainSettings(Section, stored_as="TrainSettings"):
    batch_tokens: Annotated[int, Field(gt=0, le=1 << 26)] = 8192
    """One step's target tokens, over all workers."""
    micro_batch_tokens: Annotated[Count | Literal["auto"], _OR_AUTO] = "auto"
    """Bounds memory, and changes only random draws. `auto` is 4,096 on CPUs, and on a GPU the most that fits."""
    optimizer: Annotated[str, OneOf(OPTIMIZERS)] = "adamw"
    """What updates the weights: see [Training](training.md#muon)."""
    lr: Annotated[float, Field(gt=0, le=1e30)] = 0.0005
    """The peak learning rate."""
    muon_scale: Annotated[float, Field(gt=0, le=100)] = 1.0
    """Under Muon, the blocks' matrices get this times `lr`."""
    warmup: NonNegativeFloat = 0.1
    """A share of the stage if below 1, and otherwise steps."""
    decay: Literal["linear", "cosine", "inverse_sqrt", "none"] = "linear"
    """How the rate falls after the warm-up."""
    beta1: Fraction = 0.9
    """The decay rate of AdamW's running mean of gradients."""
    beta2: Fraction = 0.98
    """The decay rate of AdamW's running mean of squared gradients."""
    epsilon: PositiveFloat = 1e-8
    """Added to the denominator of AdamW's update."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay, as in AdamW."""
    clip_norm: NonNegativeFloat = 1.0
    """The gradient's largest norm. 0 turns clipping off."""
    label_smoothing: Fraction = 0.1
    """The share of each label that is spread over the vocabulary."""
    dropout: Fraction | None = None
    """In place of the model's."""
    temperature: PositiveFloat = 2.0
    """Languages and directions are sampled by size ^ (1 / temperature), so higher evens them out."""
    unimax: PositiveFloat | None = None
    """In place of `temperature`: equal shares, but at most this many epochs of any language or direction."""
    weights: dict[str, NonNegativeFloat] = {}
    """Multiplies a corpus's share, by name or pattern: `{"crawl*": 0.5}`."""
    synthetic_share: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = "auto"
    """Of translation's tokens: see [Zero-shot](zero-shot.md#in-a-train-stage). With `null`, `temperature` decides."""
    noise: Noise = Field(default={}, validate_default=True)
    """For the task `denoise`."""
    corruption: Corruption = Field(default={}, validate_default=True)
    """For the task `span_corruption`."""
    masking: Masking = Field(default={}, validate_default=True)
    """For the encoder's tasks."""
    augment: Augment | None = None
    """`{}` roughens some pairs, so that the model copes with real text: see [Training](training.md#rough-text)."""
    context: Annotated[int, Field(ge=0, le=MOST_CONTEXT)] = 0
    """For `translate`: a pair comes with up to so many [before it](context.md), where its corpus has `documents`."""
    spec_augment: bool = True
    """For `translate` and `ctc` from speech: blanks some bands and moments of each recording."""
    consistency: NonNegativeFloat = 0.0
    """The weight of a loss that makes translating into a sentence agree with copying it. It doubles the cost."""
    freeze: list[str] = []
    """What is not trained: `embeddings`, `encoder`, `decoder`, `pretrained`, or layers such as `encoder_[0-5]`."""
    lora: Lora | None = None
    """Trains only small adapters: see [Fine-tuning](fine-tuning.md#lora)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on CPUs, and on GPUs bf16, or fp16 without it. On CPUs, bf16 is fast only with `avx512_bf16`."""
    activation_checkpointing: bool = False
    """Less memory, for a second forward pass."""
    compile: Annotated[bool | Literal["auto"], _OR_AUTO] = "auto"
    """`auto` compiles on GPUs: see [Speed](speed.md)."""
    log_every: Count = 10
    """Steps."""
    checkpoint_every: Count = 1000
    """Steps. Validation runs at each checkpoint."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    """The latest so many. The best by validation is kept as well."""
    valid_metric: Literal["loss", "bleu", "chrf"] = "loss"
    """What decides the best checkpoint. For `bleu` or `chrf`, each worker loads the whole model and translates."""
    patience: Count | None = None
    """Stops the stage after so many validations without a new best. Use it with `result: best`."""
    result: Literal["last", "best", "average"] = "last"
    """What later stages get. `average` is the mean of the checkpoints that are kept."""
