"""A data recipe: which files hold which languages, and how they become shards."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import regex
from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator, model_validator

from polymt.core.config.languages import (
    IMAGE,
    NO_LANGUAGE,
    WrittenLanguage,
    canonical,
    modality_of,
    sides_of_pair,
    speech_in,
)
from polymt.core.config.section import Count, Name, Section

Format = Literal[
    "text",
    "tsv",
    "csv",
    "jsonl",
    "parquet",
    "xlsx",
    "tmx",
    "xliff",
    "po",
    "wmt",
    "seg",
    "iwslt",
    "json",
    "yaml",
    "ass",
    "docx",
]

SPLITS = ("corpora", "valid", "test")


FILE_KEYS = ("audio", "image")  # an entry's keys for a column that names files


class Cleaning(Section, stored_as="Cleaning"):
    """An example with an empty side is always dropped."""

    max_characters: Count | None = 2000
    """Drops a pair with a longer side."""
    max_ratio: Annotated[float, Field(gt=1)] | None = 3.0
    """Drops a pair of such unequal lengths, after adding 15 to each. A Han or Hangul character counts as 3."""
    copies: bool = True
    """Drops a pair whose sides are the same."""
    duplicates: bool = True
    """Drops repeats, and what a smaller corpus of the same languages has too."""
    held_out: bool = True
    """Drops text of a validation or test set, in any letter case: a whole line, or a sentence of 20 characters."""
    placeholders: bool = True
    """Drops pairs with a side, such as `<range>`, that stands against many unrelated lines."""
    language: bool = False
    """Drops text in another language or script. Close relatives, such as Bosnian and Croatian, are kept."""
    malformed: bool = False
    """Drops rows that cannot be decoded or parsed, which are otherwise an error with file and line."""
    function: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")] | None = None
    """Your own filter, as `MODULE:NAME`. It gets each example as `{language: text}`, and returns whether to keep it."""


NO_CLEANING: dict[str, bool | None] = {"max_characters": None, "max_ratio": None}
NO_CLEANING |= dict.fromkeys(["copies", "duplicates", "held_out", "placeholders"], False)


@dataclass(frozen=True)
class Column:
    language: str
    written: str
    file: str
    key: str | int | None  # its name or number in the file, unless the file itself is to say


@dataclass(frozen=True)
class TextSet:
    """One corpus, validation set or test set."""

    name: str
    root: str
    columns: list[Column]  # in order of language, after a modality's
    in_one_file: bool
    entry: "Entry"
    picture_size: int = 0  # under a palette, where pictures are read as text

    @property
    def spelled_modality(self) -> str | None:
        """Under a palette, pictures are spelled out and handled as text."""
        return IMAGE if self.picture_size else None

    @property
    def modality(self) -> str | None:
        """What its first column's files hold, if it names files."""
        return modality_of(self.languages[0])

    def under_a_palette(self, size: int) -> "TextSet":
        if self.languages != [IMAGE]:
            raise ValueError(f"a palette is for pictures alone, and '{self.name}' has {', '.join(self.languages)}")
        return replace(self, columns=[replace(self.columns[0], language=NO_LANGUAGE)], picture_size=size)

    @property
    def languages(self) -> list[str]:
        return [column.language for column in self.columns]

    @property
    def files(self) -> list[str]:
        return [columns[0].file for columns in self.columns_by_file]

    @property
    def columns_by_file(self) -> list[list[Column]]:
        """The documents' ids come last."""
        by_file = [self.columns] if self.in_one_file else [[column] for column in self.columns]
        if not isinstance(ids := self.entry.documents, DocumentIds):
            return by_file
        column = Column(NO_LANGUAGE, "document", ids.file or self.columns[0].file, ids.column)
        return [*by_file, [column]] if ids.file else [[*self.columns, column]]

    @property
    def clean(self) -> Cleaning:
        return getattr(self.entry, "clean", Cleaning())

    @property
    def has_documents(self) -> bool:
        return self.entry.documents != "lines"

    @property
    def has_context(self) -> bool:
        """Whether, as a corpus, it keeps with each pair those before it."""
        return self.has_documents and len(self.columns) > 1

    @property
    def line_range(self) -> tuple[int, int | None]:
        """The first and last line, counted from 1."""
        first, _, last = (self.entry.lines or "1-").partition("-")
        return int(first), int(last) if last else None


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is no text encoding; try utf-8, utf-16, cp1252 or latin-1") from None
    return name


Encoding = Annotated[str, AfterValidator(_text_encoding)]


class Reading(Section, stored_as="Reading"):
    """How to read the files that a command is given."""

    format: Format | None = None
    encoding: Encoding = "utf-8"


ColumnKey = Annotated[int, Field(ge=1, strict=True)] | str


class DocumentIds(Section, stored_as="DocumentIds"):
    """A document ends where its id changes."""

    file: str | None = None
    """Beside `files`: one with an id on each line."""
    column: ColumnKey | None = None
    """In a table or record: its name, or its number from 1."""


class Entry(Section, stored_as="Entry"):
    name: Name | None = None
    """It must be unique. By default, its languages."""
    root: str | None = None
    """In place of the recipe's."""
    files: (
        Annotated[
            Annotated[dict[WrittenLanguage, str], Field(min_length=1), Tag("(mapping)")]
            | Annotated[str, Tag("(pattern)")],
            Discriminator(lambda given: "(pattern)" if isinstance(given, str) else "(mapping)"),
        ]
        | None
    ) = None
    """A file for each language: a mapping, or a pattern with `{lang}` and `{pair}`."""
    file: str | None = None
    """One file that holds every language."""
    languages: Annotated[list[WrittenLanguage], Field(min_length=1)] | None = None
    """One set, in these languages."""
    each_language: Annotated[list[WrittenLanguage], Field(min_length=1)] | None = None
    """A set for each, called `NAME.LANGUAGE`."""
    each_pair: Annotated[list[str], Field(min_length=1)] | None = None
    """A set for each, as in `de-en`, called `NAME.PAIR`."""
    columns: dict[WrittenLanguage, ColumnKey] = {}
    """Where each language is in a table or record, by name or by number from 1."""
    audio: Annotated[dict[WrittenLanguage, ColumnKey], Field(max_length=1)] = {}
    """A spoken language, and the column that names its recordings: see [Speech and images](media.md)."""
    image: ColumnKey | None = None
    """The column that names pictures."""
    format: Format | None = None
    """By default, from the file's name."""
    encoding: Encoding = "utf-8"
    """With the default, an XML file may name its own."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """By default, tab in TSV, and in CSV whichever of `,` `;` and tab divides the rows."""
    lines: str | None = None
    """A range, such as `1-16000` or `16001-`."""
    documents: Annotated[
        Annotated[Literal["lines", "blank_lines"], Tag("(name)")] | Annotated[DocumentIds, Tag("(ids)")],
        Discriminator(lambda given: "(ids)" if isinstance(given, dict | DocumentIds) else "(name)"),
    ] = "lines"
    """Each line stands alone; or `blank_lines`, a `{file: NAME}` of ids or a `{column: NAME}` tells documents apart."""

    @field_validator("lines", mode="before")
    @classmethod
    def _a_range(cls, lines: Any) -> Any:
        match = regex.fullmatch(r"([1-9]\d{0,14})-(\d{0,15})", str(lines))
        if lines is not None and (not match or int(match[2] or match[1]) < int(match[1])):
            raise ValueError(f"'{lines}' is not a range of lines such as 1-16000, or 16001- for the rest")
        return lines

    @model_validator(mode="after")
    def _says_where_each_language_is(self) -> Self:
        if (self.files is None) == (self.file is None):
            raise ValueError("give either `files`, one for each language, or one `file` that holds them all")
        if self._media and (self.files or len(self._media) > 1):
            raise ValueError("`audio` or `image` names one column of a table. Give one of them, and one `file`")
        ids = self.documents if isinstance(self.documents, DocumentIds) else None
        if ids and (ids.file is None, ids.column is None) != (self.files is None, self.file is None):
            raise ValueError("`documents` takes a `file` beside `files`, and a `column` beside one `file`")
        if self._media and self.documents != "lines":
            raise ValueError("`documents` is for text")
        lists = [self.languages, self.each_language, self.each_pair, isinstance(self.files, dict)]
        if (count := sum(map(bool, lists))) > 1 or not (count or self.columns or self._media):
            raise ValueError(
                "name the languages once: as the keys of `files` or `columns`, or in `languages`, `each_language` "
                "or `each_pair`"
            )
        for text_set in self.sets("."):
            if len(set(text_set.languages)) < len(text_set.columns):
                raise ValueError(f"two of {', '.join(c.written for c in text_set.columns)} are the same language")
            if not text_set.in_one_file and len({(c.file, c.key) for c in text_set.columns}) < len(text_set.columns):
                raise ValueError("two languages have the same file. Put {lang} in its name, or use `file` for a table")
        used = {language for text_set in self.sets(".") for language in text_set.languages}
        for code in self.columns:
            if canonical(code) not in used:
                raise ValueError(f"`columns` names {code}, which is none of this entry's languages")
        return self

    @property
    def _media(self) -> dict[str, int | str]:
        recordings = {speech_in(canonical(code)): key for code, key in self.audio.items()}
        return recordings | ({IMAGE: self.image} if self.image else {})

    def sets(self, root: str) -> list[TextSet]:
        def named(item: str) -> str:
            return f"{self.name}.{item}" if self.name else item

        if self.each_pair:
            return [self._set(named(pair), sides_of_pair(pair), root, pair) for pair in self.each_pair]
        if self.each_language:
            return [self._set(named(canonical(code)), [code], root) for code in self.each_language]
        codes = list(self.files if isinstance(self.files, dict) else self.languages or self.columns)
        return [self._set(self.name or "-".join([*self._media, *map(canonical, codes)])[:100], codes, root)]

    def _set(self, name: str, codes: list[str], root: str, pair: str = "") -> TextSet:
        keys = {canonical(code): key for code, key in self.columns.items()}
        columns = []
        for code in sorted(codes, key=canonical):
            file = self.files[code] if isinstance(self.files, dict) else str(self.files or self.file)
            file = file.replace("{pair}", pair).replace("{lang}", code)
            columns.append(Column(canonical(code), code, file, keys.get(canonical(code))))
        table = columns[0].file if columns else str(self.file)
        columns = [Column(modality, modality, table, key) for modality, key in self._media.items()] + columns
        return TextSet(name, self.root or root, columns, self.file is not None, self)


class CorpusEntry(Entry, stored_as="CorpusEntry"):
    clean: Cleaning = Field(default={}, validate_default=True)
    """`false` turns off every rule. A pair with an empty side is always dropped."""

    @field_validator("clean", mode="before")
    @classmethod
    def _all_or_nothing(cls, given: Any) -> Any:
        return {} if given is True else NO_CLEANING if given is False else given


class Holdout(Section, stored_as="Holdout"):
    holdout: Count
    """Lines that are taken out of each corpus, at most half of it."""


class TokenizerSpec(Section, stored_as="TokenizerSpec"):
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


class Recipe(Section, stored_as="Recipe"):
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
        sets = ([text_set for entry in of_split for text_set in entry.sets(self.root)] for of_split in entries)
        if self.tokenizer.type == "palette":
            sets = (
                [text_set.under_a_palette(self.tokenizer.picture_size) for text_set in of_split]
                for of_split in list(sets)
            )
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
        return sorted({code for corpus in self.sets["corpora"] for code in corpus.languages if not modality_of(code)})

    def adapting(self, model: Path | None) -> Self:
        """With `tokenizer.adapt` set to a model's own folder."""
        tokenizer = self.tokenizer.model_copy(update={"adapt": str(model)})
        return self.model_copy(update={"tokenizer": tokenizer}) if model else self
