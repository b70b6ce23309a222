"""How many seats a search gets, and which sets of them are kept."""

from dataclasses import replace

import numpy as np
import torch

from polymt.decode.moves import Hypothesis, Rules
from polymt.decode.seats import Seats
from polymt.decode.self_check import check_seats
from polymt.decode.steppers import Request
from polymt.kernels.tuning import Tuning, best_that_works
from polymt.model.network import Model
from polymt.model.seams import Room

_MOST_LOGITS, _MOST_SOURCE_TOKENS = 1 << 28, 1 << 17
_ROWS = (128, 1024, 4096)  # a search gets the first that is enough, so it rarely needs new seats
_WAITING_PER_SEAT, _TOKENS_PER_SOURCE = 15, 32
_USUAL_POSITIONS = 256
_KEPT = 4  # sets of seats, each with its graphs


def positions_for(request: Request, max_length: int) -> np.ndarray:
    """The positions that each sentence gets. Long rows are few, so only those that need them go there."""
    return np.where(request.opening + request.limits <= _USUAL_POSITIONS, min(_USUAL_POSITIONS, max_length), max_length)


def room_for(
    max_length: int, vocab_size: int, slots: int, beam: int, positions: int, opening: int, rows: int, waiting: int
) -> Room:
    """For as many of those rows as the caches' `slots` allow, and so many sentences that wait for each seat."""
    if max_length > _USUAL_POSITIONS:  # both kinds of room may be in use
        slots = 3 * slots // 4 if positions == _USUAL_POSITIONS else slots // 4
    rows = min(rows, _MOST_LOGITS // vocab_size, 3 * slots // 4 // positions)  # the other slots are for the sources
    seats = max(rows // beam, 1)
    source_tokens = min(seats * max(positions, waiting * _TOKENS_PER_SOURCE), _MOST_SOURCE_TOKENS, slots // 4)
    return Room(seats * beam, positions, seats * (1 + waiting), max(source_tokens, max_length), opening)


class Seating:
    def __init__(self, model: Model, tuning: Tuning, memory: int) -> None:
        """`memory` is the bytes that all caches together may take."""
        self._model, self._tuning, self._memory = model, tuning, memory
        self._kept: dict[tuple[object, ...], Seats] = {}  # the one that was used last is last

    def new_seats(self, room: Room, rules: Rules, framings: int) -> Seats | None:
        """With all their graphs recorded. None if seats have failed their check."""
        made = []

        def make(tuning: Tuning) -> None:
            if tuning.graphs:
                seats = Seats(self._model, room, replace(rules, scored=True), framings, tuning.compiled)
                check_seats(self._model, seats, rules, framings)
                made.append(seats)

        self._tuning = best_that_works(self._tuning, make, "search", give_up=("compiled", "graphs"))
        return made[0] if made else None

    def _bytes(self, room: Room, framings: int) -> int:
        return (room.rows * room.positions + room.source_tokens) * self._model.slot_bytes * framings

    def _seats_for(self, request: Request, rules: Rules, positions: int) -> Seats | None:
        shape, framings = self._model.shape, len(request.framings)
        # With several sentences for each seat, few are empty before the end.
        rows = next((rows for rows in _ROWS if len(request) * rules.beam <= 4 * rows), _ROWS[-1])
        sizes = shape.max_length, shape.vocab_size, self._memory // (self._model.slot_bytes * framings)
        room = room_for(*sizes, rules.beam, positions, request.opening, rows, _WAITING_PER_SEAT)
        # Larger seats would do, but then a seed's samples would depend on what was searched before.
        key = room, framings, rules.search, rules.may_be_empty
        seats = self._kept.pop(key, None)
        if seats is None:
            left = self._memory - self._bytes(room, framings)
            while len(self._kept) >= _KEPT or (self._kept and self._kept_bytes() > left):
                del self._kept[next(iter(self._kept))]
            seats = self.new_seats(room, rules, framings)
        if seats is not None:
            self._kept[key] = seats
        return seats

    def _kept_bytes(self) -> int:
        return sum(self._bytes(seats.room, len(seats.steppers.each)) for seats in self._kept.values())

    def search(self, request: Request, rules: Rules, generator: torch.Generator) -> list[list[Hypothesis]] | None:
        """As `search_batch`, for any number of sentences. None if the seats have failed their check."""
        request = request.take(np.arange(len(request)).repeat(rules.search.draws or 1))
        needed, found = positions_for(request, self._model.shape.max_length), dict[int, list[Hypothesis]]()
        for positions in np.unique(needed).tolist():
            part = request.take(rows := np.flatnonzero(needed == positions))
            if (seats := self._seats_for(part, rules, positions)) is None:
                return None
            seats.generator = generator
            seats.choose.penalties.copy_(rules.penalties(self._model.shape.vocab_size))
            try:
                found.update(zip(rows.tolist(), seats.search(part), strict=True))
            except BaseException:  # such as Ctrl-C in a notebook, which leaves sentences in the seats
                self._kept.clear()
                raise
        return [found[row] for row in range(len(request))]
