"""What the server can be asked, apart from HTTP."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from polymt.config.languages import english_name, is_text_to_text, known_language, language_if_any, without_region
from polymt.decode.protected.segments import SegmentTranslator, translate_text
from polymt.decode.searcher import Searcher
from polymt.decode.way import Way, checked_way, require_translator
from polymt.documents import Job, converter_for
from polymt.errors import PolymtError
from polymt.text.identify import likeliest
from polymt.text.marks import Segment

Answer = list[list[str]] | Exception  # for each text its translations, best first
_LIBRETRANSLATES_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}


@dataclass(frozen=True)
class Question:
    texts: list[str]
    source: str
    target: str
    is_html: bool = False
    alternatives: int = 0

    @property
    def size(self) -> int:
        """In characters. Even an empty text takes some work."""
        return sum(len(text) + 20 for text in self.texts)


class Service:
    def __init__(self, searcher: Searcher, search: dict[str, Any]) -> None:
        require_translator(searcher.saved)
        self._searcher, self._search = searcher, search
        searcher.load()
        self.detect("so that the identifier is loaded before the first request")

    @cached_property
    def _targets(self) -> dict[str, list[str]]:
        """By source. A model that was imported for a few directions, or a baseline, has no others."""
        model, languages = self._searcher.saved, self._searcher.tokenizer.languages
        history, written = model.history, [code for code in languages if model.can_write(code)] or languages
        is_narrow = history.knows_import or model.shape.is_baseline

        def can(source: str, target: str) -> bool:
            return (
                not is_narrow
                or history.kind((source, target)) != "zero-shot"
                or history.goes_through(history.best_pivot(), source, target)
            )

        sources = [code for code in languages if not is_text_to_text(code)]
        return {source: [target for target in written if target == source or can(source, target)] for source in sources}

    def languages(self) -> list[dict[str, Any]]:
        return [
            {"code": code, "name": english_name(code), "targets": self._targets.get(code, [])}
            for code in self._searcher.tokenizer.languages
        ]

    def language(self, code: str) -> str:
        """A region that the model does not have is ignored, since browsers send en-GB."""
        known, code = self._searcher.tokenizer.languages, _LIBRETRANSLATES_CODES.get(code, code)
        with suppress(PolymtError):
            return known_language(code, known)
        with suppress(PolymtError):
            return known_language(without_region(language_if_any(code) or ""), known)
        raise PolymtError(f"{code[:40]} is not supported")

    def detect(self, text: str) -> dict[str, Any]:
        language, probability = likeliest(text[:2000], list(self._targets))
        return {"confidence": round(100 * probability, 1), "language": language}

    def _way(self, question: Question) -> Way:
        n_best = min(1 + question.alternatives, self._search["beam"]) if question.alternatives else None
        return checked_way(self._searcher.saved, question.target, n_best, question.source, **self._search)

    def _page(self, text: str, way: Way) -> str:
        def translate_all(segments: list[Segment]) -> list[Segment]:
            return [best for (best, _), *_ in SegmentTranslator(self._searcher, way)(segments)]

        return converter_for("html")(text, Job("q", way.source, way.to, translate_all))

    def _alike(self, questions: Sequence[Question]) -> list[list[list[str]]]:
        first, texts = questions[0], [text for question in questions for text in question.texts]
        if first.source == first.target:
            found = [[text] for text in texts]
        elif first.is_html:
            found = [[self._page(text, self._way(first))] for text in texts]
        else:
            found = [[text for text, _ in own] for own in translate_text(self._searcher, self._way(first), texts)[0]]
        each = iter(found)
        return [[next(each) for _ in question.texts] for question in questions]

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """Those of one direction are translated together. If that fails, one bad question must not fail the others."""
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for at, question in enumerate(questions):
            alike[question.source, question.target, question.is_html, question.alternatives].append(at)
        answers: dict[int, Answer] = {}
        for places in alike.values():
            try:
                answers.update(zip(places, self._alike([questions[at] for at in places]), strict=True))
            except Exception as error:
                answers.update({at: self.answer([questions[at]])[0] if places[1:] else error for at in places})
        return [answers[at] for at in range(len(questions))]
