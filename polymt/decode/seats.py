"""The search of fixed shape, for GPUs.

Each seat holds one sentence's beam. A sentence that finishes gives its seat to the next, on the device. So no tensor
changes its size, a step is one CUDA graph, and the host only looks now and then whether any seat is still taken.
"""

import numpy as np
import torch
from torch import Tensor

from polymt.decode.moves import NOTHING, Chooser, Hypothesis, Move, Progress, Rules
from polymt.decode.steppers import Request, Steppers
from polymt.devices import upload
from polymt.kernels.graphs import Recorder, Replay
from polymt.kernels.tuning import compile_whole
from polymt.model.network import Model
from polymt.model.seams import Room
from polymt.text.pieces import EOS

_STEPS_BETWEEN_LOOKS = 4


class Seats:
    def __init__(self, model: Model, room: Room, rules: Rules, framings: int, compiled: bool = False) -> None:
        """The room's last sentence is never given. It stands in for none, in a seat that is empty."""
        self.room, self._beam, self._nobody = room, rules.beam, room.sentences - 1
        self._steppers = Steppers(model, room, framings, rules.search)
        seats, beam, longest = room.rows // rules.beam, rules.beam, room.positions - room.opening + 1
        with model.device:
            penalties = torch.zeros(model.shape.vocab_size)
            self._given, self._seated = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
            self._first_totals = torch.where(torch.arange(beam) == 0, 0.0, -torch.inf)  # a beam begins as one
            self._first_rows, self._places = torch.arange(seats)[:, None] * beam, torch.arange(longest)
            # For each seat. A length below 0 counts the steps that are left of the opening.
            self._sentences, self._lengths, self._finished = (torch.zeros(seats, dtype=torch.long) for _ in range(3))
            self._prefixes = torch.zeros(seats, beam, longest, dtype=torch.long)
            self._totals, self._best = torch.zeros(seats, beam), torch.zeros(seats)
            # For each sentence.
            self._limits = torch.zeros(room.sentences, dtype=torch.long)
            self._chances = torch.zeros(room.sentences, longest) if rules.search.draws else None
            self._found = torch.zeros(room.sentences, beam, longest, dtype=torch.long)
            self._scores = torch.zeros(room.sentences, beam)
            self._cut_off = torch.zeros(room.sentences, dtype=torch.bool)
        self._choose = Chooser(self._steppers.combined, rules, penalties, model.tuning.kernels)
        # The rest of a step permutes tensors in place, which the compiler gets wrong: it reads what it has overwritten.
        self._next_move = compile_whole(Seats._decide, dynamic=False) if compiled else Seats._decide
        self._replay = Replay(Recorder(model.device))

    def _seat_the_next(self, is_free: Tensor) -> None:
        following = self._seated + is_free.cumsum(0) - 1
        following = torch.where(following < self._given, following, self._nobody)
        self._sentences.copy_(torch.where(is_free, following, self._sentences))
        self._seated.add_(is_free.sum())
        self._lengths.masked_fill_(is_free, 1 - self.room.opening)
        self._finished.masked_fill_(is_free, 0)
        self._best.masked_fill_(is_free, -torch.inf)
        self._totals.copy_(torch.where(is_free[:, None], self._first_totals, self._totals))

    def _keep_the_best_endings(self, move: Move, is_searching: Tensor) -> None:
        sentences = self._sentences
        ended = self._prefixes.masked_fill(self._places >= self._lengths[:, None, None], EOS)
        end_scores = move.end_scores.masked_fill(~is_searching[:, None] | move.end_scores.isnan(), -torch.inf)
        scores, best = torch.cat([self._scores[sentences], end_scores], dim=1).topk(self._beam)
        found = torch.cat([self._found[sentences], ended], dim=1).gather(1, best[:, :, None].expand_as(ended))
        self._found.index_copy_(0, sentences, found)
        self._scores.index_copy_(0, sentences, scores)
        self._cut_off.index_copy_(0, sentences, move.cut_off)  # only a sentence's last move can set it

    def _decide(self) -> Move:
        sentences, lengths, beam = self._sentences, self._lengths.clamp(min=0), self._beam
        latest = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, beam, 1)
        positions = self._lengths + self.room.opening - 1
        by_row = [each[:, None].expand(-1, beam).flatten() for each in (positions, sentences)]
        vectors = self._steppers.combined.step(self._prefixes.gather(2, latest).flatten(), *by_row)
        progress = Progress(self._prefixes, self._totals, lengths, self._limits[sentences], self._finished, self._best)
        return self._choose(vectors, progress, None if self._chances is None else self._chances[sentences, lengths])

    def step(self) -> None:
        """One token for every seat."""
        move, is_searching = self._next_move(self), self._lengths >= 0
        self._keep_the_best_endings(move, is_searching)
        rows = (self._first_rows + move.parents).flatten()
        self._steppers.combined.keep(rows)  # within the opening, a seat's rows are all alike
        self._prefixes.copy_(self._prefixes.flatten(0, 1).index_select(0, rows).view_as(self._prefixes))
        place = self._lengths.clamp(min=0)[:, None, None].expand(-1, self._beam, 1)
        self._prefixes.scatter_(2, place, move.tokens[:, :, None])
        self._totals.copy_(torch.where(is_searching[:, None], move.totals, self._totals))
        self._finished.copy_(torch.where(is_searching, move.finished, self._finished))
        self._best.copy_(torch.where(is_searching, move.best, self._best))
        self._lengths.add_(1)
        self._seat_the_next(move.done & is_searching)

    def search(self, request: Request, rules: Rules, generator: torch.Generator) -> list[list[Hypothesis]]:
        """Each sentence's finished hypotheses, best first. Only the banned ids of `rules` may differ from the first."""
        count, device = len(request), self._limits.device
        self._steppers.read(request)
        self._choose.penalties.copy_(rules.penalties(len(self._choose.penalties)))
        upload(request.limits, device, into=self._limits[:count])
        if self._chances is not None:
            self._chances[:count].uniform_(generator=generator)
        self._scores.fill_(-torch.inf)
        self._given.fill_(count)
        self._seated.zero_()
        self._seat_the_next(torch.ones_like(self._sentences, dtype=torch.bool))
        while int(self._sentences.min()) < count:
            for _ in range(_STEPS_BETWEEN_LOOKS):
                self._replay(self.step)

        found = self._found[:count, :, : int(request.limits.max()) + 1].cpu().numpy()
        lengths, cut_off = np.argmax(found == EOS, axis=2), self._cut_off[:count].tolist()
        return [
            [
                Hypothesis(found[sentence, rank, : lengths[sentence, rank]].tolist(), cut_off[sentence], score)
                for rank, score in enumerate(scores)
                if score > -torch.inf
            ]
            or [NOTHING]
            for sentence, scores in enumerate(self._scores[:count].tolist())
        ]
