"""How many seats a request gets, and the check that each new set of them must pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from polymt.decode.moves import NOTHING, Hypothesis, Rules
from polymt.decode.seats import Seats
from polymt.decode.steppers import Forced, Request
from polymt.kernels.tuning import PLAIN, Differs, Tuning, best_that_works
from polymt.model.network import Model
from polymt.model.seams import Room
from polymt.text.pieces import EOS

_MOST_ROWS, _MOST_LOGITS, _MOST_SOURCE_TOKENS = 4096, 1 << 28, 1 << 17
_FREE_SEATS = 256  # a step with fewer is no faster
_SENTENCES_PER_SEAT, _TOKENS_PER_SOURCE = 16, 32
_FEWEST_POSITIONS = 128
_KEPT = 4  # sets of seats, each with its recorded graph
_CHECKED_SENTENCES, _CHECKED_TOKENS = 3, 6


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@contextmanager
def tuned_as(model: Model, tuning: Tuning) -> Iterator[None]:
    before = model.tuning
    model.tune(tuning, model.precision)
    try:
        yield
    finally:
        model.tune(before, model.precision)


class Seating:
    def __init__(self, model: Model, tuning: Tuning, memory: int) -> None:
        """`memory` is the bytes that all caches together may take."""
        self._model, self._tuning, self._memory = model, tuning, memory
        self._kept: dict[tuple[object, ...], Seats] = {}
        self._kept_bytes = 0

    def _room(self, request: Request, beam: int) -> Room:
        """Sizes are rounded up, so that most requests find seats that are ready."""
        shape, count = self._model.shape, _power_of_two(len(request))
        needed = request.opening + int(request.limits.max())
        positions = min(max(_power_of_two(needed), _FEWEST_POSITIONS), shape.max_length)
        slots = self._memory // (2 * self._model.slot_bytes * len(request.framings))  # half are for the sources
        rows = min(_MOST_ROWS, _MOST_LOGITS // shape.vocab_size, slots // positions)
        # Every seat costs the same, taken or not. With several sentences for each, few are empty before the end.
        seats = max(min(max(min(count, _FREE_SEATS), count // 4), rows // beam), 1)
        sentences = seats * _SENTENCES_PER_SEAT
        source_tokens = max(min(sentences * _TOKENS_PER_SOURCE, _MOST_SOURCE_TOKENS, slots), shape.max_length)
        return Room(seats * beam, positions, sentences + 1, source_tokens, request.opening)

    def _check(self, seats: Seats, request: Request, rules: Rules) -> None:
        """What the seats find must get the same score from the plain stepper. Near ties may fall either way."""
        model, search = self._model, rules.search
        probe = request.take(next(_in_parts(request, seats.room))[:_CHECKED_SENTENCES])
        probe = replace(probe, limits=np.minimum(probe.limits, _CHECKED_TOKENS))
        for row, (best, *_) in enumerate(seats.search(probe, rules, torch.Generator(model.device))):
            output = [*best.tokens, EOS]
            with tuned_as(model, PLAIN):
                forced = Forced(model, probe.take(np.array([row])), search.contrast)
                logits = forced.logits(output)
            scores = logits if forced.steppers.combined.is_normalised else logits.log_softmax(1)
            expected = float(scores[range(len(output)), output].mean())
            found = best.score * len(output) ** (search.length_penalty - 1)
            is_broken_model = best is NOTHING and np.isnan(expected)
            if not (abs(found - expected) <= (2e-3 if model.precision == torch.float32 else 0.25) or is_broken_model):
                raise Differs(f"a token scores {found:.3f}, and {expected:.3f} on the plain path")

    def _seats_for(self, request: Request, rules: Rules) -> Seats | None:
        room = self._room(request, rules.beam)
        key = room, rules.search, rules.may_be_empty, len(request.framings)

        def make(tuning: Tuning) -> None:
            if tuning.graphs:
                seats = Seats(self._model, room, rules, len(request.framings), tuning.compiled)
                self._check(seats, request, rules)
                self._kept[key] = seats

        if key not in self._kept and self._tuning.graphs:
            needed = (room.rows * room.positions + room.source_tokens) * self._model.slot_bytes * len(request.framings)
            if len(self._kept) == _KEPT or self._kept_bytes + needed > self._memory:
                self._kept, self._kept_bytes = {}, 0
            self._kept_bytes += needed
            self._tuning = best_that_works(self._tuning, make, "search", give_up=("compiled", "graphs"))
        return self._kept.get(key)

    def search(self, request: Request, rules: Rules, generator: torch.Generator) -> list[list[Hypothesis]] | None:
        """As `search_batch`, for any number of sentences. None if the seats have failed their check."""
        request, rules = (
            request.take(np.arange(len(request)).repeat(rules.search.draws or 1)),
            replace(rules, scored=True),
        )
        if (seats := self._seats_for(request, rules)) is None:
            return None
        found: dict[int, list[Hypothesis]] = {}
        for rows in _in_parts(request, seats.room):
            found.update(zip(rows.tolist(), seats.search(request.take(rows), rules, generator), strict=True))
        return [found[row] for row in range(len(request))]


def _in_parts(request: Request, room: Room) -> Iterator[np.ndarray]:
    """As many as the room holds. The longest go first, so that the seats fall empty together."""
    order = np.argsort(-request.sources.lengths, kind="stable")
    while len(order):
        tokens = np.cumsum(request.sources.lengths[order[: room.sentences - 1]])
        part, order = np.split(order, [np.searchsorted(tokens, room.source_tokens, "right")])
        yield part
