"""A data recipe: which files hold which languages, and how they become shards."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

import regex
from pydantic import (
    Discriminator,
    Field,
    PositiveInt,
    Tag,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from polymt.config.languages import Language
from polymt.config.section import Name, Section


class Cleaning(Section):
    """Empty sides and sentences of the validation and test sets are always dropped."""

    max_characters: PositiveInt | None = 2000
    max_ratio: Annotated[float, Field(gt=1)] | None = 3.0
    copies: bool = True
    duplicates: bool = True


class TextSet(Section):
    name: Name | None = None
    files: Annotated[dict[Language, str], Field(min_length=1)]
    lines: str | None = None

    @field_validator("files", mode="wrap")
    @classmethod
    def _each_language_once(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        files = validate(given)
        if len(files) < len(given):
            raise ValueError(f"two of {', '.join(given)} are the same language")
        return files

    @field_validator("lines", mode="before")
    @classmethod
    def _a_range(cls, lines: Any) -> Any:
        match = regex.fullmatch(r"([1-9]\d*)-(\d*)", str(lines))
        if lines is not None and (not match or int(match[2] or match[1]) < int(match[1])):
            raise ValueError(f"'{lines}' is not a range of lines such as 1-16000, or 16001- for the rest")
        return lines

    @property
    def languages(self) -> list[str]:
        return sorted(self.files)

    @property
    def label(self) -> str:
        return self.name or "-".join(self.files)

    @property
    def line_range(self) -> tuple[int, int | None]:
        """The first and last line, counted from 1."""
        first, _, last = (self.lines or "1-").partition("-")
        return int(first), int(last) if last else None


class CorpusSpec(TextSet):
    clean: Cleaning = Field(default={}, validate_default=True)


class Holdout(Section):
    holdout: PositiveInt


class TokenizerSpec(Section):
    type: Literal["bpe", "unigram", "character"] = "bpe"
    vocab_size: PositiveInt = 32000
    sample_lines: PositiveInt = 2_000_000
    temperature: Annotated[float, Field(gt=0)] = 5.0


class Recipe(Section):
    root: str = "."
    checksums: dict[str, str] = {}
    corpora: Annotated[list[CorpusSpec], Field(min_length=1)]
    valid: Annotated[
        Annotated[list[TextSet], Tag("(sets)")] | Annotated[Holdout, Tag("(holdout)")],
        Discriminator(lambda given: "(sets)" if isinstance(given, list) else "(holdout)"),
    ] = []
    test: list[TextSet] = []
    tokenizer: TokenizerSpec = Field(default={}, validate_default=True)

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        for key, sets in (("corpora", self.corpora), ("valid", self.valid_sets), ("test", self.test)):
            for name, count in Counter(text_set.label.lower() for text_set in sets).items():
                if count > 1:
                    raise ValueError(f"{count} entries of `{key}` are called '{name}'; give each its own `name`")
        return self

    @property
    def valid_sets(self) -> list[TextSet]:
        return self.valid if isinstance(self.valid, list) else []

    @property
    def languages(self) -> list[str]:
        return sorted({language for corpus in self.corpora for language in corpus.languages})
