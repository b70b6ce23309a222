"""Which fast paths a stage trains on. Each is first compared with the plain one, on the stage's first micro-batch."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from polymt.kernels.tuning import PLAIN, Tuning, best_that_works, has_kernels, require_close
from polymt.stream.batch import Batch
from polymt.train.engine import PlainEngine
from polymt.train.job import TrainJob
from polymt.train.micro_batches import Packer

_EXAMPLES_FOR_KERNELS = 4
_VOCABULARY_FOR_KERNELS = 1009


def wanted_tuning(job: TrainJob, device: torch.device, may_compile: bool = True, may_replay: bool = False) -> Tuning:
    kernels, asked = has_kernels(device), job.stage.compile
    may_compile &= job.shape.suits_compiling
    compiled = kernels and may_compile and (device.type == "cuda" if asked == "auto" else asked)
    return Tuning(kernels, compiled, graphs=compiled and may_replay)


def _results(
    job: TrainJob, device: torch.device, tuning: Tuning, batch: Batch
) -> tuple[dict[str, Tensor], torch.dtype]:
    """Two batches of one shape, since a graph is recorded on the first and replayed on the second."""
    engine, pack = PlainEngine(job, device, tuning), Packer(job.shape, tuning.graphs)
    engine.learner.loss_scale = 256.0 if engine.learner.scales_loss else 1.0
    factor, dropout = 1 / max(int(batch.target_tokens.sum()), 1), job.dropout_at(job.first_step + 1)
    batches = [batch, batch.take(np.arange(len(batch))[::-1])]
    loss = engine.gradients_of([pack(each, (n,), dropout, factor) for n, each in enumerate(batches)])
    gradients = {f"the gradient of {name}": p.grad for name, p in engine.learner.trained.items() if p.grad is not None}
    return {"the loss": loss, **gradients}, engine.learner.model.precision


def checked_tuning(job: TrainJob, device: torch.device, wanted: Tuning, batch: Batch) -> Tuning:
    """The check is on one block of each stack. What it compiles, the model's own blocks then use."""
    stacks = {"encoder_layers": min(job.shape.encoder_layers, 1), "decoder_layers": min(job.shape.decoder_layers, 1)}
    shape = replace(job.shape, **stacks)  # type: ignore[arg-type]
    if not wanted.compiled:  # the compiler tunes its code to the first sizes that it sees, and the kernels do not care
        shape, batch = replace(shape, vocab_size=_VOCABULARY_FOR_KERNELS), _shrunk(batch)
    small = replace(job, shape=shape, init=None, resume=None, stage=job.stage.model_copy(update={"freeze": []}))
    plain = cache(lambda: _results(small, device, PLAIN, batch)[0])

    def check(tuning: Tuning) -> None:
        found, precision = _results(small, device, tuning, batch)
        for name, expected in plain().items():
            require_close(found[name], expected, precision, name)

    return best_that_works(wanted, check, job.name)


def _shrunk(batch: Batch) -> Batch:
    batch = batch.take(np.arange(min(len(batch), _EXAMPLES_FOR_KERNELS)))
    texts = {
        name: getattr(batch, name)
        for name in ("source", "decoder_input", "labels", "masked_labels", "span_labels", "copy")
    }
    folded = {
        name: text.with_tokens(np.fmod(text.tokens, _VOCABULARY_FOR_KERNELS)) for name, text in texts.items() if text
    }
    return replace(batch, **folded)
