"""One process's part in training."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from polymt.devices import peak_flops
from polymt.kernels.tuning import Tuning
from polymt.model.weights import is_lora
from polymt.store.saved import SavedModel
from polymt.store.tensors import Slice, TensorFiles, write_tensors
from polymt.stream.batch import Batch, Split, Step
from polymt.stream.feed import Feed
from polymt.train.engine import Engine, Share
from polymt.train.job import TrainJob
from polymt.train.micro_batches import MicroBatch, Packer
from polymt.train.minimum_risk import RiskSampler
from polymt.train.pseudo_words import PseudoWords
from polymt.train.schedule import Optimization, learning_rate
from polymt.train.self_check import checked_tuning
from polymt.train.validation import (
    right_and_shuffled,
    scored_directions,
    validation_batches,
    validation_groups,
    validation_scores,
)

WrittenShare = tuple[TensorFiles, TensorFiles]  # of the weights, and of the optimizer's state


@dataclass(frozen=True)
class Report:
    """On a range of steps. All ranks have the same `tokens`, `grad_norms` and `optimizations`."""

    loss_sums: np.ndarray  # [steps, groups], this rank's part
    tokens: np.ndarray  # [steps, groups]
    grad_norms: list[float]
    optimizations: list[Optimization]
    waited: float  # seconds, for data
    peak_flops: float | None  # of its GPU
    written: WrittenShare | None  # its share of the latest checkpoint, once that is on disk


class Rank:
    def __init__(
        self,
        job: TrainJob,
        feed: Feed,
        split: Split,
        device: torch.device,
        wanted: Tuning,
        make_engine: Callable[[Tuning], Engine],
        rank: int = 0,
    ) -> None:
        self._job, self._split, self._rank, self._data_rank = job, split, rank, rank % split.ranks
        first = next(feed)
        tuning = checked_tuning(job, device, wanted, first.micro_batches[-1])
        self.engine, self._packer = make_engine(tuning), Packer(job.shape, tuning.graphs)
        self._sampler = RiskSampler(job, self.engine.learner) if job.stage.minimum_risk else None
        self._pseudo_words = PseudoWords(job, self.engine.learner) if "btmlm" in job.stage.tasks else None
        self._optimization, self._peak_flops = job.optimization, peak_flops(device)

        self._steps, self._threads = chain([first], feed), ThreadPoolExecutor(2)  # one packs, and one writes
        self._next_step = self._threads.submit(self._prepared, job.first_step + 1)
        self._writing: Future[WrittenShare] | None = None

    def close(self) -> None:
        self._threads.shutdown()

    def _key(self, number: int, place: int) -> tuple[int | str, ...]:
        return self._job.seed, self._job.name, number, self._data_rank, place

    def _packed(self, batches: list[Batch], number: int, step_tokens: int) -> list[MicroBatch]:
        factor = self._split.ranks / max(step_tokens, 1)  # engines average over the data ranks
        dropout = self._job.dropout_at(number)
        return [self._packer(batch, self._key(number, place), dropout, factor) for place, batch in enumerate(batches)]

    def _prepared(self, number: int) -> tuple[Step, list[MicroBatch]]:
        """A step that needs the latest weights' own output cannot be packed ahead."""
        step = next(self._steps)
        return step, [] if self._job.stage.reads_own_output else self._packed(step.micro_batches, number, step.tokens)

    def _take_step(self, number: int, step: Step, packed: list[MicroBatch]) -> tuple[np.ndarray, float]:
        learner, risks = self.engine.learner, np.zeros(len(step.group_tokens))
        if self._sampler:
            extended = [
                self._sampler.extend(batch, self._key(number, at)) for at, batch in enumerate(step.micro_batches)
            ]
            packed = self._packed([batch for batch, _ in extended], number, step.tokens)
            risks = np.sum([its_risks for _, its_risks in extended], axis=0)
        if self._pseudo_words:
            filled = [
                self._pseudo_words.extend(each, self._key(number, at)) for at, each in enumerate(step.micro_batches)
            ]
            packed = self._packed(filled, number, step.tokens)
        if learner.scales_loss:
            learner.loss_scale = self._optimization.loss_scale / self._split.ranks  # so that it suits any layout
        with learner.with_checked_kernels():
            loss_sums, grad_norm = self.engine.train(packed, learning_rate(self._job.stage, number))
        self._optimization = self._optimization.after(math.isfinite(grad_norm), learner.scales_loss)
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
            step = self._split.step(batch, self._data_rank, groups)
            loss_sums += self.engine.evaluate([self._packer(each, (), 0.0, 1.0) for each in step.micro_batches], groups)
            tokens += step.group_tokens
        return loss_sums, tokens

    def validate(self) -> tuple[np.ndarray, np.ndarray]:
        """This rank's loss sums, and all ranks' tokens, for each validation group."""
        batches = validation_batches(self._job, self._split.ranks * self._split.micro_batch_tokens)
        return self._losses(batches, len(validation_groups(self._job)))

    def validate_with_shuffled_sources(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for two groups: some pairs as they are, and with other lines' sources."""
        return self._losses(right_and_shuffled(self._job), 2)

    def score(self, model: SavedModel, ranks: int) -> dict[str, float]:
        """This rank's share of the directions. It loads the saved weights, since it may hold only part of them."""
        directions = scored_directions(self._job)[self._rank :: ranks]
        return validation_scores(self._job, model, directions, self.engine.learner.device.type)

    def begin_writing(self, folder: Path) -> None:
        """This rank's share is copied to the host, and written while training may go on."""
        weights, state = self.engine.own_share()
        if self._job.stage.lora:
            weights = {name: part for name, part in weights.items() if is_lora(name)}
        weights, state = _copied_to_host(weights), _copied_to_host(state)

        def write() -> WrittenShare:
            return (
                write_tensors(folder / f"weights-{self._rank:05d}.safetensors", weights) if weights else {},
                write_tensors(folder / f"optimizer-{self._rank:05d}.safetensors", state) if state else {},
            )

        self._writing = self._threads.submit(write)

    def finish_writing(self) -> WrittenShare | None:
        """None if a report has already told of it."""
        writing, self._writing = self._writing, None
        return writing.result() if writing else None


def _copied_to_host(share: Share) -> Share:
    copies = Share()
    for name, part in share.items():
        if not isinstance(part, Slice):
            copies[name] = part.detach().to("cpu", copy=True)
        elif (values := part.values.detach().to("cpu", copy=True)).numel() == part.whole_size.numel():
            copies[name] = values.view(part.whole_size)
        else:
            copies[name] = part._replace(values=values)
    return copies
