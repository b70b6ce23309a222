"""Segments to translated segments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np

from polymt.config.languages import is_text_to_text
from polymt.decode.lines import Candidate, Translations, sentences_in, translate_lines
from polymt.decode.protected.alignment import alignments
from polymt.decode.protected.placing import NoRoom, with_marks
from polymt.decode.protected.sentences import Sentence, in_sentences, sentence_of
from polymt.decode.protected.terms import with_terms, words_of
from polymt.decode.searcher import Searcher
from polymt.decode.way import Way
from polymt.text.marks import PLACEHOLDER_OR_TAG, Mark, Segment, marked, takes_its_turn, text_of, written
from polymt.text.sentences import sentence_separator
from polymt.text.words import WORD, has_letters

Scored = tuple[Segment, float]


class _Draft(NamedTuple):
    """A sentence's translation, before its marks and terms are put in."""

    number: int
    sentence: Sentence
    middle: str  # in the pivot's language; or else the source itself
    output: str
    score: float
    troubles: list[str]


def _is_edge(part: str | Mark) -> bool:
    return part.isspace() or not part if isinstance(part, str) else part.role != "word"


def _peeled(parts: Segment) -> tuple[Segment, Segment, Segment]:
    """The spaces and marks before the text, the text, and those after it. A pair around some of the words stays in."""
    inner = [at for at, part in enumerate(parts) if not _is_edge(part)]
    start, stop, waiting = inner[0], inner[-1] + 1, []
    for at, part in enumerate(parts):
        if isinstance(part, Mark) and part.role == "open":
            waiting.append(at)
        elif isinstance(part, Mark) and part.role == "close" and waiting:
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


class SegmentTranslator:
    def __init__(self, searcher: Searcher, way: Way) -> None:
        self._searcher, self._way = searcher, way
        self.warnings = Counter[str]()

    def _lines(self, lines: Sequence[str], way: Way) -> tuple[Translations, Sequence[str]]:
        """With the lines in the pivot's language, if there is one."""
        troubles: dict[str, set[int]] = {}
        if way.pivot:
            first, _ = self._lines(lines, replace(way, to=way.pivot, pivot=None, n_best=None))
            lines, troubles = first.lines, first.troubles
        source = way.pivot or way.source
        done = translate_lines(self._searcher, lines, source, way.to, way.search, (way.seed,), way.split, way.n_best)
        both = {trouble: own | done.troubles.get(trouble, set()) for trouble, own in troubles.items()}
        return replace(done, troubles=done.troubles | both), lines

    def unprotected(self, lines: Sequence[str]) -> list[list[Candidate]]:
        done, _ = self._lines(lines, self._way)
        self.warnings += done.warnings
        return done.candidates

    def _alignments(self, drafts: Sequence[_Draft]) -> list[np.ndarray]:
        way, searcher = self._way, self._searcher
        last = alignments(searcher, [(draft.middle, draft.output) for draft in drafts], way.pivot or way.source, way.to)
        if not way.pivot:
            return last
        first = alignments(searcher, [(draft.sentence.text, draft.middle) for draft in drafts], way.source, way.pivot)
        return [second_leg @ first_leg for second_leg, first_leg in zip(last, first, strict=True)]

    def _drafts(self, sentences: dict[int, Sentence]) -> Iterator[_Draft]:
        """Of those whose stand-ins were copied."""
        texts = [sentence.text for sentence in sentences.values()]
        done, middles = self._lines(texts, replace(self._way, split=False, n_best=self._way.n_best and 1))
        for at, (number, sentence) in enumerate(sentences.items()):
            (output, score), middle = done.candidates[at][0], middles[at]
            output = PLACEHOLDER_OR_TAG.sub("", output).strip()  # the model must not add any
            troubles = [trouble for trouble, lines in done.troubles.items() if at in lines]
            if not (output and middle.strip()):
                middle, output, troubles = sentence.text, sentence.text, ["got no translation, and are as they were"]
            counts = Counter(WORD.findall(output))
            if all(counts[name] == 1 for name in sentence.stand_ins):
                yield _Draft(number, sentence, middle, output, score, troubles)

    def _attempt(self, sentences: dict[int, Sentence]) -> Iterator[tuple[int, Scored]]:
        """It leaves out those whose stand-ins were not copied, or whose marks find no room."""
        drafts = list(self._drafts(sentences))
        placing = [draft for draft in drafts if draft.sentence.marks or draft.sentence.terms]
        aligned = dict(zip((draft.number for draft in placing), self._alignments(placing), strict=True))
        for number, sentence, _, output, score, troubles in drafts:
            alignment = aligned.get(number, np.zeros((len(WORD.findall(output)), len(sentence.words))))
            words = with_terms(words_of(output, alignment, sentence), sentence)
            with suppress(NoRoom):
                yield number, (_in_turn(with_marks(words, sentence), sentence.parts), score)
                self.warnings.update(troubles)

    def _sentences(self, sentences: Sequence[Segment]) -> list[Scored]:
        """With stand-ins; failing that without them; and failing that, each stretch between marks on its own."""
        glossary = self._way.glossary
        first = {number: sentence_of(parts, glossary, uses_stand_ins=True) for number, parts in enumerate(sentences)}
        done = dict(self._attempt(first))
        failed = [number for number in first if number not in done and first[number].stand_ins]
        done |= self._attempt({number: sentence_of(sentences[number], glossary, False) for number in failed})

        stretches = {
            number: [replace(part, role="wall") if isinstance(part, Mark) else part for part in parts]
            for number, parts in enumerate(sentences)
            if number not in done
        }
        if stretches:
            done |= zip(stretches, (best for best, *_ in self(list(stretches.values()))), strict=True)
        return [done[number] for number in range(len(sentences))]

    def _pieces(self, segment: Segment) -> Iterator[tuple[bool, Segment]]:
        """Each sentence, and what lies between them; and whether it is to be translated."""

        def split(text: str) -> list[str]:
            return sentences_in(self._searcher, text, self._way.source) if self._way.split else [text]

        for is_wall, run in groupby(segment, lambda part: isinstance(part, Mark) and part.role == "wall"):
            parts = list(run)
            sentences = [parts] if is_wall else list(in_sentences(parts, self._way.glossary, split))
            for number, sentence in enumerate(sentences, 1):
                if not has_letters(text_of(sentence)):
                    yield False, sentence
                    continue
                before, text, after = _peeled(sentence)
                if number < len(sentences) and not any(isinstance(part, Mark) for part in after):
                    after = [sentence_separator(self._way.to)]
                yield from ((False, before), (True, text), (False, after))

    def _is_plain(self, segment: Segment) -> bool:
        if not all(isinstance(part, str) for part in segment):
            return False
        return not (self._way.glossary and self._way.glossary.terms_in(WORD.findall(text_of(segment))))

    def __call__(self, segments: Sequence[Segment]) -> list[list[Scored]]:
        """Each one's candidates, best first. One with marks or terms has only the best."""
        results: dict[int, list[Scored]] = {}
        plain = {number: text_of(segment) for number, segment in enumerate(segments) if self._is_plain(segment)}
        found = self.unprotected([text if has_letters(text) else "" for text in plain.values()])
        for (number, text), candidates in zip(plain.items(), found, strict=True):
            before, after = text.removesuffix(text.lstrip()), text.removeprefix(text.rstrip())
            results[number] = [([before + own + after if has_letters(text) else text], x) for own, x in candidates]

        pieces = {number: list(self._pieces(each)) for number, each in enumerate(segments) if number not in plain}
        sentences = [parts for own in pieces.values() for is_text, parts in own if is_text]
        translated = iter(self._sentences(sentences) if sentences else [])
        for number, own in pieces.items():
            segment, scores = Segment(), []
            for is_text, parts in own:
                if is_text:
                    parts, score = next(translated)
                    scores.append(score)
                segment += parts
            results[number] = [(segment, fmean(scores or [0]))]
        return [results[number] for number in range(len(segments))]


def translate_text(searcher: Searcher, way: Way, lines: Sequence[str]) -> tuple[list[list[Candidate]], Counter[str]]:
    """Each line's candidates, and how many lines had each trouble. A task such as summarising protects nothing."""
    translator = SegmentTranslator(searcher, way)
    if is_text_to_text(way.to):
        return translator.unprotected(lines), translator.warnings
    found = translator([marked(line) for line in lines])
    return [[(written(segment), score) for segment, score in own] for own in found], +translator.warnings
