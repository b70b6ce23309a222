"""From a survey of the text, a machine and a time to a config."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from polymt.core.config.languages import Direction
from polymt.core.config.load import config_from_values
from polymt.core.config.schema import Config
from polymt.core.config.stages import START
from polymt.core.devices import pick_device
from polymt.core.files import INITIAL_MODEL
from polymt.data.loader.sampler import Stream
from polymt.data.shards.manifest import Corpus, PreparedData
from polymt.distributed.workers import usable_cores
from polymt.models.io.saved import SavedModel
from polymt.pipeline.autoconfig import rules
from polymt.pipeline.autoconfig.replay import REPLAY, Replay
from polymt.pipeline.autoconfig.schedule import (
    AFTER,
    BEFORE,
    MAIN,
    PHRASES,
    Phrases,
    Schedule,
    Sizes,
    divide_time,
    lesson_stages,
    lines_of,
    training_stages,
)
from polymt.pipeline.autoconfig.survey import DICTIONARY, Survey
from polymt.pipeline.run import PREPARE, run_config
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.smt.tuning import MOST_PAIRS
from polymt.training.job import TrainJob
from polymt.training.planning import flops_here
from polymt.training.worker import TrainWorker, launch_here

_SHARE_TO_MEASURE, _MOST_SECONDS, _MOST_STEPS = 0.015, 6, 200
_SCALING = 0.8  # of each further GPU's speed; assumed

# A machine's speed varies. The last steps have the lowest rate, so to lose them costs less than to finish early.
_SHARE_PLANNED = 1.05
_SECONDS_TO_START_AND_END, _SECONDS_TO_COMPILE = 8, 120
# For the phrase system, on one core.
_SECONDS_TO_COUNT_A_TOKEN, _SECONDS_TO_TUNE_ON_A_TOKEN, _SECONDS_TO_SEARCH_A_TOKEN = 2e-5, 1e-3, 1.2e-4
_SECONDS_TO_TEACH_A_TOKEN = 1e-4
_OLD_SHARE = 0.7  # of the tokens, for a starting model's own directions
_MOST_TESTED_DIRECTIONS = 24
_PATIENCE = {"loss": 3, "chrf": 5}  # chrF++ on a few lines is noisy


@dataclass(frozen=True)
class Machine:
    device: str  # as the user chose it
    gpus: int
    cores: int
    flops: float  # all of it, in large matmuls
    has_fast_bf16: bool

    @classmethod
    def here(cls, choice: str) -> "Machine":
        device = pick_device(choice)
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        has_fast_bf16 = not gpus and torch.cpu._is_avx512_bf16_supported()
        cores = min(usable_cores(), torch.get_num_threads())
        return cls(choice, gpus, cores, flops_here(device) * max(gpus, 1), has_fast_bf16)

    @property
    def cluster(self) -> dict[str, Any]:
        return {"workers": self.gpus, "zero": 1} if self.gpus > 1 else {"device": self.device}

    def __str__(self) -> str:
        count, unit = (self.gpus, "GPU") if self.gpus else (self.cores, "core")
        return f"{count} {unit}{'s' if count > 1 else ''}"

    def tokens_per_second(self, job: TrainJob, seconds_left: float) -> float:
        """On the job's own batches, with random weights."""
        with launch_here(replace(job, init=None), "cuda" if self.gpus else "cpu") as worker_group:
            worker_group.start(TrainWorker.train, range(1, 3)).wait()  # the first steps set up kernels and memory
            began, tokens = time.perf_counter(), 0
            for step in range(3, 3 + _MOST_STEPS):
                tokens += int(worker_group.start(TrainWorker.train, range(step, step + 1)).wait()[0].tokens.sum())
                if (seconds := time.perf_counter() - began) > min(_SHARE_TO_MEASURE * seconds_left, _MOST_SECONDS):
                    break
        return tokens / seconds * (1 + _SCALING * max(self.gpus - 1, 0))


@dataclass(frozen=True)
class TrainingTask:
    run: Path
    text: Survey
    init_name: str | None
    init: SavedModel | None
    old: Replay
    with_lora: bool
    is_test_named: bool  # then all of it is scored
    overrides: Sequence[str]
    context: int = 0

    @property
    def trained(self) -> list[Direction]:
        return sorted([*trained_directions(self.text, self.init), *self.old.directions])

    @property
    def tested(self) -> list[Direction]:
        new = trained_directions(self.text, self.init)
        return sorted([*(new if self.is_test_named else _tested_directions(self.text, new)), *self.old.directions])


@dataclass(frozen=True)
class Choice:
    config: Config
    schedule: Schedule
    pieces: int
    end_of_training: float  # the latest that leaves time for the rest, by `time.time`


def trained_directions(text: Survey, init: SavedModel | None) -> list[Direction]:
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


def _replay_weight(streams: Sequence[Stream]) -> float:
    old = sum(stream.share for stream in streams if stream.corpus.name.startswith(f"{REPLAY}."))
    return round(_OLD_SHARE / (1 - _OLD_SHARE) * (sum(stream.share for stream in streams) - old) / old, 4)


def _unpaired(corpora: Sequence[Corpus], directions: Sequence[Direction]) -> dict[Direction, int]:
    """Each line in a target language gets one of the sources that it lacks."""
    lines = dict.fromkeys(directions, 0)
    for corpus in corpora:
        for language in corpus.languages:
            lacking = [(source, to) for source, to in directions if to == language and source not in corpus.languages]
            for direction in lacking:
                lines[direction] += corpus.drawable_lines // len(lacking)
    return lines


def _sizes(task: TrainingTask, data: PreparedData, streams: Sequence[Stream], epoch_tokens: int) -> Sizes:
    sentences = [corpus for corpus in data.corpora if not corpus.name.startswith(f"{DICTIONARY}.")]
    streams = [stream for stream in streams if stream.corpus in sentences] or streams
    return Sizes(
        epoch_tokens=epoch_tokens,
        line_tokens=sum(stream.tokens for stream in streams) / sum(stream.corpus.examples for stream in streams),
        valid_lines=lines_of(data.valid, task.trained),
        test_lines=lines_of(data.test, task.tested),
        unpaired=_unpaired(sentences, task.text.directions),
        is_test_named=task.is_test_named,
    )


def _configured(
    task: TrainingTask,
    base: dict[str, Any],
    size: rules.ModelSize,
    gpus: int,
    schedule: Schedule,
    extra: dict[str, Any],
) -> Config:
    """`extra` has more settings of the train stages."""
    text, init, new = task.text, task.init, trained_directions(task.text, task.init)
    epochs_of_all = 1 / (1 / schedule.epochs + schedule.lesson_tokens / schedule.tokens)
    settings = rules.fine_tuning(init, task.with_lora) if init else rules.from_scratch(size, epochs_of_all)
    if schedule.lessons.lines:
        settings |= {} if gpus else rules.muon(size)
        settings["synthetic_share"] = rules.synthetic_share(schedule.epochs, schedule.lesson_tokens / schedule.tokens)
    batch_tokens = rules.batch_tokens(schedule.tokens, gpus)
    of_stage = {"tasks": settings.pop("tasks"), "rivals": [START, PHRASES] if schedule.tries_phrases else [START]}
    stages = training_stages(schedule, of_stage | extra | _filter(task.trained, text), batch_tokens)
    test = {"kind": "evaluate", "lines": schedule.test_lines} | _filter(task.tested, text)
    first: dict[str, Any] = {BEFORE: test} if init and init.config.translates else {}
    if task.context and any("documents" in entry for entry in text.recipe["test"]):
        test = test | {"context": task.context}
    if schedule.tries_phrases:
        first[PHRASES] = {"kind": "baseline", "method": "phrases"}
        if init:
            first[PHRASES]["directions"] = list(map("-".join, new))
    first |= lesson_stages(schedule.lessons, new, [entry["name"] for entry in text.recipe["corpora"]])
    stopping = {"valid_metric": schedule.valid_metric, "patience": _PATIENCE[schedule.valid_metric]}
    whole = base | {
        "model": base["model"] | {"dropout": settings.pop("dropout")},
        "train": base["train"] | settings | stopping | {"batch_tokens": batch_tokens, "result": "best"},
        "stages": first | stages | {AFTER: test},
    }
    return config_from_values(whole, task.overrides).check(Config)


def choose(task: TrainingTask, machine: Machine, deadline: float) -> Choice:
    """The data is prepared on the way, since the rest depends on its tokens and on the model's measured speed.

    `deadline` is by `time.time`.
    """
    run, text, init = task.run, task.text, task.init
    size = rules.model_size(text, machine.flops * (deadline - time.time()))
    recipe = {split: [*entries, *task.old.recipe[split]] for split, entries in text.recipe.items()}
    base: dict[str, Any] = {
        "run_dir": run,
        "data": recipe | ({} if init else {"tokenizer": {"vocab_size": rules.vocabulary_size(text, size)}}),
        "model": {"init": task.init_name} if init else size.spec,
        "train": {"lora": {} if task.with_lora else None, "precision": "bf16" if machine.has_fast_bf16 else "auto"},
        "cluster": machine.cluster,
    }
    base["train"] |= {"context": task.context} if task.context else {}
    configured = partial(_configured, task, base, size, machine.gpus)

    # A first guess, which is good enough to prepare the data and to time the model.
    share_for_phrases = 0 if task.context else rules.share_for_phrases(text, init)  # phrases have no context
    may_try_phrases = share_for_phrases > 0
    config = configured(Schedule(int(10 * text.distinct_tokens), 10, False, "loss", 1, None, 0, 0, may_try_phrases), {})
    run_config(config, only=PREPARE)
    data, start = PreparedData.load(run / "data"), init and SavedModel.open(run / INITIAL_MODEL)
    begun = StageStart(config, data, data.corpora, start)
    job = train_job(MAIN, config.train_stages[MAIN], begun)
    speed = machine.tokens_per_second(job, deadline - time.time())

    streams = [stream for stream in job.plan.streams if stream.task == "translate"]
    new = [stream for stream in streams if not stream.corpus.name.startswith(f"{REPLAY}.")] or streams
    tokens = sum(stream.tokens for stream in new)
    sizes = _sizes(task, data, new, epoch_tokens=int(tokens / (1 - _OLD_SHARE)) if new != streams else tokens)
    tuned_on = sizes.line_tokens * sum(min(lines, MOST_PAIRS) for lines in sizes.valid_lines)
    to_make = _SECONDS_TO_COUNT_A_TOKEN * tokens + _SECONDS_TO_TUNE_ON_A_TOKEN * tuned_on

    def scheduled(speed: float) -> Schedule:
        seconds = deadline - time.time() - _SECONDS_TO_START_AND_END - (_SECONDS_TO_COMPILE if machine.gpus else 0)
        by_token = _SECONDS_TO_SEARCH_A_TOKEN * speed, _SECONDS_TO_TEACH_A_TOKEN * speed
        phrases = Phrases(to_make * speed, *by_token, share_for_phrases) if may_try_phrases else None
        affordable = _SHARE_PLANNED * max(seconds, 1) * speed
        return divide_time(affordable, text, sizes, rules.kind_of_start(text, init), phrases)

    schedule = scheduled(speed)
    if (stage := configured(schedule, {}).train_stages[MAIN]).optimizer != job.stage.optimizer:  # its steps cost more
        speed = machine.tokens_per_second(train_job(MAIN, stage, begun), deadline - time.time())
        schedule = scheduled(speed)
    ending = _SECONDS_TO_START_AND_END + schedule.cost_of_ending / speed
    extra = {"weights": {f"{REPLAY}.*": _replay_weight(streams)}} if new != streams else {}
    return Choice(configured(schedule, extra), schedule, len(data.tokenizer), deadline - ending)
