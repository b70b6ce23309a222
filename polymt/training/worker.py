"""One process's part in training, and the group of workers as the loop sees it."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from polymt.core.config.schema import Cluster
from polymt.core.devices import faults_named, gpu_memory, peak_flops, pick_device
from polymt.data.batch import Batch, BatchPartitioner, Step
from polymt.data.loader.windows import Feed, local_feed
from polymt.models.batch import PackedBatch
from polymt.models.io.saved import SavedModel
from polymt.models.io.tensors import Slice, TensorFiles, write_tensors
from polymt.models.kernels.options import KernelOptions
from polymt.models.weights import is_trained_by_lora
from polymt.training.engines.plain import Engine, PlainEngine, StateDictShard
from polymt.training.job import TrainJob
from polymt.training.minimum_risk import RiskSampler
from polymt.training.module import Packer
from polymt.training.optim.base import Optimization, learning_rate
from polymt.training.planning import partitioner_for, suits_graphs
from polymt.training.pseudo_words import PseudoWords
from polymt.training.self_check import checked_kernel_options, wanted_kernel_options
from polymt.training.validation import (
    right_and_shuffled,
    scored_directions,
    validation_batches,
    validation_groups,
    validation_scores,
)

WrittenShard = tuple[TensorFiles, TensorFiles]  # of the weights, and of the optimizer's state


@dataclass(frozen=True)
class Report:
    """On a range of steps. All ranks have the same `tokens`, `grad_norms` and `optimizations`."""

    loss_sums: np.ndarray  # [steps, groups], this rank's part
    tokens: np.ndarray  # [steps, groups]
    grad_norms: list[float]
    optimizations: list[Optimization]
    waited: float  # seconds, for data
    peak_flops: float | None  # of its GPU
    written: WrittenShard | None  # its share of the latest checkpoint, once that is on disk


class TrainWorker:
    def __init__(
        self,
        job: TrainJob,
        feed: Feed,
        partitioner: BatchPartitioner,
        device: torch.device,
        wanted: KernelOptions,
        make_engine: Callable[[KernelOptions], Engine],
        rank: int = 0,
    ) -> None:
        self._job, self._partitioner, self._rank, self._data_rank = job, partitioner, rank, rank % partitioner.ranks
        first = next(feed)
        kernel_options = checked_kernel_options(job, device, wanted, first.micro_batches[-1])
        self.engine = make_engine(kernel_options)
        self._packer = Packer(job.model_config, job.stage, kernel_options.graphs)
        self._sampler = RiskSampler(job, self.engine.train_module) if job.stage.minimum_risk else None
        self._pseudo_words = PseudoWords(job, self.engine.train_module) if "btmlm" in job.stage.tasks else None
        self._optimization, self._peak_flops = job.optimization, peak_flops(device)

        self._steps, self._threads = chain([first], feed), ThreadPoolExecutor(2)  # one packs, and one writes
        self._next_step = self._threads.submit(self._prepared, job.first_step + 1)
        self._writing: Future[WrittenShard] | None = None

    def close(self) -> None:
        self._threads.shutdown()

    def _key(self, number: int, place: int) -> tuple[int | str, ...]:
        return self._job.seed, self._job.name, number, self._data_rank, place

    def _packed(self, batches: list[Batch], number: int, step_tokens: int) -> list[PackedBatch]:
        factor = self._partitioner.ranks / max(step_tokens, 1)  # engines average over the data ranks
        dropout = self._job.dropout_at(number)
        return [
            self._packer.for_training(batch, self._key(number, place), dropout, factor)
            for place, batch in enumerate(batches)
        ]

    def _prepared(self, number: int) -> tuple[Step, list[PackedBatch]]:
        """A step that needs the latest weights' own output cannot be packed ahead."""
        step = next(self._steps)
        return step, [] if self._job.stage.reads_own_output else self._packed(step.micro_batches, number, step.tokens)

    def _take_step(self, number: int, step: Step, packed: list[PackedBatch]) -> tuple[np.ndarray, float]:
        train_module, risks = self.engine.train_module, np.zeros(len(step.group_tokens))
        if self._sampler:
            extended = [
                self._sampler.extend(batch, self._key(number, at)) for at, batch in enumerate(step.micro_batches)
            ]
            packed = self._packed([batch for batch, _ in extended], number, step.tokens)
            risks = np.sum([its_risks for _, its_risks in extended], axis=0)
        if self._pseudo_words:
            filled = [
                self._pseudo_words.extend(batch, self._key(number, at)) for at, batch in enumerate(step.micro_batches)
            ]
            packed = self._packed(filled, number, step.tokens)
        if train_module.scales_loss:
            train_module.loss_scale = (
                self._optimization.loss_scale / self._partitioner.ranks
            )  # so that it suits any layout
        with train_module.with_checked_kernels():
            loss_sums, grad_norm = self.engine.train(packed, learning_rate(self._job.stage, number))
        self._optimization = self._optimization.after(math.isfinite(grad_norm), train_module.scales_loss)
        return loss_sums[: len(risks)] + risks, grad_norm

    def train(self, numbers: range) -> Report:
        """The steps must follow on from the last call's."""
        rows, waited = [], 0.0
        for number in numbers:
            began = time.perf_counter()
            step, packed = self._next_step.result()
            waited += time.perf_counter() - began
            self._next_step = self._threads.submit(self._prepared, number + 1)
            rows.append((*self._take_step(number, step, packed), step.group_tokens, self._optimization))
        loss_sums, grad_norms, tokens, optimizations = map(list, zip(*rows, strict=True))
        written = self._writing.result() if self._writing and self._writing.done() else None
        self._writing = None if written else self._writing
        return Report(
            np.array(loss_sums), np.array(tokens), grad_norms, optimizations, waited, self._peak_flops, written
        )

    def _losses(self, batches: Iterable[Batch], groups: int) -> tuple[np.ndarray, np.ndarray]:
        loss_sums, tokens = np.zeros(groups), np.zeros(groups, np.int64)
        for batch in batches:
            step = self._partitioner.step(batch, self._data_rank, groups)
            loss_sums += self.engine.evaluate(list(map(self._packer.for_validation, step.micro_batches)), groups)
            tokens += step.group_tokens
        return loss_sums, tokens

    def validate(self) -> tuple[np.ndarray, np.ndarray]:
        """This rank's loss sums, and all ranks' tokens, for each validation group."""
        batches = validation_batches(self._job, self._partitioner.ranks * self._partitioner.micro_batch_tokens)
        return self._losses(batches, len(validation_groups(self._job)))

    def validate_with_shuffled_sources(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for two groups: some pairs as they are, and with other lines' sources."""
        return self._losses(right_and_shuffled(self._job), 2)

    def score(self, model: SavedModel, ranks: int) -> dict[str, float]:
        """This rank's share of the directions. It loads the saved weights, since it may hold only part of them."""
        directions = scored_directions(self._job)[self._rank :: ranks]
        return validation_scores(self._job, model, directions, self.engine.train_module.device.type)

    def begin_writing(self, folder: Path) -> None:
        """This rank's share is copied to the host, and written while training may go on."""
        weights, state = self.engine.local_shards()
        if self._job.stage.lora:
            weights = {name: part for name, part in weights.items() if is_trained_by_lora(name, self._job.stage.lora)}
        weights, state = _copied_to_host(weights), _copied_to_host(state)

        def write() -> WrittenShard:
            return (
                write_tensors(folder / f"weights-{self._rank:05d}.safetensors", weights) if weights else {},
                write_tensors(folder / f"optimizer-{self._rank:05d}.safetensors", state) if state else {},
            )

        self._writing = self._threads.submit(write)

    def finish_writing(self) -> WrittenShard | None:
        """None if a report has already told of it."""
        writing, self._writing = self._writing, None
        return writing.result() if writing else None


def _copied_to_host(shard: StateDictShard) -> StateDictShard:
    copies = StateDictShard()
    for name, part in shard.items():
        if not isinstance(part, Slice):
            copies[name] = part.detach().to("cpu", copy=True)
        elif (values := part.values.detach().to("cpu", copy=True)).numel() == part.whole_size.numel():
            copies[name] = values.view(part.whole_size)
        else:
            copies[name] = part._replace(values=values)
    return copies


class Futures(Protocol):
    def wait(self) -> list[Any]:
        """One from each rank."""


class WorkerGroup(Protocol):
    def start(self, method: Callable[..., Any], *arguments: Any) -> Futures:
        """Call a method of `TrainWorker` on every rank. Answers must be waited for in the order of their calls."""


Launch = Callable[[TrainJob], AbstractContextManager[WorkerGroup]]


class _DeferredCall:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def wait(self) -> list[Any]:
        with faults_named(can_restart=False):
            return [self._call()]


class SingleWorker:
    def __init__(self, rank: TrainWorker) -> None:
        self.rank = rank

    def start(self, method: Callable[..., Any], *arguments: Any) -> Futures:
        return _DeferredCall(partial(method, self.rank, *arguments))


@contextmanager
def launch_here(job: TrainJob, device: str) -> Iterator[SingleWorker]:
    where = pick_device(device)
    if where.type == "cuda":
        gc.collect()  # an earlier attempt that ran out of memory may still hold it, through its traceback
    partitioner = partitioner_for(job.model_config, job.stage, Cluster(), gpu_memory(where), job.halvings)
    wanted = wanted_kernel_options(
        job, where, may_use_graphs=suits_graphs(job.model_config, job.stage, partitioner, where)
    )
    with closing(local_feed(job.plan, partitioner, 0, job.first_step)) as feed:
        with faults_named(can_restart=False):
            rank = TrainWorker(job, feed, partitioner, where, wanted, partial(PlainEngine, job, where))
        with closing(rank):
            yield SingleWorker(rank)
