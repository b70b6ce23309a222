"""A data recipe: which files hold which languages, and how they become shards."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from polymt.config.entries import CorpusEntry, Entry, TextSet
from polymt.config.languages import medium_of
from polymt.config.section import Count, Section

SPLITS = ("corpora", "valid", "test")


class Holdout(Section):
    holdout: Count
    """Lines that are taken out of each corpus, at most half of it."""


class TokenizerSpec(Section):
    path: str | None = None
    """An existing tokenizer: a prepared folder, a run or a model. The other keys are then not used."""
    adapt: str | None = None
    """A model whose tokenizer is fitted to this text, as `model.init`'s is."""
    trim: bool = False
    """Keeps only the pieces and tags of that model's that the text needs."""
    type: Literal["bpe", "unigram", "character", "palette"] = "bpe"
    """SentencePiece's algorithm, or a `palette` for [pictures as tokens](media.md#a-language-model-of-pixels)."""
    picture_size: Annotated[int, Field(ge=2, le=64)] = 16
    """For `palette`: the pixels along each side."""
    vocab_size: Annotated[int, Field(gt=0, le=4_000_000)] = 32000
    """A small text may give fewer pieces."""
    sample_lines: Count = 2_000_000
    """The most that it is trained on."""
    temperature: Annotated[float, Field(gt=0)] = 5.0
    """Balances that sample among the languages."""
    upper_case: Annotated[float, Field(ge=0, le=1)] = 0.0
    """This share of that sample is added again in capitals, so that `augment` need not spell them letter by letter."""
    target_tag: Literal["both", "encoder", "decoder"] = "both"
    """Whether `<2xx>` opens the encoder's input, is the decoder's first token, or both."""
    source_tag: bool = False
    """The source's tag joins the encoder's input, and `translate` then needs `--from`."""


class Recipe(Section):
    root: str = "."
    """A folder or URL that the files' names are relative to. By default, the recipe's folder."""
    checksums: dict[str, str] = {}
    """Each file's SHA-256, by name."""
    corpora: Annotated[list[CorpusEntry], Field(min_length=1)]
    """Entries to train on. One with several languages is parallel."""
    valid: Annotated[
        Annotated[list[Entry], Tag("(sets)")] | Annotated[Holdout, Tag("(holdout)")],
        Discriminator(lambda given: "(holdout)" if isinstance(given, dict | Holdout) else "(sets)"),
    ] = []
    """Entries to validate on; or `{holdout: N}`, which takes N lines out of each corpus, at most half of it."""
    test: list[Entry] = []
    """Entries to score on."""
    tokenizer: TokenizerSpec = Field(default={}, validate_default=True)
    """How text is cut into pieces."""

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        for split, sets in self.sets.items():
            for name, count in Counter(text_set.name.lower() for text_set in sets).items():
                if count > 1:
                    raise ValueError(f"{count} entries of `{split}` are called '{name}'; give each its own `name`")
        return self

    @cached_property
    def sets(self) -> dict[str, list[TextSet]]:
        """By split. A holdout has no files, and so no sets here."""
        entries = (self.corpora, self.valid if isinstance(self.valid, list) else [], self.test)
        sets = ([text_set for entry in own for text_set in entry.sets(self.root)] for own in entries)
        if self.tokenizer.type == "palette":
            sets = ([each.under_a_palette(self.tokenizer.picture_size) for each in own] for own in list(sets))
        return dict(zip(SPLITS, sets, strict=True))

    @property
    def every_set(self) -> list[TextSet]:
        return [text_set for sets in self.sets.values() for text_set in sets]

    @property
    def holdout(self) -> int | None:
        return self.valid.holdout if isinstance(self.valid, Holdout) else None

    @property
    def languages(self) -> list[str]:
        """Those of its text."""
        return sorted({code for corpus in self.sets["corpora"] for code in corpus.languages if not medium_of(code)})

    def adapting(self, model: Path | None) -> Self:
        """With `tokenizer.adapt` set to a model's own folder."""
        tokenizer = self.tokenizer.model_copy(update={"adapt": str(model)})
        return self.model_copy(update={"tokenizer": tokenizer}) if model else self
