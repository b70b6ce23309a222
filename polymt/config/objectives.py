"""The names and settings of the training objectives. The defaults are their papers'."""

from typing import Annotated, Literal

import regex
from pydantic import Field, NonNegativeFloat

from polymt.config.section import Section

Share = Annotated[float, Field(ge=0, lt=1)]
TASKS = ("translate", "denoise", "span_corruption", "lm", "prefix_lm", "mlm", "tlm", "camlm", "span_boundary")


def is_users_task(name: str) -> bool:
    """A user's own objective is named as MODULE:FUNCTION."""
    return regex.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


class Noise(Section):
    """For `denoise`."""

    mask: Share = 0.35
    span_length: Annotated[float, Field(ge=1)] = 3.5
    permute_sentences: bool = True
    mask_tokens: Share = 0.0
    delete_tokens: Share = 0.0
    rotate: bool = False


class Corruption(Section):
    """For `span_corruption`."""

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.15
    span_length: Annotated[float, Field(ge=1)] = 3.0


class Masking(Section):
    """For the encoder's tasks."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    whole_words: bool = False


class MinimumRisk(Section):
    metric: Literal["chrf", "bleu"] = "chrf"
    samples: Annotated[int, Field(ge=2, le=256)] = 8
    cross_entropy: NonNegativeFloat = 0.1
