"""Recordings and pictures to lines of text."""

from collections.abc import Sequence
from pathlib import Path

from polymt.config.languages import IMAGE, SPEECH, medium_of, speech_in
from polymt.config.schema import Search
from polymt.corpus.manifest import HeldOutSet
from polymt.decode.lines import CUT_OFF, Translations, translate_lines
from polymt.decode.searcher import Searcher
from polymt.decode.way import Way
from polymt.errors import PolymtError
from polymt.media.files import decoded, medium_by_name, read_medium, require_decoders
from polymt.stream.media_rows import MediaSources

_AT_ONCE = 64


def translate_stored(
    searcher: Searcher,
    stored: Sequence[bytes],
    source: str,
    to: str,
    search: Search,
    key: tuple[int | str, ...],
    n_best: int | None = None,
) -> Translations:
    shapes = [member.shape for member in searcher.saved.members]
    sizes = {shape.image.size if shape.image else 0 for shape in shapes} if source == IMAGE else {0}
    if not all(shape.reads(source) for shape in shapes):
        raise PolymtError(f"this model has never trained on {'pictures' if source == IMAGE else 'recordings'}")
    if len(sizes) > 1:
        raise PolymtError("an ensemble's models must have one model.image.size")
    sources = MediaSources.holding(decoded(str(medium_of(source)), stored, sizes.pop()))
    found = searcher.translate(sources, source, to, search, key, scored=n_best is not None)
    candidates = [
        [(searcher.tokenizer.decode(each.tokens), each.score) for each in own[: n_best or 1]] for own in found
    ]
    return Translations(candidates, {CUT_OFF: {number for number, (best, *_) in enumerate(found) if best.cut_off}})


def translate_held_out(
    searcher: Searcher, held_out: HeldOutSet, source: str, to: str, search: Search, key: tuple[int | str, ...] = ()
) -> Translations:
    """One for each line, of text or of a medium."""
    lines = held_out.lines(source)
    if not medium_of(source):
        return translate_lines(searcher, lines, source, to, search, key)
    made, filled = (
        Translations([[("", 0.0)]] * len(lines), {CUT_OFF: set()}),
        [at for at, line in enumerate(lines) if line],
    )
    for start in range(0, len(filled), _AT_ONCE):
        part = filled[start : start + _AT_ONCE]
        found = translate_stored(searcher, held_out.stored(lines[at] for at in part), source, to, search, (*key, start))
        made.troubles[CUT_OFF].update(part[number] for number in found.troubles[CUT_OFF])
        for at, candidates in zip(part, found.candidates, strict=True):
            made.candidates[at] = candidates
    return made


def _source_of(searcher: Searcher, medium: str, way: Way) -> str:
    """What is spoken matters only to a model that is told its source's language."""
    if medium == IMAGE:
        return IMAGE
    heard = {source for source, _ in searcher.saved.history.supervised if medium_of(source) == SPEECH}
    if way.source or len(heard) == 1:
        return speech_in(way.source) if way.source else heard.pop()
    if heard and (searcher.tokenizer.needs_source or way.search.vote):
        raise PolymtError("this model must be told what language is spoken: give --from, or `source` in Python")
    return speech_in(way.to)


def translate_file(searcher: Searcher, way: Way, path: Path) -> Translations:
    if (medium := medium_by_name(path)) is None:
        raise PolymtError(f"{path} is not named as a WAV, FLAC, MP3, Ogg, PNG or JPEG")
    require_decoders(medium)
    source, stored = _source_of(searcher, medium, way), [read_medium(medium, path)]
    if not way.pivot:
        return translate_stored(searcher, stored, source, way.to, way.search, (way.seed,), way.n_best)
    lines = translate_stored(searcher, stored, source, way.pivot, way.search, (way.seed,)).lines
    return translate_lines(searcher, lines, way.pivot, way.to, way.search, (way.seed,), way.split, way.n_best)
