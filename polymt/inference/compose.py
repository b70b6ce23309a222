"""A model's backends, each inside the wrappers that it needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from polymt.core.config.languages import is_text_to_text, modality_of
from polymt.core.registry import MULTIMODAL
from polymt.data.shards.manifest import HeldOutSet
from polymt.inference.backend import Backend, Line, Pivoting, Recasing, SentenceSplitting, Translation, numbered
from polymt.inference.context import WithPairs
from polymt.inference.detect import SourceDetection
from polymt.inference.markup.backend import KeepingMarkup, KeepingNumbers, pieces_of
from polymt.inference.markup.segments import Segment, parse_markup, text_of, written_line
from polymt.inference.neural import Neural, RetryingNeural
from polymt.inference.options import TranslateOptions
from polymt.inference.remote import remote
from polymt.inference.search.searcher import Searcher
from polymt.inference.statistical import Reranking, Statistical


@dataclass(frozen=True)
class BestSystem:
    """The neural model, unless a baseline did better on validation in that direction."""

    searcher: Searcher

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        if address := self.searcher.saved.address:
            return remote(address).translate(lines, options)
        if self.searcher.saved.reranks(options.source, options.to, options.search):
            return Reranking(self.searcher).translate(lines, options)
        if self.searcher.saved.uses_baseline(options.source, options.to, options.search):
            return Statistical(self.searcher.baseline).translate(lines, options)
        return RetryingNeural(self.searcher).translate(lines, options)


@dataclass(frozen=True)
class Remembering:
    """A line or a sentence that the translation memory has never reaches the model."""

    inner: Backend[Segment]
    searcher: Searcher

    def _pieces(self, segment: Segment, options: TranslateOptions) -> list[tuple[bool, Segment]]:
        """Each, and whether it is still to be translated."""
        if whole := options.memory.of_segment(segment):
            return [(False, whole)]
        pieces = list(pieces_of(segment, self.searcher.tokenizer, options))
        found = [options.memory.of_segment(parts) if is_text else None for is_text, parts in pieces]
        if not any(found):
            return [(True, segment)]
        return [(False, made) if made else piece for piece, made in zip(pieces, found, strict=True)]

    def translate(self, lines: Sequence[Line[Segment]], options: TranslateOptions) -> list[Translation[Segment]]:
        if not options.memory:
            return self.inner.translate(lines, options)
        divided = [(self._pieces(segment, options), number) for segment, number in lines]
        asked = [Line(parts, number) for pieces, number in divided for is_new, parts in pieces if is_new]
        translated, results = iter(self.inner.translate(asked, options)), []
        for pieces, _ in divided:
            made = [next(translated) if is_new else Translation([(parts, 0.0)]) for is_new, parts in pieces]
            segment, problems = [x for one in made for x in one.best], [x for one in made for x in one.problems]
            joined = Translation([(segment, min(one.candidates[0][1] for one in made))], frozenset(problems))
            results.append(made[0] if len(made) == 1 else joined)
        return results


def first_attempts(searcher: Searcher) -> Backend[str]:
    """The neural model's own output in one direction, with nothing mended."""
    return SentenceSplitting(WithPairs(Neural(searcher), searcher.tokenizer), searcher.tokenizer, searcher.longest)


def one_direction(searcher: Searcher) -> Backend[str]:
    """A language model has read text in every case."""
    tokenizer = searcher.tokenizer
    sentences = SentenceSplitting(WithPairs(BestSystem(searcher), tokenizer), tokenizer, searcher.longest)
    return sentences if tokenizer.template.chat else Recasing(sentences, tokenizer)


def corpus_backend(searcher: Searcher) -> Backend[str]:
    """For a corpus or a test set."""
    return Pivoting(one_direction(searcher), searcher.saved)


def full_backend(searcher: Searcher) -> Backend[Segment]:
    """For what people translate: in any of the model's languages, with numbers, inline markup and a glossary."""
    with_markup = KeepingNumbers(KeepingMarkup(corpus_backend(searcher), searcher), searcher.saved)
    return Remembering(SourceDetection(with_markup, searcher), searcher)


def translate_segments(
    searcher: Searcher,
    options: TranslateOptions,
    segments: Sequence[Segment],
    first: int = 0,
    before: Sequence[Segment] = (),
) -> list[Translation[Segment]]:
    """They are numbered from `first`. Those `before` them are only context."""
    if options.context:
        options = options.within(list(map(text_of, [*before, *segments])), first - len(before))
    return full_backend(searcher).translate(numbered(segments, first), options)


def translate_text(
    searcher: Searcher, options: TranslateOptions, texts: Iterable[str], first: int = 0, before: Sequence[str] = ()
) -> list[Translation[str]]:
    """A task such as summarising sees no markup in them."""
    segments: list[Segment] = [[text] if is_text_to_text(options.to) else parse_markup(text) for text in texts]
    translations = translate_segments(searcher, options, segments, first, list(map(parse_markup, before)))
    return [translation.map(written_line) for translation in translations]


def translate_held_out(
    searcher: Searcher, held_out: HeldOutSet, lines: Sequence[str], options: TranslateOptions, retries: bool = True
) -> list[Translation[str]]:
    """`lines` are the set's own, which may name files."""
    backend = one_direction(searcher) if retries else first_attempts(searcher)
    if not modality_of(str(options.source)):
        options = options.within(lines, starts=held_out.document_starts()) if options.context else options
        return Pivoting(backend, searcher.saved).translate(numbered(lines), options)
    backend = MULTIMODAL["backend"](RetryingNeural(searcher) if retries else Neural(searcher), backend, held_out.stored)
    return Pivoting(backend, searcher.saved).translate(numbered(lines), options)
