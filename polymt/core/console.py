"""Messages and progress go to stderr, results to stdout. Text is never read as markup."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from importlib.util import find_spec

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from polymt.core.errors import redacted

_SECONDS_BETWEEN_LOG_LINES = 30
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
_recorded: ContextVar[list[str] | None] = ContextVar("recorded", default=None)
_messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    _messages.print(redacted(message), style=style)


def warn(message: str) -> None:
    if (recorded := _recorded.get()) is not None:
        recorded.append(redacted(message))
    if (collected := _collected.get()) is not None:
        collected.append(message)
    else:
        say(f"warning: {message}", style="yellow")


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """This thread's warnings go into the list, for someone who does not see the terminal."""
    token = _collected.set(messages := list[str]())
    try:
        yield messages
    finally:
        _collected.reset(token)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """This thread's warnings are shown as ever, and also go into the list."""
    token = _recorded.set(messages := list[str]())
    try:
        yield messages
    finally:
        _recorded.reset(token)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` columns are set left; the rest hold numbers, and are set right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(redacted, row))
    results = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 240)
    results.print(f"\n{title}", style="bold")
    results.print(table)


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note="")`. A terminal or a notebook with widgets gets a bar, and a log some lines."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    hidden = not (find_spec("ipywidgets") if _messages.is_jupyter else _messages.is_terminal)
    with Progress(*columns, console=_messages, disable=hidden, transient=not total, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        last_line = time.monotonic()

        def advance(count: float = 1, note: str = "") -> None:
            nonlocal last_line
            bar.update(task, advance=count, note=note)
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
                last_line, state = time.monotonic(), bar.tasks[0]
                left = timedelta(seconds=round(state.time_remaining or 0))
                say(f"{title}: {state.completed:.0f}{f'/{total}, {left} left' if total else ''}  {note}".rstrip())

        yield advance
