"""Help pages: plain usage lines, and an example for each command."""

from typing import Any

from typer.core import TyperCommand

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


class PlainCommand(TyperCommand):
    def _arguments(self) -> list[Any]:
        return [
            each for each in self.params if each.param_type_name == "argument" and not getattr(each, "hidden", False)
        ]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        required = [each for each in self.params if each.param_type_name == "option" and each.required]
        options = [f"{each.opts[0]} {each.metavar}" for each in required]
        return [*(each.metavar or each.name.upper() for each in self._arguments()), *options, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if explained := [(each.metavar or each.name.upper(), each.help) for each in self._arguments() if each.help]:
            with formatter.section("Arguments"):
                formatter.write_dl(explained)
        with formatter.section("Options"):
            options = (each for each in self.get_params(ctx) if each.param_type_name == "option")
            formatter.write_dl([each.get_help_record(ctx) for each in options])
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in EXAMPLES.get(str(self.name), ())))
