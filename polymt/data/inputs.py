"""Files and stdin that a command is given, read as a recipe's would be, in parts worth translating together."""

import queue
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polymt.core.config.recipe import Column, Reading
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.formats import OF_SEVERAL, format_of, read_rows, rows_of_stream
from polymt.data.formats.base import Row, TextFile, blank_if_unusable, reason_and_text
from polymt.data.prepare.cleaning import normalized

_CHARACTERS_AT_ONCE = 1 << 20
_PAUSE = 0.05  # seconds without a new line


def _file(language: str | None, path: Path | None, reading: Reading) -> TextFile:
    name = str(path or "stdin")
    kind = reading.format or (format_of(name, path) if path else None)
    if language is None and kind in OF_SEVERAL:
        raise PolymtError(f"{name} may hold several languages. Name the one to read with --from.")
    column = Column(language or "", language or "", name, None)
    return TextFile(path or Path(), name, kind, [column], reading.encoding)


def _blanked(rows: Iterator[Row], files: Sequence[TextFile]) -> Iterator[Row]:
    """Text that cannot be used becomes a blank line, so that the others keep their places."""
    counts: Counter[tuple[str, str]] = Counter()
    for row in rows:
        reasons = [reason for reason, _ in map(reason_and_text, row)]
        counts.update((file.name, reason) for file, reason in zip(files, reasons, strict=True) if reason)
        yield blank_if_unusable(row)
    for (name, reason), count in counts.items():
        warn(f"{name}: {count:,} lines count as blank: {reason}")


def rows_side_by_side(texts: Sequence[tuple[str, Path]], reading: Reading) -> Iterator[list[str]]:
    """Normalized rows, from each language's file. A table or memory may be named for several."""
    files = [_file(language, path, reading) for language, path in texts]
    return map(normalized, _blanked(read_rows(files), files))


def read_side_by_side(texts: Sequence[tuple[str, Path]], reading: Reading) -> list[list[str]]:
    return list(rows_side_by_side(texts, reading))


def read_input(paths: Sequence[Path], language: str | None, reading: Reading) -> Iterator[str]:
    """The files one after another, or else stdin. The lines are not normalized yet, apart from their breaks."""
    for file in [_file(language, path, reading) for path in paths] or [_file(language, None, reading)]:
        # Unbuffered, because Python cannot exit while another thread waits in stdin's buffer.
        rows = read_rows([file]) if paths else rows_of_stream(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), file)
        for (text,) in _blanked(rows, [file]):
            yield normalized([text])[0] if "\n" in text else text


def in_parts(lines: Iterable[str | None], most_lines: int) -> Iterator[list[str]]:
    """None ends a part early."""
    part, characters = list[str](), 0
    for line in lines:
        if line is not None:
            part.append(line)
            characters += len(line)
        if part and (line is None or len(part) == most_lines or characters >= _CHARACTERS_AT_ONCE):
            yield part
            part, characters = [], 0
    if part:
        yield part


def _with_pauses(lines: Iterable[str], most_waiting: int) -> Iterator[str | None]:
    waiting: queue.Queue[str | Exception] = queue.Queue(most_waiting)

    def read() -> None:
        try:
            for line in lines:
                waiting.put(line)
            waiting.put(EOFError())
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            line = waiting.get(timeout=_PAUSE)
        except queue.Empty:
            yield None
            line = waiting.get()
        if isinstance(line, EOFError):
            return
        if isinstance(line, Exception):
            raise line
        yield line


def as_they_come(lines: Iterable[str], most_lines: int) -> Iterator[list[str]]:
    """For a pipe or a keyboard: a part also ends as soon as the input pauses."""
    return in_parts(_with_pauses(lines, most_lines), most_lines)
