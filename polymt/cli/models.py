"""Commands that take a model, or translations."""

import json
import sys
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from polymt.errors import PolymtError

Model = Annotated[Path, typer.Argument(help="A run folder, a stage's folder or a checkpoint.")]
Beam = Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Beam size; 1 is greedy search.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]

_LINES_AT_ONCE = 2048


def translate(
    model: Model,
    to: Annotated[str, typer.Option(metavar="LANG", help="The language to translate into.")],
    source: Annotated[str | None, typer.Option("--from", metavar="LANG", help="The input's language.")] = None,
    beam: Beam = 4,
    length_penalty: Annotated[float, typer.Option(help="Higher favours longer translations.")] = 1.0,
    sample: Annotated[bool, typer.Option("--sample", help="Draw translations at random.")] = False,
    temperature: Annotated[float, typer.Option(help="For --sample.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="For --sample.")] = None,
    top_p: Annotated[float, typer.Option(help="For --sample.")] = 1.0,
    seed: Annotated[int, typer.Option(help="For --sample.")] = 1,
    device: Device = "auto",
) -> None:
    """Translate stdin to stdout, line for line."""
    from polymt.decode.translator import Translator
    from polymt.seeds import derive_seed
    from polymt.text.lines import decode_lines

    translator = Translator.load(model, device=device)

    def translated(lines: list[str], first: int) -> list[str]:
        return translator.translate(
            lines,
            to,
            source=source,
            beam=beam,
            length_penalty=length_penalty,
            sample=sample,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=derive_seed(seed, first) if first else seed,
        )

    translated([], 0)  # so that a wrong option is refused before anything is typed
    lines, done = decode_lines(sys.stdin.buffer, "stdin"), 0
    while some := list(islice(lines, 1 if sys.stdin.isatty() else _LINES_AT_ONCE)):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translated(some, done)).encode())
        sys.stdout.buffer.flush()
        done += len(some)


def evaluate(
    model: Model,
    test: Annotated[list[str], typer.Option(metavar="LANG=FILE...", help="Files that are aligned by line.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the translations and scores.json.")],
    more_tests: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    beam: Beam = 4,
    workers: Annotated[int, typer.Option(min=1, help="Above 1, directions are shared among Ray workers.")] = 1,
    device: Device = "auto",
) -> None:
    """Score every direction among the files."""
    from polymt.pipeline.evaluation import evaluate_files

    files = []
    for given in [*test, *(more_tests or ())]:
        language, equals, path = given.partition("=")
        if not (language and equals and path):
            raise PolymtError(f"--test takes LANG=FILE, as in de=test.de, not '{given}'")
        files.append((language, Path(path).expanduser()))
    evaluate_files(model, files, out, beam, {"workers": workers, "device": device})


def score(
    hypothesis: Annotated[Path, typer.Argument(metavar="HYP")],
    references: Annotated[list[Path], typer.Argument(metavar="REF...")],
    lang: Annotated[str, typer.Option(metavar="LANG", help="Their language, which picks BLEU's tokenizer.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """BLEU, chrF++ and the off-target rate of a translation."""
    from polymt.config.languages import canonical
    from polymt.text import metrics
    from polymt.text.lines import read_aligned

    language = canonical(lang)
    rows = list(read_aligned([hypothesis, *references]))
    if not rows:
        raise PolymtError(f"{hypothesis} is empty")
    hypotheses, *columns = zip(*rows, strict=True)
    result = metrics.score(hypotheses, columns, language)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"BLEU        {result.bleu:6.2f}  {result.bleu_signature}")
    print(f"chrF++      {result.chrf:6.2f}  {result.chrf_signature}")
    print("off-target  " + ("unknown" if result.off_target is None else f"{result.off_target:6.2f}%"))


COMMANDS = (translate, evaluate, score)
