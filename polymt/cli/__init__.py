"""The `polymt` command. Commands import what they need when called, so that `--help` answers at once."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated

import typer

from polymt.cli import inference, models, runs
from polymt.cli.options import PlainCommand
from polymt.core.console import say
from polymt.core.errors import PolymtError, described, is_out_of_memory
from polymt.core.stopping import stop_at_once

app = typer.Typer(
    help="Raw text in many languages to one translation model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
    epilog="Example: polymt train en=a.en sw=a.sw --out runs/mine",
)
for command in (*runs.COMMANDS, *inference.COMMANDS, *models.COMMANDS):
    app.command(command.__name__.rstrip("_"), cls=PlainCommand)(command)
app.command(hidden=True)(runs.slurm_task)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"polymt {version('polymt')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        sys.exit(1)
    except OSError as error:
        say(f"error: {described(error)}", style="red")
        sys.exit(1)
    except PolymtError as error:
        say(f"error: {error}", style="red")
        sys.exit(1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        say("error: out of memory. Stop other programs, or use a smaller model or less input at once.", style="red")
        sys.exit(1)


def main() -> None:
    with errors_as_messages(), stop_at_once():  # so that TERM leaves no partial file either
        app(prog_name="polymt")
