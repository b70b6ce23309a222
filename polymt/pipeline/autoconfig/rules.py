"""The settings that suit an amount of text and of time. Tokens are target tokens.

The rules for the two smallest models come from the runs in docs/results.md. Those for larger ones follow common
practice, and have not been tuned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from polymt.models.io.saved import SavedModel
from polymt.pipeline.autoconfig.survey import Survey

# From nothing; from a small model that has yet to learn a direction; or from one that knows much of the task.
KindOfStart = Literal["scratch", "new", "known"]


@dataclass(frozen=True)
class ModelSize:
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
    ModelSize(2, 128, 256, 4, 0.0045, 8000, 0, 0),
    ModelSize(4, 128, 256, 4, 0.004, 10_000, 4e5, 2e14),
    ModelSize(3, 256, 1024, 4, 0.002, 16_000, 2e6, 2e15),
    ModelSize(6, 512, 2048, 8, 0.0007, 32_000, 1e7, 2e17),
    ModelSize(6, 1024, 4096, 16, 0.0005, 64_000, 2e8, 1e19),
)
_BYTES_AND_TAGS = 500  # pieces that every vocabulary has
_RATE_TO_GO_ON, _MUON_RATE = 0.75, 4.4  # times AdamW's from scratch
_FEW_PAIRS_FOR_A_NETWORK = 10_000
_LEAST_EPOCHS_TO_AUGMENT = 10  # with few, clean text loses by it
_LEAST_PAIRS_TO_BACK_TRANSLATE, _LEAST_EPOCHS_TO_BACK_TRANSLATE = 4000, 8


def _between(value: float, points: Sequence[tuple[float, float]]) -> float:
    """On the line through the points, with `value` on a logarithmic scale. Beyond them it is level."""
    return float(np.interp(np.log(value), np.log([x for x, _ in points]), [y for _, y in points]))


def model_size(text: Survey, operations: float) -> ModelSize:
    fitting = (
        s for s in SIZES if text.distinct_tokens >= s.fewest_tokens_of_text and operations >= s.fewest_operations
    )
    return list(fitting)[-1]


def vocabulary_size(text: Survey, size: ModelSize) -> int:
    """Each piece must be seen often enough to be learnt, and each letter needs one."""
    for_the_text = _between(text.distinct_tokens, [(1e4, 800), (7e4, 2400), (1e6, 7000), (1e7, 16_000), (1e9, 64_000)])
    return int(round(max(min(for_the_text, size.most_pieces), 1.5 * text.letters + _BYTES_AND_TAGS), -2))


def kind_of_start(text: Survey, init: SavedModel | None) -> KindOfStart:
    if init is None:
        return "scratch"
    return "known" if init.history.imported or init.history.supervised.issuperset(text.directions) else "new"


def most_epochs(epoch_tokens: int, start: KindOfStart) -> float:
    """More would learn the text by heart."""
    if start == "known":
        return _between(epoch_tokens, [(3e4, 10), (1e6, 4), (1e8, 1)])
    if start == "new":
        return _between(epoch_tokens, [(2e5, 18), (3e6, 10), (1e8, 4), (1e10, 1)])
    return _between(epoch_tokens, [(6e4, 100), (1e6, 60), (1e8, 15), (1e10, 2)])


def batch_tokens(tokens: float, gpus: int) -> int:
    """A short run needs many small steps."""
    exponent = _between(tokens, [(5e5, 9), (2e6, 9.5), (5e6, 10), (2e7, 11), (1e8, 12), (1e9, 14), (1e11, 17)])
    return max(256 * round(2**exponent / 256), 1024 * gpus)


def from_scratch(size: ModelSize, epochs: float) -> dict[str, Any]:
    """The more often the text is repeated, the more dropout and denoising it needs."""
    dropout = round(_between(epochs, [(1, 0), (3, 0.05), (9, 0.13), (30, 0.25), (80, 0.3)]), 2)
    denoising = round(_between(epochs, [(10, 0), (40, 0.3), (100, 0.4)]), 2)
    tasks = {"translate": 1, "denoise": denoising} if denoising else {"translate": 1}
    augment: dict[str, float] | None = {} if epochs >= _LEAST_EPOCHS_TO_AUGMENT else None
    return {"dropout": dropout, "tasks": tasks, "lr": size.lr, "warmup": 0.15, "augment": augment}


def fine_tuning(init: SavedModel, with_lora: bool) -> dict[str, Any]:
    """A model that was trained here takes most of the rate that suits its width. Pretrained ones are more delicate.

    T5's weights are larger than others', and an adapter starts at zero.
    """
    if init.config.original:  # a language model: the wider, the more delicate. It was trained without dropout
        lr = max(0.5 / init.config.width, 0.0002) if with_lora else 0.1 / init.config.width
        return {"dropout": 0, "label_smoothing": 0, "tasks": {"translate": 1}, "lr": float(f"{lr:.2g}"), "warmup": 0.1}
    if init.history.imported:
        lr = (0.0005 if init.config.has_position_bias else 0.0001) * (4 if with_lora else 1)
    else:
        lr = _RATE_TO_GO_ON * _between(init.config.width, [(size.width, size.lr) for size in SIZES[1:]])
    return {"dropout": 0.1, "tasks": {"translate": 1}, "lr": float(f"{lr:.2g}"), "warmup": 0.1}


def muon(size: ModelSize) -> dict[str, Any]:
    """Muon learns more from each token. It has not run on a GPU, so it is for CPUs."""
    return {"optimizer": "muon", "lr": round(_MUON_RATE * size.lr, 4), "muon_scale": 0.25, "weight_decay": 0.05}


def is_little(text: Survey) -> bool:
    """Whether the phrase system is likely to beat the network in every direction, and so can teach it."""
    return max(text.pairs.values()) <= _FEW_PAIRS_FOR_A_NETWORK


def synthetic_share(epochs: float, supply: float) -> float:
    """`epochs` is what the budget amounts to on the bitext alone, and `supply` the synthetic text's share of it."""
    as_often_as_bitext = supply / (supply + 1 / epochs)
    return max(round(min(_between(epochs, [(4, 0.4), (16, 0.8), (100, 0.9)]), as_often_as_bitext), 2), 0.01)


def should_back_translate(text: Survey, epochs: float, has_init: bool) -> bool:
    """When there is time to spare, and the first model will be good enough to write sources."""
    is_able = has_init or min(text.pairs.values()) >= _LEAST_PAIRS_TO_BACK_TRANSLATE
    return bool(text.monolingual_tokens) and is_able and epochs >= _LEAST_EPOCHS_TO_BACK_TRANSLATE


def share_for_phrases(text: Survey, init: SavedModel | None) -> float:
    """The most of the time that the phrase system may take. On little text it usually beats the network."""
    if kind_of_start(text, init) == "known":
        return 0.0
    return 0.7 if min(text.pairs.values()) <= _FEW_PAIRS_FOR_A_NETWORK else 0.1
