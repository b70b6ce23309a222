"""Which fast paths a stage trains on. Each is first compared with the plain one, on the stage's first micro-batch."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from polymt.kernels.tuning import PLAIN, Tuning, best_that_works, has_kernels, require_close
from polymt.stream.batch import Batch
from polymt.train.engine import PlainEngine
from polymt.train.job import TrainJob
from polymt.train.micro_batches import Packer

_EXAMPLES_FOR_KERNELS = 4
_VOCABULARY_FOR_KERNELS = 1009
_RATES = (1e-4, 3e-4)  # unequal, so that a graph which keeps the first is found out


def wanted_tuning(job: TrainJob, device: torch.device, may_compile: bool = True, may_replay: bool = False) -> Tuning:
    kernels, asked = has_kernels(device), job.stage.compile
    may_compile &= job.shape.suits_compiling
    compiled = kernels and may_compile and (device.type == "cuda" if asked == "auto" else asked)
    return Tuning(kernels, compiled, graphs=compiled and may_replay)


class _Trial:
    """Two batches of one shape, since a graph is recorded on the first and replayed on the second."""

    def __init__(self, job: TrainJob, device: torch.device, tuning: Tuning, batch: Batch) -> None:
        self._engine, pack = PlainEngine(job, device, tuning), Packer(job.shape, tuning.graphs)
        learner = self._engine.learner
        learner.loss_scale, self.precision = 256.0 if learner.scales_loss else 1.0, learner.model.precision
        factor, dropout = 1 / max(int(batch.target_tokens.sum()), 1), job.dropout_at(job.first_step + 1)
        batches = [batch, batch.take(np.arange(len(batch))[::-1])]
        self._batches = [pack(each, (n,), dropout, factor) for n, each in enumerate(batches)]
        self.results = {"the loss": self._engine.gradients_of(self._batches).clone()}
        for name, weight in learner.trained.items():
            if weight.grad is not None:
                self.results[f"the gradient of {name}"] = weight.grad.clone()

    @cached_property
    def length_of_updates(self) -> Tensor:
        weights = list(self._engine.learner.trained.values())
        before = parameters_to_vector(weights).detach()
        for batch, lr in zip(self._batches, _RATES, strict=True):
            self._engine.train([batch], lr)
        return torch.dist(parameters_to_vector(weights).detach(), before)


def checked_tuning(job: TrainJob, device: torch.device, wanted: Tuning, batch: Batch) -> Tuning:
    """The check is on one block of each stack. What it compiles, the model's own blocks then use."""
    stacks = {"encoder_layers": min(job.shape.encoder_layers, 1), "decoder_layers": min(job.shape.decoder_layers, 1)}
    shape = replace(job.shape, **stacks)  # type: ignore[arg-type]
    if not wanted.compiled:  # the compiler tunes its code to the first sizes that it sees, and the kernels do not care
        shape, batch = replace(shape, vocab_size=_VOCABULARY_FOR_KERNELS), _shrunk(batch)
    small = replace(job, shape=shape, init=None, resume=None, stage=job.stage.model_copy(update={"freeze": []}))
    plain = cache(lambda: _Trial(small, device, PLAIN, batch))

    def check(tuning: Tuning) -> None:
        found = _Trial(small, device, tuning, batch)
        for name, expected in plain().results.items():
            require_close(found.results[name], expected, found.precision, name)
        if tuning.graphs:  # loosely in any precision, since Adam magnifies the rounding of a gradient near 0
            require_close(found.length_of_updates, plain().length_of_updates, torch.bfloat16, "the updates' length")

    return best_that_works(wanted, check, job.name)


def _shrunk(batch: Batch) -> Batch:
    batch = batch.take(np.arange(min(len(batch), _EXAMPLES_FOR_KERNELS)))
    texts = {
        name: getattr(batch, name)
        for name in ("source", "decoder_input", "labels", "masked_labels", "span_labels", "copy", "transcripts")
    }
    folded = {
        name: text.with_tokens(np.fmod(text.tokens, _VOCABULARY_FOR_KERNELS)) for name, text in texts.items() if text
    }
    return replace(batch, **folded)
