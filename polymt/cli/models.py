"""Commands that score, compare and convert models."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from polymt.cli.options import (
    MODEL_HELP,
    Beam,
    ContextOption,
    ContrastOption,
    Device,
    EncodingOption,
    Examples,
    FormatOption,
    Int8,
    Mbr,
    ModelArgument,
    Shortlist,
    Shots,
    Vote,
    With,
    WorkersOption,
    language_and_file,
    prompting,
    reading_of,
)
from polymt.core.errors import PolymtError


def evaluate(
    test: Annotated[
        list[str], typer.Option(metavar="LANG=FILE...", help="Aligned files, or one table named for each.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the translations, scores and report.")],
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} None with --output."),
    ] = None,
    more_tests: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(metavar="FROM-TO=FILE", help="Score another system's translations instead. Repeatable."),
    ] = None,
    directions: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Only these, such as 'en-*'. Repeatable.")
    ] = None,
    beam: Beam = 4,
    examples: Examples = None,
    shots: Shots = None,
    context: ContextOption = 0,
    documents: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Each line's document, for --context [default: blank lines].")
    ] = None,
    mbr: Mbr = None,
    contrast: ContrastOption = 0.0,
    int8: Int8 = False,
    shortlist: Shortlist = False,
    pivot: Annotated[str | None, typer.Option(metavar="LANG", help="For directions without bitext.")] = None,
    spbleu: Annotated[Path | None, typer.Option(metavar="FILE", help="A SentencePiece model, for spBLEU.")] = None,
    comet: Annotated[str | None, typer.Option(metavar="NAME", help="A COMET model's hub name or checkpoint.")] = None,
    vote: Vote = False,
    partners: With = None,
    workers: WorkersOption = 1,
    format_: FormatOption = None,
    encoding: EncodingOption = "utf-8",
    device: Device = "auto",
) -> None:
    """Score a model in every direction among the files.

    A language model gets its perplexity on each.
    """
    from polymt.core.config.load import anchored_comet, keeping_name
    from polymt.pipeline.evaluate import evaluate_files, evaluate_outputs

    files = [language_and_file("--test", given) for given in [*test, *(more_tests or ())]]
    reading = reading_of("evaluate", format_, encoding)
    if output:
        if (model and "=" not in model) or directions or pivot or spbleu or comet or partners or examples or context:
            raise PolymtError(
                "--output takes no MODEL, --directions, --pivot, --spbleu, --comet, --with, --examples or --context"
            )
        if model:  # which is then the second of the test files
            files.append(language_and_file("--test", model))
        return evaluate_outputs([language_and_file("--output", given) for given in output], files, out, reading)
    if documents and not context:
        raise PolymtError("--documents is for --context")
    if model is None:
        raise PolymtError("name a MODEL, or another system's translations with --output")
    search = {"beam": beam, "mbr": mbr, "contrast": contrast, "int8": int8, "shortlist": shortlist, "vote": vote}
    settings: dict[str, Any] = {"search": search | prompting(examples, shots), "pivot": pivot, "directions": directions}
    settings |= {"context": context}
    settings |= {"spbleu": spbleu and keeping_name(spbleu), "comet": comet and anchored_comet(comet, Path())}
    evaluate_files(
        [model, *(partners or ())], files, out, settings, {"workers": workers, "device": device}, reading, documents
    )


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="[NAME=]RUN...", help="Runs or evaluations; the first is the base.")
    ],
    format_: Annotated[str, typer.Option("--format", metavar="markdown|csv|latex")] = "markdown",
    directions: Annotated[bool, typer.Option("--directions", help="Each direction as well as the means.")] = False,
) -> None:
    """Set runs side by side.

    It gives intervals, paired significance, the deviation over seeds, and the settings that differ.
    """
    from polymt.pipeline.evaluation.compare import compare

    sys.stdout.write(compare(runs, format_.lower(), directions))


def score(
    hypothesis: Annotated[Path, typer.Argument(metavar="HYP")],
    references: Annotated[list[Path], typer.Argument(metavar="REF...")],
    lang: Annotated[str, typer.Option(metavar="LANG", help="Their language, which picks BLEU's tokenizer.")],
    source: Annotated[
        str | None, typer.Option(metavar="LANG=FILE", help="The source text, to show what copying it scores.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    format_: FormatOption = None,
    encoding: EncodingOption = "utf-8",
) -> None:
    """BLEU, chrF++ and the off-target rate of a translation."""
    from polymt.pipeline.evaluate import print_score

    sources = [language_and_file("--source", source)] if source else []
    print_score(hypothesis, references, lang, sources, reading_of("score", format_, encoding), as_json)


def average(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Of one shape and tokenizer.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the new model.")],
) -> None:
    """Make a model from the mean of others' weights."""
    from polymt.core.files import require_free
    from polymt.models.io.edit import average, require_related
    from polymt.models.io.find import find_model

    require_free(out)
    saved = list(map(find_model, models))
    require_related(saved)
    average(saved, out.resolve())
    print(f"The mean of {len(models)} models is in {out}.")


def export(
    model: ModelArgument,
    out: str,
    format_: Annotated[str, typer.Option("--format", metavar="hf|ctranslate2|peft")] = "hf",
    quantization: Annotated[str, typer.Option(metavar="float32|int8", help="For ctranslate2.")] = "float32",
) -> None:
    """Write a model for transformers or CTranslate2, or its adapter for PEFT."""
    from polymt.pipeline.api import export

    export(model, out, format=format_, quantization=quantization)


def import_(
    name: Annotated[str, typer.Argument(metavar="NAME_OR_DIR")],
    out: Path,
    base: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="What an adapter is for, if it has moved.")
    ] = None,
) -> None:
    """Bring in a model or an adapter from transformers or the hub."""
    from polymt.convert.from_transformers import import_model
    from polymt.core.files import require_free

    require_free(out)
    tokenizer = import_model(name, out.resolve(), base).tokenizer
    languages = "any that it is asked for" if tokenizer.template.chat else ", ".join(tokenizer.languages)
    print(f"Imported to {out}. Its languages: {languages}")


COMMANDS = (evaluate, compare, score, average, export, import_)
