"""The settings for decoding."""

from typing import Annotated, Self

from pydantic import (
    Field,
    PositiveFloat,
    model_validator,
)

from polymt.config.section import Count, Section


class Search(Section):
    """How to decode. With `sample` or `mbr`, translations are drawn at random and `beam` is not used."""

    beam: Annotated[int, Field(ge=1, le=256)] = 4
    """1 is greedy search."""
    length_penalty: Annotated[float, Field(ge=-100, le=100)] = 1.0
    """A score is the log-probability over length ^ this."""
    no_repeat_ngram: Annotated[int, Field(ge=2, le=16384)] | None = None
    """No run of so many tokens occurs twice in a sentence."""
    sample: bool = False
    """Draws at random, in place of a beam."""
    temperature: PositiveFloat = 1.0
    """Below 1 sharpens the draw."""
    top_k: Count | None = None
    """Draws among so many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draws among the likeliest tokens, up to this share of the probability."""
    mbr: Annotated[int, Field(ge=2, le=256)] | None = None
    """Draws so many samples, without tokens under 2% likely, and takes the best by chrF against all."""
    contrast: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A token loses this times its probability when the pivot or the source's language is asked for. Try 0.1."""
    vote: bool = False
    """In a direction without bitext, the direct route and that through the pivot vote on each token."""
    int8: bool = False
    """On CPUs, multiplies in 8 bits: see [Speed](speed.md#search-on-a-cpu)."""
    shortlist: bool = False
    """On CPUs, scores only the pieces that the language's training text has."""

    @property
    def draws(self) -> int:
        """How many translations are drawn at random for each sentence."""
        return self.mbr or int(self.sample)

    @model_validator(mode="after")
    def _sampling_options_need_sampling(self) -> Self:
        if self.sample and self.mbr:
            raise ValueError("`mbr` draws its own samples; leave out `sample`")
        if self.vote and (self.draws or self.contrast or self.shortlist):
            raise ValueError("`vote` does not combine with `sample`, `mbr`, `contrast` or `shortlist`")
        if not self.draws and (self.temperature, self.top_k, self.top_p) != (1.0, None, 1.0):
            raise ValueError("temperature, top_k and top_p only apply with `sample` or `mbr`")
        return self
