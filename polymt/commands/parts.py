"""Lines in parts that are worth translating together."""

import queue
import threading
from collections.abc import Iterable, Iterator

_CHARACTERS_AT_ONCE = 1 << 20
_PAUSE = 0.05  # seconds without a new line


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
