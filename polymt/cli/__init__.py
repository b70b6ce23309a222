"""The `polymt` command. Commands import what they need when called, so that `--help` answers at once."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from polymt.cli import jobs, models
from polymt.console import say
from polymt.errors import PolymtError

app = typer.Typer(
    help="Raw text in many languages to one translation model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (*jobs.COMMANDS, *models.COMMANDS):
    app.command(command.__name__.rstrip("_"))(command)
app.command(hidden=True)(jobs.slurm_task)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        sys.exit(1)
    except OSError as error:
        advice = (
            ". Free some space and run it again to continue." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        )
        say(f"error: {error.filename or 'input or output failed'}: {error.strerror or error}{advice}", style="red")
        sys.exit(1)
    except PolymtError as error:
        say(f"error: {error}", style="red")
        sys.exit(1)


def main() -> None:
    with errors_as_messages():
        app(prog_name="polymt")
