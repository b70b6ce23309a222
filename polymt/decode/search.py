"""Greedy search, sampling and beam search. Sentences leave the batch as they finish."""

from dataclasses import dataclass

import torch
from torch import Tensor

from polymt.config.schema import Search
from polymt.decode.stepper import Stepper
from polymt.text.pieces import EOS

_FULL_ENOUGH = 0.85  # copying the caches to drop a few finished rows costs more than running them on
_MBR_EPSILON = 0.02  # less likely tokens are not drawn, which gives the best candidates (Freitag et al. 2023)


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # without the opening and `</s>`
    cut_off: bool  # it reached its length limit
    score: float  # its log-probability over length ** length_penalty


@dataclass(frozen=True)
class Rules:
    banned: Tensor  # ids
    limits: Tensor  # [sentences], the most tokens that each may have
    scored: bool = False  # scores would slow greedy search and sampling, so theirs are otherwise 0
    may_be_empty: bool = False  # a prompt may be complete, but text never translates to nothing


def _constrain(scores: Tensor, rules: Rules, search: Search, prefixes: Tensor) -> Tensor:
    length, size = prefixes.shape[1], search.no_repeat_ngram
    if length == 0 and not rules.may_be_empty:
        scores[:, EOS] = -torch.inf
    if size and length >= size:
        ngrams = prefixes.unfold(1, size, 1)  # [rows, places, size]
        rows, places = (ngrams[:, :, :-1] == prefixes[:, None, 1 - size :]).all(2).nonzero(as_tuple=True)
        scores[rows, ngrams[rows, places, -1]] = -torch.inf
    return scores.index_fill_(1, rules.banned, -torch.inf)


def _draw(logits: Tensor, search: Search, generator: torch.Generator) -> Tensor:
    ids = None
    if search.top_k or search.top_p < 1:
        logits, ids = logits.topk(min(search.top_k or logits.shape[1], logits.shape[1]))
    probabilities = (logits / search.temperature).softmax(1)
    if search.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(1) - probabilities < search.top_p)
    if search.mbr:
        probabilities = probabilities * (probabilities >= probabilities.amax(1, keepdim=True).clamp(max=_MBR_EPSILON))
    totals = probabilities.cumsum(1)
    point = (1 - torch.rand(len(totals), 1, generator=generator, device=totals.device)) * totals[:, -1:]
    choice = torch.searchsorted(totals, point)
    return (choice if ids is None else ids.gather(1, choice))[:, 0]


def single_path(stepper: Stepper, rules: Rules, search: Search, generator: torch.Generator) -> list[Hypothesis]:
    """Greedy search, or sampling. Each sentence's draws are adjacent."""
    logits, limits = stepper.open(), rules.limits
    if search.draws > 1:
        copies = torch.arange(len(limits), device=stepper.device).repeat_interleave(search.draws)
        stepper.keep(copies, copies)
        logits, limits = logits[copies], limits[copies]
    sentences = torch.arange(len(limits), device=stepper.device)
    tokens = torch.full((len(limits), int(limits.max()) + 1), EOS, device=stepper.device)
    cut_off, ended = torch.zeros(2, len(limits), dtype=torch.bool, device=stepper.device)
    totals = torch.zeros(len(limits), device=stepper.device)
    for length in range(tokens.shape[1]):
        logits = _constrain(
            stepper.scores(logits) if rules.scored else logits, rules, search, tokens[sentences, :length]
        )
        chosen = _draw(logits, search, generator) if search.draws else _best_of_each_row(logits, 1)[1][:, 0]
        cut_off[sentences] |= (limits[sentences] == length) & (chosen != EOS) & ~ended
        tokens[sentences, length] = chosen = chosen.masked_fill(cut_off[sentences] | ended, EOS)
        if rules.scored:
            totals[sentences] += logits.gather(1, chosen[:, None])[:, 0].masked_fill(ended, 0)
        ended = chosen == EOS
        going = (~ended).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < _FULL_ENOUGH * len(sentences):
            sentences, chosen, ended = sentences[going], chosen[going], ended[going]
            stepper.keep(going, going)
        logits = stepper.step(chosen)
    scores = totals / ((tokens != EOS).sum(1) + 1) ** search.length_penalty
    found = zip(tokens.tolist(), cut_off.tolist(), scores.tolist(), strict=True)
    return [Hypothesis(row[: row.index(EOS)], cut, score) for row, cut, score in found]


def _best_of_each_row(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` over a vocabulary. The best blocks hold the best entries, and block maxima are far cheaper to find."""
    block = 64
    rows, width = scores.shape
    whole = width // block * block
    if width < 4 * count * block:
        return scores.topk(min(count, width))
    blocks = scores[:, :whole].unflatten(1, (-1, block)).amax(2).topk(count, sorted=False).indices
    ids = (blocks[:, :, None] * block + torch.arange(block, device=scores.device)).flatten(1)
    ids = torch.cat([ids, torch.arange(whole, width, device=scores.device).expand(rows, -1)], dim=1)
    best, places = scores.gather(1, ids).topk(count)
    return best, ids.gather(1, places)


def beam_search(stepper: Stepper, rules: Rules, search: Search) -> list[list[Hypothesis]]:
    """For each sentence, its finished hypotheses, best first.

    A sentence is done once `beam` hypotheses have finished and no open one, scored as it stands, beats the best.
    """
    beam, device, count = search.beam, stepper.device, len(rules.limits)
    sentences, limits = torch.arange(count, device=device), rules.limits
    totals = torch.zeros(count, 1, device=device)  # [sentences, hypotheses]
    prefixes = torch.zeros(count, 0, dtype=torch.long, device=device)  # [rows, length]
    best_scores, finished = torch.full((count,), -torch.inf, device=device), torch.zeros_like(limits)
    results: list[list[Hypothesis]] = [[] for _ in range(count)]
    logits = stepper.open()
    for length in range(int(limits.max()) + 1):
        scores = _constrain(stepper.scores(logits), rules, search, prefixes)
        penalty, at_limit = (length + 1) ** search.length_penalty, limits == length
        ending = totals + scores[:, EOS].view_as(totals)
        scores[:, EOS] = -torch.inf
        steps, ids = _best_of_each_row(scores, beam)
        candidates = (totals.view(-1, 1) + steps).view(len(totals), -1)
        continuing, places = candidates.topk(min(beam, candidates.shape[1]))

        # An ending counts if it is among the `beam` best of all ways to go on.
        threshold = torch.cat([continuing, ending], dim=1).topk(continuing.shape[1]).values[:, -1:]
        ends = (ending >= threshold) & ending.isfinite()
        cut_off = at_limit & ~ends.any(1) & (finished == 0)
        ends |= cut_off[:, None] & ending.isfinite()
        end_scores = ending.masked_fill(~ends, -torch.inf) / penalty
        first_rows = torch.arange(len(totals), device=device) * totals.shape[1]
        owners = ends.nonzero()[:, 0]
        ended = (sentences[owners], prefixes[ends.flatten()], cut_off[owners], end_scores[ends])
        for sentence, *hypothesis in zip(*(values.tolist() for values in ended), strict=True):
            results[sentence].append(Hypothesis(*hypothesis))
        best_scores, finished = torch.maximum(best_scores, end_scores.amax(1)), finished + ends.sum(1)

        done = at_limit | ((finished >= beam) & (continuing[:, 0] / penalty <= best_scores))
        going = (~done).nonzero()[:, 0]
        if not len(going):
            break
        rows = (first_rows[:, None] + places // steps.shape[1])[going].flatten()
        chosen = ids.view(len(totals), -1).gather(1, places)[going].flatten()
        stepper.keep(rows, going if len(going) < len(totals) else None)
        prefixes, totals = torch.cat([prefixes[rows], chosen[:, None]], dim=1), continuing[going]
        sentences, limits, best_scores, finished = sentences[going], limits[going], best_scores[going], finished[going]
        logits = stepper.step(chosen)
    nothing = [Hypothesis([], cut_off=True, score=-torch.inf)]  # what a model with broken weights gives
    return [sorted(own, key=lambda hypothesis: -hypothesis.score) or nothing for own in results]
