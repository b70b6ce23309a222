"""What a folder of shards holds."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from polymt.config.languages import medium_of
from polymt.corpus.shards import Examples, Folder, Shard, check_sizes
from polymt.errors import PolymtError
from polymt.files import fingerprint, read_versioned, write_json
from polymt.text.lines import read_lines
from polymt.text.tokenizer import Tokenizer

FORMAT, FORMAT_WITH_MEDIA = 1, 2
MANIFEST = "manifest.json"

# Rows of [the longest side's length, examples, tokens in each column...]. With them, the exact number of
# examples and tokens under any length limit is known without reading a shard.
Histogram = list[list[int]]


def histogram_of(examples: Examples, medium_tokens: np.ndarray | None = None) -> Histogram:
    """A medium's column comes before the `examples`, and is never their longest side."""
    media, texts = [] if medium_tokens is None else [medium_tokens], [column.lengths for column in examples]
    longest = np.max([*texts, *map(np.zeros_like, media)], axis=0)
    return _summed(np.column_stack([longest, np.ones_like(longest), *media, *texts]))


def merge_histograms(histograms: Iterable[Histogram]) -> Histogram:
    rows = [row for histogram in histograms for row in histogram]
    return _summed(np.array(rows)) if rows else []


def _summed(rows: np.ndarray) -> Histogram:
    longest, group = np.unique(rows[:, 0], return_inverse=True)
    sums = np.zeros((len(longest), rows.shape[1] - 1), np.int64)
    np.add.at(sums, group, rows[:, 1:])
    return np.column_stack([longest, sums]).tolist()


@dataclass(frozen=True)
class Corpus:
    """A parallel corpus has one column per language. A monolingual one has one, with `</s>` between sentences.

    A synthetic one has the columns of `SYNTHETIC_COLUMNS`, one target language and any number of source languages.
    One of media has a column of recordings or pictures, and then one for each language of its text, if it has any.
    """

    folder: Folder
    name: str
    kind: Literal["parallel", "monolingual", "synthetic", "media"]
    languages: list[str]
    shards: list[Shard]
    histogram: Histogram
    sources: dict[str, list[int]] = field(default_factory=dict)  # synthetic: language -> [examples, target tokens]
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def examples(self) -> int:
        return sum(shard.examples for shard in self.shards)

    @property
    def sentences(self) -> int:
        return self.report["text"][0]["sentences"] if "text" in self.report else self.examples

    @property
    def summary(self) -> str:
        return f"{self.name}: {self.examples:,} {self.kind} examples in {', '.join(self.languages)}"

    def count(self, column: int, longest: float = np.inf) -> tuple[int, int]:
        """The examples with no side over `longest` tokens, and their tokens in `column`."""
        rows = [row for row in self.histogram if row[0] <= longest]
        return sum(row[1] for row in rows), sum(row[2 + column] for row in rows)

    def check_shards(self) -> None:
        check_sizes(self.folder, self.shards)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "folder"}

    @classmethod
    def from_json(cls, folder: Folder, saved: dict[str, Any]) -> Self:
        saved = dict(saved, shards=[Shard(**shard) for shard in saved["shards"]])
        return cls(folder=folder, **saved)


SYNTHETIC_COLUMNS = ("source", "target", "the source language's tag")


def fingerprint_of(corpora: Iterable[Corpus]) -> str:
    return fingerprint([[corpus.name, [shard.checksum for shard in corpus.shards]] for corpus in corpora])


@dataclass(frozen=True)
class MediumLine:
    digest: str
    file_name: str

    @classmethod
    def of(cls, line: str) -> "MediumLine":
        digest, _, file_name = line.partition(" ")
        return cls(digest, file_name)

    def __str__(self) -> str:
        return f"{self.digest} {self.file_name}"


@dataclass(frozen=True)
class HeldOutSet:
    """A validation or test set: one text file per language, aligned by line.

    A medium has a `MediumLine` for each file. What was read from that file is in `media_path`, under the digest.
    """

    folder: Path
    languages: list[str]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def title(self) -> str:
        return f"{self.folder.parent.name} set '{self.name}'"

    def path(self, language: str) -> Path:
        return self.folder / f"{language}.txt"

    def lines(self, language: str) -> list[str]:
        return list(read_lines(self.path(language)))

    @property
    def media_path(self) -> Path:
        return self.folder / "media.npz"

    @property
    def files(self) -> list[Path]:
        return [*map(self.path, self.languages), *[self.media_path] * bool(medium_of(self.languages[0]))]

    def stored(self, lines: Iterable[str]) -> list[bytes]:
        """For lines of its medium that are not blank."""
        with np.load(self.media_path) as saved:
            return [saved[MediumLine.of(line).digest].tobytes() for line in lines]


@dataclass(frozen=True)
class PreparedData:
    folder: Path
    corpora: list[Corpus]
    valid: list[HeldOutSet]
    test: list[HeldOutSet]
    inputs: dict[str, Any]  # what it was prepared from

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder / "tokenizer")

    def overlap(self, held_out: HeldOutSet) -> dict[str, int]:
        """How many of the set's lines each corpus has, where it has any."""
        return {c.name: lines for c in self.corpora if (lines := c.report["overlap"].get(held_out.title))}

    def save(self) -> None:
        everything: list[Corpus | HeldOutSet] = [*self.corpora, *self.valid, *self.test]
        manifest = {
            "format": FORMAT_WITH_MEDIA if any(medium_of(each.languages[0]) for each in everything) else FORMAT,
            "corpora": [corpus.to_json() for corpus in self.corpora],
            "valid": {held_out.name: held_out.languages for held_out in self.valid},
            "test": {held_out.name: held_out.languages for held_out in self.test},
            "inputs": self.inputs,
        }
        write_json(self.folder / MANIFEST, manifest)

    @classmethod
    def load(cls, folder: Path, shards_at: str | None = None) -> Self:
        """With `shards_at`, a URL, `folder` has only the small files."""
        if not (folder / MANIFEST).is_file():
            raise PolymtError(f"{folder} is not a prepared folder: it has no {MANIFEST}. `polymt prepare` makes one.")
        manifest = read_versioned(folder / MANIFEST, FORMAT_WITH_MEDIA)
        corpora = [
            Corpus.from_json(f"{shards_at}/corpora/{name}" if shards_at else folder / "corpora" / name, saved)
            for saved in manifest["corpora"]
            for name in [saved["name"]]
        ]
        valid, test = (
            [HeldOutSet(folder / split / name, languages) for name, languages in manifest[split].items()]
            for split in ("valid", "test")
        )
        return cls(folder, corpora, valid, test, manifest["inputs"])
