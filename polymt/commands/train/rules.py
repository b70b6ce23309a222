"""The settings that suit an amount of text and of time. Tokens are target tokens.

The rules for the two smallest models come from the runs in docs/results.md. Those for larger ones follow common
practice, and have not been tuned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymt.commands.train.survey import Survey
from polymt.model.shape import Shape


@dataclass(frozen=True)
class Size:
    layers: int  # in each stack
    width: int
    feed_forward: int
    heads: int
    lr: float
    most_pieces: int
    fewest_tokens_of_text: float
    fewest_operations: float  # that the machine can do in the time

    @property
    def spec(self) -> dict[str, int]:
        layers = {"encoder_layers": self.layers, "decoder_layers": self.layers}
        return layers | {"width": self.width, "feed_forward": self.feed_forward, "heads": self.heads}


SIZES = (
    Size(2, 128, 256, 4, 0.0045, 8000, 0, 0),
    Size(4, 128, 256, 4, 0.004, 10_000, 4e5, 2e14),
    Size(3, 256, 1024, 4, 0.002, 16_000, 2e6, 2e15),
    Size(6, 512, 2048, 8, 0.0007, 32_000, 1e7, 2e17),
    Size(6, 1024, 4096, 16, 0.0005, 64_000, 2e8, 1e19),
)
_BYTES_AND_TAGS = 500  # pieces that every vocabulary has
_MOST_PAIRS_FOR_PHRASES = 10_000
_LEAST_EPOCHS_TO_AUGMENT = 10  # with few, clean text loses by it
_LEAST_PAIRS_TO_BACK_TRANSLATE, _LEAST_EPOCHS_TO_BACK_TRANSLATE = 4000, 8


def _between(value: float, points: Sequence[tuple[float, float]]) -> float:
    """On the line through the points, with `value` on a logarithmic scale. Beyond them it is level."""
    return float(np.interp(np.log(value), np.log([x for x, _ in points]), [y for _, y in points]))


def model_size(text: Survey, operations: float) -> Size:
    fitting = (
        s for s in SIZES if text.distinct_tokens >= s.fewest_tokens_of_text and operations >= s.fewest_operations
    )
    return list(fitting)[-1]


def vocabulary_size(text: Survey, size: Size) -> int:
    """Each piece must be seen often enough to be learnt, and each letter needs one."""
    for_the_text = _between(text.distinct_tokens, [(1e4, 800), (7e4, 2400), (1e6, 7000), (1e7, 16_000), (1e9, 64_000)])
    return int(round(max(min(for_the_text, size.most_pieces), 1.5 * text.letters + _BYTES_AND_TAGS), -2))


def most_epochs(epoch_tokens: int, has_init: bool) -> float:
    """More would learn the text by heart."""
    if has_init:
        return _between(epoch_tokens, [(3e4, 10), (1e6, 4), (1e8, 1)])
    return _between(epoch_tokens, [(6e4, 100), (1e6, 60), (1e8, 15), (1e10, 2)])


def batch_tokens(tokens: float, gpus: int) -> int:
    """A short run needs many small steps."""
    exponent = _between(tokens, [(5e5, 9), (2e6, 9.5), (5e6, 10), (2e7, 11), (1e8, 12), (1e9, 14), (1e11, 17)])
    return max(256 * round(2**exponent / 256), 1024 * gpus)


def from_scratch(size: Size, epochs: float) -> dict[str, Any]:
    """The more often the text is repeated, the more dropout and denoising it needs."""
    dropout = round(_between(epochs, [(1, 0), (3, 0.05), (9, 0.13), (30, 0.25), (80, 0.3)]), 2)
    denoising = round(_between(epochs, [(10, 0), (40, 0.3), (100, 0.4)]), 2)
    tasks = {"translate": 1, "denoise": denoising} if denoising else {"translate": 1}
    augment: dict[str, float] | None = {} if epochs >= _LEAST_EPOCHS_TO_AUGMENT else None
    return {"dropout": dropout, "tasks": tasks, "lr": size.lr, "warmup": 0.15, "augment": augment}


def fine_tuning(shape: Shape, with_lora: bool) -> dict[str, Any]:
    """T5's weights are larger than other models', and an adapter starts at zero."""
    lr = (0.0005 if shape.is_t5 else 0.0001) * (4 if with_lora else 1)
    return {"dropout": 0.1, "tasks": {"translate": 1}, "lr": lr, "warmup": 0.1}


def should_back_translate(text: Survey, epochs: float, has_init: bool) -> bool:
    """When there is time to spare, and the first model will be good enough to write sources."""
    is_able = has_init or min(text.pairs.values()) >= _LEAST_PAIRS_TO_BACK_TRANSLATE
    return bool(text.monolingual_tokens) and is_able and epochs >= _LEAST_EPOCHS_TO_BACK_TRANSLATE


def should_try_phrases(text: Survey, has_init: bool) -> bool:
    """On little text, statistical translation may beat a network, and takes only seconds."""
    return not has_init and sum(text.pairs.values()) <= _MOST_PAIRS_FOR_PHRASES
