"""From a survey of the text, a machine and a time to a config."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymt.commands.train import rules
from polymt.commands.train.machine import Machine
from polymt.commands.train.schedule import (
    AFTER,
    BEFORE,
    MAIN,
    PHRASES,
    PHRASES_SCORES,
    Schedule,
    divide_time,
    lines_of,
    training_stages,
)
from polymt.commands.train.survey import Survey
from polymt.config.languages import Direction
from polymt.config.load import config_from_values
from polymt.config.schema import Config
from polymt.corpus.manifest import PreparedData
from polymt.layout import INITIAL_MODEL
from polymt.pipeline.run import PREPARE, run_config
from polymt.stages.seam import Start
from polymt.stages.train import train_job
from polymt.store.saved import SavedModel

# A machine's speed varies. The last steps have the lowest rate, so to lose them costs less than to finish early.
_SHARE_PLANNED, _MARGIN_FOR_ENDING = 1.05, 1.5
_SECONDS_TO_START_AND_END, _SECONDS_TO_COMPILE = 8, 120
_SECONDS_PER_TOKEN_OF_PHRASES = 1e-4  # with their test
_MOST_TESTED_DIRECTIONS = 24
_PATIENCE = {"loss": 3, "chrf": 5}  # chrF++ on a few lines is noisy


@dataclass(frozen=True)
class Choice:
    config: Config
    schedule: Schedule
    pieces: int
    end_of_training: float  # the latest that leaves time for the rest, by `time.time`


def _trained_directions(text: Survey, init: SavedModel | None) -> list[Direction]:
    """A model that was made for a few directions would spend most of a short run on learning another."""
    is_narrow = init and init.history.imported and init.history.is_whole
    known = [direction for direction in text.directions if init and direction in init.history.supervised]
    return known if is_narrow and known else text.directions


def _tested_directions(text: Survey, trained: list[Direction]) -> list[Direction]:
    """Among many, those of the language with the most text."""
    if len(trained) <= _MOST_TESTED_DIRECTIONS:
        return trained
    lines = Counter[str]()
    for pair, count in text.pairs.items():
        lines.update(dict.fromkeys(pair, count))
    hub = max(lines, key=lambda language: (lines[language], language == "en"))
    return [direction for direction in trained if hub in direction]


def _filter(directions: list[Direction], text: Survey) -> dict[str, Any]:
    return {} if directions == text.directions else {"directions": list(map("-".join, directions))}


def choose(
    run: Path,
    text: Survey,
    init_name: str | None,
    init: SavedModel | None,
    with_lora: bool,
    machine: Machine,
    deadline: float,  # by `time.time`
    overrides: Sequence[str],
) -> Choice:
    """The data is prepared on the way, since the rest depends on its tokens and on the model's measured speed."""
    size, trained = rules.model_size(text, machine.flops * (deadline - time.time())), _trained_directions(text, init)
    values: dict[str, Any] = {
        "run_dir": run,
        "data": text.recipe | ({} if init else {"tokenizer": {"vocab_size": rules.vocabulary_size(text, size)}}),
        "model": {"init": init_name} if init else size.spec,
        "train": {"lora": {} if with_lora else None, "precision": "bf16" if machine.has_fast_bf16 else "auto"},
        "cluster": machine.cluster,
    }
    tries_phrases = rules.should_try_phrases(text, bool(init))

    def configured(schedule: Schedule) -> Config:
        settings = rules.fine_tuning(init.shape, with_lora) if init else rules.from_scratch(size, schedule.epochs)
        batch_tokens = rules.batch_tokens(schedule.tokens, machine.gpus)
        stages = training_stages(schedule, {"tasks": settings.pop("tasks")} | _filter(trained, text), batch_tokens)
        test = {"kind": "evaluate", "lines": schedule.test_lines} | _filter(_tested_directions(text, trained), text)
        stopping = {"valid_metric": schedule.valid_metric, "patience": _PATIENCE[schedule.valid_metric]}
        first = {BEFORE: test} if init and init.shape.translates else {}
        if tries_phrases:  # first, so that the run's latest model is the network
            first = {PHRASES: {"kind": "baseline", "method": "phrases"}, PHRASES_SCORES: test}
        whole = values | {
            "model": values["model"] | {"dropout": settings.pop("dropout")},
            "train": values["train"] | settings | stopping | {"batch_tokens": batch_tokens, "result": "best"},
            "stages": first | stages | {AFTER: test},
        }
        return config_from_values(whole, overrides).check(Config)

    # A first guess, which is good enough to prepare the data and to time the model.
    config = configured(Schedule(int(10 * text.distinct_tokens), 10, False, "loss", 1, None, 0, 0))
    run_config(config, only=PREPARE)
    data, start = PreparedData.load(run / "data"), init and SavedModel.open(run / INITIAL_MODEL)
    job = train_job(MAIN, config.train_stages[MAIN], Start(config, data, data.corpora, start))
    speed = machine.tokens_per_second(job, deadline - time.time())

    streams = [stream for stream in job.plan.streams if stream.task == "translate"]
    epoch_tokens = sum(stream.tokens for stream in streams)
    seconds = deadline - time.time() - _SECONDS_TO_START_AND_END - _SECONDS_TO_COMPILE * bool(machine.gpus)
    seconds -= tries_phrases * _SECONDS_PER_TOKEN_OF_PHRASES * epoch_tokens
    schedule = divide_time(
        affordable=_SHARE_PLANNED * max(seconds, 1) * speed,
        text=text,
        epoch_tokens=epoch_tokens,
        line_tokens=epoch_tokens / sum(stream.corpus.examples for stream in streams),
        valid_lines=sum(lines_of(data.valid, trained)),
        test_lines=lines_of(data.test, _tested_directions(text, trained)),
        has_init=bool(init),
    )
    ending = _SECONDS_TO_START_AND_END + _MARGIN_FOR_ENDING * schedule.cost_of_ending / speed
    return Choice(configured(schedule), schedule, len(data.tokenizer), deadline - ending)
