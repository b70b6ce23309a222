"""Files that a command is given, read as a recipe's would be."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from polymt.config.entries import Column, Reading
from polymt.console import warn
from polymt.corpus.cleaning import normalized
from polymt.corpus.formats import OF_SEVERAL, format_of, read_rows, rows_of_stream
from polymt.corpus.formats.file import Row, TextFile, blank_if_unusable, reason_and_text
from polymt.errors import PolymtError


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
