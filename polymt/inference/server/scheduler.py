"""One thread does all of the model's work. Each request's sentences join its running search as room frees up."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from polymt.core.console import say
from polymt.core.errors import GpuFailed
from polymt.core.parallel import in_lists_of
from polymt.core.ragged import Ragged
from polymt.inference.search.beam import Hypothesis, LogitConstraints
from polymt.inference.search.continuous import ContinuousSearch
from polymt.inference.search.decoders import Request
from polymt.inference.search.searcher import Searcher
from polymt.inference.search.slots import positions_for
from polymt.models.io.saved import SavedModel

_SECOND_ATTEMPTS_AT_ONCE = 16
_TURNS_BETWEEN_ADMISSIONS = 3  # the encoder costs almost as much for one sentence as for a few

Result = TypeVar("Result")


@dataclass(eq=False)
class _Job:
    """One call of `search`."""

    count: int
    client_has_gone: threading.Event
    found: dict[int, list[Hypothesis]] = field(default_factory=dict)
    future: Future[None] = field(default_factory=Future)

    def fail(self, error: BaseException) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class _Sentence(NamedTuple):
    job: _Job
    row: int
    source: list[int]
    prefix_length: list[int]
    limit: int


class _Lane:
    """The sentences that can share a search."""

    def __init__(self, open_search: Callable[[], ContinuousSearch]) -> None:
        self._open_search = open_search
        self.search: ContinuousSearch | None = None
        self._waiting = deque[deque[_Sentence]]()  # by job
        self._running: dict[int, _Sentence] = {}  # by their number in the search
        self._unanswered: list[_Job] = []
        self._turns_unadmitted = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def open(self) -> ContinuousSearch:
        if self.search is None:
            self.search = self._open_search()
        return self.search

    def queue(self, sentences: list[_Sentence]) -> None:
        self._waiting.append(deque(sentences))

    def _admit(self, search: ContinuousSearch) -> None:
        """Jobs take turns, so that a short request need not wait for all of a long one."""
        chosen = list[_Sentence]()
        while self._waiting and len(chosen) < search.free:
            sentences = self._waiting.popleft()
            if sentences[0].job.client_has_gone.is_set():
                sentences[0].job.fail(CancelledError())
            elif not sentences[0].job.future.done():
                chosen.append(sentences.popleft())
                if sentences:
                    self._waiting.append(sentences)
        if not chosen:
            return
        _, _, sources, prefixes, limits = zip(*chosen, strict=True)
        numbers = []
        try:
            numbers = search.add(Request([(Ragged.of(sources), Ragged.of(prefixes))], np.array(limits)))
        finally:
            self._running.update(zip(numbers, chosen, strict=False))
            self._waiting.extendleft(deque([sentence]) for sentence in reversed(chosen[len(numbers) :]))

    def advance(self) -> None:
        search, self._turns_unadmitted = self.open(), self._turns_unadmitted + 1
        if self._waiting and (self._turns_unadmitted >= _TURNS_BETWEEN_ADMISSIONS or not self._running):
            self._turns_unadmitted = 0
            self._admit(search)
        for number, sentence in self._running.items():
            if sentence.job.client_has_gone.is_set():
                search.drop(number)
                sentence.job.fail(CancelledError())
        if self._running:
            for number, hypotheses in search.advance(self._answer).items():
                job, row, *_ = self._running.pop(number)
                job.found[row] = hypotheses
                if len(job.found) == job.count:
                    self._unanswered.append(job)
        if not self._running:
            self._answer()

    def _answer(self) -> None:
        """It wakes threads that want Python's lock, so it waits until the search does not."""
        while self._unanswered:
            if not (future := self._unanswered.pop().future).done():
                future.set_result(None)

    def start_over(self) -> None:
        self._answer()
        self._waiting.extendleft(deque([sentence]) for sentence in self._running.values())
        self.search, self._running = None, {}

    def fail(self, error: Exception) -> None:
        self.start_over()
        while self._waiting:
            self._waiting.pop()[0].job.fail(error)


class ContinuousSearcher(Searcher):
    """Many threads may use it at once. It has greedy and beam search."""

    def __init__(self, saved: SavedModel, device: str) -> None:
        super().__init__(saved, device)
        self.failure: GpuFailed | None = None
        self._lanes: dict[tuple[object, ...], _Lane] = {}
        self._inbox, self._caller = SimpleQueue[Callable[[], None]](), threading.local()
        self._is_idle = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """It waits for the thread to be idle, since a program that ends while torch works may crash."""
        self._is_idle.wait()

    @contextmanager
    def for_client(self, has_gone: threading.Event) -> Iterator[None]:
        """Once the event is set, this thread's sentences are dropped, and its calls raise CancelledError."""
        self._caller.has_gone = has_gone
        try:
            yield
        finally:
            del self._caller.has_gone

    def _client_has_gone(self) -> threading.Event:
        has_gone = getattr(self._caller, "has_gone", None) or threading.Event()
        if has_gone.is_set():
            raise CancelledError
        if self.failure:
            raise GpuFailed(str(self.failure))
        return has_gone

    def run(self, work: Callable[[], Result]) -> Result:
        if threading.current_thread() is self._thread:
            return super().run(work)
        self._client_has_gone()
        future = Future[Result]()

        def call() -> None:
            try:
                future.set_result(self.run(work))
            except Exception as error:
                self._note(error)
                future.set_exception(error)

        self._inbox.put(call)
        return future.result()

    def search(
        self, request: Request, sizes: np.ndarray, constraints: LogitConstraints, *_: Any, **__: Any
    ) -> list[list[Hypothesis]]:
        if not constraints.search.no_repeat_ngram:
            return self._in_range(partial(self._join, request, constraints)) if len(request) else []
        # Second attempts are too rare to keep a search open for, so a few at a time go between the others' steps.
        found = []
        for rows in map(np.array, in_lists_of(_SECOND_ATTEMPTS_AT_ONCE, range(len(request)))):
            find = partial(self._in_batches, request.take(rows), sizes[rows], constraints, None)
            found += self._in_range(partial(self.run, find))
        return found

    def _join(self, request: Request, constraints: LogitConstraints) -> list[list[Hypothesis]]:
        job, ((sources, prefixes),) = _Job(len(request), self._client_has_gone()), request.variants
        fields = zip(sources.tolist(), prefixes.tolist(), request.limits.tolist(), strict=True)
        by_room: dict[int, list[_Sentence]] = {}
        for row, (positions, sentence) in enumerate(
            zip(positions_for(request, self.max_length).tolist(), fields, strict=True)
        ):
            by_room.setdefault(positions, []).append(_Sentence(job, row, *sentence))

        def queue() -> None:
            for positions, sentences in by_room.items():
                self._lane(constraints, request.prefix_length, positions).queue(sentences)

        self._inbox.put(queue)
        job.future.result()
        return [job.found[row] for row in range(job.count)]

    def warm_up(self, constraints: LogitConstraints, prefix_length: int) -> None:
        """It opens the searches that such sentences may need, and so records their graphs."""
        extremes = Request(
            [(Ragged.empty(2), Ragged.of([[0] * prefix_length] * 2))], np.array([0, self.max_length - prefix_length])
        )
        for positions in set(positions_for(extremes, self.max_length).tolist()):
            self.run(lambda positions=positions: self._lane(constraints, prefix_length, positions).open())  # type: ignore[misc]

    def _lane(self, constraints: LogitConstraints, prefix_length: int, positions: int) -> _Lane:
        if (key := (constraints.search.model_dump_json(), prefix_length, positions)) not in self._lanes:
            self._lanes[key] = _Lane(
                partial(self.continuous_search, replace(constraints, scored=True), prefix_length, positions)
            )
        return self._lanes[key]

    def _forget_searches(self) -> None:
        super()._forget_searches()
        for lane in self._lanes.values():
            lane.start_over()

    def _note(self, error: Exception) -> None:
        if isinstance(error, GpuFailed) and not self.failure:
            self.failure = error
            say(f"error: {error}", style="red")

    def _advance(self, lane: _Lane) -> None:
        try:
            self.run(lane.advance)
        except Exception as error:
            self._note(error)
            lane.fail(error)

    def _work(self) -> None:
        while True:
            if self._inbox.empty() and not any(lane.is_busy for lane in self._lanes.values()):
                self._is_idle.set()
                call = self._inbox.get()
                self._is_idle.clear()
                call()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            for lane in list(self._lanes.values()):
                if lane.is_busy:
                    self._advance(lane)
