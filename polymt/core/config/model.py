"""A config's `model`: the shape of a new one, or the one to start from."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from polymt.core.config.section import Count, OneOf, Section
from polymt.core.config.training import Fraction
from polymt.core.registry import ARCHITECTURES

SIZE_KEYS = ("encoder_layers", "decoder_layers", "width", "feed_forward", "heads")
_ARCHITECTURE_OF = {"attention": "lstm", "kernel_width": "conv", "window": "transformer"}
_ARCHITECTURE_OF |= {"family": "transformer", "kv_heads": "transformer"}
PRESETS = {
    "tiny": (4, 4, 128, 256, 4),
    "small": (3, 3, 256, 1024, 4),
    "base": (6, 6, 512, 2048, 8),
    "large": (12, 12, 1024, 4096, 16),
}


class SpeechSpec(Section, stored_as="SpeechSpec"):
    init: str | None = None
    """A Whisper, by its hub name or folder, whose encoder takes the place of the ConvNet."""
    layers: Annotated[int, Field(ge=0, le=64)] = 2
    """Conformer layers, as wide as the model."""


class ImageSpec(Section, stored_as="ImageSpec"):
    init: str = "microsoft/resnet-18"
    """A ResNet of transformers', by its hub name or folder."""
    size: Annotated[int, Field(ge=32, le=256, multiple_of=32)] = 224
    """Pictures are scaled to a square of so many pixels. The encoder gets a position for each 32 by 32."""


class ModelSpec(Section, stored_as="ModelSpec"):
    init: str | None = None
    """A model to start from: any MODEL, a transformers folder or a hub name. The sizes are then its own."""
    architecture: Annotated[str, OneOf(ARCHITECTURES)] = "transformer"
    """The kind of model: see [Classic systems](classic.md)."""
    attention: Literal["luong", "bahdanau", "none"] = "luong"
    """For `lstm`: how the decoder sees the source."""
    kernel_width: Annotated[int, Field(gt=0, le=63)] = 5
    """For `conv`: the tokens that a convolution covers. It must be odd."""
    window: Annotated[int, Field(gt=0, le=16384)] | None = None
    """For `transformer`: in self-attention, a token sees only those within so many places."""
    family: Literal["llama"] | None = None
    """Makes a [language model](language-models.md#from-scratch) of that shape, which has no encoder."""
    kv_heads: Count | None = None
    """For `family`: the heads of keys and values, in grouped-query attention. By default, `heads`."""
    preset: Literal["tiny", "small", "base", "large"] | None = "base"
    """The sizes: see [Training](training.md#the-model)."""
    encoder_layers: Annotated[int, Field(ge=0, le=256)] | None = None
    """In place of the preset's. 0 makes the model decoder-only."""
    decoder_layers: Annotated[int, Field(ge=0, le=256)] | None = None
    """In place of the preset's. 0 makes the model encoder-only. With `init`, a Transformer keeps its first so many."""
    width: Annotated[int, Field(gt=0, le=1 << 15)] | None = None
    """In place of the preset's."""
    feed_forward: Annotated[int, Field(gt=0, le=1 << 18)] | None = None
    """In place of the preset's."""
    heads: Count | None = None
    """In place of the preset's."""
    norm: Literal["pre", "post"] | None = "pre"
    """Whether a block normalises before each residual branch (pre-norm) or after it (post-norm)."""
    norm_type: str = "layernorm"
    """The kind of normalisation: `layernorm`, or `rmsnorm`, which cannot be exported."""
    source_gain: Annotated[float, Field(gt=0, le=100)] = 6.0
    """What a new encoder's input is scaled by at first. With 1, a small model can learn to ignore its source."""
    max_length: Annotated[int, Field(ge=8, le=16384)] | None = 256
    """Tokens. Longer pairs are skipped, and counted in a warning. With `init` it only bounds training."""
    dropout: Fraction = 0.1
    """Of the embeddings, and of each branch's result."""
    speech: SpeechSpec | None = None
    """The encoder that the model gains when it first trains on recordings. By default, `{}`."""
    image: ImageSpec | None = None
    """The same for pictures."""

    @property
    def sizes(self) -> dict[str, Any]:
        """With `init`, only those that were given."""
        sizes: dict[str, Any] = dict(zip(SIZE_KEYS, PRESETS[self.preset], strict=True)) if self.preset else {}
        sizes |= {"encoder_layers": 0} if self.family else {}
        return sizes | self.model_dump(include={*SIZE_KEYS, "norm", "max_length"}, exclude_none=True)

    @property
    def traits(self) -> dict[str, Any]:
        """The keys beside the sizes that shape the model, where they are not at their defaults."""
        return self.model_dump(include={"architecture", "norm_type", *_ARCHITECTURE_OF}, exclude_defaults=True)

    @model_validator(mode="before")
    @classmethod
    def _no_defaults_beside_init(cls, given: Any) -> Any:
        has_init = isinstance(given, dict) and given.get("init")
        return dict.fromkeys(["preset", "norm", "max_length"]) | given if has_init else given

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if not self.init and not (self.preset and self.norm and self.max_length):
            raise ValueError("preset, norm and max_length can be null only beside `init`")
        if self.encoder_layers == self.decoder_layers == 0:
            raise ValueError("encoder_layers and decoder_layers cannot both be 0")
        for key in _ARCHITECTURE_OF.keys() & self.traits.keys():
            if not self.init and _ARCHITECTURE_OF[key] != self.architecture:
                raise ValueError(f"`{key}` is for `architecture: {_ARCHITECTURE_OF[key]}`")
        if not self.init and self.architecture == "lstm" and self.sizes["width"] % 2:
            raise ValueError("an LSTM's width must be even, since each direction has half")
        if not self.init and self.architecture != "transformer" and self.norm == "post":
            raise ValueError("`norm: post` is for `architecture: transformer`")
        if self.kernel_width % 2 == 0:
            raise ValueError("kernel_width must be odd, so that a token is in its middle")
        if not self.init and self.architecture == "transformer" and self.sizes["width"] % self.sizes["heads"]:
            raise ValueError(f"{self.sizes['heads']} heads do not divide the width of {self.sizes['width']}")
        return self

    @model_validator(mode="after")
    def _suits_its_family(self) -> Self:
        if self.init or not (self.family or self.kv_heads):
            return self
        sizes = self.sizes
        if not self.family:
            raise ValueError("`kv_heads` is for `family: llama`")
        if sizes["encoder_layers"] or not sizes["decoder_layers"] or self.norm == "post" or self.window:
            raise ValueError("`family: llama` has a decoder, and no encoder, `window` or `norm: post`")
        if sizes["heads"] % (self.kv_heads or 1) or sizes["width"] // sizes["heads"] % 2:
            raise ValueError("`kv_heads` must divide `heads`, and each head's width must be even")
        return self
