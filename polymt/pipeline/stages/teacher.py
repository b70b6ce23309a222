"""What the stages that make corpora with a model have in common."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from polymt.convert.from_transformers import named_model
from polymt.core.config.languages import known_language
from polymt.core.config.stages import TeacherStage
from polymt.core.console import say
from polymt.core.errors import PolymtError
from polymt.core.files import remove
from polymt.core.parallel import ParallelMap
from polymt.data.shards.manifest import MANIFEST, Corpus, CorpusReader
from polymt.data.shards.synthetic import CHUNKS
from polymt.data.shards.webdataset import Examples
from polymt.distributed.workers import Workers
from polymt.inference.options import check_abilities
from polymt.inference.teacher import Teacher
from polymt.models.config import ModelConfig
from polymt.models.io.saved import SavedModel
from polymt.pipeline.stages.base import Fingerprints, Plan, StageKind, StageRecord, StageResult, StageStart
from polymt.training.logging.metrics import MetricsLog

_TEACHER = "teacher"  # among a stage's inputs


@dataclass(frozen=True)
class CorpusChunk:
    corpus: Corpus
    start: int
    stop: int

    @property
    def name(self) -> str:
        return ".".join([self.corpus.name, *self.corpus.languages, str(self.start)])

    def read(self) -> Examples:
        return CorpusReader(self.corpus, ()).read(self.start, self.stop)


def chunks_of(corpus: Corpus, size: int) -> list[CorpusChunk]:
    return [CorpusChunk(corpus, start, min(start + size, corpus.examples)) for start in range(0, corpus.examples, size)]


class TeacherStageKind(StageKind):
    stage: TeacherStage
    reads_corpora = True
    activity: str

    @cached_property
    def _finished(self) -> StageRecord | None:
        record = StageRecord.read(self.folder)
        return record if record and record.result is not None else None

    @cached_property
    def _named_teacher(self) -> SavedModel | None:
        """A stage that has finished no longer needs its teacher, which may be gone."""
        if not self.stage.teacher or self._finished:
            return None
        first, *partners = map(named_model, self.stage.teacher)
        return first.together_with(partners)

    def settings(self) -> dict[str, Any]:
        """The teacher may move. Its weights are among the inputs."""
        return super().settings() | {"teacher": [_TEACHER] * len(self.stage.teacher)}

    def inputs(self, start: StageStart) -> Fingerprints:
        if not self.stage.teacher:
            baseline = None if start.model else start.baseline
            return super().inputs(start) | ({_TEACHER: baseline.fingerprint} if baseline else {})
        known = self._finished.inputs.get(_TEACHER) if self._finished else None
        return super().inputs(start) | {_TEACHER: self._named_teacher.fingerprint if self._named_teacher else known}

    def teacher_shape(self, before: Plan, languages: Collection[str]) -> ModelConfig | None:
        """It also checks that a named teacher knows the languages. None once the stage has finished."""
        if self._named_teacher:
            for language in languages:
                assert self._named_teacher
                try:
                    known_language(language, self._named_teacher.tokenizer.languages)
                except PolymtError as error:
                    raise PolymtError(f"the teacher has an {error}. Narrow `languages` or `directions`.") from None
        if self.stage.teacher:
            return self._named_teacher.config if self._named_teacher else None
        return before.baseline[0] if before.baseline and not self._has_network(before) else before.model_config

    def _has_network(self, before: Plan) -> bool:
        return bool(self.config.model.init or before.mixtures)

    def require_translator(self, before: Plan, languages: Collection[str]) -> None:
        model_config = self.teacher_shape(before, languages)
        writes = self.stage.teacher or self.config.model.init or {"translate", "denoise"} & set(before.history.tasks)
        if model_config and not ((writes or model_config.is_baseline) and model_config.translates):
            raise PolymtError(f"{self.activity} needs a model that was trained to translate, or to denoise")

    def require_encoder(self, before: Plan, languages: Collection[str]) -> None:
        if (model_config := self.teacher_shape(before, languages)) and not model_config.embeds:
            raise PolymtError(f"{self.activity} needs a model with an encoder, and this one is {model_config.kind}")

    def require_free_name(self, before: Plan) -> None:
        if any(corpus.name == self.name for corpus in before.corpora):
            raise PolymtError("a corpus has the same name, and this stage's own would be confused with it")

    @abstractmethod
    def make_corpora(self, start: StageStart, teacher: Teacher, parallel_map: ParallelMap) -> None:
        """It ends with `save_corpora`."""

    def run(self, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
        model, tokenizer = self._named_teacher or start.model or start.baseline, start.data.tokenizer
        assert model
        say(f"{self.name}: {self.activity}", style="bold")
        if search := getattr(self.stage, "search", None):
            check_abilities(model, search)
        longest = (start.model.config.max_length if start.model else self.config.model.max_length) or 0
        if not (self.folder / MANIFEST).exists():
            with workers.for_model() as parallel_map:
                teacher = Teacher(model, tokenizer, longest - tokenizer.overhead, workers.device)
                self.make_corpora(start, teacher, parallel_map)
        remove(self.folder / CHUNKS)
        return {}
