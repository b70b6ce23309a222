"""What a format is given, and how most of them change a document: in place, with every other character kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from polymt.text.marks import Segment, text_of
from polymt.text.words import has_letters

_NO_TEXT = regex.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
)  # they would break some formats


@dataclass(frozen=True)
class Job:
    name: str  # of the document, for messages
    source: str | None
    to: str
    translate_all: Callable[[list[Segment]], list[Segment]]

    def translate(self, segments: Sequence[Segment]) -> list[Segment]:
        """One whose translation has no text stays as it was, since a document's structure may depend on that."""
        results = []
        for original, made in zip(segments, self.translate_all(list(segments)), strict=True):
            made = [_NO_TEXT.sub("", part) if isinstance(part, str) else part for part in made]
            results.append(made if text_of(made).strip() else original)
        return results


Converter = Callable[[str, Job], str]  # a document, whose lines end in LF, to its translation


class Span(NamedTuple):
    """A stretch of a document."""

    start: int
    stop: int
    segment: Segment
    write: Callable[[Segment], str]  # it escapes the text


def each_with_spans_translated(documents: Sequence[str], spans: Sequence[Sequence[Span]], job: Job) -> list[str]:
    """All are translated together. Each document's spans must be in order."""
    spans = [[span for span in own if has_letters(text_of(span.segment))] for own in spans]
    translated, results = iter(job.translate([span.segment for own in spans for span in own])), []
    for document, own in zip(documents, spans, strict=True):
        parts, done = [], 0
        for span in own:
            parts += [document[done : span.start], span.write(next(translated))]
            done = span.stop
        results.append("".join([*parts, document[done:]]))
    return results


def with_spans_translated(document: str, spans: Sequence[Span], job: Job) -> str:
    return each_with_spans_translated([document], [spans], job)[0]
