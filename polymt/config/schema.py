"""A config: the data, model, hardware and stages of one job."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from polymt.config.languages import Language
from polymt.config.objectives import TASKS, Corruption, Masking, MinimumRisk, Noise, Share, is_users_task
from polymt.config.recipe import Recipe
from polymt.config.section import Count, Name, Section
from polymt.errors import suggest

SIZE_KEYS = ("encoder_layers", "decoder_layers", "width", "feed_forward", "heads")
PRESETS = {
    "tiny": (4, 4, 128, 256, 4),
    "small": (3, 3, 256, 1024, 4),
    "base": (6, 6, 512, 2048, 8),
    "large": (12, 12, 1024, 4096, 16),
}


def _or_auto(given: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """One message for both members of the union."""
    try:
        return check(given)
    except ValidationError as failure:
        raise ValueError(f"{failure.errors()[0]['msg']}, or `auto`") from None


_OR_AUTO = WrapValidator(_or_auto)


class ModelSpec(Section):
    init: str | None = None  # with it, the sizes are that model's, and `max_length` only bounds training
    architecture: Literal["transformer"] = "transformer"
    preset: Literal["tiny", "small", "base", "large"] | None = "base"
    encoder_layers: Annotated[int, Field(ge=0, le=256)] | None = None
    decoder_layers: Annotated[int, Field(ge=0, le=256)] | None = None
    width: Annotated[int, Field(gt=0, le=1 << 15)] | None = None
    feed_forward: Annotated[int, Field(gt=0, le=1 << 18)] | None = None
    heads: Count | None = None
    norm: Literal["auto", "pre", "post"] | None = "pre"
    max_length: Annotated[int, Field(ge=8, le=16384)] | None = 256
    dropout: Share = 0.1

    @property
    def sizes(self) -> dict[str, Any]:
        """With `init`, only those that were given."""
        sizes: dict[str, Any] = dict(zip(SIZE_KEYS, PRESETS[self.preset], strict=True)) if self.preset else {}
        sizes |= self.model_dump(include={*SIZE_KEYS, "norm", "max_length"}, exclude_none=True)
        if self.norm == "auto":  # the first release's default
            sizes["norm"] = "post" if tuple(map(sizes.get, SIZE_KEYS)) == PRESETS["tiny"] else "pre"
        return sizes

    @model_validator(mode="before")
    @classmethod
    def _no_defaults_beside_init(cls, given: Any) -> Any:
        has_init = isinstance(given, dict) and given.get("init")
        return dict.fromkeys(["preset", "norm", "max_length"]) | given if has_init else given

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if not self.init and not (self.preset and self.norm and self.max_length):
            raise ValueError("preset, norm and max_length can be null only beside `init`")
        if self.encoder_layers == self.decoder_layers == 0:
            raise ValueError("encoder_layers and decoder_layers cannot both be 0")
        if not self.init and self.sizes["width"] % self.sizes["heads"]:
            raise ValueError(f"{self.sizes['heads']} heads do not divide the width of {self.sizes['width']}")
        return self


class TrainSettings(Section):
    batch_tokens: Annotated[int, Field(gt=0, le=1 << 26)] = 8192
    micro_batch_tokens: Annotated[Count | Literal["auto"], _OR_AUTO] = "auto"
    optimizer: Literal["adamw"] = "adamw"
    lr: Annotated[float, Field(gt=0, le=1e30)] = 0.0005
    warmup: NonNegativeFloat = 0.1
    decay: Literal["linear", "cosine", "inverse_sqrt", "none"] = "linear"
    beta1: Share = 0.9
    beta2: Share = 0.98
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: NonNegativeFloat = 1.0
    label_smoothing: Share = 0.1
    dropout: Share | None = None
    temperature: PositiveFloat = 2.0
    unimax: PositiveFloat | None = None  # the most epochs of any language or direction; replaces `temperature`
    weights: dict[str, NonNegativeFloat] = {}  # by a corpus's name, or a pattern of names
    synthetic_share: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = "auto"  # null: by temperature
    noise: Noise = Field(default={}, validate_default=True)
    corruption: Corruption = Field(default={}, validate_default=True)
    masking: Masking = Field(default={}, validate_default=True)
    consistency: NonNegativeFloat = 0.0
    freeze: list[str] = []  # embeddings, encoder, decoder, or patterns of layers' names
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    activation_checkpointing: bool = False
    compile: Annotated[bool | Literal["auto"], _OR_AUTO] = "auto"
    log_every: Count = 10
    checkpoint_every: Count = 1000
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    valid_metric: Literal["loss", "bleu", "chrf"] = "loss"
    patience: Count | None = None  # validations without a new best, before the stage stops
    result: Literal["last", "best", "average"] = "last"


class DataFilter(Section):
    corpora: list[str] | None = None
    languages: list[Language] | None = None
    directions: list[str] | None = None


class TrainStage(TrainSettings, DataFilter):
    kind: Literal["train"]
    tasks: dict[str, NonNegativeFloat] = {"translate": 1.0}
    tokens: Count | None = None
    steps: Count | None = None
    dropout_after: dict[Count, Share] = {}  # step -> the rate from then on
    minimum_risk: MinimumRisk | None = None

    @field_validator("tasks")
    @classmethod
    def _known_tasks(cls, tasks: dict[str, float]) -> dict[str, float]:
        for task in tasks:
            if task not in TASKS and not is_users_task(task):
                raise ValueError(f"unknown task '{task}'; {suggest(task, TASKS)}")
        if not any(tasks.values()):
            raise ValueError("no task has a weight above 0")
        return {task: weight for task, weight in sorted(tasks.items()) if weight}

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.tokens is None) == (self.steps is None):
            raise ValueError("give the stage one budget: `tokens` or `steps`")
        if self.total_steps == 0:
            raise ValueError(f"{self.tokens} tokens are less than one step of {self.batch_tokens}")
        return self

    @model_validator(mode="after")
    def _risk_is_of_translations(self) -> Self:
        if self.minimum_risk and set(self.tasks) != {"translate"}:
            raise ValueError("with `minimum_risk`, the only task is translate")
        return self

    @property
    def passes(self) -> int:
        """How often an example goes through the model. Copies and samples join it after a step is divided."""
        return 1 + bool(self.consistency) + (self.minimum_risk.samples if self.minimum_risk else 0)

    @property
    def total_steps(self) -> int:
        return self.steps or (self.tokens or 0) // self.batch_tokens


class Search(Section):
    """How to decode. With `sample` or `mbr`, translations are drawn at random and `beam` is not used."""

    beam: Annotated[int, Field(ge=1, le=256)] = 4
    length_penalty: Annotated[float, Field(ge=-100, le=100)] = 1.0
    no_repeat_ngram: Annotated[int, Field(ge=2, le=16384)] | None = None
    sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    mbr: Annotated[int, Field(ge=2, le=256)] | None = None
    contrast: Annotated[float, Field(ge=0, le=1)] = 0.0
    int8: bool = False  # these two apply on CPUs
    shortlist: bool = False

    @property
    def draws(self) -> int:
        """How many translations are drawn at random for each sentence."""
        return self.mbr or int(self.sample)

    @model_validator(mode="after")
    def _sampling_options_need_sampling(self) -> Self:
        if self.sample and self.mbr:
            raise ValueError("`mbr` draws its own samples; leave out `sample`")
        if not self.draws and (self.temperature, self.top_k, self.top_p) != (1.0, None, 1.0):
            raise ValueError("temperature, top_k and top_p only apply with `sample` or `mbr`")
        return self


class SyntheticSearch(Search):
    beam: Annotated[int, Field(ge=1, le=256)] = 1  # wider beams made no better training data


class BacktranslateStage(DataFilter):
    kind: Literal["backtranslate"]
    lines: Count
    temperature: PositiveFloat = 2.0
    pivot: Language | None = None
    search: SyntheticSearch = Field(default={}, validate_default=True)
    filter: bool = True
    noise: bool = False
    tag: bool = False
    rounds: Annotated[int, Field(ge=1, le=100)] = 1
    replaces: str | None = None  # an earlier stage, whose corpus and its name this one's takes over


class EvaluateStage(DataFilter):
    kind: Literal["evaluate"]
    split: Literal["test", "valid"] = "test"
    lines: Count | None = None  # only the first of each set
    pivot: Language | None = None
    search: Search = Field(default={}, validate_default=True)
    spbleu: str | None = None  # a SentencePiece model
    comet: str | None = None  # a COMET checkpoint


class ExportStage(Section):
    kind: Literal["export"]
    formats: Annotated[list[Literal["hf", "ctranslate2"]], Field(min_length=1)] = ["hf"]
    quantization: Literal["float32", "int8"] = "float32"

    @model_validator(mode="after")
    def _only_ctranslate2_is_quantized(self) -> Self:
        if self.quantization != "float32" and "ctranslate2" not in self.formats:
            raise ValueError("quantization only applies to the format ctranslate2")
        return self


Stage = TrainStage | BacktranslateStage | EvaluateStage | ExportStage


def _with_rounds_written_out(stages: dict[str, Stage]) -> dict[str, Stage]:
    """A back-translation stage with `rounds` and the train stage after it are repeated, as NAME-2 and so on."""
    written, waiting = [], list(stages.items())
    while waiting:
        name, stage = waiting.pop(0)
        if not isinstance(stage, BacktranslateStage) or stage.rounds == 1:
            written.append((name, stage))
            continue
        if not waiting or not isinstance(waiting[0][1], TrainStage):
            raise ValueError(f"'{name}' has rounds, so a train stage must come right after it")
        next_name, training = waiting.pop(0)
        written += [(name, stage.model_copy(update={"rounds": 1})), (next_name, training)]
        again = stage.model_copy(update={"rounds": 1, "replaces": stage.replaces or name})
        for number in range(2, stage.rounds + 1):
            written += [(f"{name}-{number}", again), (f"{next_name}-{number}", training)]
    for name, count in Counter(name for name, _ in written).items():
        if count > 1:
            raise ValueError(f"a round will be called '{name}', and so is another stage")
    return dict(written)


class Cluster(Section):
    workers: Annotated[int, Field(gt=0, le=16384)] = 1
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    pipeline_stages: Count = 1
    communication: Literal["fp32", "bf16"] = "fp32"  # of gradients
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    producers: Annotated[int, Field(gt=0, le=4096)] | None = None
    address: str | None = None
    max_restarts: NonNegativeInt = 3
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 1800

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


class Wandb(Section):
    mode: Literal["off", "online", "offline"] = "off"
    project: str = "polymt"
    entity: str | None = None


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge nested settings. `tasks` is replaced whole, and one kind of budget replaces the other."""
    merged = dict(base)
    if changes.keys() & {"tokens", "steps"}:
        merged = {key: value for key, value in merged.items() if key not in ("tokens", "steps")}
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict) and key != "tasks"
        merged[key] = overlay(merged[key], value) if nested else value
    return merged


class Config(Section):
    run_dir: Path
    seed: int = 1
    data: Annotated[
        Annotated[str, Tag("(folder)")] | Annotated[Recipe, Tag("(recipe)")],  # a folder may be a URL
        Discriminator(lambda given: "(folder)" if isinstance(given, str) else "(recipe)"),
    ]
    model: ModelSpec = Field(default={}, validate_default=True)
    train: TrainSettings = Field(default={}, validate_default=True)
    cluster: Cluster = Field(default={}, validate_default=True)
    wandb: Wandb = Field(default={}, validate_default=True)
    stages: Annotated[dict[Name, Annotated[Stage, Discriminator("kind")]], Field(min_length=1)]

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
        return _with_rounds_written_out(stages)

    @model_validator(mode="after")
    def _stages_can_run(self) -> Self:
        first_name, first = next(iter(self.stages.items()))
        if not isinstance(first, TrainStage) and not self.model.init:
            raise ValueError(f"the stage '{first_name}' needs a model: put a train stage before it, or set model.init")
        for name, stage in self.train_stages.items():
            if stage.freeze and self.cluster.pipeline_stages > 1:
                raise ValueError("`freeze` does not work in a pipeline; use ZeRO instead")
            if stage.minimum_risk and self.cluster.splits_weights:
                raise ValueError(
                    f"the minimum_risk of '{name}' needs whole weights on each worker, and ZeRO-3 and pipelines split "
                    "them; use ZeRO 0 to 2"
                )
            if stage.compile is True and self.cluster.zero == 3 and self.cluster.workers > 1:
                raise ValueError("`compile` does not work under ZeRO-3")
        if not self.model.init:
            self.cluster.check_layers(self.model.sizes["encoder_layers"] + self.model.sizes["decoder_layers"])
        return self

    @property
    def train_stages(self) -> dict[str, TrainStage]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, TrainStage)}

    def resolved(self) -> dict[str, Any]:
        """Every setting as plain data. A stage repeats nothing from `train`, so that overrides of it still apply."""
        plain = self.model_dump(mode="json")
        for stage in plain["stages"].values():
            if stage["kind"] == "train":
                for key, shared in plain["train"].items():
                    if stage[key] == shared:
                        del stage[key]
        return plain
