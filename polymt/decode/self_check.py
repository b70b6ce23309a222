"""Search's fast paths are compared with the plain one before they are used."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from polymt.decode.moves import NOTHING, Rules
from polymt.decode.seats import Seats
from polymt.decode.steppers import Forced, Request
from polymt.kernels.search import best_tokens, plain_best_tokens
from polymt.kernels.tuning import PLAIN, Differs, Tuning, require_close
from polymt.model.network import Model
from polymt.model.parts import normal
from polymt.model.seams import Room
from polymt.model.transformer.fused import FusedLinear
from polymt.ragged import Ragged
from polymt.text.pieces import EOS

_SOURCE_TOKENS, _OUTPUT_TOKENS, _TOKENS_ON_CPU = 150, 40, 40  # enough for each kernel's loop to turn several times
_TOKENS_ONE_BY_ONE = 5  # for a stepper that cannot take them in one pass


@contextmanager
def _tuned_as(model: Model, tuning: Tuning) -> Iterator[None]:
    before = model.tuning
    model.tune(tuning, model.precision)
    try:
        yield
    finally:
        model.tune(before, model.precision)


def check_kernels(model: Model, tuning: Tuning) -> None:
    count = _TOKENS_ON_CPU if model.device.type == "cpu" else _SOURCE_TOKENS
    count = min(count if model.shape.is_joinable else _TOKENS_ONE_BY_ONE, model.shape.max_length)
    ids, results = np.linspace(EOS, model.shape.vocab_size - 1, count).astype(int)[::-1].tolist(), []
    for each, ranking in ((tuning, best_tokens), (PLAIN, plain_best_tokens)):
        with _tuned_as(model, each):
            if model.shape.decoder_layers:
                logits = Forced(model, Request.of_one(ids, [EOS], len(ids) - 1)).logits(ids)
            else:
                logits = model.encode(Ragged.of([ids]))[: len(ids)]
        best, _, totals = ranking(logits, torch.zeros_like(logits[0]), 2, True)
        results.append((logits, torch.cat([best.flatten(), totals])))
    for found, expected, what in zip(*results, ("the model's output", "the ranking"), strict=True):
        require_close(found, expected, model.precision, what)
    if isinstance(output := model.output.fused, FusedLinear):
        vectors = normal(torch.Size([7, model.shape.width]), 1.0, seed=0)
        penalties = torch.zeros(model.shape.vocab_size)
        expected = output(vectors).log_softmax(1).topk(2).values
        require_close(output.best(vectors, penalties, 2, True)[1], expected, model.precision, "the fused ranking")


def _probe(model: Model, room: Room, framings: int, count: int) -> Request:
    """Of any tokens. The first source is long."""
    random, lengths = np.random.default_rng(count), np.full(count, min(max(room.source_tokens // (2 * count), 1), 5))
    lengths[0] = max(min(_SOURCE_TOKENS, model.shape.max_length, room.source_tokens // 2), 1)

    def texts(lengths: np.ndarray) -> Ragged:
        return Ragged(random.integers(model.shape.vocab_size, size=lengths.sum(), dtype=np.int32), lengths)

    pairs = [(texts(lengths), texts(np.full(count, room.opening))) for _ in range(framings)]
    return Request(pairs, np.full(count, min(_OUTPUT_TOKENS, room.positions - room.opening)))


def check_seats(model: Model, seats: Seats, rules: Rules, framings: int) -> None:
    """What each graph finds must get the same score from the plain stepper. Near ties may fall either way."""
    shortest, tolerance = seats.choose.shortest.clone(), 2e-3 if model.precision == torch.float32 else 0.25
    for size in seats.sizes:
        probe = _probe(model, seats.room, framings, size)
        if not rules.search.no_repeat_ngram:  # under which it may have no way to go on
            seats.choose.shortest.fill_(int(probe.limits[0]) // 2)  # whenever the model would like to end
        found = seats.search(probe)
        for row in {0, size - 1}:
            best = found[row][0]
            output = [*best.tokens, EOS]
            with _tuned_as(model, PLAIN):
                forced = Forced(model, probe.take(np.array([row])), rules.search.contrast)
                logits = forced.logits(output)
            scores = logits if forced.steppers.combined.is_normalised else logits.log_softmax(1)
            expected = float(scores[range(len(output)), output].mean())
            score = best.score * len(output) ** (rules.search.length_penalty - 1)
            is_broken_model = best is NOTHING and np.isnan(expected)
            if not (abs(score - expected) <= tolerance or is_broken_model):
                raise Differs(f"a token scores {score:.3f}, and {expected:.3f} on the plain path")
    seats.choose.shortest.copy_(shortest)
