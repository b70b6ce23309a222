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
from polymt.config.model import ModelSpec
from polymt.config.objectives import TASKS, Augment, Corruption, Masking, MinimumRisk, Noise, Share, is_users_task
from polymt.config.recipe import Recipe
from polymt.config.section import Count, Name, OneOrMore, Section
from polymt.errors import suggest

BUDGETS = ("tokens", "steps", "epochs")
MINING_THRESHOLD = 1.15


def _or_auto(given: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """One message for both members of the union."""
    try:
        return check(given)
    except ValidationError as failure:
        raise ValueError(f"{failure.errors()[0]['msg']}, or `auto`") from None


_OR_AUTO = WrapValidator(_or_auto)


class Lora(Section):
    rank: Annotated[int, Field(gt=0, le=1024)] = 16
    """Of the two small matrices that are trained beside each of a block's."""
    alpha: PositiveFloat | None = None
    """Their product is scaled by alpha / rank. By default it is twice the rank."""

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank


class TrainSettings(Section):
    batch_tokens: Annotated[int, Field(gt=0, le=1 << 26)] = 8192
    """One step's target tokens, over all workers."""
    micro_batch_tokens: Annotated[Count | Literal["auto"], _OR_AUTO] = "auto"
    """Bounds memory, and changes only random draws. `auto` is 4,096 on CPUs, and on a GPU the most that fits."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """What updates the weights: see [Training](training.md#muon)."""
    lr: Annotated[float, Field(gt=0, le=1e30)] = 0.0005
    """The peak learning rate."""
    warmup: NonNegativeFloat = 0.1
    """A share of the stage if below 1, and otherwise steps."""
    decay: Literal["linear", "cosine", "inverse_sqrt", "none"] = "linear"
    """How the rate falls after the warm-up."""
    beta1: Share = 0.9
    """AdamW's."""
    beta2: Share = 0.98
    """AdamW's."""
    epsilon: PositiveFloat = 1e-8
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's."""
    clip_norm: NonNegativeFloat = 1.0
    """The gradient's largest norm. 0 turns clipping off."""
    label_smoothing: Share = 0.1
    """The share of each label that is spread over the vocabulary."""
    dropout: Share | None = None
    """In place of the model's."""
    temperature: PositiveFloat = 2.0
    """Languages and directions are sampled by size ^ (1 / temperature), so higher evens them out."""
    unimax: PositiveFloat | None = None
    """In place of `temperature`: equal shares, but at most this many epochs of any language or direction."""
    weights: dict[str, NonNegativeFloat] = {}
    """Multiplies a corpus's share, by name or pattern: `{"crawl*": 0.5}`."""
    synthetic_share: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = "auto"
    """Of translation's tokens: see [Zero-shot](zero-shot.md#in-a-train-stage). With `null`, `temperature` decides."""
    noise: Noise = Field(default={}, validate_default=True)
    """For the task `denoise`."""
    corruption: Corruption = Field(default={}, validate_default=True)
    """For the task `span_corruption`."""
    masking: Masking = Field(default={}, validate_default=True)
    """For the encoder's tasks."""
    augment: Augment | None = None
    """`{}` roughens some pairs, so that the model copes with real text: see [Training](training.md#rough-text)."""
    spec_augment: bool = True
    """For `translate` and `ctc` from speech: blanks some bands and moments of each recording."""
    consistency: NonNegativeFloat = 0.0
    """The weight of a loss that makes translating into a sentence agree with copying it. It doubles the cost."""
    freeze: list[str] = []
    """What is not trained: `embeddings`, `encoder`, `decoder`, `pretrained`, or layers such as `encoder_[0-5]`."""
    lora: Lora | None = None
    """Trains only small adapters: see [Fine-tuning](fine-tuning.md#lora)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on CPUs, and on GPUs bf16, or fp16 without it. On CPUs, bf16 is fast only with `avx512_bf16`."""
    activation_checkpointing: bool = False
    """Less memory, for a second forward pass."""
    compile: Annotated[bool | Literal["auto"], _OR_AUTO] = "auto"
    """`auto` compiles on GPUs: see [Speed](speed.md)."""
    log_every: Count = 10
    """Steps."""
    checkpoint_every: Count = 1000
    """Steps. Validation runs at each checkpoint."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 3
    """The latest so many. The best by validation is kept as well."""
    valid_metric: Literal["loss", "bleu", "chrf"] = "loss"
    """What decides the best checkpoint. For `bleu` or `chrf`, each worker loads the whole model and translates."""
    patience: Count | None = None
    """Stops the stage after so many validations without a new best. Use it with `result: best`."""
    result: Literal["last", "best", "average"] = "last"
    """What later stages get. `average` is the mean of the checkpoints that are kept."""


class DataFilter(Section):
    corpora: list[str] | None = None
    """Only these, by name or pattern. In an evaluate stage, they are test sets."""
    languages: list[Language] | None = None
    """Only these."""
    directions: list[str] | None = None
    """Only these, as in `[cs-en, en-*]`."""


class TrainStage(TrainSettings, DataFilter):
    kind: Literal["train"]
    tasks: dict[str, NonNegativeFloat] = {"translate": 1.0}
    """Each [objective's](objectives.md) weight."""
    tokens: Count | None = None
    """The budget, in target tokens. Give one of the three."""
    steps: Count | None = None
    """The budget, in steps."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The budget, in passes over the data of the task with the greatest weight. Other tasks come on top."""
    dropout_after: dict[Count, Share] = {}
    """`{STEP: RATE}` changes the dropout part-way."""
    minimum_risk: MinimumRisk | None = None
    """Trains on the model's own samples: see [Zero-shot](zero-shot.md#in-a-train-stage)."""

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
        if sum(getattr(self, key) is not None for key in BUDGETS) != 1:
            raise ValueError("give the stage one budget: `tokens`, `steps` or `epochs`")
        if self.tokens and self.total_steps == 0:
            raise ValueError(f"{self.tokens} tokens are less than one step of {self.batch_tokens}")
        return self

    @model_validator(mode="after")
    def _risk_is_of_translations(self) -> Self:
        if self.minimum_risk and set(self.tasks) != {"translate"}:
            raise ValueError("with `minimum_risk`, the only task is translate")
        return self

    @property
    def reads_own_output(self) -> str | None:
        """The setting for which the model writes part of each batch, if there is one."""
        return "minimum_risk" if self.minimum_risk else "btmlm" if "btmlm" in self.tasks else None

    @property
    def passes(self) -> int:
        """How often an example goes through the model. Copies and samples join it after a step is divided."""
        return 1 + bool(self.consistency) + (self.minimum_risk.samples if self.minimum_risk else 0)

    @property
    def total_steps(self) -> int:
        """0 for a budget in epochs, until `in_steps` has counted them."""
        return self.steps or (self.tokens or 0) // self.batch_tokens


class Search(Section):
    """How to decode. With `sample` or `mbr`, translations are drawn at random and `beam` is not used."""

    beam: Annotated[int, Field(ge=1, le=256)] = 4
    """1 is greedy search."""
    length_penalty: Annotated[float, Field(ge=-100, le=100)] = 1.0
    """A score is the log-probability over length ^ this."""
    no_repeat_ngram: Annotated[int, Field(ge=2, le=16384)] | None = None
    """No run of so many tokens occurs twice in a sentence."""
    sample: bool = False
    """Draws at random, in place of a beam."""
    temperature: PositiveFloat = 1.0
    """Below 1 sharpens the draw."""
    top_k: Count | None = None
    """Draws among so many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draws among the likeliest tokens, up to this share of the probability."""
    mbr: Annotated[int, Field(ge=2, le=256)] | None = None
    """Draws so many samples, without tokens under 2% likely, and takes the best by chrF against all."""
    contrast: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A token loses this times its probability when the pivot or the source's language is asked for. Try 0.1."""
    vote: bool = False
    """In a direction without bitext, the direct route and that through the pivot vote on each token."""
    int8: bool = False
    """On CPUs, multiplies in 8 bits: see [Speed](speed.md#search-on-a-cpu)."""
    shortlist: bool = False
    """On CPUs, scores only the pieces that the language's training text has."""

    @property
    def draws(self) -> int:
        """How many translations are drawn at random for each sentence."""
        return self.mbr or int(self.sample)

    @model_validator(mode="after")
    def _sampling_options_need_sampling(self) -> Self:
        if self.sample and self.mbr:
            raise ValueError("`mbr` draws its own samples; leave out `sample`")
        if self.vote and (self.draws or self.contrast or self.shortlist):
            raise ValueError("`vote` does not combine with `sample`, `mbr`, `contrast` or `shortlist`")
        if not self.draws and (self.temperature, self.top_k, self.top_p) != (1.0, None, 1.0):
            raise ValueError("temperature, top_k and top_p only apply with `sample` or `mbr`")
        return self


class SyntheticSearch(Search):
    beam: Annotated[int, Field(ge=1, le=256)] = 1  # wider beams made no better training data


class Taught(DataFilter):
    teacher: OneOrMore = []
    """Any MODEL or hub name, whatever its tokenizer, or a list for an ensemble. By default, the latest weights."""


class BacktranslateStage(Taught):
    kind: Literal["backtranslate"]
    lines: Count
    """How many real lines get a source made by the model."""
    temperature: PositiveFloat = 2.0
    """Divides the lines among the target languages."""
    pivot: Language | None = None
    """A direction without bitext goes by way of it. By default, the language with the most supervised directions."""
    search: SyntheticSearch = Field(default={}, validate_default=True)
    """Here the beam is 1 by default, since wider ones made no better training data."""
    filter: bool = True
    """Drops sources that are copied, loop, have an implausible length, or are in another language."""
    noise: bool = False
    """Deletes a tenth of the source's words, masks a tenth, and moves the rest by up to three places."""
    tag: bool = False
    """`<bt>` opens each synthetic source. An imported tokenizer lacks it."""
    rounds: Annotated[int, Field(ge=1, le=100)] = 1
    """Repeats this stage and the train stage after it, as `NAME-2` and so on."""
    replaces: str | None = None
    """An earlier stage, whose corpus and its name this one's takes over."""


class DistillStage(Taught):
    kind: Literal["distill"]
    lines: Count | None = None
    """The most real lines that are translated in each direction. By default, all."""
    search: Search = Field(default={}, validate_default=True)
    """How the teacher translates."""
    filter: bool = True
    """Drops translations that are copied, loop, have an implausible length, or are in another language."""


class FilterStage(Taught):
    kind: Literal["filter"]
    keep: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The share of each bitext's pairs that later stages get."""


class MineStage(Taught):
    kind: Literal["mine"]
    threshold: float = MINING_THRESHOLD
    """The least margin of a pair. Higher gives fewer pairs, and fewer wrong ones."""


class BaselineStage(DataFilter):
    kind: Literal["baseline"]
    method: Literal["phrases", "words", "rules", "ngram"] = "phrases"
    """See [Classic systems](classic.md#baselines)."""
    order: Annotated[int, Field(gt=0, le=10)] = 4
    """Of the n-gram language model, in `phrases` and `ngram`."""
    rules: OneOrMore = []
    """For `method: rules`: a file of rules for each direction."""

    @model_validator(mode="after")
    def _rules_go_with_their_method(self) -> Self:
        if bool(self.rules) != (self.method == "rules"):
            raise ValueError("`method: rules` needs `rules: FILE`, and no other method takes it")
        return self


class EvaluateStage(DataFilter):
    kind: Literal["evaluate"]
    split: Literal["test", "valid"] = "test"
    """Which sets are scored."""
    lines: Count | None = None
    """Only the first so many of each set."""
    pivot: Language | None = None
    """Directions without bitext are also scored by way of it. By default, as in back-translation."""
    search: Search = Field(default={}, validate_default=True)
    """How to translate."""
    spbleu: str | None = None
    """A SentencePiece model, for spBLEU."""
    comet: str | None = None
    """A COMET checkpoint."""


class ExportStage(Section):
    kind: Literal["export"]
    formats: Annotated[list[Literal["hf", "ctranslate2"]], Field(min_length=1)] = ["hf"]
    """Each is written to `STAGE/FORMAT`."""
    quantization: Literal["float32", "int8"] = "float32"
    """For `ctranslate2`."""

    @model_validator(mode="after")
    def _only_ctranslate2_is_quantized(self) -> Self:
        if self.quantization != "float32" and "ctranslate2" not in self.formats:
            raise ValueError("quantization only applies to the format ctranslate2")
        return self


Stage = (
    TrainStage
    | BacktranslateStage
    | DistillStage
    | FilterStage
    | MineStage
    | BaselineStage
    | EvaluateStage
    | ExportStage
)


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


class Wandb(Section):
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


class Config(Section):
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
        return _with_rounds_written_out(stages)

    @model_validator(mode="after")
    def _stages_can_run(self) -> Self:
        has_baseline = False
        for name, first in self.stages.items():
            if self.model.init or isinstance(first, TrainStage):
                break
            has_baseline |= isinstance(first, BaselineStage)
            is_taught = isinstance(first, Taught) and first.teacher
            if not (is_taught or (has_baseline and isinstance(first, BaselineStage | EvaluateStage))):
                raise ValueError(f"the stage '{name}' needs a model: put a train stage before it, or set model.init")
        for name, stage in self.train_stages.items():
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
        return [name for stage in self.stages.values() if isinstance(stage, Taught) for name in stage.teacher]

    def resolved(self) -> dict[str, Any]:
        """Every setting as plain data. A stage repeats nothing from `train`, so that overrides of it still apply."""
        plain = self.model_dump(mode="json")
        for stage in plain["stages"].values():
            if stage["kind"] == "train":
                for key, shared in plain["train"].items():
                    if stage[key] == shared:
                        del stage[key]
        return plain
