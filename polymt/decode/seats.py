"""The search of fixed shape, for GPUs.

Each seat holds one sentence's beam. A sentence that finishes gives its seat to the next, on the device. So no tensor
changes its size, a step is one CUDA graph, and the host only looks now and then which sentences have finished.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polymt.decode.continuous import Finished, SentencePool
from polymt.decode.moves import NOTHING, Chooser, Hypothesis, Move, Progress, Rules
from polymt.decode.steppers import Request, Steppers
from polymt.devices import upload
from polymt.kernels.graphs import Recorder, Replay
from polymt.kernels.tuning import compile_whole
from polymt.model.network import Model
from polymt.model.seams import Room
from polymt.text.pieces import EOS

_STEPS_BETWEEN_LOOKS = 4
_FEWER_SEATS = (4, 32, 256)  # a seat costs the same, taken or not, so there are graphs of only the first so many too


class Seats:
    """A `ContinuousSearch`."""

    def __init__(self, model: Model, room: Room, rules: Rules, framings: int, compiled: bool = False) -> None:
        self.room, self._beam, self._nobody = room, rules.beam, room.sentences
        room = replace(room, sentences=room.sentences + 1)  # the last stands in for none, in a seat that is empty
        self.steppers = Steppers(model, room, framings, rules.search)
        self._pool, self._given_so_far = SentencePool(self._nobody, room.source_tokens), 0
        self.generator: torch.Generator | None = None  # for sampling
        seats, beam, longest = room.rows // rules.beam, rules.beam, room.positions - room.opening + 1
        with model.device:
            # A ring of the sentences that wait for a seat. The next is at `_seated`, and the ring ends at `_given`.
            self._queue = torch.zeros(room.sentences, dtype=torch.long)
            self._given, self._seated = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
            self._first_totals = torch.where(torch.arange(beam) == 0, 0.0, -torch.inf)  # a beam begins as one
            self._first_rows, self._places = torch.arange(seats)[:, None] * beam, torch.arange(longest)
            # For each seat. A length below 0 counts the steps that are left of the opening.
            self._sentences = torch.full([seats], self._nobody)
            self._lengths, self._finished = (torch.zeros(seats, dtype=torch.long) for _ in range(2))
            self._prefixes = torch.zeros(seats, beam, longest, dtype=torch.long)
            self._totals, self._best = torch.zeros(seats, beam), torch.zeros(seats)
            # For each sentence.
            self._limits = torch.zeros(room.sentences, dtype=torch.long)
            self._chances = torch.zeros(room.sentences, longest) if rules.search.draws else None
            self._found = torch.zeros(room.sentences, beam, longest, dtype=torch.int32)
            self._scores = torch.zeros(room.sentences, beam)
            self._cut_off, self._is_done = (torch.zeros(room.sentences, dtype=torch.bool) for _ in range(2))
        penalties = rules.penalties(model.shape.vocab_size).to(model.device)
        self.choose = Chooser(self.steppers.combined, rules, penalties, model.tuning.kernels)
        # The rest of a step permutes tensors in place, which the compiler gets wrong: it reads what it has overwritten.
        self._next_move = compile_whole(Seats._decide, dynamic=False) if compiled else Seats._decide
        self.sizes = [*(size for size in _FEWER_SEATS if size < seats and not compiled), seats]
        recorder = Recorder(model.device)
        self._replays = {size: Replay(recorder) for size in self.sizes}

    def _seat_the_next(self, seats: int) -> None:
        sentences, totals = self._sentences[:seats], self._totals[:seats]
        is_free = sentences == self._nobody
        turns = self._seated + is_free.cumsum(0) - 1
        is_taken = is_free & (turns < self._given)
        sentences.copy_(torch.where(is_taken, self._queue[turns % len(self._queue)], sentences))
        self._seated.add_(is_taken.sum())
        self._lengths[:seats].masked_fill_(is_free, 1 - self.room.opening)
        self._finished[:seats].masked_fill_(is_free, 0)
        self._best[:seats].masked_fill_(is_free, -torch.inf)
        totals.copy_(torch.where(is_free[:, None], self._first_totals, totals))

    def _decide(self, seats: int) -> Move:
        sentences, prefixes, lengths = (
            self._sentences[:seats],
            self._prefixes[:seats],
            self._lengths[:seats].clamp(min=0),
        )
        latest = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, self._beam, 1)
        positions = self._lengths[:seats] + self.room.opening - 1
        by_row = [each[:, None].expand(-1, self._beam).flatten() for each in (positions, sentences)]
        vectors = self.steppers.combined.step(prefixes.gather(2, latest).flatten(), *by_row)
        totals, finished, best = self._totals[:seats], self._finished[:seats], self._best[:seats]
        progress = Progress(prefixes, totals, lengths, self._limits[sentences], finished, best)
        return self.choose(vectors, progress, None if self._chances is None else self._chances[sentences, lengths])

    def _keep_the_best_endings(self, move: Move, is_searching: Tensor) -> None:
        seats = len(is_searching)
        sentences = self._sentences[:seats]
        ended = self._prefixes[:seats].int().masked_fill(self._places >= self._lengths[:seats, None, None], EOS)
        end_scores = move.end_scores.masked_fill(~is_searching[:, None] | move.end_scores.isnan(), -torch.inf)
        scores, best = torch.cat([self._scores[sentences], end_scores], dim=1).topk(self._beam)
        found = torch.cat([self._found[sentences], ended], dim=1).gather(1, best[:, :, None].expand_as(ended))
        self._found.index_copy_(0, sentences, found)
        self._scores.index_copy_(0, sentences, scores)
        self._cut_off.index_copy_(0, sentences, move.cut_off)  # only a sentence's last move can set it

    def step(self, seats: int) -> None:
        """One token for each of the first so many seats. No other may be taken."""
        self._seat_the_next(seats)
        sentences, prefixes, lengths = self._sentences[:seats], self._prefixes[:seats], self._lengths[:seats]
        move, is_searching = self._next_move(self, seats), lengths >= 0
        self._keep_the_best_endings(move, is_searching)
        rows = (self._first_rows[:seats] + move.parents).flatten()
        self.steppers.combined.keep(rows)  # within the opening, a seat's rows are all alike
        prefixes.copy_(prefixes.flatten(0, 1).index_select(0, rows).view_as(prefixes))
        prefixes.scatter_(2, lengths.clamp(min=0)[:, None, None].expand(-1, self._beam, 1), move.tokens[:, :, None])
        totals, finished, best = self._totals[:seats], self._finished[:seats], self._best[:seats]
        totals.copy_(torch.where(is_searching[:, None], move.totals, totals))
        finished.copy_(torch.where(is_searching, move.finished, finished))
        best.copy_(torch.where(is_searching, move.best, best))
        lengths.add_(1)
        self._is_done.index_copy_(0, sentences, is_done := move.done & is_searching)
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
            self.steppers.read_into(request, places)
            turns = (self._given_so_far + np.arange(count)) % len(self._queue)
            numbers, limits, turns = upload(np.stack([places.sentences, request.limits, turns]), self._queue.device)
            self._queue[turns], self._limits[numbers] = numbers, limits
            self._scores.index_fill_(0, numbers, -torch.inf)
            if self._chances is not None:
                self._chances[numbers] = torch.empty_like(self._chances[:count]).uniform_(generator=self.generator)
            self._given_so_far += count
            self._given.fill_(self._given_so_far)
        return places.sentences.tolist()

    def drop(self, number: int) -> None:
        self._limits[number].zero_()

    def advance(self, meanwhile: Callable[[], None] = lambda: None) -> Finished:
        """What the last call's steps finished. The next steps start first, so the GPU works while the host does."""
        look = torch.cat([self._sentences != self._nobody, self._is_done[: self._nobody]]).cpu().numpy()
        taken, done = (np.flatnonzero(each) for each in np.split(look, [len(self._sentences)]))
        if len(done):
            numbers = upload(done, self._queue.device)
            found, scores, cut_off = (
                each[numbers].cpu().numpy() for each in (self._found, self._scores, self._cut_off)
            )
            self._is_done.index_fill_(0, numbers, False)
            self._pool.give_back(done)
        if len(self):
            needed = max(taken.max(initial=0) + 1, len(self))
            size = next((size for size in self.sizes if size >= needed), self.sizes[-1])
            for _ in range(_STEPS_BETWEEN_LOOKS):
                self._replays[size](partial(self.step, size))
        meanwhile()
        return dict(zip(done.tolist(), map(_hypotheses, found, scores, cut_off), strict=True)) if len(done) else {}

    def search(self, request: Request) -> list[list[Hypothesis]]:
        """With no other sentence in the seats. The longest go first, so that the seats fall empty together."""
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
