"""One move of greedy search, sampling or beam search. Every search uses it, so it keeps to fixed shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from polymt.config.search import Search
from polymt.kernels.search import best_tokens, plain_best_tokens
from polymt.model.seams import Stepper
from polymt.model.transformer.fused import FusedLinear
from polymt.text.pieces import EOS, PAD

_MBR_EPSILON = 0.02  # less likely tokens are not drawn, which gives the best candidates (Freitag et al. 2023)
_ALL_BUT_IMPOSSIBLE = -1e4  # only a finite score can end a hypothesis at its limit
_LOGITS_IN_CPU_CACHE, _FEWEST_ROWS = 1 << 22, 128  # a CPU ranks a few rows' logits before it makes the next


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # without the opening and `</s>`
    cut_off: bool  # it reached its length limit
    score: float  # its log-probability over length ** length_penalty


NOTHING = Hypothesis([], cut_off=True, score=-torch.inf)  # what a model with broken weights gives


def ranked(hypotheses: list[Hypothesis], count: int) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:count] or [NOTHING]


@dataclass(frozen=True)
class Rules:
    search: Search
    banned: Sequence[int]
    scored: bool = False  # scores would slow greedy search and sampling, so theirs may otherwise mean nothing
    may_be_empty: bool = False  # a prompt may be complete, but text never translates to nothing
    fills_limit: bool = False  # a picture has all its pixels

    @property
    def beam(self) -> int:
        return 1 if self.search.draws else self.search.beam

    def penalties(self, vocab_size: int) -> Tensor:
        """Minus infinity for each token that cannot continue a hypothesis. `</s>` ends one, and is weighed apart."""
        return torch.zeros(vocab_size).index_fill_(0, torch.tensor([*self.banned, EOS]), -torch.inf)


class Progress(NamedTuple):
    """Of each sentence that is being searched."""

    prefixes: Tensor  # [sentences, hypotheses, room for tokens]
    totals: Tensor  # [sentences, hypotheses], their log-probabilities
    lengths: Tensor  # the tokens that each prefix has
    limits: Tensor  # the most that it may have
    finished: Tensor  # how many hypotheses have ended
    best: Tensor  # the best score among those


class Move(NamedTuple):
    parents: Tensor  # [sentences, beam], which of the sentence's hypotheses each new one continues
    tokens: Tensor  # [sentences, beam]
    totals: Tensor  # [sentences, beam]
    end_scores: Tensor  # [sentences, hypotheses], for those that end here; minus infinity for the others
    cut_off: Tensor  # [sentences], whether those end only because of the limit
    finished: Tensor  # [sentences], as in `Progress`
    best: Tensor  # [sentences], as in `Progress`
    done: Tensor  # [sentences]


def _ban_repeats(scores: Tensor, prefixes: Tensor, lengths: Tensor, size: int) -> None:
    """All have a row for each hypothesis."""
    if prefixes.shape[1] < size:
        return
    places = torch.arange(prefixes.shape[1], device=scores.device)
    latest = prefixes.gather(1, (lengths[:, None] - size + 1 + places[: size - 1]).clamp(min=0))
    ngrams = prefixes.unfold(1, size, 1)  # [rows, places, size]
    repeats = (ngrams[:, :, :-1] == latest[:, None]).all(2) & (places[size - 1 :] < lengths[:, None])
    scores.scatter_(1, torch.where(repeats, ngrams[:, :, -1], PAD), -torch.inf)


def _draw(logits: Tensor, search: Search, chances: Tensor) -> Tensor:
    ids = None
    if search.top_k or search.top_p < 1:
        logits, ids = logits.topk(min(search.top_k or logits.shape[1], logits.shape[1]))
    probabilities = (logits / min(max(search.temperature, 1e-20), 1e20)).softmax(1)  # beyond, float32 overflows
    if search.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(1) - probabilities < search.top_p)
    if search.mbr:
        probabilities = probabilities * (probabilities >= probabilities.amax(1, keepdim=True).clamp(max=_MBR_EPSILON))
    totals = probabilities.cumsum(1)
    choice = torch.searchsorted(totals, (1 - chances[:, None]) * totals[:, -1:]).clamp(max=totals.shape[1] - 1)
    return choice if ids is None else ids.gather(1, choice)


def _needs_all_logits(rules: Rules) -> bool:
    return bool(rules.search.no_repeat_ngram or rules.search.draws or rules.fills_limit)


class Chooser:
    def __init__(self, stepper: Stepper, rules: Rules, penalties: Tensor, uses_kernel: bool) -> None:
        self._stepper, self.rules, self.penalties = stepper, rules, penalties
        self.shortest = penalties.new_full((), not rules.may_be_empty, dtype=torch.long)  # tokens before an ending
        predict = getattr(stepper, "predict", None)
        self._fused = predict if isinstance(predict, FusedLinear) and not _needs_all_logits(rules) else None
        self._best_tokens = best_tokens if uses_kernel else plain_best_tokens

    def _options(
        self, vectors: Tensor, prefixes: Tensor, lengths: Tensor, chances: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """For each hypothesis, the best tokens or the one that is drawn; their scores; and the score of ending."""
        rules, search, logits = self.rules, self.rules.search, self._stepper.logits(vectors)
        normalise = not self._stepper.is_normalised and (rules.scored or rules.beam > 1)
        if search.no_repeat_ngram or search.draws:
            logits, normalise = logits.float().log_softmax(1) if normalise else logits.float(), False
        if search.no_repeat_ngram:
            _ban_repeats(logits, prefixes, lengths, search.no_repeat_ngram)
        ending = logits[:, EOS].float()
        if rules.fills_limit:
            ending = torch.full_like(ending, _ALL_BUT_IMPOSSIBLE)
        if chances is not None:
            allowed = logits + self.penalties
            allowed[:, EOS] = ending.masked_fill(lengths < self.shortest, -torch.inf)
            drawn = _draw(allowed, search, chances)
            return drawn, allowed.gather(1, drawn), ending
        steps, ids, totals = self._best_tokens(logits, self.penalties, min(rules.beam, logits.shape[1]), normalise)
        return ids, steps - totals[:, None], ending - totals

    def _all_options(self, vectors: Tensor, progress: Progress, chances: Tensor | None) -> Sequence[Tensor]:
        lengths = progress.lengths[:, None].expand_as(progress.totals).flatten()
        by_row = [vectors, progress.prefixes.flatten(0, 1), lengths, *([] if chances is None else [chances])]
        at_once = max(_LOGITS_IN_CPU_CACHE // len(self.penalties), _FEWEST_ROWS) // _FEWEST_ROWS * _FEWEST_ROWS
        if not vectors.is_cpu or len(vectors) <= at_once:
            return self._options(*by_row)
        parts = [self._options(*some) for some in zip(*(each.split(at_once) for each in by_row), strict=True)]
        return list(map(torch.cat, zip(*parts, strict=True)))

    def __call__(self, vectors: Tensor, progress: Progress, chances: Tensor | None) -> Move:
        """`vectors` has the stepper's, for each hypothesis. To sample, `chances` has a number in [0, 1) for each."""
        rules = self.rules
        if self._fused and vectors.shape[0] >= 4 * torch.get_num_threads():  # its threads share out the rows
            count = min(rules.beam, self.penalties.shape[0])
            ids, steps, ending = self._fused.best(vectors, self.penalties, count, rules.scored or rules.beam > 1)
        else:
            ids, steps, ending = self._all_options(vectors, progress, chances)
        ending = ending.view_as(progress.totals).masked_fill((progress.lengths < self.shortest)[:, None], -torch.inf)
        if self.rules.beam > 1:
            return self._follow_beam(progress, ids, steps, ending)
        return self._follow_one(progress, ids, steps, ending, ending >= steps if chances is None else ids == EOS)

    def _length_penalty(self, progress: Progress) -> Tensor:
        return ((progress.lengths[:, None] + 1.0) ** self.rules.search.length_penalty).clamp(1e-30, 1e30)

    def _follow_one(self, progress: Progress, ids: Tensor, steps: Tensor, ending: Tensor, ends: Tensor) -> Move:
        cut_off = (progress.lengths >= progress.limits) & ~ends[:, 0]
        done = ends[:, 0] | cut_off
        scores = ((progress.totals + ending) / self._length_penalty(progress)).masked_fill(~done[:, None], -torch.inf)
        totals = progress.totals + steps
        return Move(torch.zeros_like(ids), ids, totals, scores, cut_off, done.long(), scores[:, 0], done)

    def _follow_beam(self, progress: Progress, ids: Tensor, steps: Tensor, ending: Tensor) -> Move:
        """A sentence is done once `beam` hypotheses have finished and no open one, as it stands, beats the best."""
        beam, sentences = self.rules.beam, progress.totals.shape[0]
        candidates = (progress.totals.reshape(-1, 1) + steps).view(sentences, -1)
        totals, places = candidates.topk(min(beam, candidates.shape[1]))

        # An ending counts if it is among the `beam` best of all ways to go on.
        ending, at_limit = progress.totals + ending, progress.lengths >= progress.limits
        threshold = torch.cat([totals, ending], dim=1).topk(totals.shape[1]).values[:, -1:]
        can_end = ending > -torch.inf
        ends = (ending >= threshold) & can_end
        cut_off = at_limit & ~ends.any(1) & (progress.finished == 0)
        ends = ends | (cut_off[:, None] & can_end)

        penalty = self._length_penalty(progress)
        end_scores = (ending / penalty).masked_fill(~ends, -torch.inf)
        finished, best = progress.finished + ends.sum(1), torch.maximum(progress.best, end_scores.amax(1))
        done = at_limit | ((finished >= beam) & (totals[:, 0] / penalty[:, 0] <= best))
        tokens = ids.view(sentences, -1).gather(1, places)
        return Move(places // steps.shape[1], tokens, totals, end_scores, cut_off, finished, best, done)
