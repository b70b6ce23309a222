"""A config: the data, model, hardware and stages of one job."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeInt, Tag, field_validator, model_validator

from polymt.core.config.model import ModelSpec
from polymt.core.config.recipe import Recipe
from polymt.core.config.section import Count, Defaults, Name, Section, without_defaults
from polymt.core.config.stages import (
    START,
    BaselineStage,
    EvaluateStage,
    Stage,
    TeacherStage,
    TrainStage,
    with_rounds_written_out,
)
from polymt.core.config.training import BUDGETS, TrainSettings


class Cluster(Section, stored_as="Cluster"):
    workers: Annotated[int, Field(gt=0, le=16384)] = 1
    """Processes. Each takes one GPU, if there are any."""
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    """The ZeRO stage. Under 3, no worker ever builds the whole model."""
    pipeline_stages: Count = 1
    """It must divide `workers`. The parts are balanced by cost, and always run under ZeRO-1."""
    communication: Literal["fp32", "bf16"] = "fp32"
    """`bf16` halves the bytes of the gradients that workers send each other, and rounds them."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if there are any."""
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    """For each worker. By default, an equal share of the cores."""
    producers: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Processes that make batches. By default, as many as `check` calculates."""
    address: str | None = None
    """An existing Ray cluster. Its nodes need polymt, the data and the run folder at the same paths."""
    max_restarts: NonNegativeInt = 3
    """After faults, counted since the last checkpoint."""
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 1800
    """Seconds of silence after which a worker counts as hung."""

    @property
    def data_ranks(self) -> int:
        return self.workers // self.pipeline_stages

    @property
    def splits_weights(self) -> bool:
        return self.pipeline_stages > 1 or (self.zero == 3 and (self.workers > 1 or self.address is not None))

    def check_layers(self, layers: int) -> None:
        if self.pipeline_stages > layers:
            raise ValueError(f"{layers} layers cannot fill {self.pipeline_stages} pipeline stages")

    @model_validator(mode="after")
    def _workable_layout(self) -> Self:
        if self.workers % self.pipeline_stages:
            raise ValueError(f"workers ({self.workers}) must be a multiple of pipeline_stages ({self.pipeline_stages})")
        if self.pipeline_stages > 1 and self.zero > 1:
            raise ValueError(f"DeepSpeed's pipeline cannot run under ZeRO-{self.zero}; set zero to 1")
        return self


class Wandb(Section, stored_as="Wandb"):
    mode: Literal["off", "online", "offline"] = "off"
    """Mirrors the metrics. It stays one wandb run across restarts, and never holds training up."""
    project: str = "polymt"
    """wandb's."""
    entity: str | None = None
    """wandb's."""


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge nested settings. `tasks` is replaced whole, and one kind of budget replaces the other."""
    merged = dict(base)
    if changes.keys() & set(BUDGETS):
        merged = {key: value for key, value in merged.items() if key not in BUDGETS}
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict) and key != "tasks"
        merged[key] = overlay(merged[key], value) if nested else value
    return merged


class Config(Section, stored_as="Config"):
    run_dir: Path
    """Where everything is written. It is relative to the current folder."""
    seed: int = 1
    """Decides the initial weights, the order, the noise and dropout. It never changes the prepared data."""
    data: Annotated[
        Annotated[str, Tag("(folder)")] | Annotated[Recipe, Tag("(recipe)")],
        Discriminator(lambda given: "(folder)" if isinstance(given, str) else "(recipe)"),
    ]
    """A recipe's file, the recipe itself, or a prepared folder or URL."""
    model: ModelSpec = Field(default={}, validate_default=True)
    """The model's shape, or the model to start from."""
    train: TrainSettings = Field(default={}, validate_default=True)
    """The settings of every train stage."""
    cluster: Cluster = Field(default={}, validate_default=True)
    """Where the work is done."""
    wandb: Wandb = Field(default={}, validate_default=True)
    """Logging to Weights & Biases."""
    tensorboard: bool = False
    """Mirrors the metrics in `RUN/tensorboard`. It needs the extra `tensorboard`."""
    stages: Annotated[dict[Name, Annotated[Stage, Discriminator("kind")]], Field(min_length=1)]
    """By name, in order. Each has a `kind`, and starts from the weights and corpora before it."""

    @model_validator(mode="before")
    @classmethod
    def _stages_inherit_from_train(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("stages"), dict):
            return given
        shared = given["train"] if isinstance(given.get("train"), dict) else {}
        stages = {
            name: overlay(shared, stage) if isinstance(stage, dict) and stage.get("kind") == "train" else stage
            for name, stage in given["stages"].items()
            if stage is not None  # how an override or a derived config removes a stage
        }
        return {**given, "stages": stages}

    @field_validator("stages")
    @classmethod
    def _one_folder_each(cls, stages: dict[str, Stage]) -> dict[str, Stage]:
        for name in stages:
            if name.lower() in ("data", "slurm", "wandb") or "." in name:
                raise ValueError(f"a stage cannot be called '{name}': no dots, and not data, slurm or wandb")
        return with_rounds_written_out(stages)

    @model_validator(mode="after")
    def _stages_can_run(self) -> Self:
        has_baseline = False
        for name, first in self.stages.items():
            if self.model.init or isinstance(first, TrainStage):
                break
            has_baseline |= isinstance(first, BaselineStage)
            is_taught = isinstance(first, TeacherStage) and first.teacher
            if not (is_taught or (has_baseline and isinstance(first, BaselineStage | EvaluateStage | TeacherStage))):
                raise ValueError(f"the stage '{name}' needs a model: put a train stage before it, or set model.init")
        for name, stage in self.train_stages.items():
            earlier = takewhile(name.__ne__, self.stages)
            baselines = {
                earlier_name for earlier_name in earlier if isinstance(self.stages[earlier_name], BaselineStage)
            }
            if len(rivals := set(stage.rivals) - {START}) > 1 or rivals - baselines:
                raise ValueError(f"the rivals of '{name}' may be `{START}`, and one baseline stage before it")
            if stage.freeze and self.cluster.pipeline_stages > 1:
                raise ValueError("`freeze` does not work in a pipeline; use ZeRO instead")
            if stage.reads_own_output and self.cluster.splits_weights:
                raise ValueError(
                    f"the {stage.reads_own_output} of '{name}' needs whole weights on each worker, and ZeRO-3 and "
                    "pipelines split them; use ZeRO 0 to 2"
                )
            if stage.compile is True and self.cluster.zero == 3 and self.cluster.workers > 1:
                raise ValueError("`compile` does not work under ZeRO-3")
        if not self.model.init:
            self.cluster.check_layers(self.model.sizes["encoder_layers"] + self.model.sizes["decoder_layers"])
        return self

    @property
    def train_stages(self) -> dict[str, TrainStage]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, TrainStage)}

    @property
    def teachers(self) -> list[str]:
        return [name for stage in self.stages.values() if isinstance(stage, TeacherStage) for name in stage.teacher]

    def resolved(self) -> dict[str, Any]:
        """Every setting as plain data. A stage repeats nothing from `train`, so that overrides of it still apply."""
        plain = self.model_dump(mode="json")
        for stage in plain["stages"].values():
            if stage["kind"] == "train":
                for key, shared in plain["train"].items():
                    if stage[key] == shared:
                        del stage[key]
        return plain

    def chosen(self, defaults: Defaults) -> dict[str, Any]:
        """As `resolved`, without what a run with those `defaults` would fill in."""
        whole = self.resolved()
        chosen = without_defaults(self, whole, defaults) | {"stages": {}}
        for name, stage in whole["stages"].items():
            # For a key of `train`, a stage's default is what `train` says.
            inherited = {key: stage[key] for key in whole["train"] if key in stage and stage["kind"] == "train"}
            chosen["stages"][name] = without_defaults(self.stages[name], stage, defaults) | inherited
        if self.model.init:  # then these default to the starting model's own
            sizes = {key: whole["model"][key] for key in ("preset", "norm", "max_length")}
            chosen["model"] = {key: value for key, value in (chosen["model"] | sizes).items() if value is not None}
        return chosen
