"""Token ids to translated token ids: a loaded and checked model, and the search that suits its device."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import fastchrf
import numpy as np
import torch

from polymt.core.config.languages import is_text_to_text, language_in, script_of
from polymt.core.config.stages import Search
from polymt.core.console import warn
from polymt.core.devices import faults_named, gpu_memory, keep_freed_memory, pick_device, pick_dtype
from polymt.core.errors import OutOfMemory, PolymtError
from polymt.core.files import run_holding
from polymt.core.ragged import Ragged
from polymt.core.registry import ARCHITECTURES
from polymt.core.seeds import derive_seed
from polymt.data.shards.manifest import MANIFEST, Corpus, CorpusReader, PreparedData
from polymt.data.text.pieces import BOS, EOS, PAD, UNK
from polymt.data.text.tokenizer import Tokenizer
from polymt.inference.search.beam import NOTHING, Hypothesis, LogitConstraints, beam_search
from polymt.inference.search.continuous import ContinuousSearch, GrowingBatch, WholeBatches
from polymt.inference.search.decoders import Ensemble, Request
from polymt.inference.search.exported import Exported
from polymt.inference.search.int8 import quantize
from polymt.inference.search.self_check import check_kernels
from polymt.inference.search.slots import SlotSearches, capacity_for
from polymt.models.config import CTRANSLATE2
from polymt.models.io.saved import SavedModel
from polymt.models.kernels.options import (
    KernelOptions,
    best_that_works,
    has_graphs,
    has_kernels,
)
from polymt.models.model import Model
from polymt.smt.baseline import Baseline

_LINES_TO_COUNT = 50_000  # of each corpus

_BATCH_TOKENS = {"cpu": 16384, "cuda": 65536}  # padded source tokens times hypotheses
_BATCH_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
_ROWS_ON_CPU = 768
_SERVED_ROWS = {"cpu": 256, "cuda": 1024}  # with more, each step of a short request takes longer
_MOST_HALVINGS = 8
_PROMPTS_WORTH_SLOTS = 1024
_CACHE_BYTES_ON_CPU = 4 << 30  # reserved; only what is written takes memory
_CACHE_SHARE_OF_GPU = 4
# An output far longer than its source is a loop. Byte fallbacks can triple a length honestly.
_LIMIT_RATIO, _LIMIT_SLACK = 3, 16
# A language model's vocabulary may spell the output in far smaller pieces than the source, and in bytes at worst.
_RATIO_IN_LATIN, _RATIO_IN_OTHER_SCRIPTS = 1.5, 4  # to the usual limit
_SHARE_FOR_A_TEXT = 8  # of a language model's positions. The rest is for the output, examples and context

Result = TypeVar("Result")


def by_expected_chrf(samples: Sequence[Hypothesis], tokenizer: Tokenizer) -> list[Hypothesis]:
    """The distinct samples, best first, each scored by its mean chrF against all."""
    texts = tokenizer.decode_all([sample.tokens for sample in samples])
    counts, sample_of = Counter(texts), dict(zip(texts, samples, strict=True))
    (agreement,) = fastchrf.pairwise_chrf([list(counts)], [list(counts)])
    means = np.average(agreement, axis=1, weights=list(counts.values())).tolist()
    scored = [replace(sample_of[text], score=mean) for text, mean in zip(counts, means, strict=True)]
    return sorted(scored, key=lambda sample: -sample.score)


def piece_counts(language: str, corpora: Sequence[Corpus], vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, np.int64)
    for corpus in corpora:
        if language in corpus.languages and corpus.kind != "synthetic":
            column = corpus.languages.index(language)
            (text,) = CorpusReader(corpus, (), [column]).read(0, min(corpus.examples, _LINES_TO_COUNT))
            counts += np.bincount(text.tokens, minlength=vocab_size)
    return counts


def shortlist_of(language: str, model: SavedModel) -> np.ndarray:
    """Ascending ids, from the data of the run that the model lies in."""
    run = run_holding(model.folder)
    data = PreparedData.load(run / "data") if run and (run / "data" / MANIFEST).is_file() else None
    if data is None or data.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise PolymtError(f"a shortlist is made from the training data, and {model.folder} does not lie beside its own")
    counts = piece_counts(language, data.corpora, len(model.tokenizer))
    if not counts.any():
        raise PolymtError(f"a shortlist is made from the training data, which has no text in {language}")
    return np.union1d([BOS, PAD, EOS, UNK], np.flatnonzero(counts))


def length_limits(source_lengths: np.ndarray, to: str, longest: int) -> np.ndarray:
    return np.minimum(source_lengths * (longest if is_text_to_text(to) else _LIMIT_RATIO) + _LIMIT_SLACK, longest)


class Searcher:
    def __init__(self, saved: SavedModel, device: str = "auto", compiled: bool = False) -> None:
        """Compiling the step of search on a GPU takes about a minute, so it is for long jobs."""
        self.saved, self.tokenizer, self.device = saved, saved.tokenizer, pick_device(device)
        self.max_length = min(member.config.max_length for member in saved.members)
        self.longest = self.max_length - self.tokenizer.overhead
        if self.tokenizer.template.chat:
            self.longest = max(self.longest // _SHARE_FOR_A_TEXT, min(self.longest, 256))
        self._compiled, self._shortlists = compiled, dict[str, np.ndarray]()
        self._precision = pick_dtype("auto", self.device, any(member.config.overflows_fp16 for member in saved.members))
        self._halvings = 0  # of batches and caches, one for each time that memory ran out
        keep_freed_memory()

    @property
    def _cache_bytes(self) -> int:
        on_gpu = gpu_memory(self.device)
        return (on_gpu // _CACHE_SHARE_OF_GPU if on_gpu else _CACHE_BYTES_ON_CPU) >> self._halvings

    def _loaded(self, saved: SavedModel) -> Model:
        try:
            with faults_named(can_restart=False), torch.inference_mode(False), torch.no_grad():
                model = saved.load(self.device, self._precision)
                wanted = KernelOptions(kernels=has_kernels(self.device))
                model.configure(best_that_works(wanted, partial(check_kernels, model), "search"), model.precision)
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
        """The model itself, or the one that stands in for it in some directions."""
        return Baseline(self.saved.baseline or self.saved)

    def load(self) -> None:
        """Otherwise that happens at the first use."""
        config = self.saved.config
        _ = self.members if config.has_weights else self.baseline if config.is_baseline else self.exported

    @cached_property
    def exported(self) -> Exported | None:
        return Exported(self.saved, self.device) if self.saved.config.architecture == CTRANSLATE2 else None

    @property
    def model(self) -> Model:
        """Of an ensemble, the first."""
        return self.members[0]

    @cached_property
    def _int8_members(self) -> list[Model]:
        return [quantize(member) for member in self.members]

    @cached_property
    def _slot_searches(self) -> SlotSearches | None:
        if self.saved.partners or not (self.saved.config.suits_compiling and self.saved.config.is_joinable):
            return None
        if not (has_graphs(self.device) and self.model.kernel_options.kernels):
            return None
        return SlotSearches(
            self.model, replace(self.model.kernel_options, compiled=self._compiled, graphs=True), self._cache_bytes
        )

    def translate(
        self,
        texts: Ragged,
        source: str | None,
        to: str,
        search: Search,
        key: tuple[int | str, ...] = (),
        scored: bool = False,
        banned: Sequence[int] = (),
        numbers: np.ndarray | None = None,
        pairs: Sequence[Sequence[tuple[list[int], list[int]]]] = (),
    ) -> list[list[Hypothesis]]:
        """Each text's hypotheses, best first. No text may be empty or have over `longest` tokens.

        `key` seeds the sampling, with each text's number, which by default is its place. A text's `pairs` go before it.
        """
        frames = [
            self.tokenizer.special_tokens(source, language) for language in [to, *self._rivals(source, to, search)]
        ]
        nothing, shown, limits = Ragged.empty(len(texts)), texts, self.limits(texts.lengths, source, to)
        if pairs:
            rooms = self.longest - texts.lengths
            if self.tokenizer.template.chat:
                rooms = self.max_length - texts.lengths - limits - len(frames[0].before_source + frames[0].after_source)
            shown = Ragged.of(list(map(frames[0].pairs, pairs, rooms.tolist()))).followed_by(texts)
        variants = [(shown.wrapped(f.before_source, f.after_source), nothing.wrapped(f.decoder_prefix)) for f in frames]
        if pivot := self._voting_pivot(source, to, search):
            found = self.translate(texts, source, pivot, search.model_copy(update={"vote": False}), key)
            pivoted, special = Ragged.of([best.tokens for best, *_ in found]), self.tokenizer.special_tokens(pivot, to)
            variants.append(
                (pivoted.wrapped(special.before_source, special.after_source), nothing.wrapped(special.decoder_prefix))
            )
        request = Request(variants, limits)
        if search.draws:
            seen, seeds = Counter[int](), []  # a line's sentences have one number, and are told apart by their order
            for number in range(len(texts)) if numbers is None else numbers.tolist():
                seen[number] += 1
                seeds.append(derive_seed(*key, number, seen[number]))
            request = replace(request, seeds=np.array(seeds))
        constraints = LogitConstraints(
            search, [*self.tokenizer.never_generated, *banned], scored, line_ends=self.tokenizer.line_ends
        )
        if search.shortlist and self.device.type == "cpu" and to not in self._shortlists:
            self._shortlists[to] = shortlist_of(to, self.saved)
        return self.search(request, texts.lengths, constraints, self._shortlists.get(to) if search.shortlist else None)

    def limits(self, lengths: np.ndarray, source: str | None, to: str) -> np.ndarray:
        if source and not language_in(source):  # the length of a source in no language says nothing of its text's
            lengths = np.full(len(lengths), self.longest)
        if not self.tokenizer.template.chat:
            return length_limits(lengths, to, self.longest)
        ratio = _RATIO_IN_LATIN if script_of(to) == "Latn" else _RATIO_IN_OTHER_SCRIPTS
        return length_limits((lengths * ratio).astype(int), to, self.longest * (1 if is_text_to_text(to) else 4))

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
        self, request: Request, sizes: np.ndarray, constraints: LogitConstraints, shortlist: np.ndarray | None = None
    ) -> list[list[Hypothesis]]:
        """The plain search takes sentences of similar `sizes` together."""
        if not len(request):
            return []
        search = constraints.search

        def find() -> list[list[Hypothesis]]:
            # Each length of prompt needs slots of its own, which are not worth making for a few.
            are_few_prompts = constraints.may_be_empty and len(request) < _PROMPTS_WORTH_SLOTS
            slot_searches = None if search.vote or constraints.fills_limit or are_few_prompts else self._slot_searches
            found = slot_searches.search(request, constraints) if slot_searches else None
            return found or self._in_batches(request, sizes, constraints, shortlist)

        found = self._in_range(partial(self.run, find))
        if not search.mbr:
            return found
        samples = [[best for best, *_ in found[at : at + search.mbr]] for at in range(0, len(found), search.mbr)]
        return [by_expected_chrf(of_sentence, self.tokenizer) for of_sentence in samples]

    def _model_for(self, search: Search) -> Model | Ensemble:
        members = self._int8_members if search.int8 and self.device.type == "cpu" else self.members
        return Ensemble(members) if len(members) > 1 else members[0]

    def continuous_search(self, constraints: LogitConstraints, prefix_length: int, positions: int) -> ContinuousSearch:
        """For greedy or beam search, of sentences with a decoder prefix of that length that need no more positions."""
        if not all(member.config.is_joinable for member in self.saved.members):
            return WholeBatches(lambda request: self._in_batches(request, request.sources.lengths, constraints, None))
        cache_slots = self._cache_bytes // sum(member.slot_bytes for member in self.members)
        capacity_with = partial(
            capacity_for, self.max_length, len(self.tokenizer), cache_slots, constraints.beam, positions, prefix_length
        )
        if self._slot_searches:
            slots = self._slot_searches.new_search(
                capacity_with(_SERVED_ROWS["cuda"] >> self._halvings, waiting=1), constraints, variants=1
            )
            if slots is not None:
                return slots
        capacity = capacity_with(_SERVED_ROWS[self.device.type] >> self._halvings, waiting=0)
        return GrowingBatch(self._model_for(constraints.search), capacity, constraints)

    def _in_batches(
        self, request: Request, sizes: np.ndarray, constraints: LogitConstraints, shortlist: np.ndarray | None
    ) -> list[list[Hypothesis]]:
        if self.exported:
            return self.exported.search(request, constraints)
        model = self._model_for(constraints.search)
        draws = constraints.search.draws or 1
        found = dict[int, list[Hypothesis]]()
        rows_each = constraints.beam * draws * len(request.variants)
        # Large batches spread the cost of the last steps, which have few rows.
        most_rows = _ROWS_ON_CPU if self.device.type == "cpu" else None
        positions = request.prefix_length + request.limits
        if self.saved.config.is_prompted:  # a prompt takes its slots once, for all its rows
            sizes = positions = positions + request.sources.lengths // constraints.beam // draws
        for rows in self.batches(sizes, rows_each, positions, most_rows):
            batch = request.take(rows)
            copied = batch.sources.tokens  # names and numbers come from the source
            ids = None if shortlist is None else torch.from_numpy(np.union1d(shortlist, copied))
            places = (rows[:, None] * draws + np.arange(draws)).ravel().tolist()
            found.update(zip(places, beam_search(model, batch, constraints, ids), strict=True))
        return [found[place] for place in range(len(found))]

    def batches(
        self, sizes: np.ndarray, rows_each: int, positions: np.ndarray | None = None, most_rows: int | None = None
    ) -> Iterator[np.ndarray]:
        """`positions` is what each of a sentence's rows may need in a cache. It must grow with the sizes."""
        tokens, logits = _BATCH_TOKENS[self.device.type], _BATCH_LOGITS[self.device.type]
        shapes = [member.config for member in self.saved.members]
        cache_slots = self._cache_bytes // max(
            4 * sum(ARCHITECTURES[s.architecture](s).cache_elements() for s in shapes), 1
        )
        order = np.argsort(sizes, kind="stable")
        while len(order):
            rows = most_rows or min(tokens // max(sizes[order[-1]], 8), logits // len(self.tokenizer))
            rows = rows if positions is None else min(rows, cache_slots // positions[order[-1]])
            size = max(rows // rows_each >> self._halvings, 1)
            yield order[-size:]
            order = order[:-size]


_shared: dict[tuple[object, ...], Searcher] = {}


def shared_searcher(saved: SavedModel, device: str, compiled: bool = False) -> Searcher:
    """A worker loads the model once for all its chunks."""
    if (key := (saved.folder, saved.translators_fingerprint, *saved.history.measured, device, compiled)) not in _shared:
        release_shared_searcher()
        _shared[key] = Searcher(saved, device, compiled)
    return _shared[key]


def release_shared_searcher() -> None:
    _shared.clear()
