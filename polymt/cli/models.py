"""Commands that take a model, or translations."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from polymt.errors import PolymtError

Model = Annotated[Path, typer.Argument(help="A run folder, a stage's folder, a checkpoint or an imported model.")]
Beam = Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Beam size; 1 is greedy search.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]

_LINES_AT_ONCE, _CHARACTERS_AT_ONCE = 2048, 1 << 20


def _in_parts(lines: Iterable[str], most_lines: int) -> Iterator[list[str]]:
    part, characters = [], 0
    for line in lines:
        part.append(line)
        characters += len(line)
        if len(part) == most_lines or characters >= _CHARACTERS_AT_ONCE:
            yield part
            part, characters = [], 0
    yield part


def translate(
    model: Model,
    to: Annotated[str, typer.Option(metavar="LANG", help="The language, or a task such as en-x-summary.")],
    source: Annotated[str | None, typer.Option("--from", metavar="LANG", help="The input's language.")] = None,
    beam: Annotated[int | None, typer.Option(metavar="N", help="1 is greedy search [default: 4, or --n-best].")] = None,
    length_penalty: Annotated[float, typer.Option(help="Higher favours longer translations.")] = 1.0,
    sample: Annotated[bool, typer.Option("--sample", help="Draw translations at random.")] = False,
    temperature: Annotated[float, typer.Option(help="For --sample.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="For --sample.")] = None,
    top_p: Annotated[float, typer.Option(help="For --sample.")] = 1.0,
    seed: Annotated[int, typer.Option(help="For --sample.")] = 1,
    no_repeat_ngram: Annotated[int | None, typer.Option(metavar="N", help="No N tokens in a row occur twice.")] = None,
    split: Annotated[bool, typer.Option(help="Translate a line's sentences one by one.")] = True,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print a JSON object, with a score, for each line.")] = False,
    n_best: Annotated[int | None, typer.Option(min=1, metavar="N", help="As --jsonl, with the N best.")] = None,
    device: Device = "auto",
) -> None:
    """Translate stdin to stdout, line for line."""
    from polymt.decode.translator import Translator
    from polymt.seeds import derive_seed
    from polymt.text.lines import decode_lines

    translator = Translator.load(model, device=device)

    options: dict[str, Any] = {"source": source, "split": split, "no_repeat_ngram": no_repeat_ngram}
    options |= {"beam": max(n_best or 1, 4) if beam is None else beam, "length_penalty": length_penalty}
    options |= {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}

    def translated(lines: list[str], first: int) -> list[str]:
        options["seed"] = derive_seed(seed, first) if first else seed
        if not (jsonl or n_best):
            return translator.translate(lines, to, **options)
        records = []
        for line, candidates in zip(lines, translator.n_best(lines, to, n_best or 1, **options), strict=True):
            listed = [{"translation": text, "score": score} for text, score in candidates]
            records.append({"source": line, **listed[0], **({"n_best": listed} if n_best else {})})
        return [json.dumps(record, ensure_ascii=False) for record in records]

    translated([], 0)  # so that a wrong option is refused before anything is typed
    done = 0
    for part in _in_parts(decode_lines(sys.stdin.buffer, "stdin"), 1 if sys.stdin.isatty() else _LINES_AT_ONCE):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translated(part, done)).encode())
        sys.stdout.buffer.flush()
        done += len(part)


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


def export(
    model: Model,
    out: Path,
    format_: Annotated[str, typer.Option("--format", metavar="hf|ctranslate2")] = "hf",
    quantization: Annotated[str, typer.Option(metavar="float32|int8", help="For ctranslate2.")] = "float32",
) -> None:
    """Write a model for transformers or CTranslate2, and check it against polymt."""
    from polymt.config.load import check_values
    from polymt.config.schema import ExportStage
    from polymt.files import require_free

    check_values(ExportStage, "export", {"kind": "export", "formats": [format_], "quantization": quantization})
    require_free(out)
    from polymt.model.find import find_model
    from polymt.pipeline.export import export

    export(find_model(model), out.resolve(), format_, quantization)


def import_(name: Annotated[str, typer.Argument(metavar="NAME_OR_DIR")], out: Path) -> None:
    """Bring in transformers' MBart, M2M100, NLLB or Bart, from a folder or the Hugging Face hub."""
    from polymt.convert.from_transformers import import_model
    from polymt.files import require_free

    require_free(out)
    languages = import_model(name, out.resolve()).tokenizer.languages
    print(f"Imported to {out}. Its languages: {', '.join(languages)}")


COMMANDS = (translate, evaluate, score, export, import_)
