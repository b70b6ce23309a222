"""What a search is asked for, and the incremental decoders that join others: ensembles, contrast and voting."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.core.seeds import derive_seed, generator
from polymt.data.text.pieces import EOS
from polymt.models.base import CacheCapacity, CachePlaces, IncrementalDecoder, JoinableDecoder, ModelDecoder
from polymt.models.kernels.options import KernelOptions
from polymt.models.model import Model

_WITHOUT_A_VOTE = math.log(1e-4)  # such continuations keep their order, and a hypothesis can always end

_LEAST_SHARE_LEFT = 1e-4  # of a token's probability after contrast, so that the order among the worst is kept


class Ensemble:
    """To a search, it is a model."""

    def __init__(self, members: Sequence[Model]) -> None:
        self._members = members
        self.config, self.device, self.kernel_options = members[0].config, members[0].device, members[0].kernel_options

    def start_decoding(self, capacity: CacheCapacity, shortlist: Tensor | None = None) -> ModelDecoder:
        decoders = [member.start_decoding(capacity, shortlist) for member in self._members]
        return _EnsembleDecoder(decoders, [member.config.width for member in self._members])


class _EnsembleDecoder:
    is_normalised = True

    def __init__(self, decoders: Sequence[ModelDecoder], widths: list[int]) -> None:
        self._decoders, self._widths = decoders, widths
        self.before_blocks: Callable[[], None] = lambda: None

    def read(self, sources: Ragged, prefixes: Ragged) -> None:
        for decoder in self._decoders:
            decoder.read(sources, prefixes)

    def read_into(self, sources: Ragged, prefixes: Ragged, places: CachePlaces) -> None:
        for decoder in cast(Sequence[JoinableDecoder], self._decoders):
            decoder.read_into(sources, prefixes, places)

    def use_rows(self, rows: Tensor) -> None:
        for decoder in cast(Sequence[JoinableDecoder], self._decoders):
            decoder.use_rows(rows)

    def watch_attention(self) -> Sequence[Tensor]:
        return self._decoders[0].watch_attention()

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        self.before_blocks()
        return torch.cat([decoder.step(tokens, positions, sentences) for decoder in self._decoders], dim=1)

    def logits(self, vectors: Tensor) -> Tensor:
        pairs = zip(self._decoders, vectors.split(self._widths, dim=1), strict=True)
        scores = torch.stack([decoder.logits(part.contiguous()).float().log_softmax(1) for decoder, part in pairs])
        return scores.logsumexp(0) - math.log(len(scores))

    def reorder_cache(self, rows: Tensor) -> None:
        for decoder in self._decoders:
            decoder.reorder_cache(rows)


class VotingDecoder:
    """A vote among routes to one translation, such as the direct one and that through the pivot (Wen et al. 2024).

    Each route votes for its best few continuations of the beam, with its probability of the whole hypothesis. So a
    route need not agree to every token, as it must when probabilities are averaged.
    A sentence's rows must be adjacent, and all sentences must have as many. A row's vector is its scores.
    """

    is_normalised = True

    def __init__(self, routes: Sequence[IncrementalDecoder], capacity: CacheCapacity, beam: int) -> None:
        self._routes, self._prefix_length, self._beam = routes, capacity.prefix_length, beam
        self._by_route = torch.empty(0)  # [routes, rows, vocabulary]: each continuation's log-probability, as a whole
        self._votes = torch.empty(0)  # [rows, vocabulary]
        self._parents = torch.empty(0)

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        vectors = [route.step(tokens, positions, sentences) for route in self._routes]
        by_route = torch.stack([route.logits(part).float() for route, part in zip(self._routes, vectors, strict=True)])
        by_route, votes_so_far = by_route.log_softmax(2), torch.zeros_like(by_route[0, :, 0])
        if int(positions[0]) >= self._prefix_length:
            by_route += self._by_route[:, self._parents, tokens, None]
            votes_so_far = self._votes[self._parents, tokens]

        by_sentence = by_route.view(len(by_route), len(sentences.unique_consecutive()), -1)
        least = by_sentence.topk(min(self._beam, by_route.shape[2])).values[:, :, -1:]
        counted = torch.where(by_sentence >= least, by_sentence, by_sentence + _WITHOUT_A_VOTE).view_as(by_route)
        self._by_route, self._votes = by_route, counted.logsumexp(0) - math.log(len(by_route))
        self._parents = torch.arange(len(tokens), device=tokens.device)
        return self._votes - votes_so_far[:, None]  # the search adds that again

    def logits(self, vectors: Tensor) -> Tensor:
        return vectors.clone()

    def reorder_cache(self, rows: Tensor) -> None:
        self._parents = self._parents[rows]
        for route in self._routes:
            route.reorder_cache(rows)


@dataclass(frozen=True)
class Request:
    """Sentences to search for. The first framing is the wanted one, and any others are contrasted with it, or vote."""

    variants: Sequence[tuple[Ragged, Ragged]]  # the sources, and the openings, which are all of one length
    limits: np.ndarray  # the most tokens that each may get
    seeds: np.ndarray | None = None  # for sampling. Each has its own, so that no other sentence changes its sample

    @staticmethod
    def of_one(source: Sequence[int], prefix_length: Sequence[int], limit: int) -> "Request":
        return Request([(Ragged.of([source]), Ragged.of([prefix_length]))], np.array([limit]))

    def __len__(self) -> int:
        return len(self.limits)

    @property
    def sources(self) -> Ragged:
        return self.variants[0][0]

    @property
    def prefix_length(self) -> int:
        return int(self.variants[0][1].lengths[0])

    def take(self, rows: np.ndarray) -> "Request":
        variants = [(sources.take(rows), prefixes.take(rows)) for sources, prefixes in self.variants]
        return Request(variants, self.limits[rows], None if self.seeds is None else self.seeds[rows])

    def for_each_draw(self, draws: int) -> "Request":
        """A sentence's draws are adjacent."""
        seeds = range(len(self)) if self.seeds is None else self.seeds.tolist()
        draw_seeds = np.array([derive_seed(seed, draw) for seed in seeds for draw in range(draws)])
        return replace(self.take(np.arange(len(self)).repeat(draws)), seeds=draw_seeds)

    def chances(self, count: int) -> np.ndarray:
        """[sentences, count]: the number in [0, 1) that each token is drawn by."""
        seeds = range(len(self)) if self.seeds is None else self.seeds.tolist()
        return np.stack([generator(seed).random(count, np.float32) for seed in seeds])

    def capacity(self, rows_each: int) -> CacheCapacity:
        """Just enough for all of it at once."""
        positions = self.prefix_length + int(self.limits.max())
        tokens = max(len(sources.tokens) for sources, _ in self.variants)
        return CacheCapacity(len(self) * rows_each, positions, len(self), tokens, self.prefix_length)


class ContrastiveDecoder:
    """A token loses by its probability when other languages are asked for (Sennrich et al. 2024)."""

    is_normalised = True

    def __init__(self, wanted_and_others: Sequence[IncrementalDecoder], weight: float) -> None:
        self._decoders, self._weight = wanted_and_others, weight

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        return torch.stack([decoder.step(tokens, positions, sentences) for decoder in self._decoders], dim=1)

    def logits(self, vectors: Tensor) -> Tensor:
        pairs = zip(self._decoders, vectors.unbind(1), strict=True)
        wanted, *others = [decoder.logits(part).float().softmax(1) for decoder, part in pairs]
        contrast = wanted - self._weight * sum(others)
        return contrast.maximum(wanted * _LEAST_SHARE_LEFT).clamp(min=torch.finfo(torch.float32).tiny).log()

    def reorder_cache(self, rows: Tensor) -> None:
        for decoder in self._decoders:
            decoder.reorder_cache(rows)


class LineEnding:
    """A language model's output ends with its first line, so it cannot go on to comment.

    The likeliest of the `stops` counts as `</s>`. So does whatever follows one of the `last` tokens, such as ".\\n".
    """

    def __init__(
        self, inner: IncrementalDecoder, stops: Sequence[int], last: Sequence[int], model: Model | Ensemble
    ) -> None:
        self._inner, self.is_normalised = inner, inner.is_normalised
        self._stops = torch.tensor([EOS, *stops], device=model.device)
        self._is_last = torch.zeros(model.config.vocab_size, device=model.device)
        self._is_last[list(last)] = 1

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        vectors = self._inner.step(tokens, positions, sentences)
        has_ended = self._is_last[tokens].to(vectors.dtype).view(-1, *[1] * (vectors.dim() - 1))
        return torch.cat([vectors, has_ended.expand(*vectors.shape[:-1], 1)], dim=-1)

    def logits(self, vectors: Tensor) -> Tensor:
        logits, has_ended = self._inner.logits(vectors[..., :-1].contiguous()), vectors.flatten(1)[:, -1] > 0
        ending = logits[:, self._stops].amax(1).masked_fill(has_ended, 0)
        logits[has_ended] = -torch.inf
        logits.index_fill_(1, self._stops, -torch.inf)[:, EOS] = ending
        return logits

    def reorder_cache(self, rows: Tensor) -> None:
        self._inner.reorder_cache(rows)


class DecoderSet:
    """One for each framing, and `combined`, which the search runs on."""

    def __init__(
        self,
        model: Model | Ensemble,
        capacity: CacheCapacity,
        variants: int,
        search: Search,
        shortlist: Tensor | None = None,
    ) -> None:
        self.by_variant = [model.start_decoding(capacity, shortlist) for _ in range(variants)]
        self.combined: IncrementalDecoder = self.by_variant[0]
        if variants > 1 and search.vote:
            self.combined = VotingDecoder(self.by_variant, capacity, search.beam)
        elif variants > 1:
            self.combined = ContrastiveDecoder(self.by_variant, search.contrast)

    def read(self, request: Request) -> None:
        for decoder, variant in zip(self.by_variant, request.variants, strict=True):
            decoder.read(*variant)

    def read_into(self, request: Request, places: CachePlaces) -> None:
        for decoder, variant in zip(cast(list[JoinableDecoder], self.by_variant), request.variants, strict=True):
            decoder.read_into(*variant, places)

    def use_rows(self, rows: Tensor) -> None:
        for decoder in cast(list[JoinableDecoder], self.by_variant):
            decoder.use_rows(rows)


class ForcedDecoder:
    """A decoder for one sentence whose output is given."""

    def __init__(self, model: Model, request: Request, contrast: float = 0.0) -> None:
        self.decoders = DecoderSet(model, request.capacity(1), len(request.variants), Search(contrast=contrast))
        self._prefix_length = request.prefix_length
        self.decoders.read(request)
        self._device, self._in_one_pass = model.device, model.config.is_joinable

    def logits(self, output: Sequence[int]) -> Tensor:
        """[output, vocabulary]: what each token was chosen from. Only the last may lie beyond the request's limit."""
        tokens = torch.tensor([*[0] * self._prefix_length, *output[:-1]], device=self._device)
        positions, first = torch.arange(len(tokens), device=self._device), torch.zeros_like(tokens)
        if self._in_one_pass:
            self.decoders.use_rows(first)
        parts = (tensor.split(len(tokens) if self._in_one_pass else 1) for tensor in (tokens, positions, first))
        vectors = torch.cat([self.decoders.combined.step(*part) for part in zip(*parts, strict=True)])
        return self.decoders.combined.logits(vectors[self._prefix_length - 1 :]).float()


@contextmanager
def configured_as(model: Model, kernel_options: KernelOptions) -> Iterator[None]:
    before = model.kernel_options
    model.configure(kernel_options, model.precision)
    try:
        yield
    finally:
        model.configure(before, model.precision)
