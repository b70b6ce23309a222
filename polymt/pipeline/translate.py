"""Translating files, or stdin: lines as they come, and documents whole."""

import itertools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Generic, NamedTuple, TypeVar

from fsspec.utils import infer_compression

from polymt.core.config.languages import modality_of_file
from polymt.core.config.load import check_values
from polymt.core.config.recipe import Reading
from polymt.core.config.schema import Cluster
from polymt.core.console import progress, warn
from polymt.core.errors import PolymtError
from polymt.core.files import atomic_write, write_bytes
from polymt.core.parallel import ParallelMap, in_lists_of
from polymt.core.registry import MULTIMODAL
from polymt.data.formats import format_of, is_unsupported, opens_with_brace, suffix_of
from polymt.data.formats.base import whole_content
from polymt.data.inputs import as_they_come, in_parts, read_input
from polymt.data.text.lines import open_bytes
from polymt.distributed.workers import workers_for
from polymt.inference import documents
from polymt.inference.backend import Translation, count_problems
from polymt.inference.compose import translate_segments, translate_text
from polymt.inference.documents.encoding import write_lines_like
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
    updates: bool  # what `out` has is kept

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


def _document_format(path: Path | None, named: str | None, source: str | None, has_out: bool) -> str | None:
    """Without --out, a catalog gives its lines in one language, as it does to every other command."""
    found = documents.format_named(named) if named else documents.format_of(path) if path else None
    # Qt's and TypeScript's .ts, and Flutter's .arb, are also the codes of Tsonga and Arabic.
    suffix = suffix_of(path.name) if path and not (named or found) else ""
    if suffix == "arb" and path and opens_with_brace(path):
        return "json"
    if (suffix == "ts" and source != "ts") or is_unsupported(suffix):
        raise PolymtError(
            f"{path}: unsupported format .{suffix}. polymt translates {', '.join(documents.FORMATS)}. "
            "To take every line for prose, keys and code too, add --format text."
        )
    if found == "docx" and not has_out:
        raise PolymtError(f"{path or 'stdin'} is a Word document, so its translation needs --out")
    return found if has_out or found not in ("po", "xliff") else None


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

        with open_bytes(given.path) if given.path else nullcontext(sys.stdin.buffer) as stream:
            content, options, earlier = whole_content(stream, given.name), self.work.options, None
        if given.updates and given.out and given.out.is_file() and given.out.stat().st_size:
            with given.out.open("rb") as stream:
                earlier = str(given.out), whole_content(stream, str(given.out))
        job = documents.Job(given.name, options.source, options.to, translate_all, options.memory)
        output.write(documents.translate_document(content, given.format, job, self.reading.encoding, earlier))
        if earlier and job.lost:
            copy = next(
                path for number in itertools.count(1) if not (path := Path(f"{earlier[0]}.~{number}~")).exists()
            )
            write_bytes(copy, earlier[1])
            warn(
                f"{earlier[0]}: {len(job.lost):,} translations or notes have no place in the new source: "
                f"{', '.join(job.lost[:10])}. The file as it was is now {copy}."
            )

    def lines(self, given: _Input, output: IO[bytes]) -> None:
        path, reading = given.path, self.reading
        lines = read_input([path] if path else [], self.work.options.source, reading)
        parts = (in_parts if path else as_they_come)(lines, _LINES_AT_ONCE)
        translated = self._mapped(self.work.lines, parts, given.name, _size(path) if path and given.out else 0)
        is_plain = path and path.is_file() and (reading.format or format_of(path.name, path)) in (None, "text")
        if path and is_plain and given.out and not self.work.as_json:
            write_lines_like(path, reading.encoding, itertools.chain.from_iterable(translated), output)
            return
        for made in translated:
            output.write("".join(f"{line}\n" for line in made).encode())
            output.flush()


def _size(path: Path) -> int | None:
    """Its lines, for showing progress: 0 if it is too short for that, and None if counting them would use it up."""
    if not path.is_file() or infer_compression(path.name.lower()):
        return None
    with path.open("rb") as file:
        lines = 1 + sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 20), b""))
    return lines if lines > _LINES_AT_ONCE else 0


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
    updates: bool,
) -> None:
    paths: Sequence[Path | None] = files or [None]
    inputs = [
        _Input(path, _document_format(path, format_, options.source, bool(output)), output, updates)
        for path, output in zip(paths, outputs, strict=True)
    ]
    for given in inputs:
        if updates and not (given.out and given.format and documents.FORMATS[given.format].has_keys):
            raise PolymtError(
                f"--update needs --out, and a PO, XLIFF, JSON or YAML file, whose keys tell what is new. "
                f"For {given.name}, give the earlier translations as --memory."
            )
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
        of_media = itertools.chain.from_iterable(
            parallel_map(work.media, _numbered(in_lists_of(_MEDIA_AT_ONCE, media)))
        )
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
