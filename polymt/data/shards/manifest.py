"""What a folder of shards holds, and reading any range of a corpus in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from polymt.core.config.languages import modality_of
from polymt.core.errors import PolymtError, redacted
from polymt.core.files import fingerprint, read_versioned, write_json
from polymt.core.ragged import Ragged, starts_of
from polymt.core.seeds import generator
from polymt.data.shards.webdataset import ExampleBlock, Examples, Folder, Shard, check_sizes, read_blocks, read_index
from polymt.data.text.lines import read_lines
from polymt.data.text.tokenizer import Tokenizer

FORMAT, FORMAT_WITH_MEDIA, FORMAT_WITH_DOCUMENTS = 1, 2, 3
LATEST_FORMAT = FORMAT_WITH_DOCUMENTS
MANIFEST = "manifest.json"
_NEARLY_ALL = 0.98

# Rows of [the longest side's length, examples, tokens in each column...]. With them, the exact number of
# examples and tokens under any length limit is known without reading a shard.
Histogram = list[list[int]]


def histogram_of(examples: Examples, modality_tokens: np.ndarray | None = None) -> Histogram:
    """A modality's column comes before the `examples`, and is never their longest side."""
    media, texts = [] if modality_tokens is None else [modality_tokens], [column.lengths for column in examples]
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
    One of media has a column of files' contents, and then one for each language of its text, if it has any.
    """

    folder: Folder
    name: str
    kind: Literal["parallel", "monolingual", "synthetic", "media"]
    languages: list[str]
    shards: list[Shard]
    histogram: Histogram
    sources: dict[str, list[int]] = field(default_factory=dict)  # synthetic: language -> [examples, target tokens]
    report: dict[str, Any] = field(default_factory=dict)
    has_context: bool = False  # then each language has a further column: the sentences before, each with `</s>`

    @property
    def examples(self) -> int:
        return sum(shard.examples for shard in self.shards)

    @property
    def sentences(self) -> int:
        return self.report["text"][0]["sentences"] if "text" in self.report else self.examples

    @property
    def drawable_lines(self) -> int:
        """For a teacher, which takes one sentence of each example in a pass."""
        return self.sentences // self.examples * self.examples

    @property
    def summary(self) -> str:
        return f"{self.name}: {self.examples:,} {self.kind} examples in {', '.join(self.languages)}"

    def count(self, column: int, longest: float = np.inf) -> tuple[int, int]:
        """The examples with no side over `longest` tokens, and their tokens in `column`."""
        rows = [row for row in self.histogram if row[0] <= longest]
        return sum(row[1] for row in rows), sum(row[2 + column] for row in rows)

    @property
    def usual_length(self) -> int:
        """The tokens that neither side of nearly any example exceeds."""
        counts = np.cumsum([row[1] for row in self.histogram])
        return self.histogram[int(np.searchsorted(counts, _NEARLY_ALL * counts[-1]))][0] if self.histogram else 0

    def check_shards(self) -> None:
        check_sizes(self.folder, self.shards)

    def to_json(self) -> dict[str, Any]:
        left_out = ["folder"] if self.has_context else ["folder", "has_context"]
        return {key: value for key, value in asdict(self).items() if key not in left_out}

    @classmethod
    def from_json(cls, folder: Folder, saved: dict[str, Any]) -> Self:
        saved = dict(saved, shards=[Shard(**shard) for shard in saved["shards"]])
        return cls(folder=folder, **saved)


SYNTHETIC_COLUMNS = ("source", "target", "the source language's tag")


def fingerprint_of(corpora: Iterable[Corpus]) -> str:
    return fingerprint([[corpus.name, [shard.checksum for shard in corpus.shards]] for corpus in corpora])


@dataclass(frozen=True)
class FileLine:
    digest: str
    file_name: str

    @classmethod
    def of(cls, line: str) -> "FileLine":
        digest, _, file_name = line.partition(" ")
        return cls(digest, file_name)

    def __str__(self) -> str:
        return f"{self.digest} {self.file_name}"


def starts_of_documents(ids: Sequence[str]) -> frozenset[int]:
    return frozenset(at for at in range(len(ids)) if not at or ids[at] != ids[at - 1])


@dataclass(frozen=True)
class HeldOutSet:
    """A validation or test set: one text file per language, aligned by line.

    A modality has a `FileLine` for each file. What was read from that file is in `media_path`, under the digest.
    """

    folder: Path
    languages: list[str]
    has_documents: bool = False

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
    def documents_path(self) -> Path:
        """It has each line's document, by number."""
        return self.folder / "documents.txt"

    @property
    def numbers_path(self) -> Path:
        """It has each line's number in the user's file, if they are not 1, 2, 3..."""
        return self.folder / "numbers.txt"

    def line_number(self, index: int) -> int:
        return int(list(read_lines(self.numbers_path))[index]) if self.numbers_path.exists() else index + 1

    def document_starts(self) -> frozenset[int]:
        """The indices of the lines that begin one. Without documents, all do."""
        if not self.has_documents:
            return frozenset(range(len(self.lines(self.languages[0]))))
        return starts_of_documents(list(read_lines(self.documents_path)))

    @property
    def files(self) -> list[Path]:
        others = {self.media_path: modality_of(self.languages[0]), self.documents_path: self.has_documents}
        return [*map(self.path, self.languages), *filter(others.get, others)]

    def stored(self, lines: Iterable[str]) -> list[bytes]:
        """For lines of its modality that are not blank."""
        with np.load(self.media_path) as saved:
            return [saved[FileLine.of(line).digest].tobytes() for line in lines]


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
            "format": FORMAT_WITH_MEDIA if any(modality_of(item.languages[0]) for item in everything) else FORMAT,
            "corpora": [corpus.to_json() for corpus in self.corpora],
            "valid": {held_out.name: held_out.languages for held_out in self.valid},
            "test": {held_out.name: held_out.languages for held_out in self.test},
            "inputs": self.inputs,
        }
        with_documents = [held_out.title for held_out in self.valid + self.test if held_out.has_documents]
        if with_documents or any(corpus.has_context for corpus in self.corpora):
            manifest |= {"format": FORMAT_WITH_DOCUMENTS, "with_documents": with_documents}
        write_json(self.folder / MANIFEST, redacted(manifest))

    @classmethod
    def load(cls, folder: Path, shards_at: str | None = None) -> Self:
        """With `shards_at`, a URL, `folder` has only the small files."""
        if not (folder / MANIFEST).is_file():
            raise PolymtError(f"{folder} is not a prepared folder: it has no {MANIFEST}. `polymt prepare` makes one.")
        manifest = read_versioned(folder / MANIFEST, LATEST_FORMAT)
        corpora = [
            Corpus.from_json(f"{shards_at}/corpora/{name}" if shards_at else folder / "corpora" / name, saved)
            for saved in manifest["corpora"]
            for name in [saved["name"]]
        ]
        valid, test = (
            [HeldOutSet(folder / split / name, languages) for name, languages in manifest[split].items()]
            for split in ("valid", "test")
        )
        valid, test = (
            [replace(held_out, has_documents=held_out.title in manifest.get("with_documents", ())) for held_out in sets]
            for sets in (valid, test)
        )
        return cls(folder, corpora, valid, test, manifest["inputs"])


class CorpusReader:
    """Each epoch goes through the shards one after another. `key` seeds their order, and that of their blocks."""

    def __init__(
        self,
        corpus: Corpus,
        key: tuple[int | str, ...],
        columns: Sequence[int] | None = None,
        index_of: Callable[[Folder, Shard], np.ndarray] = read_index,
    ) -> None:
        """It gives those `columns`, or all but the context's. Readers may share an `index_of` that has a cache."""
        self._measured = len(corpus.languages) if corpus.has_context else None
        columns = range(self._measured) if columns is None and self._measured else columns
        self._corpus, self._key, self._columns, self._index_of = corpus, key, columns, index_of
        self._sizes = np.array([shard.examples for shard in corpus.shards])

    def read(self, start: int, stop: int, longest: int | None = None) -> Examples:
        """Examples `start` to `stop`, counted on through the epochs. The range must not be empty.

        Those that have over `longest` tokens in any of the corpus's own columns are left out.
        """
        parts = [
            block.examples(self._columns, rows, longest, self._measured) for block, rows in self._blocks(start, stop)
        ]
        return [Ragged.concatenate(column) for column in zip(*parts, strict=True)]

    def _blocks(self, position: int, stop: int) -> Iterator[tuple[ExampleBlock, slice]]:
        while position < stop:
            epoch, in_epoch = divmod(position, int(self._sizes.sum()))
            order = generator(*self._key, epoch).permutation(len(self._sizes))
            place, in_shard = _locate(self._sizes[order], in_epoch)
            shard = self._corpus.shards[order[place]]
            index = self._index_of(self._corpus.folder, shard)
            records = index[generator(*self._key, epoch, int(order[place])).permutation(len(index))]
            sizes = records["examples"].astype(np.int64)
            first, skip = _locate(sizes, in_shard)
            last, _ = _locate(sizes, in_shard + stop - position - 1)
            for block in read_blocks(self._corpus.folder, shard, records[first : last + 1]):
                count = min(block.lengths.shape[1] - skip, stop - position)
                yield block, slice(skip, skip + count)
                position, skip = position + count, 0


def _locate(sizes: np.ndarray, position: int) -> tuple[int, int]:
    """Which of the consecutive parts holds `position`, and where in it."""
    starts = starts_of(sizes)
    part = int(np.searchsorted(starts, position, "right")) - 1
    return part, position - int(starts[part])


def held_out_pairs(valid: Sequence[HeldOutSet], source: str, to: str, lines: int) -> list[tuple[str, str]]:
    """At most so many, from all parts of the sets."""
    sets = [held_out for held_out in valid if {source, to} <= set(held_out.languages)]
    pairs = [
        pair for held_out in sets for pair in zip(held_out.lines(source), held_out.lines(to), strict=True) if all(pair)
    ]
    return pairs[:: max(len(pairs) // lines, 1)][:lines]


def read_in_turns(
    corpora: Iterable[Corpus], languages: Sequence[str], at_once: int
) -> Iterator[tuple[Corpus, Examples]]:
    """Those columns of the corpora that have them all. Shards are shuffled, so the first examples are a fair sample."""
    holding = [corpus for corpus in corpora if set(languages) <= set(corpus.languages)]
    for start in range(0, max((corpus.examples for corpus in holding), default=0), at_once):
        for corpus in holding:
            if start < corpus.examples:
                reader = CorpusReader(corpus, (), list(map(corpus.languages.index, languages)))
                yield corpus, reader.read(start, min(start + at_once, corpus.examples))
