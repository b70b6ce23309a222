"""The names and settings of the training objectives. The defaults are their papers'."""

from typing import Annotated, Literal

import regex
from pydantic import Field, NonNegativeFloat

from polymt.config.section import Section

Share = Annotated[float, Field(ge=0, lt=1)]
TEXT_TASKS = (
    "translate",
    "denoise",
    "span_corruption",
    "lm",
    "prefix_lm",
    "mlm",
    "tlm",
    "camlm",
    "span_boundary",
    "next_sentence",
    "btmlm",
)
TASKS = (*TEXT_TASKS, "w2v_bert", "matching", "ctc")


def is_users_task(name: str) -> bool:
    """A user's own objective is named as MODULE:FUNCTION."""
    return regex.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


class Noise(Section):
    """For `denoise`."""

    mask: Share = 0.35
    """The share of words that infilling removes."""
    span_length: Annotated[float, Field(ge=1)] = 3.5
    """The mean words of a span, which becomes one mask."""
    permute_sentences: bool = True
    """Shuffles a text's sentences."""
    mask_tokens: Share = 0.0
    """The share of single tokens that are masked."""
    delete_tokens: Share = 0.0
    """The share of single tokens that are deleted."""
    rotate: bool = False
    """Begins the text at a random token."""


class Corruption(Section):
    """For `span_corruption`."""

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.15
    """Of the tokens that are hidden."""
    span_length: Annotated[float, Field(ge=1)] = 3.0
    """Their spans' mean length."""


class Masking(Section):
    """For the encoder's tasks."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Of the tokens that are predicted."""
    whole_words: bool = False
    """Chooses words, and not tokens."""


Rate = Annotated[float, Field(ge=0, le=1)]


class Augment(Section):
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
    """Both sides get the same stand-in or number, at about the same place."""


class MinimumRisk(Section):
    metric: Literal["chrf", "bleu", "simile"] = "chrf"
    """The reward, for each sentence. `simile` is the similarity of mean embeddings, times a penalty for length."""
    samples: Annotated[int, Field(ge=2, le=256)] = 8
    """For each sentence."""
    cross_entropy: NonNegativeFloat = 0.1
    """The weight of the usual loss beside it."""
