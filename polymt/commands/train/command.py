"""The command itself. It chooses once; given again, it continues the config that it wrote."""

import math
import shlex
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from polymt.commands.train.arguments import is_override, monolingual_entries, parallel_entries
from polymt.commands.train.choose import Choice, choose
from polymt.commands.train.machine import Machine
from polymt.commands.train.schedule import MAIN
from polymt.commands.train.survey import Survey, survey
from polymt.commands.train.verdict import print_verdict
from polymt.config.load import check_values, read_config
from polymt.config.schema import Cluster, Config
from polymt.config.training import BUDGETS
from polymt.console import print_table, say
from polymt.convert.named import named_model
from polymt.errors import PolymtError
from polymt.files import expanded, read_versioned, remove, write_json
from polymt.layout import CONFIG, INITIAL_MODEL, RUN_FORMAT, STAGE_RECORD
from polymt.pipeline.folder import checked_config, exclusive
from polymt.pipeline.run import PREPARE, run_config

_RECORD, _HELD_OUT = "train.json", "held-out"
_MINUTES_ON_CPUS, _MINUTES_ON_GPUS, _MOST_MINUTES = 60, 8 * 60, 1e6


@dataclass(frozen=True)
class Wishes:
    files: list[str]  # and overrides
    mono: list[str]
    init: str | None
    minutes: float | None
    lora: bool
    encoding: str
    device: str


def train(wishes: Wishes, out: Path, dry_run: bool, began: float) -> None:
    """The minutes count from `began`, by `time.time`."""
    run, overrides = expanded(str(out)).resolve(), list(filter(is_override, wishes.files))
    if wishes.lora and not wishes.init:
        raise PolymtError("--lora adapts a trained model: name one with --init")
    if wishes.minutes is not None and not 0 < wishes.minutes <= _MOST_MINUTES:
        raise PolymtError(f"--minutes must be above 0, and at most {_MOST_MINUTES:,.0f}")
    if any(override.startswith("run_dir=") for override in overrides):
        raise PolymtError("--out names the run folder: leave out run_dir")
    files = [argument for argument in wishes.files if not is_override(argument)]
    parallel, mono = parallel_entries(files, wishes.encoding), monolingual_entries(wishes.mono, wishes.encoding)
    asked = {key: value for key, value in asdict(wishes).items() if key not in ("files", "mono")}
    asked |= {"files": parallel, "mono": mono}

    record, deadline = _record_of(run, asked, overrides), math.inf
    if record is None:
        with exclusive(run):
            write_json(run / _RECORD, {"format": RUN_FORMAT, "asked": None})
            for made in ("data", _HELD_OUT, INITIAL_MODEL):
                remove(run / made)
            text = survey(parallel, mono, run / _HELD_OUT)
        choice = _write_config(wishes, text, run, overrides, began)
        record = {"format": RUN_FORMAT, "asked": asked, "overrides": overrides}
        record["is_short_of_time"] = choice.schedule.is_short_of_time
        has_own_budget = any(override.partition("=")[0].rpartition(".")[2] in BUDGETS for override in overrides)
        deadline = choice.end_of_training if wishes.minutes or not has_own_budget else math.inf
        write_json(run / _RECORD, record)
    if dry_run:
        return say(f"To start it: polymt run {shlex.quote(str(out / CONFIG))}")
    config = checked_config(read_config(run / CONFIG, overrides))
    run_config(config, deadline=deadline)
    print_verdict(run, record["is_short_of_time"], has_init=bool(wishes.init))


def _record_of(run: Path, asked: dict[str, Any], overrides: list[str]) -> dict[str, Any] | None:
    """None if the settings have yet to be chosen."""
    if not (run / _RECORD).exists():
        if run.exists() and (not run.is_dir() or any(not path.name.startswith(".") for path in run.iterdir())):
            raise PolymtError(f"{run} exists, and `polymt train` did not make it. Name another folder in --out.")
        return None
    record, has_begun = read_versioned(run / _RECORD, RUN_FORMAT), any(run.glob(f"*/{STAGE_RECORD}"))
    if record["asked"] == asked and (has_begun or record["overrides"] == overrides):
        return record
    if has_begun:
        changed = ", ".join(key for key in asked if asked[key] != (record["asked"] or {}).get(key))
        raise PolymtError(
            f"{run} was begun with other arguments ({changed}). Give those again, or name another folder in --out. "
            f"To train it for longer: polymt run {run / CONFIG} stages.{MAIN}.tokens=N"
        )
    return None


def _write_config(wishes: Wishes, text: Survey, run: Path, overrides: list[str], began: float) -> Choice:
    machine = Machine.here(check_values(Cluster, "--device", {"device": wishes.device}).device)
    minutes = wishes.minutes or (_MINUTES_ON_GPUS if machine.gpus else _MINUTES_ON_CPUS)
    deadline = began + 60 * minutes
    init = named_model(wishes.init) if wishes.init else None
    choice = choose(run, text, wishes.init, init, wishes.lora, machine, max(deadline, time.time() + 1), overrides)
    run_config(choice.config, only=PREPARE)
    title = f"Chosen for {sum(text.pairs.values()):,} pairs, {machine} and at most {minutes:g} minutes"
    print_table(f"{title}; all of it is in {run / CONFIG}", ["setting", "value"], _told(choice), text_columns=2)
    print(flush=True)
    return choice


def _described(config: Config) -> str:
    if config.model.init:
        return config.model.init + ", with LoRA" * bool(config.train.lora)
    return "{encoder_layers} + {decoder_layers} layers of width {width}".format(**config.model.sizes)


def _told(choice: Choice) -> list[list[str]]:
    config, stage = choice.config, choice.config.train_stages[MAIN]
    tokens = sum(each.total_steps * each.batch_tokens for each in config.train_stages.values())
    epochs = choice.schedule.epochs * tokens / choice.schedule.tokens
    limit = "the time allows" if choice.schedule.is_short_of_time else "the text can use"
    validations = math.ceil(stage.total_steps / stage.checkpoint_every)
    return [
        ["model", _described(config)],
        ["vocabulary", f"{choice.pieces:,} pieces"],
        ["directions", ", ".join(stage.directions or ["all that have bitext"])],
        ["stages", ", ".join(config.stages)],
        ["tasks", ", ".join(f"{task} {weight:g}" for task, weight in stage.tasks.items())],
        ["dropout", f"{config.model.dropout:g}"],
        ["capitals and typos", "added to some pairs" if stage.augment else "not added"],
        ["batch", f"{stage.batch_tokens:,} tokens"],
        ["learning rate", f"{stage.lr:g}"],
        [
            "budget",
            f"{tokens:,} tokens, or {epochs:.1f} times the bitext, which is what {limit}" if tokens else "yours",
        ],
        ["validation", f"{validations} times, by {stage.valid_metric}; {stage.patience} without a new best end it"],
    ]
