"""A train stage, described fully enough to be sent to a worker."""

from dataclasses import dataclass
from functools import partial

from polymt.config.schema import TrainStage
from polymt.corpus.manifest import HeldOutSet
from polymt.model.shape import Shape
from polymt.model.store import History, SavedModel
from polymt.model.transformer import WeightSource, initial_weight, parameter_sizes
from polymt.stream.windows import StreamPlan
from polymt.train.checkpoint import Checkpoint
from polymt.train.schedule import Optimization


@dataclass(frozen=True)
class TrainJob:
    name: str
    stage: TrainStage
    seed: int
    shape: Shape
    dropout: float
    plan: StreamPlan
    valid: list[HeldOutSet]
    data_fingerprint: str
    init: SavedModel | None = None
    resume: Checkpoint | None = None

    @property
    def first_step(self) -> int:
        """Steps already taken."""
        return self.resume.progress.step if self.resume else 0

    def dropout_at(self, step: int) -> float:
        passed = [after for after in self.stage.dropout_after if after < step]
        return self.stage.dropout_after[max(passed)] if passed else self.dropout

    @property
    def optimization(self) -> Optimization:
        return self.resume.progress.optimization if self.resume else Optimization()

    @property
    def weights(self) -> WeightSource:
        """A head or a stack that the starting model lacks is new."""
        start, fresh = self.resume.model if self.resume else self.init, partial(initial_weight, self.seed)
        if not start:
            return fresh
        saved, names = start.weights, parameter_sizes(start.shape)
        return lambda name, size: saved(name) if name in names else fresh(name, size)

    @property
    def history(self) -> History:
        streams = [stream for stream in self.plan.streams if stream.task == "translate"]
        pairs = [(s.corpus.kind, (source, s.target)) for s in streams for source in s.sources]
        return (self.init.history if self.init else History()).plus(
            supervised=[direction for kind, direction in pairs if kind == "parallel"],
            synthetic=[direction for kind, direction in pairs if kind == "synthetic"],
            corpora=[stream.corpus.summary for stream in self.plan.streams],
            tasks=self.stage.tasks,
        )
