"""Token ids to translated token ids: a loaded model, and the search that suits its device."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from polymt.baselines.saved import Baseline
from polymt.config.languages import IMAGE, is_text_to_text
from polymt.config.search import Search
from polymt.console import warn
from polymt.decode.continuous import ContinuousSearch, GrowingBatch, WholeBatches
from polymt.decode.ensemble import Ensemble
from polymt.decode.mbr import by_expected_chrf
from polymt.decode.moves import NOTHING, Hypothesis, Rules
from polymt.decode.search import search_batch
from polymt.decode.seating import Seating, room_for
from polymt.decode.self_check import check_kernels
from polymt.decode.shortlist import shortlist_of
from polymt.decode.steppers import Request
from polymt.devices import faults_named, gpu_memory, keep_freed_memory, pick_device, pick_dtype
from polymt.errors import OutOfMemory, PolymtError
from polymt.kernels.graphs import has_graphs
from polymt.kernels.tuning import Tuning, best_that_works, has_kernels
from polymt.model.architectures import ARCHITECTURES
from polymt.model.network import Model
from polymt.ragged import Ragged
from polymt.seeds import derive_seed
from polymt.store.saved import SavedModel

_BATCH_TOKENS = {"cpu": 16384, "cuda": 65536}  # padded source tokens times hypotheses
_BATCH_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
_ROWS_ON_CPU = 768
_SERVED_ROWS = {"cpu": 256, "cuda": 1024}  # with more, each step of a short request takes longer
_MOST_HALVINGS = 8
_PROMPTS_WORTH_SEATS = 1024
_CACHE_BYTES_ON_CPU = 4 << 30  # reserved; only what is written takes memory
_CACHE_SHARE_OF_GPU = 4
# An output far longer than its source is a loop. Byte fallbacks can triple a length honestly.
_LIMIT_RATIO, _LIMIT_SLACK = 3, 16

Result = TypeVar("Result")


def length_limits(source_lengths: np.ndarray, to: str, longest: int) -> np.ndarray:
    return np.minimum(source_lengths * (longest if is_text_to_text(to) else _LIMIT_RATIO) + _LIMIT_SLACK, longest)


class Searcher:
    def __init__(self, saved: SavedModel, device: str = "auto", compiled: bool = False) -> None:
        """Compiling the step of search on a GPU takes about a minute, so it is for long jobs."""
        self.saved, self.tokenizer, self.device = saved, saved.tokenizer, pick_device(device)
        self.max_length = min(member.shape.max_length for member in saved.members)
        self.longest = self.max_length - self.tokenizer.overhead
        self._compiled, self._shortlists = compiled, dict[str, np.ndarray]()
        self._precision = pick_dtype("auto", self.device, any(member.shape.is_t5 for member in saved.members))
        self._halvings = 0  # of batches and caches, one for each time that memory ran out
        keep_freed_memory()

    @property
    def _cache_bytes(self) -> int:
        on_gpu = gpu_memory(self.device)
        return (on_gpu // _CACHE_SHARE_OF_GPU if on_gpu else _CACHE_BYTES_ON_CPU) >> self._halvings

    def _loaded(self, saved: SavedModel) -> Model:
        try:
            with faults_named(can_restart=False), torch.inference_mode(False), torch.no_grad():
                model, wanted = saved.load(self.device, self._precision), Tuning(kernels=has_kernels(self.device))
                model.tune(best_that_works(wanted, partial(check_kernels, model), "search"), model.precision)
        except OutOfMemory as error:
            raise PolymtError(f"{saved.folder} does not fit in memory.{self._advice_on_memory()} ({error})") from None
        return model

    def _advice_on_memory(self) -> str:
        return " Stop other programs that use the GPU, or try --device cpu." if self.device.type == "cuda" else ""

    def _forget_searches(self) -> None:
        vars(self).pop("_seating", None)

    def run(self, work: Callable[[], Result]) -> Result:
        """All work with the model goes through here. If memory runs out, it is done again in smaller batches."""
        while True:
            try:
                with faults_named(can_restart=False), torch.inference_mode():
                    return work()
            except OutOfMemory as error:
                if self._halvings == _MOST_HALVINGS:
                    raise OutOfMemory(f"search ran out of memory.{self._advice_on_memory()} ({error})") from None
            warn("search ran out of memory, and goes on with batches of half the size")
            self._halvings += 1
            self._forget_searches()
            gc.collect()  # the failed attempt's tensors, which its traceback held

    def _in_range(self, find: Callable[[], list[list[Hypothesis]]]) -> list[list[Hypothesis]]:
        """A model that overflows in fp16 finds nothing. It is then loaded in float32, and searched again."""
        was_fp16, found = self._precision == torch.float16, find()
        if not (was_fp16 and any(best is NOTHING for best, *_ in found)):
            return found
        self.run(self._leave_fp16)
        return find()

    def _leave_fp16(self) -> None:
        if self._precision == torch.float16:  # another request may have been first
            warn("this model overflows in fp16, so search goes on in float32")
            self._precision = torch.float32
            self._forget_searches()
            del self.members

    @cached_property
    def members(self) -> list[Model]:
        return list(map(self._loaded, self.saved.members))

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.saved)

    def load(self) -> None:
        """Otherwise that happens at the first use."""
        _ = self.baseline if self.saved.shape.is_baseline else self.members

    @property
    def model(self) -> Model:
        """Of an ensemble, the first."""
        return self.members[0]

    @cached_property
    def _int8_members(self) -> list[Model]:
        return [member.quantized() for member in self.members]

    @cached_property
    def _seating(self) -> Seating | None:
        if not (has_graphs(self.device) and self.model.tuning.kernels):
            return None
        if self.saved.partners or not self.saved.shape.suits_compiling:
            return None
        return Seating(self.model, replace(self.model.tuning, compiled=self._compiled, graphs=True), self._cache_bytes)

    def translate(
        self,
        texts: Ragged,
        source: str | None,
        to: str,
        search: Search,
        key: tuple[int | str, ...] = (),
        scored: bool = False,
        banned: Sequence[int] = (),
    ) -> list[list[Hypothesis]]:
        """Each text's hypotheses, best first. No text may be empty or have over `longest` tokens.

        `key` seeds the sampling.
        """
        frames = [self.tokenizer.frame(source, language) for language in [to, *self._rivals(source, to, search)]]
        nothing = Ragged.empty(len(texts))
        framings = [(texts.framed(f.before_source, f.after_source), nothing.framed(f.opening)) for f in frames]
        if pivot := self._voting_pivot(source, to, search):
            found = self.translate(texts, source, pivot, search.model_copy(update={"vote": False}), key)
            pivoted, frame = Ragged.of([best.tokens for best, *_ in found]), self.tokenizer.frame(pivot, to)
            framings.append((pivoted.framed(frame.before_source, frame.after_source), nothing.framed(frame.opening)))
        says_as_much = np.full(len(texts), self.longest) if source == IMAGE else texts.lengths
        request = Request(framings, length_limits(says_as_much, to, self.longest))
        rules = Rules(search, [*self.tokenizer.never_generated, *banned], scored)
        if search.shortlist and self.device.type == "cpu" and to not in self._shortlists:
            self._shortlists[to] = shortlist_of(to, self.saved)
        generator = torch.Generator(self.device).manual_seed(derive_seed(*key))
        return self.search(
            request, texts.lengths, rules, generator, self._shortlists.get(to) if search.shortlist else None
        )

    def _voting_pivot(self, source: str | None, to: str, search: Search) -> str | None:
        if not search.vote:
            return None
        history = self.saved.history
        if source is None:
            raise PolymtError("`vote` needs the input's language: give --from, or `source` in Python")
        # An imported model's bitext is not known, and most of it is likely to be with English.
        pivot = "en" if history.imported and "en" in self.tokenizer.languages else history.best_pivot()
        return pivot if history.goes_through(pivot, source, to, named=not history.is_whole) else None

    def _rivals(self, source: str | None, to: str, search: Search) -> list[str]:
        """The languages that a model most often answers in by mistake."""
        likely = {source, self.saved.history.best_pivot() or "en"} if search.contrast else set()
        rivals = [language for language in self.tokenizer.languages if language in likely and language != to]
        if search.contrast and not (rivals or source):
            raise PolymtError(f"into {to}, `contrast` needs the input's language: give --from, or `source` in Python")
        return rivals

    def search(
        self,
        request: Request,
        sizes: np.ndarray,
        rules: Rules,
        generator: torch.Generator,
        shortlist: np.ndarray | None = None,
    ) -> list[list[Hypothesis]]:
        """The plain search takes sentences of similar `sizes` together."""
        if not len(request):
            return []
        search = rules.search

        def find() -> list[list[Hypothesis]]:
            # Each length of prompt needs seats of its own, which are not worth making for a few.
            are_few_prompts = rules.may_be_empty and len(request) < _PROMPTS_WORTH_SEATS
            seating = None if search.vote or rules.fills_limit or are_few_prompts else self._seating
            found = seating.search(request, rules, generator) if seating else None
            return found or self._in_batches(request, sizes, rules, generator, shortlist)

        found = self._in_range(partial(self.run, find))
        if not search.mbr:
            return found
        samples = [[best for best, *_ in found[at : at + search.mbr]] for at in range(0, len(found), search.mbr)]
        return [by_expected_chrf(own, self.tokenizer) for own in samples]

    def _model_for(self, search: Search) -> Model | Ensemble:
        members = self._int8_members if search.int8 and self.device.type == "cpu" else self.members
        return Ensemble(members) if len(members) > 1 else members[0]

    def continuous_search(self, rules: Rules, opening: int, positions: int) -> ContinuousSearch:
        """For greedy or beam search, of sentences with an opening of that length that need no more positions."""
        if not all(member.shape.is_joinable for member in self.saved.members):
            generator = torch.Generator(self.device)
            return WholeBatches(
                lambda request: self._in_batches(request, request.sources.lengths, rules, generator, None)
            )
        slots = self._cache_bytes // sum(member.slot_bytes for member in self.members)
        room_with = partial(room_for, self.max_length, len(self.tokenizer), slots, rules.beam, positions, opening)
        if self._seating:
            seats = self._seating.new_seats(
                room_with(_SERVED_ROWS["cuda"] >> self._halvings, waiting=1), rules, framings=1
            )
            if seats is not None:
                return seats
        room = room_with(_SERVED_ROWS[self.device.type] >> self._halvings, waiting=0)
        return GrowingBatch(self._model_for(rules.search), room, rules)

    def _in_batches(
        self,
        request: Request,
        sizes: np.ndarray,
        rules: Rules,
        generator: torch.Generator,
        shortlist: np.ndarray | None,
    ) -> list[list[Hypothesis]]:
        model, draws, found = self._model_for(rules.search), rules.search.draws or 1, dict[int, list[Hypothesis]]()
        rows_each = rules.beam * draws * len(request.framings)
        # Large batches spread the cost of the last steps, which have few rows. A seed's samples depend on the batches.
        most_rows = None if rules.search.draws or self.device.type != "cpu" else _ROWS_ON_CPU
        for rows in self.batches(sizes, rows_each, request.opening + request.limits, most_rows):
            batch = request.take(rows)
            # Names and numbers are copied from the source.
            ids = None if shortlist is None else torch.from_numpy(np.union1d(shortlist, batch.sources.tokens))
            places = (rows[:, None] * draws + np.arange(draws)).ravel().tolist()
            found.update(zip(places, search_batch(model, batch, rules, generator, ids), strict=True))
        return [found[place] for place in range(len(found))]

    def batches(
        self, sizes: np.ndarray, rows_each: int, positions: np.ndarray | None = None, most_rows: int | None = None
    ) -> Iterator[np.ndarray]:
        """`positions` is what each of a sentence's rows may need in a cache. It must grow with the sizes."""
        tokens, logits = _BATCH_TOKENS[self.device.type], _BATCH_LOGITS[self.device.type]
        shapes = [member.shape for member in self.saved.members]
        slots = self._cache_bytes // max(4 * sum(ARCHITECTURES[s.architecture].cache_numbers(s) for s in shapes), 1)
        order = np.argsort(sizes, kind="stable")
        while len(order):
            rows = most_rows or min(tokens // max(sizes[order[-1]], 8), logits // len(self.tokenizer))
            rows = rows if positions is None else min(rows, slots // positions[order[-1]])
            size = max(rows // rows_each >> self._halvings, 1)
            yield order[-size:]
            order = order[:-size]


_shared: dict[tuple[object, ...], Searcher] = {}


def shared_searcher(saved: SavedModel, device: str, compiled: bool = False) -> Searcher:
    """A worker loads the model once for all its chunks."""
    if (key := (saved.folder, saved.fingerprint, device, compiled)) not in _shared:
        release_shared_searcher()
        _shared[key] = Searcher(saved, device, compiled)
    return _shared[key]


def release_shared_searcher() -> None:
    _shared.clear()
