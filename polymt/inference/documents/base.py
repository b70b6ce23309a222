"""A document's bytes to text and back, and how most formats change it: in place, with all else kept."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, Self

import regex

from polymt.core.config.languages import language_if_any
from polymt.core.errors import PolymtError
from polymt.data.text.lines import decode_lines
from polymt.data.text.words import has_letters
from polymt.inference.markup.segments import Segment, text_of

MOST_BYTES = 64 << 20  # a document is held whole

_NO_TEXT = regex.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
)  # they would break some formats


@dataclass(frozen=True)
class DocumentFile:
    text: str  # its lines end in LF
    line_end: str
    has_byte_order_mark: bool

    @classmethod
    def read(cls, stream: IO[bytes], name: str, encoding: str) -> Self:
        if len(content := stream.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise PolymtError(f"{name} is over {MOST_BYTES >> 20} MB, too large for a document. Divide it.")
        text = "\n".join(decode_lines(io.BytesIO(content), name, encoding)).replace("\r", "\n")
        whole = content.decode(encoding)
        return cls(
            text + ("\n" if whole.endswith("\n") else ""),
            "\r\n" if "\r\n" in whole else "\n",
            whole.startswith("\ufeff"),
        )

    def bytes_of(self, text: str, encoding: str = "utf-8") -> bytes:
        text = ("\ufeff" if self.has_byte_order_mark else "") + text.replace("\n", self.line_end)
        return text.encode(encoding, "xmlcharrefreplace")


def language_named(code: str) -> str | None:
    """As a document may name it: `sr@latin` is sr-Latn, and `de_DE.UTF-8@euro` is de."""
    return language_if_any(code) or language_if_any(regex.sub(r"[.@].*", "", code))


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
    spans = [[span for span in of_document if has_letters(text_of(span.segment))] for of_document in spans]
    translated, results = iter(job.translate([span.segment for of_document in spans for span in of_document])), []
    for document, of_document in zip(documents, spans, strict=True):
        parts, done = [], 0
        for span in of_document:
            parts += [document[done : span.start], span.write(next(translated))]
            done = span.stop
        results.append("".join([*parts, document[done:]]))
    return results


def with_spans_translated(document: str, spans: Sequence[Span], job: Job) -> str:
    return each_with_spans_translated([document], [spans], job)[0]
