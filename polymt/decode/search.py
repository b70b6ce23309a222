"""The plain search: a batch starts together, and sentences leave it as they finish. CPUs use it."""

from dataclasses import replace

import torch
from torch import Tensor

from polymt.decode.ensemble import Ensemble
from polymt.decode.moves import Chooser, Hypothesis, Move, Progress, Rules, ranked
from polymt.decode.steppers import Request, Steppers
from polymt.model.network import Model

_STILL_DRAWN_FOR = 0.85


class _Chances:
    """Numbers to sample with. They are drawn for finished rows too until 15% are, and a seed's samples depend on it."""

    def __init__(self, rows: int, generator: torch.Generator) -> None:
        self._generator, self._count, self._going = generator, rows, torch.arange(rows, device=generator.device)

    def draw(self) -> Tensor:
        return torch.rand(self._count, generator=self._generator, device=self._generator.device)[self._going]

    def keep(self, rows: Tensor) -> None:
        self._going = self._going[rows]
        if len(rows) < _STILL_DRAWN_FOR * self._count:
            self._count, self._going = len(rows), torch.arange(len(rows), device=rows.device)


def _beginning(limits: Tensor) -> Progress:
    count, device = len(limits), limits.device
    prefixes, totals = torch.zeros(count, 1, 0, dtype=torch.long, device=device), torch.zeros(count, 1, device=device)
    return Progress(
        prefixes, totals, torch.zeros_like(limits), limits, torch.zeros_like(limits), totals[:, 0] - torch.inf
    )


def _collect(results: list[list[Hypothesis]], places: Tensor, progress: Progress, move: Move) -> None:
    ends = move.end_scores > -torch.inf
    if len(owners := ends.nonzero()[:, 0]):
        ended = places[owners], progress.prefixes[ends], move.cut_off[owners], move.end_scores[ends]
        for place, *hypothesis in zip(*(values.tolist() for values in ended), strict=True):
            results[place].append(Hypothesis(*hypothesis))


def search_batch(
    model: Model | Ensemble, request: Request, rules: Rules, generator: torch.Generator, shortlist: Tensor | None = None
) -> list[list[Hypothesis]]:
    """Each sentence's finished hypotheses, best first; or each draw's, with a sentence's draws adjacent.

    With `shortlist`, ascending ids that begin with the special ones, no other token is scored.
    """
    search, device, draws = rules.search, model.device, rules.search.draws or 1
    steppers = Steppers(model, request.room(rules.beam * draws), len(request.framings), search, shortlist)
    steppers.read(request)
    stepper, penalties = steppers.combined, rules.penalties(model.shape.vocab_size).to(device)
    penalties = penalties if shortlist is None else penalties[shortlist]
    choose = Chooser(stepper, rules, penalties, model.tuning.kernels)

    sentences = torch.arange(len(request), device=device)
    for position in range(request.opening):
        vectors = stepper.step(sentences, torch.full_like(sentences, position), sentences)  # it knows these tokens
    if draws > 1:
        sentences = sentences.repeat_interleave(draws)
        stepper.keep(sentences)
        vectors = vectors[sentences]

    places = torch.arange(len(sentences), device=device)  # in the results, of those that are still being searched
    progress, chances = (
        _beginning(torch.from_numpy(request.limits).to(device)[sentences]),
        _Chances(len(places), generator),
    )
    results: list[list[Hypothesis]] = [[] for _ in range(len(places))]
    for position in range(request.opening, request.opening + int(request.limits.max()) + 1):
        move = choose(vectors, progress, chances.draw() if search.draws else None)
        _collect(results, places, progress, move)
        going = (~move.done).nonzero()[:, 0]
        if not len(going):
            break
        rows, tokens = (going[:, None] * progress.totals.shape[1] + move.parents[going]), move.tokens[going]
        prefixes = torch.cat([progress.prefixes.flatten(0, 1)[rows], tokens[:, :, None]], dim=2)
        lengths, limits = progress.lengths[going] + 1, progress.limits[going]
        progress = Progress(prefixes, move.totals[going], lengths, limits, move.finished[going], move.best[going])
        places, sentences = places[going], sentences[going]
        chances.keep(going)
        stepper.keep(rows.flatten())
        tokens = tokens.flatten() if shortlist is None else shortlist[tokens.flatten()]
        vectors = stepper.step(tokens, torch.full_like(tokens, position), sentences.repeat_interleave(rows.shape[1]))

    results = [ranked(own, rules.beam) for own in results]
    if shortlist is None:
        return results
    ids = shortlist.tolist()
    return [[replace(each, tokens=[ids[token] for token in each.tokens]) for each in own] for own in results]
