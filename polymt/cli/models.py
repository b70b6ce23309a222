"""Commands that take a model, or translations."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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

_LINES_AT_ONCE, _CHARACTERS_AT_ONCE = 2048, 1 << 20


def _reading(command: str, format_: str | None, encoding: str) -> "Reading":
    from polymt.config.entries import Reading
    from polymt.config.load import check_values

    return check_values(Reading, command, {"format": format_ and format_.lower(), "encoding": encoding})


def _language_and_file(option: str, given: str) -> tuple[str, Path]:
    language, equals, path = given.partition("=")
    if not (language and equals and path):
        raise PolymtError(f"{option} takes LANG=FILE, as in de=test.de, not '{given}'")
    return language, expanded(path)


def _in_parts(lines: Iterable[str], most_lines: int) -> Iterator[list[str]]:
    part, characters = [], 0
    for line in lines:
        part.append(line)
        characters += len(line)
        if len(part) == most_lines or characters >= _CHARACTERS_AT_ONCE:
            yield part
            part, characters = [], 0
    yield part


def _print_converted(lines: Iterable[str], convert: Callable[[list[str], int], list[str]], is_typed: bool) -> None:
    """`convert` takes some lines, and how many came before them."""
    convert([], 0)  # so that a wrong option is refused before anything is typed
    done = 0
    for part in _in_parts(lines, 1 if is_typed else _LINES_AT_ONCE):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in convert(part, done)).encode())
        sys.stdout.buffer.flush()
        done += len(part)


def translate(
    model: Model,
    to: Annotated[
        str, typer.Option(metavar="LANG", help="The language, or a text-to-text target such as en-x-summary.")
    ],
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="Without any, stdin.")] = None,
    source: Annotated[str | None, typer.Option("--from", metavar="LANG", help="The input's language.")] = None,
    beam: Annotated[int | None, typer.Option(metavar="N", help="1 is greedy search [default: 4, or --n-best].")] = None,
    length_penalty: Annotated[float, typer.Option(metavar="X", help="Higher favours longer translations.")] = 1.0,
    sample: Sample = False,
    temperature: Temperature = 1.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = 1,
    no_repeat_ngram: NoRepeat = None,
    mbr: Mbr = None,
    contrast: Contrast = 0.0,
    pivot: Annotated[str | None, typer.Option(metavar="LANG", help="Translate by way of this language.")] = None,
    split: Annotated[bool, typer.Option(help="Translate a line's sentences one by one.")] = True,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print a JSON object, with a score, for each line.")] = False,
    n_best: Annotated[int | None, typer.Option(min=1, metavar="N", help="As --jsonl, with the N best.")] = None,
    int8: Int8 = False,
    shortlist: Shortlist = False,
    format_: Format = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
) -> None:
    """Translate files or stdin to stdout, line for line."""
    from polymt.config.languages import canonical
    from polymt.corpus.loose import read_input
    from polymt.decode.translator import Translator
    from polymt.seeds import derive_seed

    reading = _reading("translate", format_, encoding)
    translator = Translator.load(model, device=device)

    options: dict[str, Any] = {"source": source, "split": split, "no_repeat_ngram": no_repeat_ngram}
    options |= {"length_penalty": length_penalty, "mbr": mbr, "contrast": contrast, "pivot": pivot}
    options |= {"int8": int8, "shortlist": shortlist} | ({} if beam is None else {"beam": beam})
    options |= {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}

    def translated(lines: list[str], first: int) -> list[str]:
        options["seed"] = derive_seed(seed, first) if first else seed
        if not (jsonl or n_best):
            return translator.translate(lines, to, **options)
        records = []
        for line, candidates in zip(lines, translator.n_best(lines, to, n_best or 1, **options), strict=True):
            listed = [{"translation": text, "score": x if math.isfinite(x) else None} for text, x in candidates]
            records.append({"source": line, **listed[0], **({"n_best": listed} if n_best else {})})
        return [json.dumps(record, ensure_ascii=False) for record in records]

    lines = read_input(files or [], source and canonical(source), reading)
    _print_converted(lines, translated, is_typed=not files and sys.stdin.isatty())


def generate(
    model: Model,
    lang: Annotated[str | None, typer.Option(metavar="LANG", help="Needed if the model has several.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most to add to each line.")] = 100,
    beam: Beam = 1,
    sample: Sample = False,
    temperature: Temperature = 1.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = 1,
    no_repeat_ngram: NoRepeat = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
) -> None:
    """Continue each line of stdin with a language model."""
    from polymt.config.languages import known_language
    from polymt.config.load import check_values
    from polymt.config.schema import Search
    from polymt.corpus.loose import read_input
    from polymt.decode.prompts import continue_prompts
    from polymt.decode.searcher import Searcher
    from polymt.store.find import find_model

    options = {"beam": beam, "sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    search = check_values(Search, "generate", options | {"no_repeat_ngram": no_repeat_ngram})
    searcher = Searcher(find_model(model), device)
    known = searcher.tokenizer.languages
    if not lang and len(known) > 1:
        raise PolymtError(f"give the prompts' language with --lang: {', '.join(known)}")
    language = known_language(lang or known[0], known)
    _print_converted(
        read_input([], language, _reading("generate", "text", encoding)),
        lambda lines, done: continue_prompts(searcher, lines, language, search, max_tokens, seed, done + 1),
        is_typed=sys.stdin.isatty(),
    )


def evaluate(
    model: Model,
    test: Annotated[
        list[str], typer.Option(metavar="LANG=FILE...", help="Aligned files, or one table named for each.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the translations, scores and report.")],
    more_tests: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    beam: Beam = 4,
    mbr: Mbr = None,
    contrast: Contrast = 0.0,
    int8: Int8 = False,
    shortlist: Shortlist = False,
    pivot: Annotated[str | None, typer.Option(metavar="LANG", help="For directions without bitext.")] = None,
    spbleu: Annotated[Path | None, typer.Option(metavar="FILE", help="A SentencePiece model, for spBLEU.")] = None,
    comet: Annotated[Path | None, typer.Option(metavar="FILE", help="A COMET checkpoint.")] = None,
    workers: Annotated[
        int, typer.Option(min=1, metavar="N", help="Above 1, directions are shared among Ray workers.")
    ] = 1,
    format_: Format = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
) -> None:
    """Score a model in every direction among the files.

    A language model gets its perplexity on each.
    """
    from polymt.commands.evaluation import evaluate_files
    from polymt.config.load import keeping_name

    files = [_language_and_file("--test", given) for given in [*test, *(more_tests or ())]]
    search = {"beam": beam, "mbr": mbr, "contrast": contrast, "int8": int8, "shortlist": shortlist}
    settings: dict[str, Any] = {"search": search, "pivot": pivot}
    settings |= {key: keeping_name(path) for key, path in (("spbleu", spbleu), ("comet", comet)) if path}
    evaluate_files(
        model, files, out, settings, {"workers": workers, "device": device}, _reading("evaluate", format_, encoding)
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
    from polymt.commands.compare import compare

    sys.stdout.write(compare(runs, format_.lower(), directions))


def score(
    hypothesis: Annotated[Path, typer.Argument(metavar="HYP")],
    references: Annotated[list[Path], typer.Argument(metavar="REF...")],
    lang: Annotated[str, typer.Option(metavar="LANG", help="Their language, which picks BLEU's tokenizer.")],
    source: Annotated[
        str | None, typer.Option(metavar="LANG=FILE", help="The source text, to show what copying it scores.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    format_: Format = None,
    encoding: Encoding = "utf-8",
) -> None:
    """BLEU, chrF++ and the off-target rate of a translation."""
    from polymt.commands.score import print_score

    sources = [_language_and_file("--source", source)] if source else []
    print_score(hypothesis, references, lang, sources, _reading("score", format_, encoding), as_json)


def average(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Of one shape and tokenizer.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the new model.")],
) -> None:
    """Make a model from the mean of others' weights."""
    from polymt.files import require_free
    from polymt.store.average import average
    from polymt.store.find import find_model

    require_free(out)
    average(list(map(find_model, models)), out.resolve())
    print(f"The mean of {len(models)} models is in {out}.")


def export(
    model: Model,
    out: Path,
    format_: Annotated[str, typer.Option("--format", metavar="hf|ctranslate2")] = "hf",
    quantization: Annotated[str, typer.Option(metavar="float32|int8", help="For ctranslate2.")] = "float32",
) -> None:
    """Write a model for transformers or CTranslate2."""
    from polymt.config.load import check_values
    from polymt.config.schema import ExportStage
    from polymt.files import require_free

    check_values(ExportStage, "export", {"kind": "export", "formats": [format_], "quantization": quantization})
    require_free(out)
    from polymt.stages.export import export
    from polymt.store.find import find_model

    export(find_model(model), out.resolve(), format_, quantization)


def import_(name: Annotated[str, typer.Argument(metavar="NAME_OR_DIR")], out: Path) -> None:
    """Bring in a model from transformers or the hub."""
    from polymt.convert.from_transformers import import_model
    from polymt.files import require_free

    require_free(out)
    languages = import_model(name, out.resolve()).tokenizer.languages
    print(f"Imported to {out}. Its languages: {', '.join(languages)}")


COMMANDS = (translate, generate, evaluate, compare, score, average, export, import_)
