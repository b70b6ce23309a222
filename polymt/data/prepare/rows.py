"""A set's rows, file after file."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from urllib.parse import quote, unquote

from polymt.core.config.recipe import Column, CorpusEntry, DocumentIds, TextSet
from polymt.core.errors import PolymtError, UnusableFile
from polymt.core.registry import MODALITIES
from polymt.data.download import Address, addresses, matching, unpack
from polymt.data.formats import format_of, read_rows
from polymt.data.formats.base import HEADER, MARK, Row, TextFile, unusable
from polymt.data.modalities import read_file, require_decoders, require_file

_MAX_DOCUMENT_CHARACTERS = 1 << 20  # a longer one is read in parts, as is a file that has no blank lines after all


@dataclass(frozen=True)
class Run:
    """Consecutive rows of the same files."""

    names: list[str]  # of each column's file
    first_line: int
    rows: Iterable[Row]


def text_file(text_set: TextSet, columns: list[Column], path: Path, name: str) -> TextFile:
    entry = text_set.entry
    return TextFile(
        path,
        name,
        (entry.format or format_of(name, path)) if columns[0] in text_set.columns else "text",  # or it has only ids
        columns,
        entry.encoding,
        entry.delimiter,
        drops_malformed=entry.clean.malformed if isinstance(entry, CorpusEntry) else None,
        line_range=text_set.line_range if entry.lines else None,
        in_recipe=True,
    )


class Opening(tuple[str, ...]):
    """A row with which a document begins."""


def openings(rows: Sequence[Row]) -> list[bool]:
    """Whether each is the first of a document: by its id, or after a blank row."""
    follows_blank = [True, *(not any(map(str.strip, row)) for row in rows)]
    return [isinstance(row, Opening) or blank for row, blank in zip(rows, follows_blank, strict=False)]


def without_ids(rows: Iterable[Row]) -> Iterator[Row]:
    """A row without an id goes on with the document, as under a spreadsheet's merged cell."""
    current = None
    for *sides, document in rows:
        yield sides if document.strip() in (current, "") else Opening(sides)
        current = document.strip() or current


def _documents(lines: Iterable[Row]) -> Iterator[Row]:
    document: list[str] = []
    characters = 0
    for row in chain(lines, [("",)]):
        (line,) = row
        if document and (characters > _MAX_DOCUMENT_CHARACTERS or not line.strip() or isinstance(row, Opening)):
            yield ("\n".join(document),)
            document, characters = [], 0
        if line.strip():
            document.append(line)
            characters += len(line)


class Reader:
    """Reads any of `sets`, whose files must have been fetched. Archives are unpacked into `work`."""

    def __init__(self, sets: Iterable[TextSet], work: Path) -> None:
        patterns: dict[Path, set[str]] = defaultdict(set)
        for address in addresses(sets):
            if address.member:
                for match in address.matches().values():
                    patterns[address.path(match)].add(str(address.member))
        self._members = cache(lambda archive: unpack(archive, patterns[archive], work))

    def _files(self, text_set: TextSet, columns: list[Column]) -> dict[tuple[str, ...], TextFile]:
        address, files = Address.of(text_set.root, columns[0].file), {}
        for key, match in address.matches().items():
            if not address.member:
                files[key] = text_file(text_set, columns, address.path(match), match)
                continue
            members = self._members(address.path(match))
            for inner, name in matching(address.member, members).items():
                files[key + inner] = text_file(text_set, columns, members[name], f"{match}::{name}")
        return files

    def aligned_files(self, text_set: TextSet) -> list[list[TextFile]]:
        sides = [self._files(text_set, columns) for columns in text_set.columns_by_file]
        for side in sides:
            for other, pattern in zip(sides, text_set.files, strict=True):
                for key in sorted(side.keys() - other.keys()):
                    raise PolymtError(f"{side[key].name} has no counterpart that matches {pattern}")
        return [[side[key] for side in sides] for key in sides[0]]

    def runs(self, text_set: TextSet) -> Iterator[Run]:
        """Use up each run before asking for the next."""
        groups = self.aligned_files(text_set)
        if text_set.entry.lines and len(groups) > 1:
            raise PolymtError(f"'{text_set.name}' has several files for each language, so `lines` is ambiguous")
        for files in groups:
            yield run_of(files, text_set)


def run_of(files: list[TextFile], text_set: TextSet) -> Run:
    rows = _in_range(read_rows(files), text_set, files[0].name) if text_set.entry.lines else read_rows(files)
    if text_set.modality or text_set.spelled_modality:
        rows = with_files_located(rows, text_set, files[0].path)
    if isinstance(text_set.entry.documents, DocumentIds):
        rows = without_ids(row for row in rows if row is not HEADER)
    if text_set.has_documents and not text_set.has_context and isinstance(text_set.entry, CorpusEntry):
        rows = _documents(rows)
    names = [file.name for file in files for _ in file.columns][: len(text_set.columns)]
    return Run(names, text_set.line_range[0], rows)


def _in_range(rows: Iterator[Row], text_set: TextSet, name: str) -> Iterator[Row]:
    """The files are read to their ends, because unequal lengths put any range in doubt."""
    (first, last), number = text_set.line_range, 0
    for number, row in enumerate(islice(rows, last), 1):
        if number >= first and row is not HEADER:
            yield row
    if number < (last or first):
        raise PolymtError(f"'{text_set.name}' asks for lines {text_set.entry.lines}, but {name} has {number:,}")
    for _ in rows:
        pass


def check_readable(sets: Iterable[TextSet]) -> None:
    for text_set in sets:
        if text_set.modality or text_set.spelled_modality:
            require_decoders(str(text_set.modality or text_set.spelled_modality))
            if any(address.url or address.member for address in addresses([text_set])):
                raise PolymtError(f"'{text_set.name}' names files, so it must lie unpacked on disk, with them")


def _located(name: str, table: Path) -> Path:
    """Beside the table, or as Common Voice has them."""
    plain, in_clips = (folder / name.strip().replace("\\", "/") for folder in (table.parent, table.parent / "clips"))
    return in_clips if os.path.exists(in_clips) and not os.path.exists(plain) else plain  # noqa: PTH110


def with_files_located(rows: Iterable[Row], text_set: TextSet, table: Path) -> Iterator[Row]:
    """Until shards are written, a row has only its file's name.

    A name becomes relative to the root, and is quoted so that cleaning leaves it as it is.
    """
    for name, *texts in rows:
        if MARK in name or not name.strip():
            yield [name, *texts]
        elif text_set.spelled_modality:
            yield [_spelled(_located(name, table), text_set)]
        else:
            yield [quote(os.path.relpath(_located(name, table).resolve(), Path(text_set.root).resolve())), *texts]


def _spelled(path: Path, text_set: TextSet) -> str:
    try:
        require_file(path)
        return MODALITIES[str(text_set.spelled_modality)]().spell(path, text_set)
    except UnusableFile as error:
        return unusable(error.rule, path.name)


def read_named(name: str, text_set: TextSet) -> bytes:
    assert text_set.modality
    return read_file(text_set.modality, Path(os.path.normpath(Path(text_set.root).resolve() / unquote(name))))
