"""Continuous batching with fixed shapes, for GPUs.

The batch has a fixed number of slots, and each holds one sentence's beam. A sentence that finishes gives its slot to
the next, on the device. So no tensor changes its size, a step is one CUDA graph, and the host only looks now and then
which sentences have finished.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polymt.core.devices import upload
from polymt.core.ragged import Ragged
from polymt.data.text.pieces import EOS
from polymt.inference.search.beam import NOTHING, BeamState, BeamStep, CandidateScorer, Hypothesis, LogitConstraints
from polymt.inference.search.continuous import Finished, SentencePool
from polymt.inference.search.decoders import DecoderSet, ForcedDecoder, Request, configured_as
from polymt.models.base import CacheCapacity
from polymt.models.kernels.options import (
    REFERENCE,
    CudaGraph,
    Differs,
    GraphRecorder,
    KernelOptions,
    best_that_works,
    compile_whole,
)
from polymt.models.model import Model

_STEPS_BETWEEN_LOOKS = 4
_SOURCE_TOKENS, _OUTPUT_TOKENS = 150, 40  # in the check at start-up, so that each kernel's loop turns several times
_FEWER_SLOTS = (4, 32, 256)  # a slot costs the same, taken or not, so there are graphs of only the first so many too

_MOST_LOGITS, _MOST_SOURCE_TOKENS = 1 << 28, 1 << 17
_ROWS = (128, 1024, 4096)  # a search gets the first that is enough, so it rarely needs new slots
_WAITING_PER_SLOT, _TOKENS_PER_SOURCE = 15, 32
_USUAL_POSITIONS = 256
_KEPT = 4  # searches, each with its graphs


class SlotSearch:
    """A `ContinuousSearch`."""

    def __init__(
        self,
        model: Model,
        capacity: CacheCapacity,
        constraints: LogitConstraints,
        variants: int,
        compiled: bool = False,
    ) -> None:
        self.capacity, self._beam, self._nobody = capacity, constraints.beam, capacity.sentences
        capacity = replace(
            capacity, sentences=capacity.sentences + 1
        )  # the last stands in for none, in a slot that is empty
        self.decoders = DecoderSet(model, capacity, variants, constraints.search)
        self._pool, self._given_so_far = SentencePool(self._nobody, capacity.source_tokens), 0
        slots = capacity.rows // constraints.beam
        beam = constraints.beam
        longest = capacity.positions - capacity.prefix_length + 1
        with model.device:
            # A ring of the sentences that wait for a slot. The next is at `_admitted`, and the ring ends at `_given`.
            self._queue = torch.zeros(capacity.sentences, dtype=torch.long)
            self._given, self._admitted = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
            self._first_totals = torch.where(torch.arange(beam) == 0, 0.0, -torch.inf)  # a beam begins as one
            self._first_rows, self._places = torch.arange(slots)[:, None] * beam, torch.arange(longest)
            # For each slot. A length below 0 counts the steps that are left of the prefix.
            self._sentences = torch.full([slots], self._nobody)
            self._lengths, self._finished = (torch.zeros(slots, dtype=torch.long) for _ in range(2))
            self._outputs = torch.zeros(slots, beam, longest, dtype=torch.long)
            self._totals, self._best = torch.zeros(slots, beam), torch.zeros(slots)
            # For each sentence.
            self._limits = torch.zeros(capacity.sentences, dtype=torch.long)
            self._chances = torch.zeros(capacity.sentences, longest) if constraints.search.draws else None
            self._found = torch.zeros(capacity.sentences, beam, longest, dtype=torch.int32)
            self._scores = torch.zeros(capacity.sentences, beam)
            self._cut_off, self._is_done = (torch.zeros(capacity.sentences, dtype=torch.bool) for _ in range(2))
        penalties = constraints.penalties(model.config.vocab_size).to(model.device)
        self.scorer = CandidateScorer(self.decoders.combined, constraints, penalties, model.kernel_options.kernels)
        # The rest of a step permutes tensors in place, which the compiler gets wrong: it reads what it has overwritten.
        self._next_step = compile_whole(SlotSearch._decide, dynamic=False) if compiled else SlotSearch._decide
        self.sizes = [*(size for size in _FEWER_SLOTS if size < slots and not compiled), slots]
        recorder = GraphRecorder(model.device)
        self._graphs = {size: CudaGraph(recorder) for size in self.sizes}

    def _admit(self, slots: int) -> None:
        sentences, totals = self._sentences[:slots], self._totals[:slots]
        is_free = sentences == self._nobody
        turns = self._admitted + is_free.cumsum(0) - 1
        is_taken = is_free & (turns < self._given)
        sentences.copy_(torch.where(is_taken, self._queue[turns % len(self._queue)], sentences))
        self._admitted.add_(is_taken.sum())
        self._lengths[:slots].masked_fill_(is_free, 1 - self.capacity.prefix_length)
        self._finished[:slots].masked_fill_(is_free, 0)
        self._best[:slots].masked_fill_(is_free, -torch.inf)
        totals.copy_(torch.where(is_free[:, None], self._first_totals, totals))

    def _decide(self, slots: int) -> BeamStep:
        sentences = self._sentences[:slots]
        outputs = self._outputs[:slots]
        lengths = self._lengths[:slots].clamp(min=0)
        latest = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, self._beam, 1)
        positions = self._lengths[:slots] + self.capacity.prefix_length - 1
        by_row = [vector[:, None].expand(-1, self._beam).flatten() for vector in (positions, sentences)]
        vectors = self.decoders.combined.step(outputs.gather(2, latest).flatten(), *by_row)
        totals, finished, best = self._totals[:slots], self._finished[:slots], self._best[:slots]
        state = BeamState(outputs, totals, lengths, self._limits[sentences], finished, best)
        return self.scorer(vectors, state, None if self._chances is None else self._chances[sentences, lengths])

    def _keep_the_best_endings(self, step_result: BeamStep, is_searching: Tensor) -> None:
        slots = len(is_searching)
        sentences = self._sentences[:slots]
        ended = self._outputs[:slots].int().masked_fill(self._places >= self._lengths[:slots, None, None], EOS)
        end_scores = step_result.end_scores.masked_fill(
            ~is_searching[:, None] | step_result.end_scores.isnan(), -torch.inf
        )
        scores, best = torch.cat([self._scores[sentences], end_scores], dim=1).topk(self._beam)
        found = torch.cat([self._found[sentences], ended], dim=1).gather(1, best[:, :, None].expand_as(ended))
        self._found.index_copy_(0, sentences, found)
        self._scores.index_copy_(0, sentences, scores)
        self._cut_off.index_copy_(0, sentences, step_result.cut_off)  # only a sentence's last move can set it

    def step(self, slots: int) -> None:
        """One token for each of the first so many slots. No other may be taken."""
        self._admit(slots)
        sentences, outputs, lengths = self._sentences[:slots], self._outputs[:slots], self._lengths[:slots]
        step_result, is_searching = self._next_step(self, slots), lengths >= 0
        self._keep_the_best_endings(step_result, is_searching)
        rows = (self._first_rows[:slots] + step_result.parents).flatten()
        self.decoders.combined.reorder_cache(rows)  # within the prefix, a slot's rows are all alike
        outputs.copy_(outputs.flatten(0, 1).index_select(0, rows).view_as(outputs))
        outputs.scatter_(
            2, lengths.clamp(min=0)[:, None, None].expand(-1, self._beam, 1), step_result.tokens[:, :, None]
        )
        totals, finished, best = self._totals[:slots], self._finished[:slots], self._best[:slots]
        totals.copy_(torch.where(is_searching[:, None], step_result.totals, totals))
        finished.copy_(torch.where(is_searching, step_result.finished, finished))
        best.copy_(torch.where(is_searching, step_result.best, best))
        lengths.add_(1)
        self._is_done.index_copy_(0, sentences, is_done := step_result.done & is_searching)
        sentences.masked_fill_(is_done, self._nobody)

    def __len__(self) -> int:
        """The sentences that it has been given, and has not yet given back."""
        return len(self._pool)

    @property
    def free(self) -> int:
        return self._pool.free

    def add(self, request: Request) -> list[int]:
        request, places = self._pool.take(request)
        if count := len(request):
            self.decoders.read_into(request, places)
            turns = (self._given_so_far + np.arange(count)) % len(self._queue)
            numbers, limits, turns = upload(np.stack([places.sentences, request.limits, turns]), self._queue.device)
            self._queue[turns], self._limits[numbers] = numbers, limits
            self._scores.index_fill_(0, numbers, -torch.inf)
            if self._chances is not None:
                self._chances[numbers] = upload(request.chances(self._chances.shape[1]), self._queue.device)
            self._given_so_far += count
            self._given.fill_(self._given_so_far)
        return places.sentences.tolist()

    def drop(self, number: int) -> None:
        self._limits[number].zero_()

    def advance(self, meanwhile: Callable[[], None] = lambda: None) -> Finished:
        """What the last call's steps finished. The next steps start first, so the GPU works while the host does."""
        look = torch.cat([self._sentences != self._nobody, self._is_done[: self._nobody]]).cpu().numpy()
        taken, done = (np.flatnonzero(flags) for flags in np.split(look, [len(self._sentences)]))
        if len(done):
            numbers = upload(done, self._queue.device)
            found, scores, cut_off = (
                tensor[numbers].cpu().numpy() for tensor in (self._found, self._scores, self._cut_off)
            )
            self._is_done.index_fill_(0, numbers, False)
            self._pool.give_back(done)
        if len(self):
            needed = max(taken.max(initial=0) + 1, len(self))
            size = next((size for size in self.sizes if size >= needed), self.sizes[-1])
            for _ in range(_STEPS_BETWEEN_LOOKS):
                self._graphs[size](partial(self.step, size))
        meanwhile()
        return dict(zip(done.tolist(), map(_hypotheses, found, scores, cut_off), strict=True)) if len(done) else {}

    def search(self, request: Request) -> list[list[Hypothesis]]:
        """With no other sentence in the slots. The longest go first, so that the slots fall empty together."""
        waiting, rows, found = np.argsort(-request.sources.lengths, kind="stable"), dict[int, int](), Finished()
        while len(found) < len(request):
            if len(waiting) and len(self) <= 2 * self.sizes[-1]:  # rarely, so that the encoder gets large batches
                numbers = self.add(request.take(waiting[: self.free]))
                rows.update(zip(numbers, waiting.tolist(), strict=False))
                waiting = waiting[len(numbers) :]
            found |= {rows.pop(number): hypotheses for number, hypotheses in self.advance().items()}
        return [found[row] for row in range(len(request))]


def _hypotheses(found: np.ndarray, scores: np.ndarray, cut_off: np.bool_) -> list[Hypothesis]:
    ranks = zip(found, np.argmax(found == EOS, axis=1), scores.tolist(), strict=True)
    return [Hypothesis(ids[:end].tolist(), bool(cut_off), score) for ids, end, score in ranks if score > -np.inf] or [
        NOTHING
    ]


def _probe(model: Model, capacity: CacheCapacity, variants: int, count: int) -> Request:
    """Of any tokens. The first source is long."""
    random = np.random.default_rng(count)
    lengths = np.full(count, min(max(capacity.source_tokens // (2 * count), 1), 5))
    lengths[0] = max(min(_SOURCE_TOKENS, model.config.max_length, capacity.source_tokens // 2), 1)

    def texts(lengths: np.ndarray) -> Ragged:
        return Ragged(random.integers(model.config.vocab_size, size=lengths.sum(), dtype=np.int32), lengths)

    pairs = [(texts(lengths), texts(np.full(count, capacity.prefix_length))) for _ in range(variants)]
    return Request(pairs, np.full(count, min(_OUTPUT_TOKENS, capacity.positions - capacity.prefix_length)))


def check_slot_search(model: Model, slots: SlotSearch, constraints: LogitConstraints, variants: int) -> None:
    """What each graph finds must get the same score from the reference decoder. Near ties may fall either way."""
    shortest, tolerance = slots.scorer.shortest.clone(), 2e-3 if model.precision == torch.float32 else 0.25
    for size in slots.sizes:
        probe = _probe(model, slots.capacity, variants, size)
        if not constraints.search.no_repeat_ngram:  # under which it may have no way to go on
            slots.scorer.shortest.fill_(int(probe.limits[0]) // 2)  # whenever the model would like to end
        found = slots.search(probe)
        for row in {0, size - 1}:
            best = found[row][0]
            output = [*best.tokens, EOS]
            with configured_as(model, REFERENCE):
                forced = ForcedDecoder(model, probe.take(np.array([row])), constraints.search.contrast)
                logits = forced.logits(output)
            scores = logits if forced.decoders.combined.is_normalised else logits.log_softmax(1)
            expected = float(scores[range(len(output)), output].mean())
            score = best.score * len(output) ** (constraints.search.length_penalty - 1)
            is_broken_model = best is NOTHING and np.isnan(expected)
            if not (abs(score - expected) <= tolerance or is_broken_model):
                raise Differs(f"a token scores {score:.3f}, and {expected:.3f} on the reference path")
    slots.scorer.shortest.copy_(shortest)


def positions_for(request: Request, max_length: int) -> np.ndarray:
    """The positions that each sentence gets. Long rows are few, so only those that need them go there."""
    return np.where(
        request.prefix_length + request.limits <= _USUAL_POSITIONS, min(_USUAL_POSITIONS, max_length), max_length
    )


def capacity_for(
    max_length: int,
    vocab_size: int,
    cache_slots: int,
    beam: int,
    positions: int,
    prefix_length: int,
    rows: int,
    waiting: int,
) -> CacheCapacity:
    """For as many of those rows as `cache_slots` allow, and so many sentences that wait for each slot."""
    if max_length > _USUAL_POSITIONS:  # both kinds of room may be in use
        cache_slots = 3 * cache_slots // 4 if positions == _USUAL_POSITIONS else cache_slots // 4
    rows = min(
        rows, _MOST_LOGITS // vocab_size, 3 * cache_slots // 4 // positions
    )  # the other slots are for the sources
    slots = max(rows // beam, 1)
    source_tokens = min(slots * max(positions, waiting * _TOKENS_PER_SOURCE), _MOST_SOURCE_TOKENS, cache_slots // 4)
    return CacheCapacity(slots * beam, positions, slots * (1 + waiting), max(source_tokens, max_length), prefix_length)


class SlotSearches:
    def __init__(self, model: Model, kernel_options: KernelOptions, memory: int) -> None:
        """`memory` is the bytes that all caches together may take."""
        self._model, self._kernel_options, self._memory = model, kernel_options, memory
        self._kept: dict[tuple[object, ...], SlotSearch] = {}  # the one that was used last is last

    def new_search(self, capacity: CacheCapacity, constraints: LogitConstraints, variants: int) -> SlotSearch | None:
        """With all their graphs recorded. None if slots have failed their check."""
        made = []

        def make(kernel_options: KernelOptions) -> None:
            if kernel_options.graphs:
                slots = SlotSearch(
                    self._model, capacity, replace(constraints, scored=True), variants, kernel_options.compiled
                )
                check_slot_search(self._model, slots, constraints, variants)
                made.append(slots)

        self._kernel_options = best_that_works(self._kernel_options, make, "search", give_up=("compiled", "graphs"))
        return made[0] if made else None

    def _bytes(self, capacity: CacheCapacity, variants: int) -> int:
        return (capacity.rows * capacity.positions + capacity.source_tokens) * self._model.slot_bytes * variants

    def _search_for(self, request: Request, constraints: LogitConstraints, positions: int) -> SlotSearch | None:
        config, variants = self._model.config, len(request.variants)
        # With several sentences for each slot, few are empty before the end.
        rows = next((rows for rows in _ROWS if len(request) * constraints.beam <= 4 * rows), _ROWS[-1])
        sizes = config.max_length, config.vocab_size, self._memory // (self._model.slot_bytes * variants)
        capacity = capacity_for(*sizes, constraints.beam, positions, request.prefix_length, rows, _WAITING_PER_SLOT)
        key = capacity, variants, constraints.search, constraints.may_be_empty
        slots = self._kept.pop(key, None)
        if slots is None:
            left = self._memory - self._bytes(capacity, variants)
            while len(self._kept) >= _KEPT or (self._kept and self._kept_bytes() > left):
                del self._kept[next(iter(self._kept))]
            slots = self.new_search(capacity, constraints, variants)
        if slots is not None:
            self._kept[key] = slots
        return slots

    def _kept_bytes(self) -> int:
        return sum(self._bytes(slots.capacity, len(slots.decoders.by_variant)) for slots in self._kept.values())

    def search(self, request: Request, constraints: LogitConstraints) -> list[list[Hypothesis]] | None:
        """As `beam_search`, for any number of sentences. None if the slots have failed their check."""
        request = request.for_each_draw(constraints.search.draws) if constraints.search.draws else request
        needed, found = positions_for(request, self._model.config.max_length), dict[int, list[Hypothesis]]()
        for positions in np.unique(needed).tolist():
            part = request.take(rows := np.flatnonzero(needed == positions))
            if (slots := self._search_for(part, constraints, positions)) is None:
                return None
            slots.scorer.penalties.copy_(constraints.penalties(self._model.config.vocab_size))
            try:
                found.update(zip(rows.tolist(), slots.search(part), strict=True))
            except BaseException:  # such as Ctrl-C in a notebook, which leaves sentences in the slots
                self._kept.clear()
                raise
        return [found[row] for row in range(len(request))]
