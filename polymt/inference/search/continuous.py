"""Continuous batching: sentences join a search that is running, and leave it as they finish."""

from collections.abc import Callable
from typing import Protocol, cast

import numpy as np
import torch

from polymt.core.devices import upload
from polymt.inference.search.beam import BeamState, CandidateScorer, Hypothesis, LogitConstraints, ranked
from polymt.inference.search.decoders import Ensemble, Request
from polymt.models.base import CacheCapacity, CachePlaces, JoinableDecoder
from polymt.models.model import Model

Finished = dict[int, list[Hypothesis]]  # by the sentence's number, best first


class ContinuousSearch(Protocol):
    @property
    def free(self) -> int:
        """The most sentences that it could take now."""

    def add(self, request: Request) -> list[int]:
        """It takes as many of the first sentences as fit. Each gets a number, which it has until it finishes."""

    def drop(self, number: int) -> None:
        """That sentence will finish at once, with any result."""

    def advance(self, meanwhile: Callable[[], None]) -> Finished:
        """A step, or a few. It calls `meanwhile` as its long arithmetic begins, when other threads can run for free."""


class SentencePool:
    """It hands out a decoder's sentences and slots for sources: the lowest first, so a CPU touches little memory."""

    def __init__(self, sentences: int, slots: int) -> None:
        self._slots, self.free = slots, sentences
        self._starts, self._stops = np.zeros((2, sentences), np.int64)  # both are 0 for one that is free

    def __len__(self) -> int:
        return len(self._stops) - self.free

    def take(self, request: Request) -> tuple[Request, CachePlaces]:
        """Those of the first sentences that fit."""
        lengths = np.max([sources.lengths for sources, _ in request.variants], axis=0)[: self.free]
        ends, gap_starts = np.cumsum(lengths), np.sort(np.append(self._stops, 0))
        gaps = np.sort(np.append(self._starts, self._slots)) - gap_starts
        count = int(np.searchsorted(ends, gaps.max(), "right"))
        first_slot = int(gap_starts[np.argmax(gaps >= lengths[:count].sum())])
        numbers = np.flatnonzero(self._stops == 0)[:count]
        self._stops[numbers] = first_slot + ends[:count]
        self._starts[numbers] = self._stops[numbers] - lengths[:count]
        self.free -= count
        taken = request if count == len(request) else request.take(np.arange(count))
        return taken, CachePlaces(numbers, self._starts[numbers])

    def give_back(self, numbers: np.ndarray) -> None:
        self._starts[numbers] = self._stops[numbers] = 0
        self.free += len(numbers)


class WholeBatches:
    """For a decoder that no sentence can join: those that came during one batch make the next."""

    free = 256

    def __init__(self, search: Callable[[Request], list[list[Hypothesis]]]) -> None:
        self._search = search

    def add(self, request: Request) -> list[int]:
        self._request = request
        return list(range(len(request)))

    def drop(self, number: int) -> None:
        self._request.limits[number] = 0

    def advance(self, meanwhile: Callable[[], None]) -> Finished:
        meanwhile()
        return dict(enumerate(self._search(self._request)))


class GrowingBatch:
    """Greedy or beam search on just the rows that are in use, as suits a CPU. Sentence n's begin at n * beam."""

    def __init__(self, model: Model | Ensemble, capacity: CacheCapacity, constraints: LogitConstraints) -> None:
        assert not constraints.search.draws
        self._prefix_length, self._beam, self._device = capacity.prefix_length, constraints.beam, model.device
        self._pool = SentencePool(capacity.sentences, capacity.source_tokens)
        self._decoder = cast(JoinableDecoder, model.start_decoding(capacity))
        penalties = constraints.penalties(model.config.vocab_size).to(model.device)
        self._scorer = CandidateScorer(self._decoder, constraints, penalties, model.kernel_options.kernels)
        self._running = self._joining = np.zeros(0, np.int64)
        # By sentence, as in `BeamState`. NumPy's calls cost a fraction of torch's.
        self._outputs = np.zeros(
            (capacity.sentences, constraints.beam, capacity.positions - capacity.prefix_length + 1), np.int64
        )
        self._totals = np.zeros((capacity.sentences, constraints.beam), np.float32)
        self._best = np.zeros(capacity.sentences, np.float32)
        self._lengths, self._limits, self._finished = np.zeros((3, capacity.sentences), np.int64)
        self._found: Finished = {}

    @property
    def free(self) -> int:
        return self._pool.free

    def add(self, request: Request) -> list[int]:
        request, places = self._pool.take(request)
        if len(numbers := places.sentences):
            self._decoder.read_into(*request.variants[0], places)
            self._lengths[numbers] = self._finished[numbers] = 0
            self._totals[numbers] = self._best[numbers] = -np.inf
            self._totals[numbers, 0], self._limits[numbers] = 0, request.limits  # a beam begins as one
            self._joining = np.concatenate([self._joining, numbers])
        return numbers.tolist()

    def drop(self, number: int) -> None:
        self._limits[number] = 0

    def _rows_of(self, sentences: np.ndarray) -> np.ndarray:
        return (sentences[:, None] * self._beam + np.arange(self._beam)).ravel()

    def _next_vectors(self) -> torch.Tensor:
        """One step takes each running hypothesis's latest token, and the whole prefix of each sentence that joins."""
        running, joining, beam, prefix_length = self._running, self._joining, self._beam, self._prefix_length
        latest = self._lengths[running] - 1
        rows = np.concatenate([self._rows_of(running), joining.repeat(prefix_length) * beam])
        positions = np.concatenate(
            [latest.repeat(beam) + prefix_length, np.arange(len(joining) * prefix_length) % prefix_length]
        )
        tokens = np.concatenate(
            [self._outputs[running, :, latest].ravel(), np.zeros(len(joining) * prefix_length, np.int64)]
        )
        on_device = upload(np.stack([rows, tokens, positions, rows // beam]), self._device)
        self._decoder.use_rows(on_device[0])
        vectors = self._decoder.step(*on_device[1:])
        if not len(joining):
            return vectors
        ends_of_openings = len(running) * beam + np.arange(1, len(joining) + 1).repeat(beam) * prefix_length - 1
        return vectors.index_select(
            0, upload(np.append(np.arange(len(running) * beam), ends_of_openings), self._device)
        )

    def advance(self, meanwhile: Callable[[], None]) -> Finished:
        self._decoder.before_blocks = meanwhile
        vectors, live = self._next_vectors(), np.concatenate([self._running, self._joining])
        lengths = self._lengths[live]
        outputs = self._outputs[live, :, : lengths.max()]
        state = outputs, self._totals[live], lengths, self._limits[live], self._finished[live], self._best[live]
        on_device = BeamState(*(upload(array, self._device) for array in state))
        chosen = self._scorer(vectors, on_device, None)
        parents, tokens, totals, end_scores, cut_off, finished, best, done = (tensor.cpu().numpy() for tensor in chosen)
        for at, row in zip(*np.nonzero(end_scores > -np.inf), strict=True):
            ended = Hypothesis(outputs[at, row, : lengths[at]].tolist(), bool(cut_off[at]), float(end_scores[at, row]))
            self._found.setdefault(int(live[at]), []).append(ended)

        parents = np.where(lengths[:, None] > 0, parents, 0)  # only its first row has read the prefix
        self._outputs[live, :, : outputs.shape[2]] = outputs[np.arange(len(live))[:, None], parents]
        self._outputs[live, :, lengths], self._lengths[live] = tokens, lengths + 1
        self._totals[live], self._finished[live], self._best[live] = totals, finished, best
        self._decoder.use_rows(upload(self._rows_of(live), self._device))
        self._decoder.reorder_cache(upload((live[:, None] * self._beam + parents).ravel(), self._device))
        self._running, self._joining = live[~done], live[:0]
        self._pool.give_back(live[done])
        return {number: ranked(self._found.pop(number, []), self._beam) for number in live[done].tolist()}
