"""The settings of search, and of each kind of stage."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from polymt.core.config.languages import Language
from polymt.core.config.section import Count, OneOrMore, Section
from polymt.core.config.training import BUDGETS, Fraction, MinimumRisk, TrainSettings, is_users_task
from polymt.core.errors import suggest
from polymt.core.registry import MODALITY_TASKS, TEXT_TASKS

MINING_THRESHOLD = 1.15
_USUAL_SHOTS = 5
START = "start"  # among a train stage's rivals


ContextSize = Annotated[int, Field(ge=0, le=32)]


class Search(Section, stored_as="Search"):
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
    examples: dict[Language, str] = {}
    """For a [language model](language-models.md): a file for each language, whose lines are translated pairs."""
    shots: Annotated[int, Field(ge=0, le=100)] | None = None
    """How many of the `examples` go into each prompt: the most similar. By default, 5."""

    def __hash__(self) -> int:
        """pydantic's own fails on the dict of `examples`."""
        return hash(tuple(value for name, value in self if name != "examples"))

    @property
    def shot_count(self) -> int:
        return _USUAL_SHOTS if self.shots is None else self.shots

    @property
    def draws(self) -> int:
        """How many translations are drawn at random for each sentence."""
        return self.mbr or int(self.sample)

    @property
    def is_plain(self) -> bool:
        """Whether a baseline can do it."""
        return not (self.draws or self.contrast or self.vote or self.no_repeat_ngram)

    @model_validator(mode="after")
    def _sampling_options_need_sampling(self) -> Self:
        if len(self.examples) == 1 or (self.shots and not self.examples):
            raise ValueError("`shots` are taken from `examples`, which must have a file for each of two languages")
        if self.sample and self.mbr:
            raise ValueError("`mbr` draws its own samples; leave out `sample`")
        if self.vote and (self.draws or self.contrast or self.shortlist):
            raise ValueError("`vote` does not combine with `sample`, `mbr`, `contrast` or `shortlist`")
        if not self.draws and (self.temperature, self.top_k, self.top_p) != (1.0, None, 1.0):
            raise ValueError("temperature, top_k and top_p only apply with `sample` or `mbr`")
        return self


class Rule(Section, stored_as="Rule"):
    word: OneOrMore
    """The word or phrase that it is about, or several."""
    say: str
    """Its translation, if the rule applies. An empty one leaves the word out."""
    left: OneOrMore = []
    """One of these words, or of these classes' words, must come before it."""
    right: OneOrMore = []
    """The same, after it."""
    within: Annotated[int, Field(gt=0, le=100)] = 2
    """How many words to each side count."""


class Rules(Section, stored_as="Rules"):
    source: Language
    """The language that it translates from."""
    target: Language
    """The one that it translates into."""
    dictionary: dict[str, str] = {}
    """Words or phrases, and their translations. The longest match counts, in any letter case."""
    classes: dict[str, OneOrMore] = {}
    """Lists of words, by a name that `left` and `right` can use."""
    rules: list[Rule] = []
    """The first that applies counts. If none does, the dictionary decides; and a word that it lacks is copied."""


class DataFilter(Section, stored_as="DataFilter"):
    corpora: list[str] | None = None
    """Only these, by name or pattern. In an evaluate stage, they are test sets."""
    languages: list[Language] | None = None
    """Only these."""
    directions: list[str] | None = None
    """Only these, as in `[cs-en, en-*]`."""


class TrainStage(TrainSettings, DataFilter, stored_as="TrainStage"):
    kind: Literal["train"]
    tasks: dict[str, NonNegativeFloat] = {"translate": 1.0}
    """Each [objective's](objectives.md) weight."""
    tokens: Count | None = None
    """The budget, in target tokens. Give one of the three."""
    steps: Count | None = None
    """The budget, in steps."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The budget, in passes over the data of the task with the greatest weight. Other tasks come on top."""
    dropout_after: dict[Count, Fraction] = {}
    """`{STEP: RATE}` changes the dropout part-way."""
    minimum_risk: MinimumRisk | None = None
    """Trains on the model's own samples: see [Zero-shot](zero-shot.md#in-a-train-stage)."""
    rivals: OneOrMore = []
    """What the result must [beat on validation](training.md#what-a-stage-hands-on): `start`, and a baseline stage."""

    @field_validator("tasks")
    @classmethod
    def _known_tasks(cls, tasks: dict[str, float]) -> dict[str, float]:
        known = list(dict.fromkeys([*TEXT_TASKS, *MODALITY_TASKS]))
        for task in tasks:
            if task not in known and not is_users_task(task):
                raise ValueError(f"unknown task '{task}'; {suggest(task, known)}")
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


class SyntheticSearch(Search, stored_as="SyntheticSearch"):
    beam: Annotated[int, Field(ge=1, le=256)] = 1  # wider beams made no better training data


class TeacherStage(DataFilter, stored_as="Taught"):
    teacher: OneOrMore = []
    """Any MODEL or hub name, or a list for an ensemble. By default, the latest weights, or else baseline."""


class BacktranslateStage(TeacherStage, stored_as="BacktranslateStage"):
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


class DistillStage(TeacherStage, stored_as="DistillStage"):
    kind: Literal["distill"]
    lines: Count | None = None
    """The most real lines that are translated in each direction. By default, all."""
    search: Search = Field(default={}, validate_default=True)
    """How the teacher translates."""
    filter: bool = True
    """Drops translations that are copied, loop, have an implausible length, or are in another language."""


class FilterStage(TeacherStage, stored_as="FilterStage"):
    kind: Literal["filter"]
    keep: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The share of each bitext's pairs that later stages get."""


class MineStage(TeacherStage, stored_as="MineStage"):
    kind: Literal["mine"]
    threshold: float = MINING_THRESHOLD
    """The least margin of a pair. Higher gives fewer pairs, and fewer wrong ones."""


class BaselineStage(DataFilter, stored_as="BaselineStage"):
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


class EvaluateStage(DataFilter, stored_as="EvaluateStage"):
    kind: Literal["evaluate"]
    split: Literal["test", "valid"] = "test"
    """Which sets are scored."""
    lines: Count | None = None
    """Only the first so many of each set."""
    pivot: Language | None = None
    """Directions without bitext are also scored by way of it. By default, as in back-translation."""
    search: Search = Field(default={}, validate_default=True)
    """How to translate."""
    context: ContextSize = 0
    """Each line comes with so many [before it](context.md), and their translations. A set must have `documents`."""
    spbleu: str | None = None
    """A SentencePiece model, for spBLEU."""
    comet: str | None = None
    """A COMET model's hub name, such as `Unbabel/wmt22-comet-da`, or its checkpoint."""


class ExportStage(Section, stored_as="ExportStage"):
    kind: Literal["export"]
    formats: Annotated[list[Literal["hf", "ctranslate2", "peft"]], Field(min_length=1)] = ["hf"]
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


def with_rounds_written_out(stages: dict[str, Stage]) -> dict[str, Stage]:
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
