"""What the server can be asked, apart from HTTP."""

import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import permutations
from pathlib import Path
from typing import Any

import regex

from polymt.core.config.languages import Direction, english_name, is_text_to_text, known_language, known_source
from polymt.core.config.load import check_values
from polymt.core.config.stages import Search
from polymt.core.console import collected_warnings, warn
from polymt.core.errors import GpuFailed, PolymtError
from polymt.core.files import run_holding
from polymt.core.parallel import in_lists_of
from polymt.inference.backend import count_problems
from polymt.inference.compose import translate_segments, translate_text
from polymt.inference.detect import Guess, detect, detect_sources
from polymt.inference.documents import html, translate_document
from polymt.inference.documents.base import Job
from polymt.inference.documents.encoding import DocumentFile
from polymt.inference.markup.glossary import Glossary, languages_of_header
from polymt.inference.markup.segments import Segment, parse_markup, text_of, written_line
from polymt.inference.options import TranslateOptions, check_abilities, checked_options, require_translator
from polymt.inference.search.beam import LogitConstraints
from polymt.inference.server.scheduler import ContinuousSearcher

MOST_CHARACTERS_OF_FILE = 1_000_000  # of its text
_SEGMENTS_AT_ONCE, _SEGMENTS_TO_TELL = 256, 200
_TAG = regex.compile(r"<[^<>]*>")
_LIBRETRANSLATES_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}


@dataclass(frozen=True)
class Question:
    texts: list[str]
    source: str | None  # None if each text's is to be detected
    target: str
    is_html: bool = False
    alternatives: int = 0

    @property
    def size(self) -> int:
        """In characters. Even an empty text takes some work."""
        return sum(len(text) + 20 for text in self.texts)


@dataclass(frozen=True)
class Upload:
    name: str
    format: str | None  # None for plain lines
    content: bytes
    source: str | None
    target: str


@dataclass(frozen=True)
class Answer:
    translations: list[list[str]]  # for each text, best first
    sources: list[Guess]
    warnings: list[str]


def _worded(warnings: Counter[str]) -> list[str]:
    return [f"{count:,} lines {what}" for what, count in warnings.items()]


class Service:
    def __init__(
        self, searcher: ContinuousSearcher, search: dict[str, Any], context: int = 0, glossary: Path | None = None
    ) -> None:
        require_translator(searcher.saved)
        self._searcher, self._search, self._context = searcher, search, context
        self._options = lru_cache(maxsize=1024)(self._checked_options)
        self._glossaries = self._glossaries_in(glossary) if glossary else {}
        searcher.run(searcher.load)
        check_abilities(searcher.saved, check_values(Search, "serve", search), context)
        if searcher.saved.config.is_joinable:
            self._warm_up()
        self.detect("so that the identifier is loaded before the first request")

    def _glossaries_in(self, path: Path) -> dict[Direction, Glossary]:
        """By direction. Unless the model has only one, the file's header must say which its terms are for."""
        languages = [code for code in languages_of_header(path) if code in self._targets]
        every = [(source, to) for source, targets in self._targets.items() for to in targets if to != source]
        directions = [(source, to) for source, to in permutations(languages, 2) if to in self._targets[source]]
        if not (directions or len(every) == 1):
            raise PolymtError(f"{path}:1: its header must name two or more of the model's languages, as in en,de")
        found = {}
        for source, to in directions or every:
            try:
                found[source, to] = Glossary.read(path, [source], to)
            except PolymtError as error:  # two terms may share a translation, which makes the way back ambiguous
                if not found:
                    raise
                warn(f"{source}-{to} has no glossary: {error}")
        return found

    @property
    def name(self) -> str:
        """Without the folders above it, which are no client's business."""
        model = self._searcher.saved
        return (
            str(model.history.imported) if model.address else (run_holding(model.folder) or model.folder.resolve()).name
        )

    def _warm_up(self) -> None:
        tokenizer, source = self._searcher.tokenizer, next(iter(self._targets))
        for prefix_length in {
            len(tokenizer.special_tokens(source, target).decoder_prefix) for target in tokenizer.languages
        }:
            self._searcher.warm_up(LogitConstraints(Search(**self._search), tokenizer.never_generated), prefix_length)

    @property
    def failure(self) -> GpuFailed | None:
        """After one, nothing more can be translated."""
        return self._searcher.failure

    @cached_property
    def _targets(self) -> dict[str, list[str]]:
        """By source."""
        model, languages = self._searcher.saved, self._searcher.tokenizer.languages
        sources = [code for code in languages if not is_text_to_text(code)]
        if self._searcher.tokenizer.template.chat:  # it can be asked for any, and has hundreds
            return dict.fromkeys(sources, list(filter(model.can_write, languages)))  # noqa: RUF024
        return {source: [to for to in languages if model.pivots(source, to) is not None] for source in sources}

    def languages(self) -> list[dict[str, Any]]:
        return [
            {"code": code, "name": english_name(code), "targets": self._targets.get(code, [])}
            for code in self._searcher.tokenizer.languages
        ]

    def language(self, code: str, is_source: bool = False) -> str:
        find = known_source if is_source else known_language
        with suppress(PolymtError):
            return find(_LIBRETRANSLATES_CODES.get(code, code), self._searcher.tokenizer.languages)
        raise PolymtError(f"{code[:40]} is not supported")

    def detect(self, text: str) -> Guess:
        return detect(self._searcher, [text], list(self._targets))[0]

    def _checked_options(self, source: str, target: str, alternatives: int) -> TranslateOptions:
        if target not in self._targets.get(source, ()):
            raise PolymtError(
                f"{english_name(target)} ({target}) is not available from {english_name(source)} ({source})"
            )
        n_best = min(1 + alternatives, self._search["beam"]) if alternatives else None
        search, model = self._search, self._searcher.saved
        if not {source, target} <= Search(**search).examples.keys():  # they are for another direction
            search = search | {"examples": {}, "shots": None}
        options = checked_options(
            model, target, None if model.address else n_best, source, context=self._context, **search
        )
        return replace(options, glossary=self._glossaries.get((source, target), options.glossary))

    def _sources(self, question: Question) -> list[Guess]:
        texts, target = question.texts, question.target
        usable = [source for source, targets in self._targets.items() if target in targets and source != target]
        if not usable:
            raise PolymtError(f"{english_name(target)} ({target}) is not available as a target")
        shown = [_TAG.sub(" ", text) for text in texts] if question.is_html else texts
        return detect_sources(self._searcher, shown, usable, [code for code in self._targets if code not in usable])

    def _translate(
        self, texts: list[str], options: TranslateOptions, is_html: bool, warnings: Counter[str]
    ) -> list[list[str]]:
        def translate_all(segments: list[Segment]) -> list[Segment]:
            found = translate_segments(self._searcher, options, segments)
            warnings.update(count_problems(found))
            return [translation.best for translation in found]

        if is_html:
            return [[page] for page in html.convert_all(texts, Job("q", options.source, options.to, translate_all))]
        found = translate_text(self._searcher, options, texts)
        warnings.update(count_problems(found))
        return [[text for text, _ in translation.candidates] for translation in found]

    def answer_file(self, upload: Upload, client_has_gone: threading.Event) -> tuple[bytes, list[str]]:
        """Its translation, and any warnings."""
        warnings, source, characters = Counter[str](), upload.source, 0

        def translate_all(segments: list[Segment]) -> list[Segment]:
            nonlocal source, characters
            texts = list(map(text_of, segments))
            if (characters := characters + sum(map(len, texts))) > MOST_CHARACTERS_OF_FILE:
                raise PolymtError(f"{upload.name} has over {MOST_CHARACTERS_OF_FILE:,} characters to translate")
            if segments and not source:
                ((source, _),) = self._sources(Question([" ".join(texts[:_SEGMENTS_TO_TELL])], None, upload.target))
            if source == upload.target:
                raise PolymtError(f"{upload.name} is already in {source}")
            found = []
            for some in in_lists_of(_SEGMENTS_AT_ONCE, segments):
                found += translate_segments(self._searcher, self._options(source, upload.target, 0), some)
            warnings.update(count_problems(found))
            return [translation.best for translation in found]

        job = Job(upload.name, source, upload.target, translate_all)
        with self._searcher.for_client(client_has_gone), collected_warnings() as messages:
            if upload.format:
                made = translate_document(upload.content, upload.format, job)
            else:
                file = DocumentFile.read(upload.content, upload.name, "utf-8")
                lines = job.translate(list(map(parse_markup, file.text.split("\n"))))
                made = file.bytes_of("\n".join(map(written_line, lines)), upload.name)
        return made, [*_worded(warnings), *messages]

    def answer(self, question: Question, client_has_gone: threading.Event) -> Answer:
        """Many threads may call it at once."""
        texts, target, warnings = question.texts, question.target, Counter[str]()
        with self._searcher.for_client(client_has_gone), collected_warnings() as messages:
            sources = [(question.source, 1.0)] * len(texts) if question.source else self._sources(question)
            translations = [[text] for text in texts]
            for source in sorted({source for source, _ in sources} - {target}):
                places = [at for at, (language, _) in enumerate(sources) if language == source]
                options = self._options(source, target, question.alternatives)
                found = self._translate([texts[at] for at in places], options, question.is_html, warnings)
                for at, candidates in zip(places, found, strict=True):
                    translations[at] = candidates
        return Answer(translations, sources, [*_worded(warnings), *messages])
