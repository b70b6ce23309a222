"""Translating files, or stdin: lines as they come, and documents whole."""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Generic, NamedTuple, TypeVar

from fsspec.utils import infer_compression

from polymt.core.config.languages import modality_of_file
from polymt.core.config.load import check_values
from polymt.core.config.recipe import Reading
from polymt.core.config.schema import Cluster
from polymt.core.console import progress, warn
from polymt.core.errors import PolymtError
from polymt.core.files import atomic_write
from polymt.core.parallel import ParallelMap, in_lists_of
from polymt.core.registry import MULTIMODAL
from polymt.data.inputs import as_they_come, in_parts, read_input
from polymt.distributed.workers import workers_for
from polymt.inference import documents
from polymt.inference.backend import Translation, count_problems
from polymt.inference.compose import translate_segments, translate_text
from polymt.inference.documents.base import DocumentFile
from polymt.inference.markup.segments import Segment
from polymt.inference.options import TranslateOptions, possible_sources
from polymt.inference.search.searcher import shared_searcher
from polymt.models.io.saved import SavedModel

_LINES_AT_ONCE, _SEGMENTS_AT_ONCE, _MEDIA_AT_ONCE = 2048, 512, 32
Item = TypeVar("Item")


class _Part(NamedTuple, Generic[Item]):
    first: int  # the number of lines before it, which seeds its samples
    items: list[Item]
    before: list[Item]  # the last of those, as its context


@dataclass(frozen=True)
class _Work:
    """What a worker needs."""

    model: SavedModel
    device: str
    options: TranslateOptions
    as_json: bool
    lists_best: bool

    def _record(self, line: str, translation: Translation[str]) -> str:
        candidates = translation.candidates
        listed = [{"translation": text, "score": score if math.isfinite(score) else None} for text, score in candidates]
        return json.dumps(
            {"source": line, **listed[0], **({"n_best": listed} if self.lists_best else {})}, ensure_ascii=False
        )

    def _written(self, sources: Iterable[str], found: list[Translation[str]]) -> list[str]:
        return list(map(self._record, sources, found)) if self.as_json else [translation.best for translation in found]

    def lines(self, part: _Part[str]) -> tuple[list[str], Counter[str]]:
        first, lines, before = part
        found = translate_text(shared_searcher(self.model, self.device), self.options, lines, first, before)
        return self._written(lines, found), count_problems(found)

    def media(self, part: _Part[Path]) -> list[tuple[str, str | None]]:
        """Each file's line, and why it cannot be read, if so."""
        first, paths, _ = part
        searcher = shared_searcher(self.model, self.device)
        found, unreadable = MULTIMODAL["translate_files"](searcher, self.options, paths, first)
        for path, translation in zip(paths, found, strict=True):
            for problem in sorted(translation.problems):
                warn(f"{path}: 1 of 1 lines {problem}")
        return [(line, unreadable.get(at)) for at, line in enumerate(self._written(map(str, paths), found))]

    def segments(self, part: _Part[Segment]) -> tuple[list[Segment], Counter[str]]:
        first, segments, before = part
        found = translate_segments(shared_searcher(self.model, self.device), self.options, segments, first, before)
        return [translation.best for translation in found], count_problems(found)


def _numbered(parts: Iterable[list[Item]], context: int = 0) -> Iterator[_Part[Item]]:
    done, before = 0, list[Item]()
    for items in parts:
        yield _Part(done, items, before)
        done, before = done + len(items), [*before, *items][-context:] if context else []


@dataclass(frozen=True)
class _Input:
    path: Path | None  # None for stdin
    format: str | None  # if it is a document
    out: Path | None

    @property
    def name(self) -> str:
        return str(self.path or "stdin")


def _name_of_output(file: Path) -> str:
    return (
        f"{file.name}.txt"
        if modality_of_file(file)
        else file.stem
        if infer_compression(file.name.lower())
        else file.name
    )


def outputs_of(files: Sequence[Path], out: str | None) -> list[Path | None]:
    if out is None:
        return [None] * max(len(files), 1)
    place = Path(out)
    if len(files) < 2 and not (place.is_dir() or out.endswith("/")):
        paths = [place]
    elif not files or place.is_file():
        raise PolymtError(f"--out must name a {'folder, since there are several files' if files else 'file'}")
    else:
        paths = [place / _name_of_output(file) for file in files]
    return list(paths)


def _document_format(path: Path | None, named: str | None, has_out: bool) -> str | None:
    """Without --out, a catalog or a memory gives its lines in one language, as it does to every other command."""
    found = {"md": "markdown", "webvtt": "vtt"}.get(named, named) if named else path and documents.format_of(path)
    return found if found in documents.FORMATS and (has_out or found not in ("po", "xliff")) else None


@contextmanager
def _written_to(path: Path | None) -> Iterator[IO[bytes]]:
    if path is None:
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with path.open("wb") as file:
            yield file
    else:
        with atomic_write(path.resolve()) as temporary, temporary.open("wb") as file:
            yield file


@dataclass(frozen=True)
class _Run:
    work: _Work
    reading: Reading
    parallel_map: ParallelMap

    def _mapped(
        self,
        function: Callable[[Any], tuple[list[Item], Counter[str]]],
        parts: Iterable[list[Any]],
        name: str,
        total: int | None,
    ) -> Iterator[list[Item]]:
        warnings, done = Counter[str](), 0
        with progress(name, total) if total != 0 else nullcontext(lambda _: None) as advance:
            for made, its_warnings in self.parallel_map(function, _numbered(parts, self.work.options.context)):
                warnings, done = warnings + its_warnings, done + len(made)
                advance(len(made))
                yield made
        for warning, count in warnings.items():
            warn(f"{name}: {count:,} of {done:,} lines {warning}")

    def document(self, given: _Input, output: IO[bytes]) -> None:
        assert given.format

        def translate_all(segments: list[Segment]) -> list[Segment]:
            parts = in_lists_of(_SEGMENTS_AT_ONCE, segments)
            total = len(segments) if len(parts) > 1 else 0
            return [segment for made in self._mapped(self.work.segments, parts, given.name, total) for segment in made]

        with given.path.open("rb") if given.path else nullcontext(sys.stdin.buffer) as stream:
            saved = DocumentFile.read(stream, given.name, self.reading.encoding)
        job = documents.Job(given.name, self.work.options.source, self.work.options.to, translate_all)
        # A page names its own encoding, and can spell any character in it.
        encoding = self.reading.encoding if given.format == "html" else "utf-8"
        output.write(saved.bytes_of(documents.converter_for(given.format)(saved.text, job), encoding))

    def lines(self, given: _Input, output: IO[bytes]) -> None:
        lines = read_input([given.path] if given.path else [], self.work.options.source, self.reading)
        parts = (in_parts if given.path else as_they_come)(lines, _LINES_AT_ONCE)
        total, line_end = _size_and_line_end(given.path) if given.path and given.out else (0, "\n")
        for made in self._mapped(self.work.lines, parts, given.name, total):
            output.write("".join(line + line_end for line in made).encode())
            output.flush()


def _size_and_line_end(path: Path) -> tuple[int | None, str]:
    """Its lines, for showing progress: 0 if it is too short for that, and None if counting them would use it up."""
    if not path.is_file():
        return None, "\n"
    with path.open("rb") as file:
        first = file.readline(1 << 20)
        count = 1 + sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 20), b""))
    total = None if infer_compression(path.name.lower()) else count if count > _LINES_AT_ONCE else 0
    return total, "\r\n" if first.endswith(b"\r\n") else "\n"


def translate_files(
    model: SavedModel,
    options: TranslateOptions,
    files: Sequence[Path],
    outputs: Sequence[Path | None],
    format_: str | None,
    encoding: str,
    cluster: dict[str, Any],
    as_json: bool,
    lists_best: bool,
) -> None:
    paths: Sequence[Path | None] = files or [None]
    inputs = [
        _Input(path, _document_format(path, format_, bool(output)), output)
        for path, output in zip(paths, outputs, strict=True)
    ]
    are_documents = [given.format is not None for given in inputs]
    if any(are_documents) and as_json:
        raise PolymtError("--jsonl and --n-best are for lines of text, and not for documents")
    media = list(filter(modality_of_file, files))
    for file in files:
        file.stat()  # so that a missing one is found before any is translated
    reading = check_values(
        Reading, "translate", {"format": None if all(are_documents) else format_, "encoding": encoding}
    )
    if len(media) < len(inputs):
        possible_sources(model, options)  # so that a direction that the model lacks is refused before anything is typed
    with workers_for(check_values(Cluster, "translate", cluster)) as workers, workers.for_model() as parallel_map:
        work = _Work(model, workers.device, options, as_json, lists_best)
        if cluster["workers"] == 1:
            shared_searcher(model, work.device).load()  # before a run that goes on can delete this checkpoint
        if cluster["workers"] == 1 and len(media) < len(inputs):
            work.lines(_Part(0, [], []))  # so that a wrong option is refused before anything is typed
        run = _Run(work, reading, parallel_map)
        of_media = chain.from_iterable(parallel_map(work.media, _numbered(in_lists_of(_MEDIA_AT_ONCE, media))))
        unreadable = []
        for given in inputs:
            if not (given.path and modality_of_file(given.path)):
                with _written_to(given.out) as output:
                    (run.document if given.format else run.lines)(given, output)
                continue
            line, problem = next(of_media)
            unreadable += [problem] if problem else []
            if not (problem and given.out):  # on stdout, a blank line keeps the others in their places
                with _written_to(given.out) as output:
                    output.write(f"{line}\n".encode())
                    output.flush()
    if unreadable:
        done = (
            f" The other {len(inputs) - len(unreadable):,} files were translated."
            if len(inputs) > len(unreadable)
            else ""
        )
        raise PolymtError("; ".join(problem.rstrip(".") for problem in unreadable) + f".{done}")
