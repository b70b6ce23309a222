"""How the formats change a document: in place, with all else kept."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from polymt.core.config.languages import are_same_language, language_if_any, script_of
from polymt.core.console import say, warn
from polymt.core.errors import PolymtError
from polymt.data.text.words import has_letters
from polymt.inference.markup.memory import Memory
from polymt.inference.markup.segments import Segment, text_of, written

# They would break some formats.
_NO_TEXT = regex.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\p{Cs}]")
_WORD = regex.compile(r"[\p{L}\p{N}]")
_RIGHT_TO_LEFT = {"Adlm", "Arab", "Hebr", "Mand", "Nkoo", "Rohg", "Samr", "Syrc", "Thaa", "Yezi"}


def language_named(code: str) -> str | None:
    """As a document may name it: `sr@latin` is sr-Latn, and `de_DE.UTF-8@euro` is de."""
    return language_if_any(code) or language_if_any(regex.sub(r"[.@].*", "", code))


def names_another(code: str, language: str) -> bool:
    return (named := language_named(code)) is not None and not are_same_language(named, language)


def is_right_to_left(language: str) -> bool:
    return script_of(language) in _RIGHT_TO_LEFT


def has_words(segment: Segment) -> bool:
    return _WORD.search(text_of(segment)) is not None


def is_copy(translated: Segment, original: Segment) -> bool:
    return translated is original or written(translated).split() == written(original).split()


@dataclass(frozen=True)
class Job:
    name: str  # of the document, for messages
    source: str | None
    to: str
    translate_all: Callable[[list[Segment]], list[Segment]]
    memory: Memory = field(default_factory=Memory)
    earlier: tuple[str, str] | None = None  # the name and text of a translation that is to be brought up to date
    lost: list[str] = field(default_factory=list)  # gets the keys of its translations that have no place any more

    def translate(self, segments: Sequence[Segment]) -> list[Segment]:
        """One without letters stays as it is. So does one whose translation has no words: a structure may need them."""
        places = [at for at, segment in enumerate(segments) if has_letters(text_of(segment))]
        results, failed = list(segments), 0
        for at, made in zip(places, self.translate_all([segments[at] for at in places]), strict=True):
            made = [_as_text(part) if isinstance(part, str) else part for part in made]
            if has_words(made):
                results[at] = made
            else:
                failed += 1
        if failed:
            warn(f"{self.name}: {failed:,} of {len(places):,} texts got no words, and stay as they were")
        return results

    def in_another_language(self, code: str) -> PolymtError:
        assert self.earlier
        return PolymtError(f"{self.earlier[0]} is in {code}, and cannot be brought up to date in {self.to}")

    def say_kept(self, kept: int, total: int, what: str) -> None:
        if kept:
            say(f"{self.name}: kept the translations that {kept:,} of {total:,} {what} had")


def _as_text(text: str) -> str:
    return text if text.isprintable() else _NO_TEXT.sub("", text.replace("\n", " "))


Converter = Callable[[str, Job], str]  # a document, whose lines end in LF, to its translation
Edit = tuple[int, int, str]  # what stands in place of a stretch


def edited(document: str, edits: Iterable[Edit]) -> str:
    parts, done = [], 0
    for start, stop, text in sorted(edits, key=lambda edit: edit[:2]):
        parts += [document[done:start], text]
        done = stop
    return "".join([*parts, document[done:]])


class Span(NamedTuple):
    """A stretch of a document."""

    start: int
    stop: int
    segment: Segment
    write: Callable[[Segment], str]  # it escapes the text


def edits_of(spans: Sequence[Sequence[Span]], job: Job) -> list[list[Edit]]:
    """For several documents, which are translated together. Where nothing has changed, the bytes stay."""
    translated = iter(job.translate([span.segment for of_document in spans for span in of_document]))
    return [
        [
            (span.start, span.stop, span.write(made))
            for span, made in zip(of_document, translated, strict=False)
            if not is_copy(made, span.segment)
        ]
        for of_document in spans
    ]


def with_spans_translated(document: str, spans: Sequence[Span], job: Job) -> str:
    return edited(document, edits_of([spans], job)[0])
