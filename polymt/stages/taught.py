"""What the stages that make corpora with a model have in common."""

from abc import abstractmethod
from collections.abc import Collection
from functools import cached_property
from typing import Any

from polymt.cluster.workers import Workers
from polymt.config.languages import known_language
from polymt.config.stages import Taught
from polymt.console import say
from polymt.convert.named import named_model
from polymt.corpus.manifest import MANIFEST
from polymt.corpus.mapping import CHUNKS
from polymt.decode.teacher import Teacher
from polymt.errors import PolymtError
from polymt.files import remove
from polymt.model.shape import Shape
from polymt.parallel import ParallelMap
from polymt.stages.record import Fingerprints, Result, StageRecord
from polymt.stages.seam import Plan, StageKind, Start
from polymt.store.saved import SavedModel
from polymt.train.log import MetricsLog

_TEACHER = "teacher"  # among a stage's inputs


class TaughtStage(StageKind):
    stage: Taught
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

    def inputs(self, start: Start) -> Fingerprints:
        if not self.stage.teacher:
            return super().inputs(start)
        known = self._finished.inputs.get(_TEACHER) if self._finished else None
        return super().inputs(start) | {_TEACHER: self._named_teacher.fingerprint if self._named_teacher else known}

    def teacher_shape(self, before: Plan, languages: Collection[str]) -> Shape | None:
        """It also checks that a named teacher knows the languages. None once the stage has finished."""
        for language in languages if self._named_teacher else ():
            assert self._named_teacher
            try:
                known_language(language, self._named_teacher.tokenizer.languages)
            except PolymtError as error:
                raise PolymtError(f"the teacher has an {error}. Narrow `languages` or `directions`.") from None
        if self.stage.teacher:
            return self._named_teacher.shape if self._named_teacher else None
        return before.shape

    def require_translator(self, before: Plan, languages: Collection[str]) -> None:
        shape = self.teacher_shape(before, languages)
        writes = self.stage.teacher or self.config.model.init or {"translate", "denoise"} & set(before.history.tasks)
        if shape and not (writes and shape.translates):
            raise PolymtError(f"{self.activity} needs a model that was trained to translate, or to denoise")

    def require_encoder(self, before: Plan, languages: Collection[str]) -> None:
        if (shape := self.teacher_shape(before, languages)) and not shape.encoder_layers:
            raise PolymtError(f"{self.activity} needs a model with an encoder, and this one is {shape.kind}")

    def require_free_name(self, before: Plan) -> None:
        if any(corpus.name == self.name for corpus in before.corpora):
            raise PolymtError("a corpus has the same name, and this stage's own would be confused with it")

    @abstractmethod
    def make_corpora(self, start: Start, teacher: Teacher, parallel_map: ParallelMap) -> None:
        """It ends with `save_made`."""

    def run(self, start: Start, workers: Workers, log: MetricsLog) -> Result:
        model, tokenizer = self._named_teacher or start.model, start.data.tokenizer
        assert model
        say(f"{self.name}: {self.activity}", style="bold")
        longest = (start.model.shape.max_length if start.model else self.config.model.max_length) or 0
        if not (self.folder / MANIFEST).exists():
            with workers.for_model() as parallel_map:
                teacher = Teacher(model, tokenizer, longest - tokenizer.overhead, workers.device)
                self.make_corpora(start, teacher, parallel_map)
        remove(self.folder / CHUNKS)
        return {}
