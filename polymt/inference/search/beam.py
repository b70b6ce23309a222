"""Beam search, greedy search and sampling.

`CandidateScorer` takes one step, with fixed shapes, and every kind of search uses it. `beam_search` is the loop that
CPUs use: a batch starts together, and sentences leave it as they finish.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from polymt.core.config.stages import Search
from polymt.data.text.pieces import EOS, PAD
from polymt.inference.search.decoders import DecoderSet, Ensemble, LineEnding, Request
from polymt.models.base import IncrementalDecoder
from polymt.models.kernels.search import best_tokens, reference_best_tokens
from polymt.models.model import Model
from polymt.models.transformer.fused import FusedLinear

_MBR_EPSILON = 0.02  # less likely tokens are not drawn, which gives the best candidates (Freitag et al. 2023)
_ALL_BUT_IMPOSSIBLE = -1e4  # only a finite score can end a hypothesis at its limit
_LOGITS_IN_CPU_CACHE, _FEWEST_ROWS = 1 << 22, 128  # a CPU ranks a few rows' logits before it makes the next


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # without the prefix and `</s>`
    cut_off: bool  # it reached its length limit
    score: float  # its log-probability over length ** length_penalty


NOTHING = Hypothesis([], cut_off=True, score=-torch.inf)  # what a model with broken weights gives


def ranked(hypotheses: list[Hypothesis], count: int) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:count] or [NOTHING]


@dataclass(frozen=True)
class LogitConstraints:
    search: Search
    banned: Sequence[int]
    scored: bool = False  # scores would slow greedy search and sampling, so theirs may otherwise mean nothing
    may_be_empty: bool = False  # a prompt may be complete, but text never translates to nothing
    fills_limit: bool = False  # for a vocabulary whose texts have a fixed length
    line_ends: tuple[Sequence[int], Sequence[int]] = ((), ())  # a language model's: see `Tokenizer.line_ends`

    @property
    def beam(self) -> int:
        return 1 if self.search.draws else self.search.beam

    def penalties(self, vocab_size: int) -> Tensor:
        """Minus infinity for each token that cannot continue a hypothesis. `</s>` ends one, and is weighed apart."""
        banned = sorted({*self.banned, EOS}.difference(self.line_ends[1]))
        return torch.zeros(vocab_size).index_fill_(0, torch.tensor(banned), -torch.inf)


class BeamState(NamedTuple):
    """Of each sentence that is being searched."""

    outputs: Tensor  # [sentences, hypotheses, room for tokens]
    totals: Tensor  # [sentences, hypotheses], their log-probabilities
    lengths: Tensor  # the tokens that each prefix has
    limits: Tensor  # the most that it may have
    finished: Tensor  # how many hypotheses have ended
    best: Tensor  # the best score among those


class BeamStep(NamedTuple):
    parents: Tensor  # [sentences, beam], which of the sentence's hypotheses each new one continues
    tokens: Tensor  # [sentences, beam]
    totals: Tensor  # [sentences, beam]
    end_scores: Tensor  # [sentences, hypotheses], for those that end here; minus infinity for the others
    cut_off: Tensor  # [sentences], whether those end only because of the limit
    finished: Tensor  # [sentences], as in `BeamState`
    best: Tensor  # [sentences], as in `BeamState`
    done: Tensor  # [sentences]


def _ban_repeats(scores: Tensor, outputs: Tensor, lengths: Tensor, size: int) -> None:
    """All have a row for each hypothesis."""
    if outputs.shape[1] < size:
        return
    places = torch.arange(outputs.shape[1], device=scores.device)
    latest = outputs.gather(1, (lengths[:, None] - size + 1 + places[: size - 1]).clamp(min=0))
    ngrams = outputs.unfold(1, size, 1)  # [rows, places, size]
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


def _needs_all_logits(constraints: LogitConstraints) -> bool:
    return bool(constraints.search.no_repeat_ngram or constraints.search.draws or constraints.fills_limit)


class CandidateScorer:
    def __init__(
        self, decoder: IncrementalDecoder, constraints: LogitConstraints, penalties: Tensor, uses_kernel: bool
    ) -> None:
        self._decoder, self.constraints, self.penalties = decoder, constraints, penalties
        self.shortest = penalties.new_full(
            (), not constraints.may_be_empty, dtype=torch.long
        )  # tokens before an ending
        predict = getattr(decoder, "predict", None)
        self._fused = predict if isinstance(predict, FusedLinear) and not _needs_all_logits(constraints) else None
        self._best_tokens = best_tokens if uses_kernel else reference_best_tokens

    def _options(
        self, vectors: Tensor, outputs: Tensor, lengths: Tensor, chances: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """For each hypothesis, the best tokens or the one that is drawn; their scores; and the score of ending."""
        constraints, search, logits = self.constraints, self.constraints.search, self._decoder.logits(vectors)
        normalise = not self._decoder.is_normalised and (constraints.scored or constraints.beam > 1)
        if search.no_repeat_ngram or search.draws:
            logits, normalise = logits.float().log_softmax(1) if normalise else logits.float(), False
        if search.no_repeat_ngram:
            _ban_repeats(logits, outputs, lengths, search.no_repeat_ngram)
        ending = logits[:, EOS].float()
        if constraints.fills_limit:
            ending = torch.full_like(ending, _ALL_BUT_IMPOSSIBLE)
        if chances is not None:
            allowed = logits + self.penalties
            allowed[:, EOS] = ending.masked_fill(lengths < self.shortest, -torch.inf)
            drawn = _draw(allowed, search, chances)
            return drawn, allowed.gather(1, drawn), ending
        steps, ids, totals = self._best_tokens(
            logits, self.penalties, min(constraints.beam, logits.shape[1]), normalise
        )
        return ids, steps - totals[:, None], ending - totals

    def _all_options(self, vectors: Tensor, state: BeamState, chances: Tensor | None) -> Sequence[Tensor]:
        lengths = state.lengths[:, None].expand_as(state.totals).flatten()
        by_row = [vectors, state.outputs.flatten(0, 1), lengths, *([] if chances is None else [chances])]
        at_once = max(_LOGITS_IN_CPU_CACHE // len(self.penalties), _FEWEST_ROWS) // _FEWEST_ROWS * _FEWEST_ROWS
        if not vectors.is_cpu or len(vectors) <= at_once:
            return self._options(*by_row)
        parts = [self._options(*some) for some in zip(*(tensor.split(at_once) for tensor in by_row), strict=True)]
        return list(map(torch.cat, zip(*parts, strict=True)))

    def __call__(self, vectors: Tensor, state: BeamState, chances: Tensor | None) -> BeamStep:
        """`vectors` has the decoder's, for each hypothesis. To sample, `chances` has a number in [0, 1) for each."""
        constraints = self.constraints
        if self._fused and vectors.shape[0] >= 4 * torch.get_num_threads():  # its threads share out the rows
            count = min(constraints.beam, self.penalties.shape[0])
            ids, steps, ending = self._fused.best(
                vectors, self.penalties, count, constraints.scored or constraints.beam > 1
            )
        else:
            ids, steps, ending = self._all_options(vectors, state, chances)
        ending = ending.view_as(state.totals).masked_fill((state.lengths < self.shortest)[:, None], -torch.inf)
        if self.constraints.beam > 1:
            return self._follow_beam(state, ids, steps, ending)
        return self._follow_one(state, ids, steps, ending, ending >= steps if chances is None else ids == EOS)

    def _length_penalty(self, state: BeamState) -> Tensor:
        return ((state.lengths[:, None] + 1.0) ** self.constraints.search.length_penalty).clamp(1e-30, 1e30)

    def _follow_one(self, state: BeamState, ids: Tensor, steps: Tensor, ending: Tensor, ends: Tensor) -> BeamStep:
        cut_off = (state.lengths >= state.limits) & ~ends[:, 0]
        done = ends[:, 0] | cut_off
        scores = ((state.totals + ending) / self._length_penalty(state)).masked_fill(~done[:, None], -torch.inf)
        totals = state.totals + steps
        return BeamStep(torch.zeros_like(ids), ids, totals, scores, cut_off, done.long(), scores[:, 0], done)

    def _follow_beam(self, state: BeamState, ids: Tensor, steps: Tensor, ending: Tensor) -> BeamStep:
        """A sentence is done once `beam` hypotheses have finished and no open one, as it stands, beats the best."""
        beam, sentences = self.constraints.beam, state.totals.shape[0]
        candidates = (state.totals.reshape(-1, 1) + steps).view(sentences, -1)
        totals, places = candidates.topk(min(beam, candidates.shape[1]))

        # An ending counts if it is among the `beam` best of all ways to go on.
        ending, at_limit = state.totals + ending, state.lengths >= state.limits
        threshold = torch.cat([totals, ending], dim=1).topk(totals.shape[1]).values[:, -1:]
        can_end = ending > -torch.inf
        ends = (ending >= threshold) & can_end
        cut_off = at_limit & ~ends.any(1) & (state.finished == 0)
        ends = ends | (cut_off[:, None] & can_end)

        penalty = self._length_penalty(state)
        end_scores = (ending / penalty).masked_fill(~ends, -torch.inf)
        finished, best = state.finished + ends.sum(1), torch.maximum(state.best, end_scores.amax(1))
        done = at_limit | ((finished >= beam) & (totals[:, 0] / penalty[:, 0] <= best))
        tokens = ids.view(sentences, -1).gather(1, places)
        return BeamStep(places // steps.shape[1], tokens, totals, end_scores, cut_off, finished, best, done)


def _beginning(limits: Tensor) -> BeamState:
    count, device = len(limits), limits.device
    outputs, totals = torch.zeros(count, 1, 0, dtype=torch.long, device=device), torch.zeros(count, 1, device=device)
    return BeamState(
        outputs, totals, torch.zeros_like(limits), limits, torch.zeros_like(limits), totals[:, 0] - torch.inf
    )


def _collect(results: list[list[Hypothesis]], places: Tensor, state: BeamState, step_result: BeamStep) -> None:
    ends = step_result.end_scores > -torch.inf
    if len(sequence_ids := ends.nonzero()[:, 0]):
        ended = (
            places[sequence_ids],
            state.outputs[ends],
            step_result.cut_off[sequence_ids],
            step_result.end_scores[ends],
        )
        for place, *hypothesis in zip(*(values.tolist() for values in ended), strict=True):
            results[place].append(Hypothesis(*hypothesis))


def beam_search(
    model: Model | Ensemble, request: Request, constraints: LogitConstraints, shortlist: Tensor | None = None
) -> list[list[Hypothesis]]:
    """Each sentence's finished hypotheses, best first; or each draw's, with a sentence's draws adjacent.

    With `shortlist`, ascending ids that begin with the special ones, no other token is scored.
    """
    search, device, draws = constraints.search, model.device, constraints.search.draws or 1
    decoders = DecoderSet(model, request.capacity(constraints.beam * draws), len(request.variants), search, shortlist)
    decoders.read(request)
    decoder, penalties = decoders.combined, constraints.penalties(model.config.vocab_size).to(device)
    if constraints.line_ends[0]:
        decoder = LineEnding(decoder, *constraints.line_ends, model)
    penalties = penalties if shortlist is None else penalties[shortlist]
    scorer = CandidateScorer(decoder, constraints, penalties, model.kernel_options.kernels)

    sentences = torch.arange(len(request), device=device)
    for position in range(request.prefix_length):
        vectors = decoder.step(
            torch.zeros_like(sentences), torch.full_like(sentences, position), sentences
        )  # it knows these tokens
    if draws > 1:
        sentences = sentences.repeat_interleave(draws)
        decoder.reorder_cache(sentences)
        vectors = vectors[sentences]

    places = torch.arange(len(sentences), device=device)  # in the results, of those that are still being searched
    state, steps = _beginning(torch.from_numpy(request.limits).to(device)[sentences]), int(request.limits.max()) + 1
    chances = torch.from_numpy(request.for_each_draw(draws).chances(steps)).to(device) if search.draws else None
    results: list[list[Hypothesis]] = [[] for _ in range(len(places))]
    for position in range(request.prefix_length, request.prefix_length + steps):
        step_result = scorer(
            vectors, state, None if chances is None else chances[places, position - request.prefix_length]
        )
        _collect(results, places, state, step_result)
        going = (~step_result.done).nonzero()[:, 0]
        if not len(going):
            break
        rows, tokens = (going[:, None] * state.totals.shape[1] + step_result.parents[going]), step_result.tokens[going]
        outputs = torch.cat([state.outputs.flatten(0, 1)[rows], tokens[:, :, None]], dim=2)
        lengths, limits = state.lengths[going] + 1, state.limits[going]
        state = BeamState(
            outputs, step_result.totals[going], lengths, limits, step_result.finished[going], step_result.best[going]
        )
        places, sentences = places[going], sentences[going]
        decoder.reorder_cache(rows.flatten())
        tokens = tokens.flatten() if shortlist is None else shortlist[tokens.flatten()]
        vectors = decoder.step(tokens, torch.full_like(tokens, position), sentences.repeat_interleave(rows.shape[1]))

    results = [ranked(hypotheses, constraints.beam) for hypotheses in results]
    if shortlist is None:
        return results
    ids = shortlist.tolist()
    return [
        [replace(hypothesis, tokens=[ids[token] for token in hypothesis.tokens]) for hypothesis in hypotheses]
        for hypotheses in results
    ]
