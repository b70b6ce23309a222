"""`polymt train` chooses a config once, runs it, and explains the scores. Given again, it continues that config."""

import math
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from polymt.convert.from_transformers import named_model
from polymt.core.config.load import check_values, moved, read_config
from polymt.core.config.schema import Cluster, Config
from polymt.core.config.training import BUDGETS
from polymt.core.console import print_table, say
from polymt.core.errors import PolymtError, redacted
from polymt.core.files import CONFIG, STAGE_RECORD, TRAIN_RECORD, expanded, make_folder
from polymt.data.prepare.held_out import MOST_SENTENCES_TO_SCAN
from polymt.data.shards.remote import is_url
from polymt.models.io.find import find_model
from polymt.pipeline.autoconfig.choose import Choice, Machine, TrainingTask, choose, trained_directions
from polymt.pipeline.autoconfig.own_files import OwnFiles
from polymt.pipeline.autoconfig.replay import OWN_TRANSLATIONS, REPLAY, Replay, replay
from polymt.pipeline.autoconfig.schedule import AFTER, BEFORE, MAIN, PHRASES
from polymt.pipeline.autoconfig.survey import (
    EntryValues,
    is_override,
    languages_of,
    monolingual_entries,
    parallel_entries,
    survey,
    with_dictionaries,
    with_documents,
)
from polymt.pipeline.evaluation.results import ScoreRow, saved_scores
from polymt.pipeline.folder import checked_config, exclusive, local_folder
from polymt.pipeline.initial import data_behind
from polymt.pipeline.run import PREPARE, run_config

_LEAST_USEFUL_CHRF, _LEAST_LEAD = 25, 1
_PRETRAINED = "facebook/nllb-200-distilled-600M (200 languages, not for commercial use) or facebook/m2m100_418M (100)"

GIVEN = "given"  # in the run folder: the text that Python passed in lists
_OF_FILES = ("files", "valid", "test", "dictionary", "mono")
_SHARE_FOR_REPLAY = 0.15  # of the time, for a starting model's own translations
_MINUTES_ON_CPUS, _MINUTES_ON_GPUS, _MOST_MINUTES = 60, 8 * 60, 1e6


def _direct(folder: Path) -> dict[tuple[str, str], ScoreRow]:
    rows = (row for row in saved_scores(folder) if row["method"] == "direct")
    return {(row["test"], f"{row['source']}-{row['target']}"): row for row in rows}


def _shown(row: ScoreRow | None, prefix: str = "") -> str:
    return f"{row[f'{prefix}chrf']:.1f} ({row[f'{prefix}bleu']:.1f})" if row else ""


def _title(seen_before: int | None) -> str:
    if seen_before is None:
        return "chrF++ (BLEU) on the test lines, which this run has not trained on"
    if seen_before:
        return f"chrF++ (BLEU) on the test lines. The starting model was trained on a side of {seen_before:,} of them"
    return "chrF++ (BLEU) on the test lines, which the model has not seen"


def print_verdict(run: Path, record: dict[str, Any], has_init: bool) -> None:
    before, after, is_short_of_time = _direct(run / BEFORE), _direct(run / AFTER), record["is_short_of_time"]
    if not after:
        return
    columns = {title: rows for title, rows in (("before", before), ("after", after)) if rows}
    kinds = {REPLAY: ", old", OWN_TRANSLATIONS: ", old *"}
    rows = [
        [
            direction + kinds.get(test.partition(".")[0], ""),
            row.get("system", "network"),
            f"{row['lines']:,}",
            _shown(row, "copy_"),
            *(_shown(scores.get((test, direction))) for scores in columns.values()),
        ]
        for (test, direction), row in after.items()
    ]
    header = ["direction", "system", "lines", "copying the source", *columns]
    print_table(_title(record.get("seen_before", None if has_init else 0)), header, rows, text_columns=2)
    print()
    if any(test.startswith(OWN_TRANSLATIONS) for test, _ in after):
        print("* Against the starting model's own translations, which shows how far the model has moved from it.")

    useless = [
        direction
        for (_, direction), row in after.items()
        if row["chrf"] < max(row["copy_chrf"] + _LEAST_LEAD, _LEAST_USEFUL_CHRF)
    ]
    if useless:
        cause = "The data is too small" + (", or the time too short," if is_short_of_time else "")
        cure = "Add more text." if has_init else f"Start from a pretrained model with --init: {_PRETRAINED}."
        print(f"This model is of no use for {', '.join(useless)}. {cause} to learn that. {cure}")
    elif is_short_of_time:
        print("The time set the limit, so more --minutes should give a better model.")
    if any("system" in row for row in after.values()):
        network = shlex.quote(str(find_model(run).folder))
        print(f"Each direction has the system that did best on validation. The network alone is {network}")


@dataclass(frozen=True)
class Wishes:
    """Files are named as on the command line, or are a recipe's entries already."""

    files: Sequence[str | EntryValues]  # and overrides
    valid: Sequence[str | EntryValues]
    test: Sequence[str | EntryValues]
    dictionary: Sequence[str | EntryValues]
    mono: Sequence[str | EntryValues]
    init: str | None
    minutes: float | None
    lora: bool
    encoding: str
    device: str
    context: int = 0
    documents: str | None = None


def require_own_folder(run: Path) -> None:
    names = [path.name for path in run.iterdir()] if run.is_dir() else []
    is_taken = run.is_file() or any(not name.startswith(".") and name != GIVEN for name in names)
    if is_taken and TRAIN_RECORD not in names:
        raise PolymtError(f"{run} exists, and `polymt train` did not make it. Name another folder in --out.")


def train(wishes: Wishes, out: str, dry_run: bool, began: float) -> None:
    """The minutes count from `began`, by `time.time`."""
    run, overrides = local_folder(out), list(map(str, filter(is_override, wishes.files)))
    if wishes.lora and not wishes.init:
        raise PolymtError("--lora adapts a trained model: name one with --init")
    if wishes.documents and not wishes.context:
        raise PolymtError("--documents is for --context")
    if wishes.minutes is not None and not 0 < wishes.minutes <= _MOST_MINUTES:
        raise PolymtError(f"--minutes must be above 0, and at most {_MOST_MINUTES:,.0f}")
    if any(override.startswith("run_dir=") for override in overrides):
        raise PolymtError("--out names the run folder: leave out run_dir")
    named = {
        "files": [argument for argument in wishes.files if not is_override(argument)],
        "valid": wishes.valid,
        "test": wishes.test,
        "dictionary": wishes.dictionary,
    }
    if not named["files"]:
        raise PolymtError("name the files to train on, as in: polymt train en=a.en sw=a.sw --out RUN")
    asked = asdict(wishes) | {key: parallel_entries(files, wishes.encoding) for key, files in named.items()}
    asked |= with_documents(asked, wishes.documents) if wishes.context else {}
    asked["mono"] = monolingual_entries(wishes.mono, wishes.encoding)
    require_own_folder(run)

    make_folder(run)
    with exclusive(run):
        files, deadline = OwnFiles(run), math.inf
        if not _goes_on(files, asked, overrides):
            deadline = _begin(wishes, asked, files, overrides, began)
        if dry_run:
            return say(f"To start it: polymt run {shlex.quote(str((run if is_url(out) else Path(out)) / CONFIG))}")
        settings = read_config(run / CONFIG, overrides)
        for before, now in zip(_paths(files.record["asked"]), _paths(asked), strict=True):
            settings.values = moved(settings.values, before, now)  # the data checks that their content is the same
        config = checked_config(settings)
        if files.record["asked"] != asked:
            run_config(config, only=PREPARE)
            files.note(asked=asked)
        run_config(config, deadline=deadline)
        print_verdict(run, files.record, has_init=bool(wishes.init))


def _paths(asked: dict[str, Any]) -> list[str]:
    entries = [entry for key in _OF_FILES for entry in asked.get(key, ())]
    return [path for entry in entries for path in ([entry["file"]] if "file" in entry else entry["files"].values())]


def _without_paths(asked: dict[str, Any]) -> dict[str, Any]:
    """Files may have moved."""
    entries = {key: [languages_of(entry) for entry in asked.get(key, ())] for key in _OF_FILES}
    return asked | entries | {"documents": bool(asked.get("documents"))}


def _goes_on(files: OwnFiles, asked: dict[str, Any], overrides: list[str]) -> bool:
    """Whether the settings that were chosen before still hold."""
    run, record = files.run, files.record
    if not any(run.glob(f"*/{STAGE_RECORD}")):
        return record["asked"] == asked and record["overrides"] == redacted(overrides)
    before, now = _without_paths(record["asked"] or {}), _without_paths(asked)
    if changed := [key for key in now if now[key] != before.get(key)]:
        raise PolymtError(
            f"{run} was begun with other arguments ({', '.join(changed)}). Give those again, or name another folder in "
            f"--out. To train it for longer: polymt run {run / CONFIG} stages.{MAIN}.tokens=N"
        )
    return True


def _begin(wishes: Wishes, asked: dict[str, Any], files: OwnFiles, overrides: list[str], began: float) -> float:
    """It chooses the settings and prepares the data, and returns when training must end."""
    files.clear([*map(Path, _paths(asked)), *([expanded(wishes.init).resolve()] if wishes.init else [])])
    files.note(asked=None)
    try:
        machine = Machine.here(check_values(Cluster, "--device", {"device": wishes.device}).device)
        minutes = wishes.minutes or (_MINUTES_ON_GPUS if machine.gpus else _MINUTES_ON_CPUS)
        init = named_model(wishes.init) if wishes.init else None
        its_data = data_behind(init) if init else []
        given = {"corpora": asked["files"], "valid": asked["valid"], "test": asked["test"]}
        text = with_dictionaries(survey(given, asked["mono"], files, its_data), asked["dictionary"])
        old = Replay()
        if init:
            trained, seconds = trained_directions(text, init), _SHARE_FOR_REPLAY * 60 * minutes
            old = replay(init, its_data, text, trained, files, wishes.device, seconds)
        is_test_named = bool(wishes.test) or any(override.startswith(("data.test", "data=")) for override in overrides)
        task = TrainingTask(
            files.run, text, wishes.init, init, old, wishes.lora, is_test_named, overrides, wishes.context
        )
        choice = choose(task, machine, max(began + 60 * minutes, time.time() + 1))
        run_config(choice.config, only=PREPARE)
    except PolymtError:
        files.clear()
        raise
    title = f"Chosen for {sum(text.pairs.values()):,} pairs, {machine} and at most {minutes:g} minutes"
    print_table(
        f"{title}; all of it is in {files.run / CONFIG}", ["setting", "value"], _told(task, choice), text_columns=2
    )
    print(flush=True)
    sizes = [sum(corpus.sentences for corpus in data.corpora) for data in its_data]
    is_scanned = bool(sizes) and max(sizes) <= MOST_SENTENCES_TO_SCAN
    is_unseen = not init or (is_scanned and not init.history.imported and not is_test_named)
    for_verdict = {
        "is_short_of_time": choice.schedule.is_short_of_time,
        "seen_before": text.seen_before if is_unseen else None,
    }
    files.note(asked=asked, overrides=overrides, **for_verdict)
    has_own_budget = any(override.partition("=")[0].rpartition(".")[2] in BUDGETS for override in overrides)
    return choice.end_of_training if wishes.minutes or not has_own_budget else math.inf


def _described(config: Config) -> str:
    if config.model.init:
        return config.model.init + (", with LoRA" if config.train.lora else "")
    return "{encoder_layers} + {decoder_layers} layers of width {width}".format(**config.model.sizes)


def _other_text(task: TrainingTask, choice: Choice) -> Iterator[list[str]]:
    """What becomes of monolingual text, and of the starting model's directions."""
    config, old = choice.config, task.old
    if task.text.monolingual_tokens:
        uses = {
            "denoising": "denoise" in config.train_stages[MAIN].tasks,
            "back-translation": bool(choice.schedule.synthetic_lines or choice.schedule.lessons.lines),
            "the phrase system": PHRASES in config.stages,
        }
        unused = "none: it pays only after the bitext has been learnt, which takes more --minutes"
        yield ["use of --mono", ", ".join(filter(uses.get, uses)) or unused]
    if old.directions:
        made = f", of which it translated {old.made_pairs:,} itself" if old.made_pairs else ""
        yield ["old directions", f"{len(old.directions):,} are kept by {old.pairs:,} pairs{made}"]
    if task.init and task.init.config.translates:
        history = task.init.history
        lost = history.supervised - {*old.directions, *trained_directions(task.text, task.init)}
        if lost or not history.is_whole:
            yield [
                "may be forgotten",
                ", ".join(map("-".join, sorted(lost))) if history.is_whole else "all other directions",
            ]


def _told(task: TrainingTask, choice: Choice) -> list[list[str]]:
    config, stage = choice.config, choice.config.train_stages[MAIN]
    tokens = sum(stage.total_steps * stage.batch_tokens for stage in config.train_stages.values())
    epochs = choice.schedule.epochs * tokens / choice.schedule.tokens
    limit = "the time allows" if choice.schedule.is_short_of_time else "the text can use"
    validations = math.ceil(stage.total_steps / stage.checkpoint_every)
    return [
        ["model", _described(config)],
        ["vocabulary", f"{choice.pieces:,} pieces"],
        ["directions", ", ".join(stage.directions or ["all that have bitext"])],
        ["stages", ", ".join(config.stages)],
        ["tasks", ", ".join(f"{task} {weight:g}" for task, weight in stage.tasks.items())],
        *_other_text(task, choice),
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
