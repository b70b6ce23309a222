"""Recordings and pictures to lines of text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from polymt.config.languages import IMAGE, SPEECH, medium_of, speech_in
from polymt.config.search import Search
from polymt.corpus.manifest import HeldOutSet
from polymt.decode.lines import CUT_OFF, Translations, translate_lines
from polymt.decode.searcher import Searcher
from polymt.decode.way import Way
from polymt.errors import PolymtError
from polymt.media.files import decoded, medium_by_name, read_medium, require_decoders
from polymt.parallel import in_lists_of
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


def _in_places(count: int, parts: Iterable[tuple[Sequence[int], Translations]]) -> Translations:
    """Each part comes with its lines' numbers. A line that is in none is blank."""
    whole = Translations([[("", 0.0)]] * count, defaultdict(set))
    for numbers, part in parts:
        for number, candidates in zip(numbers, part.candidates, strict=True):
            whole.candidates[number] = candidates
        for trouble, own in part.troubles.items():
            whole.troubles[trouble].update(numbers[at] for at in own)
    return whole


def translate_held_out(
    searcher: Searcher,
    held_out: HeldOutSet,
    lines: Sequence[str],
    source: str,
    to: str,
    search: Search,
    key: tuple[int | str, ...] = (),
) -> Translations:
    """One for each of `lines`, which are the set's own, of text or of a medium."""
    if not medium_of(source):
        return translate_lines(searcher, lines, source, to, search, key)
    parts = []
    for numbers in in_lists_of(_AT_ONCE, [number for number, line in enumerate(lines) if line]):
        stored = held_out.stored(lines[number] for number in numbers)
        parts.append((numbers, translate_stored(searcher, stored, source, to, search, (*key, numbers[0]))))
    return _in_places(len(lines), parts)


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


def _translate_alike(searcher: Searcher, way: Way, medium: str, paths: list[Path], first: int) -> Translations:
    require_decoders(medium)
    source, key = _source_of(searcher, medium, way), (way.seed, first)
    stored = [read_medium(medium, path) for path in paths]
    if not way.pivot:
        return translate_stored(searcher, stored, source, way.to, way.search, key, way.n_best)
    halfway = translate_stored(searcher, stored, source, way.pivot, way.search, key)
    done = translate_lines(searcher, halfway.lines, way.pivot, way.to, way.search, key, way.split, way.n_best)
    return _in_places(len(paths), [(range(len(paths)), leg) for leg in (halfway, done)])


def translate_media_files(searcher: Searcher, way: Way, paths: Sequence[Path]) -> Translations:
    by_medium = defaultdict(list)
    for number, path in enumerate(paths):
        if (medium := medium_by_name(path)) is None:
            raise PolymtError(f"{path} is not named as a WAV, FLAC, MP3, Ogg, PNG or JPEG")
        by_medium[medium].append(number)
    parts = [
        (numbers, _translate_alike(searcher, way, medium, [paths[number] for number in numbers], numbers[0]))
        for medium, own in by_medium.items()
        for numbers in in_lists_of(_AT_ONCE, own)
    ]
    return _in_places(len(paths), parts)
