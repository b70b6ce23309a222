"""The arguments and options that several commands take, and their help pages."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from polymt.core.errors import PolymtError
from polymt.core.files import expanded

if TYPE_CHECKING:
    from polymt.core.config.recipe import Reading

MODEL_HELP = "A run, a stage, a checkpoint, an imported model, an export to CTranslate2, or http://HOST:PORT/v1#NAME."
ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP)]
Beam = Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Beam size; 1 is greedy search.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda")]
Sample = Annotated[bool, typer.Option("--sample", help="Draw at random.")]
Temperature = Annotated[float, typer.Option(metavar="X", help="Below 1 sharpens the draw.")]
TopK = Annotated[int | None, typer.Option(metavar="N", help="Draw among the N likeliest tokens.")]
TopP = Annotated[float, typer.Option(metavar="X", help="Draw among the likeliest, up to this share.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For drawing at random.")]
NoRepeat = Annotated[int | None, typer.Option(metavar="N", help="No N tokens in a row occur twice.")]
Mbr = Annotated[int | None, typer.Option(metavar="N", help="Of N samples, take the best by chrF against the rest.")]
ContrastOption = Annotated[float, typer.Option(metavar="X", help="Steer away from other languages; try 0.1.")]
Int8 = Annotated[bool, typer.Option("--int8", help="On CPUs, multiply in 8 bits.")]
Shortlist = Annotated[bool, typer.Option("--shortlist", help="On CPUs, score only the language's own pieces.")]

EncodingOption = Annotated[str, typer.Option(metavar="NAME", help="Of the input, such as cp1252 or utf-16.")]
FormatOption = Annotated[
    str | None, typer.Option("--format", metavar="NAME", help="Of the input, as in a recipe [default: from its name].")
]
Vote = Annotated[bool, typer.Option("--vote", help="Without bitext, the direct route and the pivot's vote.")]
With = Annotated[list[str] | None, typer.Option("--with", metavar="MODEL", help="Another model, for an ensemble.")]
WorkersOption = Annotated[int, typer.Option(min=1, metavar="N", help="Above 1, the work is shared among Ray workers.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that is already at --out.")]
GlossaryFile = Annotated[Path | None, typer.Option(metavar="FILE", help="CSV or TSV of terms and their translations.")]
Examples = Annotated[
    tuple[str, str] | None, typer.Option(metavar="LANG=FILE LANG=FILE", help="Pairs for a language model's prompt.")
]
Shots = Annotated[int | None, typer.Option(metavar="N", help="The most similar of those [default: 5].")]
ContextOption = Annotated[int, typer.Option(min=0, metavar="N", help="The model sees the N sentences before each.")]

EXAMPLES = {
    "train": [
        "polymt train en=a.en sw=a.sw --out runs/mine --minutes 10",
        "polymt train memory.tmx --init google-t5/t5-small --lora --out runs/tuned",
    ],
    "demo": ["polymt demo runs/demo"],
    "init": ["polymt init my-project"],
    "check": ["polymt check configs/multi30k.yaml model.preset=base"],
    "fetch": ["polymt fetch configs/multi30k.yaml"],
    "prepare": ["polymt prepare data_recipes/multi30k.yaml data/multi30k --workers 4"],
    "run": ["polymt run configs/multi30k.yaml cluster.workers=2 cluster.zero=1"],
    "sweep": ["polymt sweep configs/multi30k.yaml train.lr=0.002,0.005 seed=1,2 --out sweeps/rate"],
    "submit": ["polymt submit configs/multi30k.yaml --site slurm/gpu.yaml --dry-run"],
    "status": ["polymt status runs/mine"],
    "translate": [
        "polymt translate runs/mine news.en --to sw > news.sw",
        "polymt translate runs/mine film.srt guide.md --to sw --glossary terms.csv --out swahili/",
    ],
    "serve": ["polymt serve runs/mine --port 5000"],
    "rate": ["polymt rate runs/mine en=crawl.en sw=crawl.sw > ratings.txt"],
    "mine": ["polymt mine runs/mine en=news.en sw=habari.sw > pairs.tsv"],
    "align": ["polymt align en=a.en sw=a.sw > links.txt"],
    "generate": ["polymt generate runs/lm --lang en --sample < prompts.txt"],
    "evaluate": ["polymt evaluate runs/mine --test en=test.en sw=test.sw --out scores"],
    "compare": ["polymt compare runs/first runs/second"],
    "score": ["polymt score output.sw test.sw --lang sw --source en=test.en"],
    "average": ["polymt average runs/first runs/second --out models/mean"],
    "export": ["polymt export runs/mine exported --format ctranslate2 --quantization int8"],
    "import": ["polymt import google-t5/t5-small models/t5"],
}


def reading_of(command: str, format_: str | None, encoding: str) -> "Reading":
    from polymt.core.config.load import check_values
    from polymt.core.config.recipe import Reading

    return check_values(Reading, command, {"format": format_ and format_.lower(), "encoding": encoding})


def language_and_file(option: str, given: str) -> tuple[str, Path]:
    language, equals, path = given.partition("=")
    if not (language and equals and path):
        raise PolymtError(f"{option} takes LANG=FILE, as in de=test.de, not '{given}'")
    return language, expanded(path)


def prompting(examples: tuple[str, str] | None, shots: int | None) -> dict[str, Any]:
    """As the keys of a search."""
    files = [language_and_file("--examples", given) for given in examples or ()]
    return {"examples": {language: str(path.resolve()) for language, path in files}, "shots": shots}


class PlainCommand(TyperCommand):
    def _arguments(self) -> list[Any]:
        return [
            param
            for param in self.params
            if param.param_type_name == "argument" and not getattr(param, "hidden", False)
        ]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        required = [param for param in self.params if param.param_type_name == "option" and param.required]
        options = [f"{param.opts[0]} {param.metavar}" for param in required]
        return [*(param.metavar or param.name.upper() for param in self._arguments()), *options, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if explained := [
            (param.metavar or param.name.upper(), param.help) for param in self._arguments() if param.help
        ]:
            with formatter.section("Arguments"):
                formatter.write_dl(explained)
        with formatter.section("Options"):
            options = (param for param in self.get_params(ctx) if param.param_type_name == "option")
            formatter.write_dl([param.get_help_record(ctx) for param in options])
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in EXAMPLES.get(str(self.name), ())))
