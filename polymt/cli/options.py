"""Arguments and options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polymt.errors import PolymtError
from polymt.files import expanded

if TYPE_CHECKING:
    from polymt.config.entries import Reading

Model = Annotated[Path, typer.Argument(help="A run folder, a stage's folder, a checkpoint or an imported model.")]
Beam = Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Beam size; 1 is greedy search.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda")]
Sample = Annotated[bool, typer.Option("--sample", help="Draw at random.")]
Temperature = Annotated[float, typer.Option(metavar="X", help="Below 1 sharpens the draw.")]
TopK = Annotated[int | None, typer.Option(metavar="N", help="Draw among the N likeliest tokens.")]
TopP = Annotated[float, typer.Option(metavar="X", help="Draw among the likeliest, up to this share.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For drawing at random.")]
NoRepeat = Annotated[int | None, typer.Option(metavar="N", help="No N tokens in a row occur twice.")]
Mbr = Annotated[int | None, typer.Option(metavar="N", help="Of N samples, take the best by chrF against the rest.")]
Contrast = Annotated[float, typer.Option(metavar="X", help="Steer away from other languages; try 0.1.")]
Int8 = Annotated[bool, typer.Option("--int8", help="On CPUs, multiply in 8 bits.")]
Shortlist = Annotated[bool, typer.Option("--shortlist", help="On CPUs, score only the language's own pieces.")]

Encoding = Annotated[str, typer.Option(metavar="NAME", help="Of the input, such as cp1252 or utf-16.")]
Format = Annotated[
    str | None, typer.Option("--format", metavar="NAME", help="Of the input, as in a recipe [default: from its name].")
]
Vote = Annotated[bool, typer.Option("--vote", help="Without bitext, the direct route and the pivot's vote.")]
With = Annotated[list[Path] | None, typer.Option("--with", metavar="MODEL", help="Another model, for an ensemble.")]
Workers = Annotated[int, typer.Option(min=1, metavar="N", help="Above 1, the work is shared among Ray workers.")]
GlossaryFile = Annotated[Path | None, typer.Option(metavar="FILE", help="CSV or TSV of terms and their translations.")]


def reading_of(command: str, format_: str | None, encoding: str) -> "Reading":
    from polymt.config.entries import Reading
    from polymt.config.load import check_values

    return check_values(Reading, command, {"format": format_ and format_.lower(), "encoding": encoding})


def language_and_file(option: str, given: str) -> tuple[str, Path]:
    language, equals, path = given.partition("=")
    if not (language and equals and path):
        raise PolymtError(f"{option} takes LANG=FILE, as in de=test.de, not '{given}'")
    return language, expanded(path)
