"""Recordings and pictures to lines of text, and a picture's upper half to the whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from polymt.core.config.languages import IMAGE, NO_LANGUAGE, SPEECH, modality_of, modality_of_file, speech_in
from polymt.core.config.stages import Search
from polymt.core.errors import PolymtError, UnusableFile
from polymt.core.files import require_writable, write_bytes
from polymt.core.parallel import in_lists_of
from polymt.data.modalities import attached_sources, read_file, require_decoders, require_file
from polymt.inference.backend import Backend, Line, Pivoting, Translation
from polymt.inference.compose import one_direction
from polymt.inference.neural import Neural, RetryingNeural
from polymt.inference.options import TranslateOptions, legs_of
from polymt.inference.prompts import continue_prompts
from polymt.inference.search.searcher import Searcher
from polymt.models.io.saved import SavedModel
from polymt.multimodal.image import DIGITS_PER_PIXEL, line_as_png, picture_as_line

_AT_ONCE = 64


@dataclass(frozen=True)
class FileBackend:
    """A `Backend` whose lines may stand for recordings or pictures. An empty one is translated as a blank."""

    neural: Neural
    for_text: Backend[str]  # for the legs after a pivot
    read: Callable[[list[Any]], Iterable[bytes]]  # what some lines stand for, as a shard would store it

    def translate(self, lines: Sequence[Line[Any]], options: TranslateOptions) -> list[Translation[str]]:
        source, members = str(options.source), self.neural.searcher.saved.members
        if not modality_of(source):
            return self.for_text.translate(lines, options)
        _require_encoder(members, source)
        if source == IMAGE and len({member.config.modalities[IMAGE]["size"] for member in members}) > 1:
            raise PolymtError("an ensemble's models must have one model.image.size")
        found = [Translation([("", 0.0)])] * len(lines)
        for places in in_lists_of(_AT_ONCE, [at for at, line in enumerate(lines) if line.content]):
            stored = self.read([lines[at].content for at in places])
            sources = attached_sources(source, stored, members[0].config.modalities)
            numbers = np.array([lines[at].number for at in places])
            for at, translation in zip(places, self.neural.translate_ids(sources, numbers, options), strict=True):
                found[at] = translation
        return found


def _require_encoder(members: Sequence[SavedModel], source: str) -> None:
    if not all(member.config.reads(source) for member in members):
        raise PolymtError(f"this model has never trained on {'pictures' if source == IMAGE else 'recordings'}")


def _source_for(model: SavedModel, modality: str, options: TranslateOptions) -> str:
    """What is spoken matters only where it changes the route, or to a model that is told its source's language."""
    sources = sorted({source for source, _ in model.history.supervised if modality_of(source) == modality})
    if modality == SPEECH and options.source:
        sources = [speech_in(options.source)]
    sources = sources or [IMAGE if modality == IMAGE else speech_in(options.to)]
    _require_encoder(model.members, sources[0])
    routes = {tuple(to for _, to in legs_of(model, replace(options, source=source))) for source in sources}
    if len(routes) > 1 or (len(sources) > 1 and (model.tokenizer.needs_source or options.search.vote)):
        raise PolymtError("this model must be told what language is spoken: give --from, or `source` in Python")
    return sources[0]


def translate_media(
    searcher: Searcher, options: TranslateOptions, paths: Sequence[Path], first: int = 0
) -> tuple[list[Translation[str]], dict[int, str]]:
    """Also, by their places, why some files cannot be read. Those get blank lines. `first` is the first's number."""
    backend = Pivoting(FileBackend(RetryingNeural(searcher), one_direction(searcher), list), searcher.saved)
    by_modality, found, unreadable = defaultdict(list), dict[int, Translation[str]](), {}
    for at, path in enumerate(paths):
        if (modality := modality_of_file(path)) is None:
            raise PolymtError(f"{path} is not named as a WAV, FLAC, MP3, Ogg, PNG or JPEG")
        by_modality[modality].append(at)
    for modality, all_places in by_modality.items():
        require_decoders(modality)
        from_modality = replace(options, source=_source_for(searcher.saved, modality, options))
        for places in in_lists_of(_AT_ONCE, all_places):
            lines = []
            for at in places:
                try:
                    lines.append(Line(read_file(modality, paths[at]), first + at))
                except UnusableFile as problem:
                    lines.append(Line(b"", first + at))
                    unreadable[at] = str(problem)
            found.update(zip(places, backend.translate(lines, from_modality), strict=True))
    return [found[at] for at in range(len(paths))], unreadable


def complete_pictures(
    searcher: Searcher, files: Sequence[Path], out: Path | None, search: Search, seed: int, overwrite: bool
) -> None:
    if searcher.tokenizer.fixed_length is None:
        raise PolymtError("this model continues the lines of stdin. Pictures and --out are for one with a palette.")
    size = math.isqrt(searcher.tokenizer.fixed_length)
    if not files or out is None:
        raise PolymtError("this model completes pictures: name some, and a folder for the results with --out")
    if size**2 > searcher.longest:
        raise PolymtError(f"a picture has {size**2:,} pixels, and this model has room for {searcher.longest:,} tokens")
    require_decoders(IMAGE)
    places = [out / f"{file.stem}.png" for file in files]
    require_writable(places, files, overwrite)
    given, halves = size // 2 * size, []
    for file in files:
        require_file(file)
        halves.append(picture_as_line(file, size)[: given * DIGITS_PER_PIXEL])
    for place, line in zip(
        places, continue_prompts(searcher, halves, NO_LANGUAGE, search, size**2 - given, seed, 1), strict=True
    ):
        write_bytes(place, line_as_png(line, size))
        print(place)
