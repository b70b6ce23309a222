"""Terms, and the translations that they must get."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from polymt.core.config.recipe import Column
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.formats import format_of, labels_in, read_rows
from polymt.data.formats.base import Row, TextFile, blank_if_unusable, language_of_label
from polymt.data.prepare.cleaning import normalized
from polymt.data.text.lines import normalize
from polymt.data.text.words import WORD

MOST_TERMS, MOST_WORDS_IN_A_TERM = 1_000_000, 50
_HEADERS = {("source", "target"), ("src", "tgt"), ("term", "translation"), ("source term", "target term")}


class Term(NamedTuple):
    start: int  # among a text's words
    stop: int
    translation: str


def key_of(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(normalize(word).casefold().replace("’", "'") for word in words)


class Glossary:
    def __init__(self, entries: Iterable[Sequence[str]] = (), name: str = "the glossary") -> None:
        """Where terms differ only in their letter case, as US and us do, a text must match that too."""
        self._entries: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
        self._lengths: dict[str, set[int]] = {}  # of the terms that begin with a word
        blank = 0
        for number, row in enumerate(entries, 1):
            (term, translation) = normalized(row)
            if not (term and translation):
                blank += bool(term or translation)
                continue
            words = tuple(WORD.findall(term))
            if len(words) > MOST_WORDS_IN_A_TERM or number > MOST_TERMS:
                raise PolymtError(
                    f"{name} may have {MOST_TERMS:,} terms of {MOST_WORDS_IN_A_TERM} words: '{term[:80]}'"
                )
            if (other := self._entries.setdefault(key_of(words), {}).setdefault(words, translation)) != translation:
                raise PolymtError(f"{name} gives '{term}' two translations: '{other}' and '{translation}'. Keep one.")
            self._lengths.setdefault(key_of(words)[0], set()).add(len(words))
        if blank:
            warn(f"{name}: left out {blank:,} rows that lack the term or its translation")

    def __bool__(self) -> bool:
        return bool(self._entries)

    def terms_in(self, words: Sequence[str]) -> list[Term]:
        """From the left, the longest first, and never overlapping."""
        keys, terms = key_of(words), list[Term]()
        for start, key in enumerate(keys):
            if terms and start < terms[-1].stop:
                continue
            for stop in sorted((start + length for length in self._lengths.get(key, ())), reverse=True):
                if stop <= len(keys) and (spellings := self._entries.get(keys[start:stop])):
                    terms.append(
                        Term(start, stop, spellings.get(tuple(words[start:stop]), next(iter(spellings.values()))))
                    )
                    break
        return terms

    @classmethod
    def read(cls, path: Path, sources: Sequence[str], to: str, encoding: str = "utf-8") -> Self:
        """A table whose header names `to` and one of `sources`; or else the terms, then their translations."""
        file = TextFile(path, str(path), format_of(str(path), path) or "tsv", [], encoding)
        glossary = cls(map(blank_if_unusable, _rows(file, sources, to)), str(path))
        if not glossary:
            raise PolymtError(f"{path} has no terms")
        return glossary


def languages_of_header(path: Path) -> list[str]:
    labels = labels_in(path, format_of(str(path), path) or "tsv", "utf-8")
    return list(dict.fromkeys(filter(None, map(language_of_label, labels))))


def _rows(file: TextFile, sources: Sequence[str], to: str) -> Iterator[Row]:
    for source in sources:
        rows = read_rows([replace(file, columns=[Column(code, code, file.name, None) for code in (source, to)])])
        with suppress(PolymtError, StopIteration):  # its header does not name these two
            return chain([next(rows)], rows)
    numbered = [Column(code, code, file.name, at) for at, code in enumerate((sources[0], to), 1)]
    rows = (row for row in read_rows([replace(file, columns=numbered)]) if any(row))
    first = next(rows, ("", ""))
    named = set(map(language_of_label, first))
    if len(named - {None}) == 2 and not named.isdisjoint([*sources, to]):
        raise PolymtError(f"{file.name}:1: its header names {' and '.join(first)}, and the translation is into {to}")
    return rows if tuple(cell.strip().lower() for cell in first) in _HEADERS else chain([first], rows)
