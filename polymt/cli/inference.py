"""Commands that put a model to work on text."""

import gc
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from polymt.cli.options import (
    Beam,
    ContextOption,
    ContrastOption,
    Device,
    EncodingOption,
    Examples,
    FormatOption,
    GlossaryFile,
    Int8,
    Mbr,
    ModelArgument,
    NoRepeat,
    Overwrite,
    Sample,
    Seed,
    Shortlist,
    Shots,
    Temperature,
    TopK,
    TopP,
    Vote,
    With,
    WorkersOption,
    language_and_file,
    prompting,
    reading_of,
)
from polymt.core.registry import MULTIMODAL

TwoFiles = Annotated[tuple[str, str], typer.Argument(metavar="LANG=FILE LANG=FILE")]


def translate(
    model: ModelArgument,
    to: Annotated[
        str, typer.Option(metavar="LANG", help="The language, or a text-to-text target such as en-x-summary.")
    ],
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="Without any, stdin.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="PATH", help="A file, or a folder for several [default: stdout].")
    ] = None,
    overwrite: Overwrite = False,
    update: Annotated[
        bool, typer.Option("--update", help="Keep what --out has, and translate only what is new.")
    ] = False,
    memory: Annotated[
        Path | None, typer.Option(metavar="FILE", help="TMX, whose exact matches are used as they are.")
    ] = None,
    glossary: GlossaryFile = None,
    glossary_encoding: Annotated[str, typer.Option(metavar="NAME", help="Of the glossary, such as cp1252.")] = "utf-8",
    examples: Examples = None,
    shots: Shots = None,
    context: ContextOption = 0,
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
    contrast: ContrastOption = 0.0,
    pivot: Annotated[str | None, typer.Option(metavar="LANG", help="Translate by way of this language.")] = None,
    direct: Annotated[
        bool, typer.Option("--direct", help="By way of no other, even in an untrained direction.")
    ] = False,
    split: Annotated[bool, typer.Option(help="Translate a line's sentences one by one.")] = True,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print a JSON object, with a score, for each line.")] = False,
    n_best: Annotated[int | None, typer.Option(min=1, metavar="N", help="As --jsonl, with the N best.")] = None,
    int8: Int8 = False,
    shortlist: Shortlist = False,
    vote: Vote = False,
    partners: With = None,
    workers: WorkersOption = 1,
    format_: FormatOption = None,
    encoding: EncodingOption = "utf-8",
    device: Device = "auto",
) -> None:
    """Translate stdin, text files, subtitles, documents, a program's strings, recordings or pictures."""
    gc.set_threshold(50_000)  # at Python's 700, it collects hundreds of times while torch is imported
    from polymt.core.files import require_writable
    from polymt.inference.options import checked_options
    from polymt.models.io.find import find_ensemble
    from polymt.pipeline.translate import outputs_of, translate_files

    options: dict[str, Any] = {"source": source, "split": split, "no_repeat_ngram": no_repeat_ngram, "seed": seed}
    options |= {"length_penalty": length_penalty, "mbr": mbr, "contrast": contrast, "pivot": pivot, "vote": vote}
    options |= {"int8": int8, "shortlist": shortlist} | ({} if beam is None else {"beam": beam})
    options |= {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p, "direct": direct}
    options |= prompting(examples, shots) | {"context": context}
    options |= {"glossary": glossary, "glossary_encoding": glossary_encoding, "memory": memory}
    reading_of("translate", None, encoding)
    reading_of("translate", None, glossary_encoding)
    outputs = outputs_of(files or [], out)
    inputs = [*(files or ()), *filter(None, [glossary, memory]), *map(Path, options["examples"].values())]
    advice = " For a program's strings, --update keeps its translations."
    require_writable(list(filter(None, outputs)), inputs, overwrite or update, advice)
    saved, as_json = find_ensemble([model, *(partners or ())]), bool(jsonl or n_best)
    checked = checked_options(saved, to, n_best or (1 if as_json else None), encoding=encoding, **options)
    cluster = {"workers": workers, "device": device}
    translate_files(
        saved,
        checked,
        files or [],
        outputs,
        format_ and format_.lower(),
        encoding,
        cluster,
        as_json,
        bool(n_best),
        update,
    )


def generate(
    model: ModelArgument,
    pictures: Annotated[
        list[Path] | None, typer.Argument(metavar="[PICTURE]...", help="For a model of pixels.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the completed pictures go.")] = None,
    overwrite: Overwrite = False,
    lang: Annotated[str | None, typer.Option(metavar="LANG", help="Needed if the model has several.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most to add to each line.")] = 100,
    beam: Beam = 1,
    sample: Sample = False,
    temperature: Temperature = 1.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = 1,
    no_repeat_ngram: NoRepeat = None,
    encoding: EncodingOption = "utf-8",
    device: Device = "auto",
) -> None:
    """Continue each line of stdin with a language model, or the upper half of each picture."""
    from polymt.core.config.load import check_values
    from polymt.core.config.stages import Search
    from polymt.inference.search.searcher import Searcher
    from polymt.models.io.find import find_model
    from polymt.pipeline.generate import continue_stdin

    options = {"beam": beam, "sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    search = check_values(Search, "generate", options | {"no_repeat_ngram": no_repeat_ngram})
    searcher = Searcher(find_model(model), device)
    if pictures or out or searcher.tokenizer.fixed_length:
        MULTIMODAL["complete_files"](searcher, pictures or [], out, search, seed, overwrite)
    else:
        continue_stdin(searcher, lang, search, max_tokens, seed, reading_of("generate", "text", encoding))


def rate(
    model: ModelArgument,
    files: TwoFiles,
    partners: With = None,
    format_: FormatOption = None,
    encoding: EncodingOption = "utf-8",
    device: Device = "auto",
) -> None:
    """Print a number for each pair of aligned lines; higher is better."""
    from polymt.convert.from_transformers import named_model
    from polymt.pipeline.pairs import print_ratings

    texts, reading = [language_and_file("rate", given) for given in files], reading_of("rate", format_, encoding)
    print_ratings(named_model(model).together_with(list(map(named_model, partners or ()))), texts, reading, device)


def mine(
    model: ModelArgument,
    files: TwoFiles,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="The least margin; higher gives fewer pairs.")
    ] = None,
    format_: FormatOption = None,
    encoding: EncodingOption = "utf-8",
    device: Device = "auto",
) -> None:
    """Find translations in two files that are not aligned.

    It prints each pair's margin and texts, divided by tabs, best first.
    """
    from polymt.convert.from_transformers import named_model
    from polymt.core.config.stages import MINING_THRESHOLD
    from polymt.pipeline.pairs import print_mined

    texts, reading = [language_and_file("mine", given) for given in files], reading_of("mine", format_, encoding)
    print_mined(named_model(model), texts, reading, device, MINING_THRESHOLD if threshold is None else threshold)


def align(files: TwoFiles, format_: FormatOption = None, encoding: EncodingOption = "utf-8") -> None:
    """Print which words of aligned lines translate each other, as 0-0 1-2."""
    from polymt.pipeline.pairs import print_alignments

    print_alignments([language_and_file("align", given) for given in files], reading_of("align", format_, encoding))


def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any that is free.")] = 5000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="POLYMT_API_KEY", help="Requests must have it.")
    ] = None,
    beam: Beam = 4,
    glossary: GlossaryFile = None,
    examples: Examples = None,
    shots: Shots = None,
    context: ContextOption = 0,
    int8: Int8 = False,
    partners: With = None,
    device: Device = "auto",
) -> None:
    """Answer LibreTranslate's API, with a page to try the model."""
    from polymt.core.errors import require

    require("aiohttp", "serve")
    require("prometheus_client", "serve")
    from polymt.inference.server.http import serve
    from polymt.inference.server.scheduler import ContinuousSearcher
    from polymt.inference.server.service import Service
    from polymt.models.io.find import find_ensemble

    with closing(ContinuousSearcher(find_ensemble([model, *(partners or ())]), device)) as searcher:
        serve(
            Service(searcher, {"beam": beam, "int8": int8} | prompting(examples, shots), context, glossary),
            host,
            port,
            api_key,
        )


COMMANDS = (translate, serve, rate, mine, align, generate)
