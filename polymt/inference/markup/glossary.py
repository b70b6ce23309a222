"""Terms, and the translations that they must get."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from polymt.core.config.recipe import Column
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.formats import format_of, labels_in, read_rows
from polymt.data.formats.base import TextFile, blank_if_unusable, language_of_label, places_among
from polymt.data.formats.tables import Cells, head_of_table
from polymt.data.prepare.cleaning import normalized
from polymt.data.text.lines import ENCODING_ADVICE, normalize, open_bytes
from polymt.data.text.words import WORD

MOST_TERMS, MOST_WORDS_IN_A_TERM = 1_000_000, 50
_TERM_LABELS = {"source", "src", "term", "source term", "source text", "original"}
_TRANSLATION_LABELS = {"target", "tgt", "translation", "target term", "target text"}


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
        """A table whose header tells its columns; or else the terms, then their translations."""
        file = TextFile(path, str(path), format_of(str(path), path) or "tsv", [], encoding)
        try:
            glossary = cls(
                map(blank_if_unusable, read_rows([replace(file, columns=_columns(file, sources, to))])), str(path)
            )
        except PolymtError as error:
            raise PolymtError(
                str(error).replace(ENCODING_ADVICE, "Save it as UTF-8, or use translate --glossary-encoding.")
            ) from None
        if not glossary:
            raise PolymtError(f"{path} has no terms")
        return glossary


def _head(file: TextFile) -> list[Cells]:
    """The rows that may be its header. A memory has only the labels of its languages."""
    if file.format not in ("csv", "tsv", "xlsx"):
        return [(1, list(labels_in(file.path, file.format, file.encoding)))]
    with open_bytes(file.path) as stream:
        return [
            (line, cells) for line, cells in head_of_table(stream, file) if sum(map(bool, map(str.strip, cells))) > 1
        ]


def languages_of_header(path: Path) -> list[str]:
    head = _head(TextFile(path, str(path), format_of(str(path), path) or "tsv", []))
    found = (list(dict.fromkeys(filter(None, map(language_of_label, cells)))) for _, cells in head)
    return next((languages for languages in found if len(languages) > 1), [])


def _label_of(language: str, cells: list[str], file: TextFile) -> str | None:
    (place,) = places_among(replace(file, columns=[Column(language, language, file.name, None)]), cells)
    return None if place is None or cells[place].strip().lower() == "text" else cells[place]


def _columns(file: TextFile, sources: Sequence[str], to: str) -> list[Column]:
    def columns(*keys: str | int) -> list[Column]:
        return [Column(code, code, file.name, key) for code, key in zip((sources[0], to), keys, strict=True)]

    head = _head(file)
    for at, (_, cells) in enumerate(head):
        if len(set(map(language_of_label, cells))) == 1 and language_of_label(cells[0]):
            continue  # a term that is a language's name, as in German,Deutsch
        named = {code: label for code in sources if code != to and (label := _label_of(code, cells, file))}
        terms, translations = (
            [cell for cell in cells if cell.strip().lower() in labels] for labels in (_TERM_LABELS, _TRANSLATION_LABELS)
        )
        target = _label_of(to, cells, file) or next(iter(translations), None)
        terms = list(named.values()) or terms
        # Further down, a row of two cells is a term: "source" is a word too.
        if target and terms and (not at or named or len(cells) > 2):
            if len(named) > 1:
                raise PolymtError(
                    f"{file.name} has terms in {' and '.join(named)}. "
                    "Give the text's language with --from, or `source` in Python."
                )
            return columns(terms[0], target)
    line, first = head[0] if head else (1, [])
    languages = set(map(language_of_label, first)) - {None}
    if (len(languages) > 1 and not languages.isdisjoint([*sources, to])) or file.format not in ("csv", "tsv", "xlsx"):
        raise PolymtError(
            f"{file.name}:{line}: its header names {' and '.join(first)}, "
            f"and the translation is from {' or '.join(sources[:5])} into {to}"
        )
    if any(cell.strip() for _, cells in head for cell in cells[2:]):
        shown = ", ".join(repr(cell[:30]) for cell in first[:12])
        raise PolymtError(
            f"{file.name}:{line}: which of {shown} is the translation? "
            f"Add a header, as in source,target,note or {sources[0]},{to},note."
        )
    return columns(1, 2)
