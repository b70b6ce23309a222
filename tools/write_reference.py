"""Write docs/reference.md from the schema, in which a key's meaning is the string below it.

python tools/write_reference.py
"""

import ast
import inspect
import json
import typing
from itertools import pairwise
from pathlib import Path

from pydantic.fields import FieldInfo

from polymt.core.config import model, recipe, schema, site, stages, training
from polymt.core.config.section import OneOf, Section

PAGE = Path(__file__).parent.parent / "docs/reference.md"
OPENING = """# Reference

Every key of a config, a recipe and a site file. `tools/write_reference.py` writes this page from the schema.

A config may also have `extends: FILE`, and a recipe `include: [FILE]`. On the command line, `KEY=VALUE` sets any key by
its path, as in `train.noise.mask=0.3`.
"""
SECTIONS = {
    "A config": schema.Config,
    "`model`": model.ModelSpec,
    "`speech`": model.SpeechSpec,
    "`image`": model.ImageSpec,
    "`train`, or any train stage": training.TrainSettings,
    "`noise`": training.Noise,
    "`corruption`": training.Corruption,
    "`masking`": training.Masking,
    "`augment`": training.Augment,
    "`lora`": training.Lora,
    "Any stage but export": stages.DataFilter,
    "`kind: train`": stages.TrainStage,
    "`minimum_risk`": training.MinimumRisk,
    "Any backtranslate, distill, filter or mine stage": stages.TeacherStage,
    "`kind: backtranslate`": stages.BacktranslateStage,
    "`kind: distill`": stages.DistillStage,
    "`kind: filter`": stages.FilterStage,
    "`kind: mine`": stages.MineStage,
    "`kind: baseline`": stages.BaselineStage,
    "`kind: evaluate`": stages.EvaluateStage,
    "`kind: export`": stages.ExportStage,
    "`search`": stages.Search,
    "`cluster`": schema.Cluster,
    "`wandb`": schema.Wandb,
    "A recipe": recipe.Recipe,
    "Any entry": recipe.Entry,
    "`documents`": recipe.DocumentIds,
    "An entry of `corpora`": recipe.CorpusEntry,
    "`clean`": recipe.Cleaning,
    "`tokenizer`": recipe.TokenizerSpec,
    "A file of rules": stages.Rules,
    "One of its `rules`": stages.Rule,
    "A site file": site.Site,
    "A site file, or one of its `stages`": site.Resources,
}


def meanings(section: type[Section]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        field.target.id: below.value.value
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def choices(annotation: object) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) if not isinstance(part, str) for choice in choices(part)]


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    shown = json.dumps(field.default).replace('"', "")
    return "" if field.default in (None, [], {}) else f"`{shown}`"


def page() -> str:
    parts = [OPENING]
    for title, section in SECTIONS.items():
        rows = [f"## {title}\n", "| key | default | meaning |", "|---|---|---|"]
        for key, meaning in meanings(section).items():
            field = section.model_fields[key]
            names = [name for rule in field.metadata if isinstance(rule, OneOf) for name in rule.names]
            names += choices(field.annotation)
            if len(names) > 1 and key != "stages":
                meaning += f" One of {', '.join(f'`{name}`' for name in names)}."
            rows.append(f"| `{key}` | {default(field)} | {meaning} |")
        parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
