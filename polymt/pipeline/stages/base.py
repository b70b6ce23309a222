"""What a kind of stage tells the run, and the record by which a stage is skipped, resumed or refused."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from polymt.core.config.schema import Config
from polymt.core.config.stages import TrainStage
from polymt.core.console import warn
from polymt.core.files import RUN_FORMAT, STAGE_RECORD, read_versioned, write_json
from polymt.core.migrations import upgrade_stage_record
from polymt.data.loader.sampler import Stream
from polymt.data.shards.manifest import Corpus, HeldOutSet, PreparedData, fingerprint_of
from polymt.data.text.tokenizer import Tokenizer
from polymt.distributed.workers import Workers
from polymt.models.config import ModelConfig
from polymt.models.io.saved import History, SavedModel
from polymt.training.logging.metrics import MetricsLog

STARTING_MODEL = "starting model"  # among a stage's inputs

Fingerprints = dict[str, str | None]  # by what they stand for
StageResult = dict[str, Any]


@dataclass(frozen=True)
class StageRecord:
    settings: dict[str, Any]
    inputs: Fingerprints
    steps: float | None  # or epochs, where the settings say so
    result: StageResult | None = None  # None until the stage has finished
    diverged: bool = False  # then some of its settings may change

    @classmethod
    def read(cls, folder: Path) -> "StageRecord | None":
        if not (folder / STAGE_RECORD).exists():
            return None
        saved = upgrade_stage_record(read_versioned(folder / STAGE_RECORD, RUN_FORMAT))
        return cls(saved["settings"], saved["inputs"], saved["steps"], saved["result"], saved["diverged"])

    def write(self, folder: Path) -> None:
        write_json(folder / STAGE_RECORD, {"format": RUN_FORMAT, **asdict(self)})


@dataclass(frozen=True)
class StageStart:
    """What the stages before have left."""

    config: Config
    data: PreparedData
    corpora: list[Corpus]
    model: SavedModel | None = None
    deadline: float = math.inf  # for training, by `time.time`
    baseline: SavedModel | None = None  # if it is newer than `model`, and so is what an evaluation scores


class Mixture(NamedTuple):
    stage: TrainStage  # with its budget in tokens or steps
    streams: list[Stream]


@dataclass(frozen=True)
class Plan:
    """What the stages before will have left, worked out before any has run. Synthetic corpora are estimates."""

    tokenizer: Tokenizer | None  # None if it has yet to be trained
    languages: Collection[str]
    corpora: list[Corpus]
    held_out: Mapping[str, list[HeldOutSet]]  # by split
    model_config: ModelConfig
    history: History
    mixtures: Mapping[str, Mixture] = field(default_factory=dict)  # of the train stages so far
    baseline: tuple[ModelConfig, History] | None = None  # as in `StageStart`


class StageKind(ABC):
    """One stage of a config. A new kind is a subclass, and a line in `KINDS`."""

    reads_corpora: ClassVar[bool] = False
    is_needed_later: ClassVar[bool] = True  # if not, `--only` may skip it
    takes_new_inputs: ClassVar[bool] = False  # whether, once finished, it runs again for inputs that were added
    trains: ClassVar[bool] = False  # on the cluster's layout, and not on workers that each take chunks

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config, self.folder = name, config, config.run_dir / name
        self.stage: Any = config.stages[name]  # a subclass declares its type

    @property
    def budget(self) -> float | None:
        """In steps or epochs. It alone among its settings may grow."""
        return None

    def settings(self) -> dict[str, Any]:
        """Those that decide its result, and so may not change once it has begun."""
        return {"seed": self.config.seed, **self.stage.model_dump(mode="json")}

    def with_added_keys(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The `settings` that an earlier release saved, with the keys added since."""
        return self.stage.with_added_keys(saved)

    def free_after_diverging(self) -> Collection[str]:
        """The `settings` that may change once it has diverged."""
        return ()

    def damage(self, result: StageResult) -> str | None:
        """What is wrong with the files of a finished stage, if running it again would mend it."""
        return None

    def inputs(self, start: StageStart) -> Fingerprints:
        inputs = {
            "tokenizer": start.data.tokenizer.fingerprint,
            STARTING_MODEL: start.model.fingerprint if start.model else None,
        }
        if not self.reads_corpora:
            return inputs
        inputs["synthetic corpus"] = fingerprint_of(
            corpus for corpus in start.corpora if corpus not in start.data.corpora
        )
        return inputs | {f"corpus '{corpus.name}'": fingerprint_of([corpus]) for corpus in start.data.corpora}

    def as_begun(self, start: StageStart, inputs: Collection[str]) -> StageStart:
        """It keeps to the corpora that it began with, so that adding one to shared data disturbs no run."""
        added = [corpus.name for corpus in start.data.corpora if f"corpus '{corpus.name}'" not in inputs]
        if added and self.reads_corpora:
            warn(f"{self.name} began before {', '.join(added)} joined the data, and so does without")
        return replace(start, corpora=[corpus for corpus in start.corpora if corpus.name not in added])

    @abstractmethod
    def plan(self, before: Plan) -> Plan:
        """Raises if the stage cannot work. It runs nothing."""

    def check_whole_plan(self, plan: Plan) -> None:  # noqa: B027
        """For what depends on later stages."""

    @abstractmethod
    def run(self, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
        """Run or resume it."""

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        return start
