"""What every reader is told about its file, and how it marks text that cannot be used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from polymt.config.entries import Column
from polymt.console import warn
from polymt.errors import PolymtError
from polymt.text.lines import decode_lines

Row = Sequence[str]
MARK = "\0"  # it is in each side that cannot be used, and in no other
_REASONS: tuple[str, ...] = ("malformed", "missing_language", "untranslated", "fuzzy", "obsolete", "not_text")
_REASONS += ("missing_file", "damaged_file", "too_long")
HEADER: Row = (f"{MARK}header",)  # stands for a table's header where `lines` counts it


class Unusable(str):
    """A side that a reader has marked, as opposed to a file's own text with a NUL in it."""


def unusable(reason: str, text: str = "") -> Unusable:
    assert reason in _REASONS
    return Unusable(f"{MARK}{reason}{MARK}{text[:200].encode(errors='replace').decode()}")


def reason_and_text(side: str) -> tuple[str | None, str]:
    """Why the side cannot be used, if it cannot; and what it says. A bare mark stands for bytes that were no text."""
    if MARK not in side:
        return None, side
    before, reason, *after = side.split(MARK)
    if before or reason not in _REASONS:
        return "malformed", side.replace(MARK, "\ufffd")
    return reason, "\ufffd".join(after)


def blank_if_unusable(row: Row) -> Row:
    return ["" if MARK in side else side for side in row]


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str  # as the user knows it
    format: str | None  # None where neither the user nor the file's name has told it
    columns: list[Column]
    encoding: str = "utf-8"
    delimiter: str | None = None
    drops_malformed: bool | None = None  # None outside a corpus, where no row may be dropped
    line_range: tuple[int, int | None] | None = None  # a table's header may count in it
    in_recipe: bool = False
    _said: set[str] = field(default_factory=set)

    def lines(self, stream: IO[bytes]) -> Iterator[str]:
        return decode_lines(stream, self.name, self.encoding, marks_bad=bool(self.drops_malformed))

    def option(self, key: str, value: str) -> str:
        """As the user would write it."""
        return f"`{key}: {value}`" if self.in_recipe else f"`--{key} {value}`"

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(f"{self.name}: {message}")

    def malformed(self, line: int, problem: str, text: str) -> Row:
        if not self.drops_malformed:
            advice = "" if self.drops_malformed is None else " `clean: {malformed: true}` drops such rows."
            raise PolymtError(f"{self.name}:{line}: {problem}.{advice}")
        return [unusable("malformed", text)] * len(self.columns)
