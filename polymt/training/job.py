"""A train stage, described fully enough to be sent to a worker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from polymt.core.config.languages import is_text_to_text
from polymt.core.config.stages import TrainStage
from polymt.core.devices import pick_dtype
from polymt.data.loader.windows import StreamPlan
from polymt.data.shards.manifest import HeldOutSet
from polymt.models.config import ModelConfig
from polymt.models.io.saved import History, SavedModel
from polymt.models.io.tensors import Weights
from polymt.models.weights import InitialWeights, frozen_parameters, parameter_sizes
from polymt.training.checkpoint import Checkpoint
from polymt.training.optim.base import Optimization


class StartingWeights:
    """By name, from the first of the `saved` that has it. A head, a stack or an adapter that all lack is new."""

    def __init__(self, fresh: InitialWeights, saved: Sequence[Weights]) -> None:
        self._fresh, self._saved = fresh, saved

    def _holder(self, name: str) -> Weights | None:
        return next((weights for weights in self._saved if name in weights), None)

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
    model_config: ModelConfig
    dropout: float
    plan: StreamPlan
    valid: list[HeldOutSet]
    data_fingerprint: str
    init: SavedModel | None = None
    pretrained: Sequence[Weights] = ()  # for the modality encoders that `init` lacks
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

    @cached_property
    def trained_sizes(self) -> dict[str, torch.Size]:
        """Of the whole model's weights that are not frozen."""
        frozen = frozen_parameters(self.model_config, self.stage.freeze, self.stage.lora)
        sizes = parameter_sizes(self.model_config, self.stage.lora)
        return {name: size for name, size in sizes.items() if name not in frozen}

    def precision_on(self, device: torch.device) -> torch.dtype:
        return pick_dtype(self.stage.precision, device, self.model_config.overflows_fp16)

    @property
    def weights(self) -> StartingWeights:
        resumed = [self.resume.model.stored_tensors] if self.resume else []
        fresh = InitialWeights(self.model_config, self.seed, self.source_gain, self.stage.lora)
        initial = [self.init.weights] if self.init else []
        return StartingWeights(fresh, [*resumed, *initial, *self.pretrained])

    @property
    def history(self) -> History:
        streams = [stream for stream in self.plan.streams if stream.task == "translate"]
        pairs = [(s.corpus.kind, (source, s.target)) for s in streams for source in s.sources]
        before = self.init.history if self.init else History()
        history = before.plus(
            supervised=[direction for kind, direction in pairs if kind != "synthetic"],
            synthetic=[direction for kind, direction in pairs if kind == "synthetic"],
            corpora=[stream.corpus.summary for stream in self.plan.streams],
            tasks=self.stage.tasks,
        )
        if any(stream.corpus.has_context for stream in streams):
            history = replace(history, context=max(history.context, self.stage.context))
        # What a model saw before it was imported, or under an earlier release, is not known.
        is_known = not before.imported and (before.usual_length or not before.supervised | before.synthetic)
        lengths = [s.corpus.usual_length for s in streams if not s.modality and not is_text_to_text(s.target)]
        return replace(history, usual_length=max([before.usual_length or 0, *lengths]) or None) if is_known else history
