"""What the server can be asked, apart from HTTP."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from polymt.config.languages import english_name, is_text_to_text, known_language, language_if_any, without_region
from polymt.config.search import Search
from polymt.decode.moves import Rules
from polymt.decode.protected.segments import SegmentTranslator, translate_text
from polymt.decode.way import Way, checked_way, require_translator
from polymt.documents import Job, html
from polymt.errors import GpuFailed, PolymtError
from polymt.serve.scheduler import ContinuousSearcher
from polymt.text.identify import likeliest
from polymt.text.marks import Segment

Answer = list[list[str]]  # for each text its translations, best first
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
    def __init__(self, searcher: ContinuousSearcher, search: dict[str, Any]) -> None:
        require_translator(searcher.saved)
        self._searcher, self._search = searcher, search
        self._way = lru_cache(maxsize=1024)(self._checked_way)
        searcher.run(searcher.load)
        if not searcher.saved.shape.is_baseline:
            self._warm_up()
        self.detect("so that the identifier is loaded before the first request")

    def _warm_up(self) -> None:
        tokenizer, source = self._searcher.tokenizer, next(iter(self._targets))
        for opening in {len(tokenizer.frame(source, target).opening) for target in tokenizer.languages}:
            self._searcher.warm_up(Rules(Search(**self._search), tokenizer.never_generated), opening)

    @property
    def failure(self) -> GpuFailed | None:
        """After one, nothing more can be translated."""
        return self._searcher.failure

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

    def _checked_way(self, source: str, target: str, alternatives: int) -> Way:
        n_best = min(1 + alternatives, self._search["beam"]) if alternatives else None
        return checked_way(self._searcher.saved, target, n_best, source, **self._search)

    def _pages(self, texts: list[str], way: Way) -> list[str]:
        def translate_all(segments: list[Segment]) -> list[Segment]:
            return [best for (best, _), *_ in SegmentTranslator(self._searcher, way)(segments)]

        return html.convert_all(texts, Job("q", way.source, way.to, translate_all))

    def answer(self, question: Question, client_has_gone: threading.Event) -> Answer:
        """Many threads may call it at once."""
        if question.source == question.target:
            return [[text] for text in question.texts]
        way = self._way(question.source, question.target, question.alternatives)
        with self._searcher.for_client(client_has_gone):
            if question.is_html:
                return [[page] for page in self._pages(question.texts, way)]
            return [[text for text, _ in own] for own in translate_text(self._searcher, way, question.texts)[0]]
