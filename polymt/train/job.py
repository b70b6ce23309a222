"""A train stage, described fully enough to be sent to a worker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from polymt.config.stages import TrainStage
from polymt.convert.front_ends import Pretrained
from polymt.corpus.manifest import HeldOutSet
from polymt.model.shape import Shape
from polymt.model.weights import InitialWeights
from polymt.store.history import History
from polymt.store.saved import SavedModel
from polymt.store.tensors import Weights
from polymt.stream.windows import StreamPlan
from polymt.train.checkpoint import Checkpoint
from polymt.train.schedule import Optimization


class StartingWeights:
    """By name, from the first of the `saved` that has it. A head, a stack or an adapter that all lack is new."""

    def __init__(self, fresh: InitialWeights, saved: Sequence[Weights]) -> None:
        self._fresh, self._saved = fresh, saved

    def _holder(self, name: str) -> Weights | None:
        return next((each for each in self._saved if name in each), None)

    def __call__(self, name: str) -> Tensor:
        return (self._holder(name) or self._fresh)(name)

    def entries(self, name: str, start: int, stop: int) -> Tensor:
        holder = self._holder(name)
        return holder.entries(name, start, stop) if holder else self._fresh(name).flatten()[start:stop]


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
    pretrained: Sequence[Pretrained] = ()  # for the front ends that `init` lacks
    source_gain: float = 1.0
    deadline: float = math.inf  # by `time.time`. The stage then ends, with what it has
    resume: Checkpoint | None = None
    halvings: int = 0  # of an automatic micro-batch, one for each time that memory ran out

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
    def loss_groups(self) -> int:
        """The plan's groups, and one for the samples of minimum risk."""
        return len(self.plan.groups) + 1

    @property
    def weights(self) -> StartingWeights:
        resumed = [self.resume.model.own_tensors] if self.resume else []
        fresh = InitialWeights(self.shape, self.seed, self.source_gain)
        given = [each.weights for each in (self.init, *self.pretrained) if each]
        return StartingWeights(fresh, [*resumed, *given])

    @property
    def history(self) -> History:
        streams = [stream for stream in self.plan.streams if stream.task == "translate"]
        pairs = [(s.corpus.kind, (source, s.target)) for s in streams for source in s.sources]
        return (self.init.history if self.init else History()).plus(
            supervised=[direction for kind, direction in pairs if kind != "synthetic"],
            synthetic=[direction for kind, direction in pairs if kind == "synthetic"],
            corpora=[stream.corpus.summary for stream in self.plan.streams],
            tasks=self.stage.tasks,
        )
