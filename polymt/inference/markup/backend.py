"""The backends that keep inline markup, glossary terms and numbers. Plain text passes straight through them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, reduce
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex
from babel.numbers import format_compact_decimal
from unicode_rbnf import FormatPurpose, RbnfEngine
from unicode_rbnf.engine import RbnfError

from polymt.core.config.languages import base_language, is_text_to_text, locale_of
from polymt.data.text.pieces import UNK
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import UNSPACED, WORD, has_letters, sentence_separator
from polymt.inference.backend import Backend, Line, Translation, sentences_in
from polymt.inference.markup.alignment import alignments
from polymt.inference.markup.glossary import Glossary
from polymt.inference.markup.placing import NoRoom, with_markup, with_terms, words_of
from polymt.inference.markup.segments import PLACEHOLDER_OR_TAG, Markup, Segment, takes_its_turn, text_of
from polymt.inference.markup.sentences import Sentence, in_sentences, sentence_of
from polymt.inference.options import TranslateOptions, legs_of
from polymt.inference.search.searcher import Searcher
from polymt.models.io.saved import SavedModel

Place = tuple[int, int]  # a sentence's: its line's, and its own within that

_CARRIED = "carried"  # the name of such markup
_MOST_ATTEMPTS = 4  # with some numbers carried, a model may lose others
_UNSPELLABLE = "have words that the model's tokenizer cannot spell, which were left as they are"
_GROUP = r"[.,'\u00a0\u202f ]\d{3}(?!\d)"
_LETTERS = rf"[^\W{UNSPACED}]+"
# A word, with the rest of its number and its currency; or any other sign.
_WORD = regex.compile(
    rf"(?:\p{{Sc}}\s?(?=\d))?{_LETTERS}(?:(?<=\d)(?:{_GROUP}|[.,:]\d{_LETTERS}|[.,:]\d))*+(?:(?<=\d)\s?\p{{Sc}}(?!\s?\d))?|(?=\S)\X"
)
_DIGITS, _GROUPED = regex.compile(r"\d{1,30}"), regex.compile(rf"(?<!\d)\d{{1,3}}(?:{_GROUP}){{1,9}}")
_CURRENCY = regex.compile(r"\p{Sc}")
_TIME = regex.compile(r"(?i)\d[:h]\d\d|\d\s?[ap]\.?\s?m\b")
_WITH_OWN_UNITS = ("zh", "zh-Hant", "ja", "ko", "hi")  # tried where the source's language is not given
_MONTHS = _HOURS = 12
_LARGEST_SPELT_OUT, _LETTERS_OF_STEM = 1000, 4


class _Draft(NamedTuple):
    """A sentence's translation, before its markup and terms are put in."""

    place: Place
    sentence: Sentence
    texts: list[str]  # the source, the same in each pivot's language, and the translation
    score: float
    problems: frozenset[str]


@dataclass(frozen=True)
class KeepingMarkup:
    inner: Backend[str]
    searcher: Searcher  # whose attention tells where markup belongs

    def translate(self, lines: Sequence[Line[Segment]], options: TranslateOptions) -> list[Translation[Segment]]:
        """A line with markup or terms gets only its best candidate."""
        plain = [at for at, line in enumerate(lines) if _is_plain(line.content, options.glossary)]
        found = dict(zip(plain, self._plain([lines[at] for at in plain], options), strict=True))
        pieces = {
            at: list(pieces_of(line.content, self.searcher.tokenizer, options))
            for at, line in enumerate(lines)
            if at not in found
        }
        sentences = {
            (at, number): Line(parts, lines[at].number)
            for at, of_line in pieces.items()
            for number, (is_text, parts) in enumerate(of_line)
            if is_text
        }
        translated = self._sentences(sentences, options) if sentences else {}
        for at, of_line in pieces.items():
            segment, scores, problems = Segment(), [], frozenset[str]()
            for number, (is_text, parts) in enumerate(of_line):
                if is_text:
                    parts, score = translated[at, number].candidates[0]
                    scores.append(score)
                    problems |= translated[at, number].problems
                segment += parts
            found[at] = Translation([(segment, fmean(scores or [0]))], problems)
        return [found[at] for at in range(len(lines))]

    def _plain(self, lines: Sequence[Line[Segment]], options: TranslateOptions) -> list[Translation[Segment]]:
        """A line without letters stays as it is, and so do the spaces around any other."""
        texts = [Line(text_of(segment), number) for segment, number in lines]
        if is_text_to_text(options.to):
            return [translation.map(lambda text: [text]) for translation in self.inner.translate(texts, options)]
        given = [Line(text if has_letters(text) else "", number) for text, number in texts]
        return [
            translation.map(partial(_in_place_of, text))
            for (text, _), translation in zip(texts, self.inner.translate(given, options), strict=True)
        ]

    def _sentences(
        self, sentences: dict[Place, Line[Segment]], options: TranslateOptions
    ) -> dict[Place, Translation[Segment]]:
        """With placeholders; failing that without them; and failing that, each stretch between markup on its own."""

        def as_shown(place: Place, uses_placeholders: bool) -> Line[Sentence]:
            parts, number = sentences[place]
            return Line(sentence_of(parts, options.glossary, uses_placeholders), number)

        first = {place: as_shown(place, uses_placeholders=True) for place in sentences}
        done = self._attempt(first, options)
        failed = [place for place in first if place not in done and first[place].content.placeholders]
        done |= self._attempt({place: as_shown(place, uses_placeholders=False) for place in failed}, options)
        walled = {
            place: Line([replace(part, role="wall") if isinstance(part, Markup) else part for part in parts], number)
            for place, (parts, number) in sentences.items()
            if place not in done
        }
        return done | dict(zip(walled, self.translate(list(walled.values()), options), strict=True)) if walled else done

    def _attempt(
        self, sentences: dict[Place, Line[Sentence]], options: TranslateOptions
    ) -> dict[Place, Translation[Segment]]:
        """It leaves out those whose placeholders were not copied, or whose markup finds no room."""
        drafts, done = list(self._drafts(sentences, options)), {}
        placing = [draft for draft in drafts if draft.sentence.markups or draft.sentence.terms]
        aligned = dict(zip((draft.place for draft in placing), self._alignments(placing, options), strict=True))
        for place, sentence, (*_, output), score, problems in drafts:
            alignment = aligned.get(place, np.zeros((len(WORD.findall(output)), len(sentence.words))))
            words = with_terms(words_of(output, alignment, sentence), sentence)
            with suppress(NoRoom):
                done[place] = Translation([(_in_turn(with_markup(words, sentence), sentence.parts), score)], problems)
        return done

    def _drafts(self, sentences: dict[Place, Line[Sentence]], options: TranslateOptions) -> Iterator[_Draft]:
        """Of those whose placeholders were copied."""
        lines = [Line(sentence.text, number) for sentence, number in sentences.values()]
        translations = self.inner.translate(lines, replace(options, split=False))
        for (place, (sentence, _)), translation in zip(sentences.items(), translations, strict=True):
            (output, score), problems = translation.candidates[0], translation.problems
            output = PLACEHOLDER_OR_TAG.sub("", output).strip()  # the model must add none
            texts = [sentence.text, *translation.via, output]
            if not all(map(str.strip, texts)):
                texts, problems = [sentence.text] * len(texts), frozenset(["got no translation, and are as they were"])
            counts = Counter(WORD.findall(texts[-1]))
            if all(counts[name] == 1 for name in sentence.placeholders):
                yield _Draft(place, sentence, texts, score, problems)

    def _alignments(self, drafts: Sequence[_Draft], options: TranslateOptions) -> list[np.ndarray]:
        by_leg = [
            alignments(self.searcher, [(draft.texts[at], draft.texts[at + 1]) for draft in drafts], *leg)
            for at, leg in enumerate(legs_of(self.searcher.saved, options))
        ]
        return [reduce(np.matmul, reversed(of_draft)) for of_draft in zip(*by_leg, strict=True)]


def pieces_of(segment: Segment, tokenizer: Tokenizer, options: TranslateOptions) -> Iterator[tuple[bool, Segment]]:
    """Each sentence, and what lies between them; and whether it is to be translated."""

    def split(text: str) -> list[str]:
        return sentences_in(tokenizer, text, options.source) if options.split else [text]

    for is_wall, run in groupby(segment, lambda part: isinstance(part, Markup) and part.role == "wall"):
        parts = list(run)
        sentences = [parts] if is_wall else list(in_sentences(parts, options.glossary, split))
        for number, sentence in enumerate(sentences, 1):
            if not has_letters(text_of(sentence)):
                yield False, sentence
                continue
            before, text, after = _peeled(sentence)
            if number < len(sentences) and not any(isinstance(part, Markup) for part in after):
                after = [sentence_separator(options.to)]
            yield from ((False, before), (True, text), (False, after))


def _is_plain(segment: Segment, glossary: Glossary) -> bool:
    if not all(isinstance(part, str) for part in segment):
        return False
    return not (glossary and glossary.terms_in(WORD.findall(text_of(segment))))


def _in_place_of(source: str, translation: str) -> Segment:
    if not has_letters(source):
        return [source]
    return [source.removesuffix(source.lstrip()) + translation + source.removeprefix(source.rstrip())]


def _is_edge(part: str | Markup) -> bool:
    return part.isspace() or not part if isinstance(part, str) else part.role != "word"


def _peeled(parts: Segment) -> tuple[Segment, Segment, Segment]:
    """The spaces and markup before the text, the text, and those after it. A pair around some of the words stays in."""
    inner = [at for at, part in enumerate(parts) if not _is_edge(part)]
    start, stop, waiting = inner[0], inner[-1] + 1, []
    for at, part in enumerate(parts):
        if isinstance(part, Markup) and part.role == "open":
            waiting.append(at)
        elif isinstance(part, Markup) and part.role == "close" and waiting:
            opened = waiting.pop()
            if inner[0] < opened <= inner[-1] or inner[0] < at <= inner[-1]:
                start, stop = min(start, opened), max(stop, at + 1)
    before, text, after = parts[:start], parts[start:stop], parts[stop:]
    if isinstance(first := text[0], str):
        text[0] = first.lstrip()
        before.append(first.removesuffix(first.lstrip()))
    if isinstance(last := text[-1], str):
        text[-1] = last.rstrip()
        after.insert(0, last.removeprefix(last.rstrip()))
    return before, text, after


def _in_turn(translated: Segment, original: Segment) -> Segment:
    turns = filter(takes_its_turn, original)
    return [next(turns) if takes_its_turn(part) else part for part in translated]


def unspellable(tokenizer: Tokenizer, text: str, is_imported: bool) -> set[str]:
    """Words with a character that is <unk>. A model that was imported without bytes cannot spell a name in them."""
    if not (is_imported and any(map(tokenizer.lacks, set(text) - {" "}))):
        return set()
    words = [word for word in _WORD.findall(tokenizer.with_known_punctuation(text)) if any(map(tokenizer.lacks, word))]
    has_new_bytes = tokenizer.template.base is not None
    return {
        word
        for word, ids in zip(words, tokenizer.encode(words), strict=True)
        if UNK in ids or (has_new_bytes and (word[0].isupper() or not word.isalpha()))
    }


def _values(text: str) -> tuple[set[int], set[int]]:
    """Of its runs of digits, in any script; and of those that thousands separators join."""
    grouped = ("".join(_DIGITS.findall(number)) for number in _GROUPED.findall(text))
    return set(map(int, _DIGITS.findall(text))), set(map(int, grouped))


@cache
def _speller(language: str) -> RbnfEngine | None:
    known = RbnfEngine.get_supported_languages()
    code = next((name for name in (language.replace("-", "_"), base_language(language)) if name in known), None)
    return RbnfEngine.for_language(code) if code else None


@lru_cache(maxsize=4096)
def _in_words(number: int, language: str) -> regex.Pattern[str] | None:
    """How CLDR writes it, or the month that has its number, with room for another ending."""
    speller, locale, forms = _speller(language), locale_of(language), set[str]()
    if speller is None or number > _LARGEST_SPELT_OUT:
        return None
    for purpose in (FormatPurpose.CARDINAL, FormatPurpose.ORDINAL):
        with suppress(RbnfError, ValueError):  # not every language has rules for ordinals
            forms.update(speller.format_number(number, purpose).text_by_ruleset.values())
    if locale and 1 <= number <= _MONTHS:
        forms.update(locale.months["format"][width][number].rstrip(".") for width in ("wide", "abbreviated"))
    stems = {form[: max(len(form) - 1, _LETTERS_OF_STEM)] for form in forms}
    start, end = rf"(?<![^\W{UNSPACED}])", rf"(?![^\W{UNSPACED}]{{4}})"
    return regex.compile(rf"{start}\L<stems>{end}", regex.IGNORECASE, stems=stems)


@cache
def _units(language: str) -> set[str]:
    """Its words for large numbers, unless they are powers of 1,000. A million is 100万, or in Hindi 10 lakh."""
    if (locale := locale_of(language)) is None or _DIGITS.findall(format_compact_decimal(10**6, locale=locale)) == [
        "1"
    ]:
        return set()
    written = (format_compact_decimal(10**power, format_type="long", locale=locale) for power in range(3, 13))
    return {unit for form in written if (unit := regex.sub(r"[^\p{L}\p{M}]", "", form))}


def _is_written_otherwise(number: int, new: set[int], has_time: bool, output: str, to: str) -> bool:
    """On another clock, as a year with or without its century, or in words. `new` are the output's own numbers."""
    if has_time and number <= 2 * _HOURS and not new.isdisjoint((number - _HOURS, number + _HOURS)):
        return True
    for century in (1900, 2000):
        if (10 <= number < 100 and century + number in new) or (
            10 <= number - century < 100 and number - century in new
        ):
            return True
    if (words := _in_words(number, to)) and words.search(output):
        return True
    # One may be an article, and zero an empty "10:00". Where no words are known, any small number may be one.
    return (not new or (has_time and not number)) and number <= (1 if _speller(to) else _MONTHS)


def lost_numbers(text: str, output: str, source: str | None, to: str) -> set[str]:
    """The words of `text` with a number or an amount of money that its translation lacks."""
    if not _DIGITS.search(text):
        return set()
    found, lost, has_time = set.union(*_values(output)), set(), bool(_TIME.search(f"{text} {output}"))
    new = found - set.union(*_values(text))
    has_units = any(unit in text for code in ([source] if source else _WITH_OWN_UNITS) for unit in _units(code))
    has_units |= any(unit in output for unit in _units(to))
    digits = "".join(str(int(digit)) for digit in regex.findall(r"\d", output))
    for word in set(filter(_DIGITS.search, _WORD.findall(text))):
        runs, grouped = _values(word)
        missing = (grouped or runs) - found if not runs <= found else set()
        if has_units:  # then only the digits that count must be there
            missing = {number for number in missing if str(number).rstrip("0") not in digits}
        is_kept = all(_is_written_otherwise(number, new, has_time, output, to) for number in missing)
        if not (is_kept and all(sign in output for sign in _CURRENCY.findall(word))):
            lost.add(word)
    return lost


def _carrying(text: str, words: Collection[str]) -> Iterator[str | Markup]:
    done = 0
    for found in _WORD.finditer(text):
        if found[0] in words:
            yield from (text[done : found.start()], Markup(found[0], "word", _CARRIED))
            done = found.end()
    yield text[done:]


def with_carried(segment: Segment, words: Collection[str]) -> Segment:
    """Those words become placeholders, which always reach the translation."""
    if not words:
        return segment
    return [
        piece for part in segment for piece in (_carrying(part, words) if isinstance(part, str) else [part]) if piece
    ]


def as_text_again(segment: Segment) -> Segment:
    return [part.text if isinstance(part, Markup) and part.name == _CARRIED else part for part in segment]


@dataclass(frozen=True)
class KeepingNumbers:
    """A line that lost a number is translated again, with that number as a placeholder."""

    inner: Backend[Segment]
    model: SavedModel

    def translate(self, lines: Sequence[Line[Segment]], options: TranslateOptions) -> list[Translation[Segment]]:
        if is_text_to_text(options.to):
            return self.inner.translate(lines, options)
        texts, found = [text_of(segment) for segment, _ in lines], dict[int, Translation[Segment]]()
        unspelt = [unspellable(self.model.tokenizer, text, bool(self.model.history.imported)) for text in texts]
        carried = dict(enumerate(unspelt))  # for the lines that are still to be translated
        for _ in range(_MOST_ATTEMPTS):
            given = [Line(with_carried(lines[at].content, words), lines[at].number) for at, words in carried.items()]
            for at, translation in zip(list(carried), self.inner.translate(given, options), strict=True):
                found[at] = translation.map(as_text_again) if carried[at] else translation
                lost = lost_numbers(texts[at], text_of(found[at].best), options.source, options.to)
                if lost <= carried[at]:
                    del carried[at]
                else:
                    carried[at] = carried[at] | lost
            if not carried:
                break
        for at in carried:
            found[at] = found[at].with_problems(["lost a number"])
        return [found[at].with_problems([_UNSPELLABLE]) if words else found[at] for at, words in enumerate(unspelt)]
