"""The one interface of all that translates, and the wrappers that pivot, split sentences and recase.

`inference/compose.py` puts the wrappers together.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import regex

from polymt.core.config.languages import is_text_to_text
from polymt.data.text.identify import identify
from polymt.data.text.pieces import UNK
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import capitalized, lower, may_have_sentences, sentence_separator, split_sentences, upper
from polymt.inference.options import TranslateOptions, legs_of
from polymt.models.io.saved import SavedModel

Content = TypeVar("Content")  # text, a `Segment` of text and inline markup, or a file's content

CUT_OFF = "reached the length limit, and were cut off"

_WORD = regex.compile(r"(?<!\w['’-]?)[\p{LC}\p{M}]++(?:['’-][\p{LC}\p{M}]++)*+(?!\w)")  # X1 and MP3 are none
_SMALL_WORD = regex.compile(r"(?<![\w'’-])\p{Ll}{5}")  # a title may leave shorter ones in lower case
_GREEK_VOWEL = regex.compile("[αεηιουω]")
_LONGEST_WORD, _COST_OF_UNKNOWN = 40, 4
_FREQUENT_PIECES = 0.15  # the first of a vocabulary's


class Line(NamedTuple, Generic[Content]):
    content: Content
    number: int  # its samples depend on this, and on no other line


@dataclass(frozen=True)
class Translation(Generic[Content]):
    candidates: list[tuple[Content, float]]  # with their scores, best first
    problems: frozenset[str] = frozenset()  # for warnings, such as "lost a number"
    via: tuple[str, ...] = ()  # the text in each pivot's language

    @property
    def best(self) -> Content:
        return self.candidates[0][0]

    def map(self, change: Callable[[Content], Any]) -> "Translation[Any]":
        return Translation([(change(content), score) for content, score in self.candidates], self.problems, self.via)

    def with_problems(self, problems: Iterable[str]) -> Self:
        return replace(self, problems=self.problems.union(problems))


class Backend(Protocol[Content]):
    def translate(self, lines: Sequence[Line[Content]], options: TranslateOptions) -> list[Translation[Content]]:
        """One for each line."""


def numbered(contents: Iterable[Content], first: int = 0) -> list[Line[Content]]:
    return [Line(content, number) for number, content in enumerate(contents, first)]


def count_problems(translations: Iterable[Translation[Any]]) -> Counter[str]:
    return Counter(problem for translation in translations for problem in sorted(translation.problems))


def joined(parts: Sequence[Translation[str]], options: TranslateOptions) -> Translation[str]:
    """The best ways to take one candidate for each part of a line. The line scores the mean of its parts."""
    if len(parts) == 1:
        return parts[0]
    best: list[tuple[float, tuple]] = [(0.0, ())]  # a score, and a linked list of texts from last to first
    for part in parts:
        longer = [(total + score, (text, chosen)) for total, chosen in best for text, score in part.candidates]
        best = sorted(longer, key=lambda scored: -scored[0])[: options.n_best or 1]
    candidates = []
    for total, chosen in best:
        texts = []
        while chosen:
            text, chosen = chosen
            texts.append(text)
        candidates.append((sentence_separator(options.to).join(reversed(texts)), total / max(len(parts), 1)))
    return Translation(candidates, frozenset(problem for part in parts for problem in part.problems))


def sentences_in(tokenizer: Tokenizer, line: str, source: str | None) -> list[str]:
    if source or not may_have_sentences(line):
        return split_sentences(line, source or "")
    return split_sentences(line, identify([line[:1000]], tokenizer.languages)[0], is_guessed=True)


@dataclass(frozen=True)
class SentenceSplitting:
    """A line's sentences are translated one by one. Text-to-text input stays whole."""

    inner: Backend[str]
    tokenizer: Tokenizer
    longest: int  # in tokens. A longer line is split even without `options.split`

    def _sentences(self, text: str, options: TranslateOptions) -> list[str]:
        if is_text_to_text(options.to) or not may_have_sentences(text):
            return [text]
        if options.split or len(self.tokenizer.encode([text], options.source)[0]) > self.longest:
            return sentences_in(self.tokenizer, text, options.source)
        return [text]

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        by_line = [
            [Line(sentence.strip(), number) for sentence in self._sentences(text.strip(), options) if sentence.strip()]
            for text, number in lines
        ]
        translations = iter(self.inner.translate(list(chain.from_iterable(by_line)), options))
        return [joined(list(islice(translations, len(sentences))), options) for sentences in by_line]


@dataclass(frozen=True)
class Pivoting:
    """Takes the model's route from the source language to the target. A leg's input is the last leg's output."""

    inner: Backend[Any]
    model: SavedModel

    def translate(self, lines: Sequence[Line[Any]], options: TranslateOptions) -> list[Translation[Any]]:
        (source, to), *later = legs_of(self.model, options)
        leg = replace(options, source=source, to=to, n_best=None if later else options.n_best)
        translations = self.inner.translate(lines, leg)
        for number, (source, to) in enumerate(later, 1):
            leg = replace(options, source=source, to=to, n_best=options.n_best if number == len(later) else None)
            leg = replace(leg, document=options.document._replace(lines={}))  # those are in the first language
            given = [Line(before.best, line.number) for before, line in zip(translations, lines, strict=True)]
            translations = [
                Translation(now.candidates, now.problems | before.problems, (*before.via, before.best))
                for before, now in zip(translations, self.inner.translate(given, leg), strict=True)
            ]
        return translations


class Recased(NamedTuple):
    text: str
    was_upper: bool


class _Forms(NamedTuple):
    small: str
    capital: str
    saved_by_capital: int  # in pieces
    is_frequent: bool  # such a word has a piece with a capital only because it begins sentences


def _small_forms(word: str) -> Iterator[str]:
    """Capitals do not show a dotless i, a sharp s or a Greek accent."""
    yield (small := lower(word, "en"))
    if word.isupper():
        yield from (lower(word, "tr"), small.replace("ss", "ß"))
        for vowel in _GREEK_VOWEL.finditer(small[:_LONGEST_WORD]):
            yield unicodedata.normalize("NFC", f"{small[: vowel.end()]}\u0301{small[vowel.end() :]}")


def _costs(tokenizer: Tokenizer, texts: list[str], language: str | None) -> list[int]:
    encoded = tokenizer.encode(texts, language)
    return [len(ids) + _COST_OF_UNKNOWN * (ids.count(UNK) + int(tokenizer.is_byte[ids].sum())) for ids in encoded]


@lru_cache(maxsize=1 << 16)
def _forms(tokenizer: Tokenizer, word: str, language: str | None) -> _Forms:
    small = list(dict.fromkeys(_small_forms(word)))
    capital = [word[0] + form[1:] for form in small] if word[0].isupper() else list(map(capitalized, small))
    capital = [*("-".join(map(capitalized, form.split("-"))) for form in capital), *capital]
    (small_cost, best_small), (capital_cost, best_capital), (own_cost, _) = (
        min(zip(_costs(tokenizer, forms, language), forms, strict=True), key=lambda costed: costed[0])
        for forms in (small, capital, [word])
    )
    if own_cost < min(small_cost, capital_cost) or not (word.isupper() or word.istitle() or word[1:].islower()):
        return _Forms(word, word, 0, is_frequent=False)  # such as NATO, or iPhone
    (ids,) = tokenizer.encode([best_small], language)
    is_frequent = len(ids) == 1 and ids[0] < _FREQUENT_PIECES * len(tokenizer)
    return _Forms(best_small, best_capital, small_cost - capital_cost, is_frequent)


def _usual_words(tokenizer: Tokenizer, words: list[str], language: str | None) -> Iterator[str]:
    first, *others = (_forms(tokenizer, word, language) for word in words)
    yield first.capital if first.saved_by_capital > -_COST_OF_UNKNOWN else first.small
    marks_nouns = any(
        forms.saved_by_capital > 0 for forms in others
    )  # then it may give a capital to every noun, as German does
    for forms in others:
        may_be_noun = marks_nouns and forms.saved_by_capital == 0 and not forms.is_frequent and len(forms.small) > 2
        yield forms.capital if forms.saved_by_capital > 0 or may_be_noun else forms.small


def in_usual_case(tokenizer: Tokenizer, line: str, language: str | None) -> Recased:
    """Any other line stays as it is, and so does one that the vocabulary holds just as well."""
    if line.islower() or _SMALL_WORD.search(line):
        return Recased(line, False)
    words = _WORD.findall(line)
    if 2 * sum(map(len, words)) <= sum(map(str.isalpha, line)):  # an acronym, in a script without capitals
        return Recased(line, False)
    is_upper = all(word.isupper() for word in words) and any(len(word) > 1 for word in words)
    if not (is_upper or 2 * sum(word[0].isupper() for word in words[1:]) >= len(words) > 1):
        return Recased(line, False)
    usual = _usual_words(tokenizer, words, language)
    recased = _WORD.sub(lambda _: next(usual), line)
    before, after = _costs(tokenizer, [line, recased], language)
    return Recased(recased, is_upper) if after < before else Recased(line, False)


@dataclass(frozen=True)
class Recasing:
    """UPPER CASE and Title Case reach the model in the case that it was trained on. Upper case is then restored.

    Its vocabulary tells which case that is: a word's usual form takes the fewest pieces.
    """

    inner: Backend[str]
    tokenizer: Tokenizer

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        if is_text_to_text(options.to):
            return self.inner.translate(lines, options)
        recased = [in_usual_case(self.tokenizer, text.strip(), options.source) for text, _ in lines]
        usual = [Line(text, line.number) for (text, _), line in zip(recased, lines, strict=True)]
        return [
            translation.map(lambda text: upper(text, options.to)) if was_upper else translation
            for (_, was_upper), translation in zip(recased, self.inner.translate(usual, options), strict=True)
        ]
