"""Commands that take a config or a recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from polymt.console import say

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of any entry.")]


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to continue.")
        raise


def run(
    config: Path,
    overrides: Overrides = None,
    only: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Run this stage alone; `data` only prepares.")
    ] = None,
) -> None:
    """Prepare the data if needed, then run or resume the stages."""
    from polymt.pipeline.run import run

    with _resumable():
        run(config, overrides or (), only=only)


COMMANDS = (run,)
