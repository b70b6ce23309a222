"""Which fast paths a stage trains on. Each is first compared with the reference, on a small copy of the model."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from polymt.core.ragged import Ragged
from polymt.data.batch import Batch
from polymt.data.text.pieces import UNK
from polymt.models.batch import ROW_MULTIPLE
from polymt.models.head import OutputTable, cross_entropy, divergence
from polymt.models.kernels.attention import LONGEST_ON_CPU
from polymt.models.kernels.options import (
    REFERENCE,
    KernelOptions,
    best_that_works,
    has_kernels,
    has_varlen,
    require_close,
)
from polymt.models.layers.parts import normal, padded_table
from polymt.models.weights import frozen_parameters, parameter_sizes
from polymt.training.engines.plain import PlainEngine
from polymt.training.job import TrainJob
from polymt.training.module import Packer

_FEW_EXAMPLES, _SMALL_VOCABULARY = 4, 1009
_LONGEST_ON_GPU = 2048
_TEXTS = ("source", "decoder_input", "labels", "masked_labels", "span_labels", "copy")
_RATES = (1e-4, 3e-4)  # unequal, so that a graph which keeps the first is found out
_UPDATES = "the updates' length"

_Results = dict[str, Tensor]  # on the host, by what they are


def wanted_kernel_options(
    job: TrainJob, device: torch.device, may_compile: bool = True, may_use_graphs: bool = False
) -> KernelOptions:
    kernels, asked = has_kernels(device), job.stage.compile
    may_compile &= job.model_config.suits_compiling
    compiled = kernels and may_compile and (device.type == "cuda" if asked == "auto" else asked)
    varlen = has_varlen(device, job.precision_on(device), job.model_config.head_width)
    return KernelOptions(kernels, compiled, compiled and may_use_graphs, varlen)


def _with_small_vocabulary(batch: Batch) -> Batch:
    """Small ids stay as they are, and no other becomes a special one."""

    def shrunk(text: Ragged) -> Ragged:
        folded = UNK + text.tokens % (_SMALL_VOCABULARY - UNK)
        return text.with_tokens(np.where(text.tokens < _SMALL_VOCABULARY, text.tokens, folded))

    texts: dict[str, Any] = {name: shrunk(text) for name in _TEXTS if (text := getattr(batch, name))}
    return replace(batch, **texts)


def _lengthened(batch: Batch, longest: int) -> Batch:
    """Its longest example, repeated until it is almost so long."""
    batch = batch.take(np.argsort(batch.sizes())[-1:])
    texts = {name: text for name in (*_TEXTS, "positions") if (text := getattr(batch, name))}
    times = max(longest // max(len(text.tokens) for text in texts.values()), 1)
    longer: dict[str, Any] = {name: Ragged(np.tile(t.tokens, times), t.lengths * times) for name, t in texts.items()}
    return replace(batch, **longer)


def _probes(job: TrainJob, device: torch.device, kernel_options: KernelOptions, batch: Batch) -> list[Batch]:
    """The first two have one shape, since a graph is recorded on the first and replayed on the second."""
    if (
        not kernel_options.compiled
    ):  # the compiler tunes its code to the first sizes that it sees, and the kernels do not care
        batch = batch.take(np.linspace(0, len(batch) - 1, _FEW_EXAMPLES).astype(int))
    batch = _with_small_vocabulary(batch)
    probes = [batch, batch.take(np.arange(len(batch))[::-1])]
    if job.model_config.architecture == "transformer" and batch.attachments is None:
        longest = LONGEST_ON_CPU if device.type == "cpu" else _LONGEST_ON_GPU
        probes.append(_lengthened(batch, min(job.model_config.max_length, longest)))
    return probes


def _small_jobs(job: TrainJob) -> list[TrainJob]:
    """With one block in each stack. The model's own blocks use what these compile, so frozen ones get a job too."""
    stacks = {
        "encoder_layers": min(job.model_config.encoder_layers, 1),
        "decoder_layers": min(job.model_config.decoder_layers, 1),
    }
    config = replace(job.model_config, vocab_size=_SMALL_VOCABULARY, **stacks)  # type: ignore[arg-type]
    frozen = frozen_parameters(job.model_config, job.stage.freeze, job.stage.lora)
    layers = {name.partition(".")[0] for name in parameter_sizes(config, job.stage.lora)}
    thawed = {name.partition(".")[0] for name in parameter_sizes(config, job.stage.lora) if name not in frozen}
    freezes = [[], sorted(layers - thawed)] if job.stage.freeze and thawed and thawed != layers else [[]]
    small = replace(job, model_config=config, init=None, resume=None)
    return [replace(small, stage=job.stage.model_copy(update={"freeze": freeze})) for freeze in freezes]


def _of_blocks(
    job: TrainJob, device: torch.device, kernel_options: KernelOptions, probes: list[Batch], updates: bool
) -> _Results:
    engine = PlainEngine(job, device, kernel_options)
    pack = Packer(job.model_config, job.stage, kernel_options.graphs).for_training
    results = _Results()
    train_module = engine.train_module
    train_module.loss_scale = 256.0 if train_module.scales_loss else 1.0
    # Blocks without dropout are compiled apart, and a stage may have both kinds.
    rates = {bool(rate): rate for rate in (*job.stage.dropout_after.values(), job.dropout_at(job.first_step + 1))}
    for rate in rates.values():
        packed = [pack(probe, (n,), rate, 1 / max(int(probe.target_tokens.sum()), 1)) for n, probe in enumerate(probes)]
        for batches, name in ((packed[:2], "short sequences"), (packed[2:], "a long sequence")):
            if batches:
                where = f"on {name} with dropout {rate:g}"
                results[f"the loss {where}"] = engine.gradients_of(batches).to("cpu", copy=True)
                for weight, parameter in train_module.trained.items():
                    if parameter.grad is not None:
                        results[f"the gradient of {weight} {where}"] = parameter.grad.to("cpu", copy=True)
    if updates:
        before = parameters_to_vector(train_module.trained.values()).detach()
        for batch, lr in zip(packed, _RATES, strict=False):
            engine.train([batch], lr)
        results[_UPDATES] = torch.dist(parameters_to_vector(train_module.trained.values()).detach(), before).cpu()
    return results


def _of_loss(job: TrainJob, device: torch.device, kernel_options: KernelOptions) -> _Results:
    """With the whole vocabulary, but few rows and a narrow table, so that it takes little memory."""
    size, rows = job.model_config.vocab_size, ROW_MULTIPLE if device.type == "cpu" else 4 * ROW_MULTIPLE
    sizes = {"the table": (size, 16), "the predictions": (rows, 16), "the copy's predictions": (rows, 16)}
    given = {
        name: normal(torch.Size(dimensions), 0.7, n).to(device).requires_grad_()
        for n, (name, dimensions) in enumerate(sizes.items())
    }
    weight, first, second = given.values()
    table = OutputTable(weight, padded_table(weight, job.precision_on(device)), kernel_options)
    weights = first.new_ones(rows)
    total, losses = cross_entropy(
        first, table, torch.arange(rows, device=device) * (size - 1) // (rows - 1), weights, 0.1
    )
    if job.stage.consistency:
        total = total + divergence(first, second, table, weights)[0]
    total.backward()
    gradients = {f"the loss's gradient for {name}": x.grad.cpu() for name, x in given.items() if x.grad is not None}
    return {"the loss over the whole vocabulary": losses.cpu(), **gradients}


def checked_kernel_options(job: TrainJob, device: torch.device, wanted: KernelOptions, batch: Batch) -> KernelOptions:
    """`batch` is a real micro-batch."""
    precision, probes = job.precision_on(device), _probes(job, device, wanted, batch)
    jobs = _small_jobs(job)[: None if wanted.compiled else 1]

    def results(kernel_options: KernelOptions) -> list[_Results]:
        return [
            *(_of_blocks(small, device, kernel_options, probes, wanted.graphs) for small in jobs),
            _of_loss(job, device, kernel_options),
        ]

    slack = (
        3 if job.model_config.activation == "relu" else 1
    )  # rounding switches some of its units, and their gradients
    plain = cache(lambda: results(REFERENCE))

    def check(kernel_options: KernelOptions) -> None:
        for found, expected in zip(results(kernel_options), plain(), strict=True):
            for name in expected:  # Adam magnifies the rounding of a gradient near 0, so updates are compared loosely
                require_close(
                    found[name], expected[name], torch.bfloat16 if name == _UPDATES else precision, name, slack
                )

    # Alone first, or its fault would be laid on all the other paths.
    varlen = best_that_works(KernelOptions(varlen=wanted.varlen), check, job.name).varlen
    return (
        best_that_works(replace(wanted, varlen=varlen), check, job.name)
        if wanted.kernels
        else KernelOptions(varlen=varlen)
    )
