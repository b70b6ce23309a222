"""The training data as a function of the step.

Window k takes from each stream a range of examples that follows in closed form from its share, then noises and
shuffles them and cuts them into steps. Nothing carries over between windows, so anyone can make any of them.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from polymt.core.config.languages import is_text_to_text
from polymt.core.config.training import TrainSettings
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.batch import AttachedSources, Batch, BatchPartitioner, Step, Steps, cut_evenly
from polymt.data.loader.sampler import Stream
from polymt.data.modalities import attached_sources, stored_in
from polymt.data.objectives.tasks import Context, task_named
from polymt.data.shards.manifest import CorpusReader
from polymt.data.shards.webdataset import BLOCK_EXAMPLES, read_index
from polymt.data.text.tokenizer import Tokenizer

VERSION = 1  # of this algorithm: raise it with any change to the batches that a seed gives

_MIN_WINDOW_TOKENS, _MAX_WINDOW_TOKENS = 1 << 17, 1 << 22
_MEDIA_PER_WINDOW = 512  # since each takes as much memory as thousands of sentences
_INDICES_PER_CORPUS = 8  # of shards, kept from one window to the next

Feed = Generator[Step, None, None]


@dataclass(frozen=True)
class StreamPlan:
    streams: list[Stream]
    tokenizer: Path
    longest: int
    settings: TrainSettings
    key: tuple[int | str, ...]  # seeds everything
    has_encoder: bool = True
    modalities: Mapping[str, Any] = field(default_factory=dict)  # as in `ModelConfig`

    @cached_property
    def groups(self) -> list[tuple[str, str]]:
        """Each task and target language. Losses and tokens are summed by these."""
        return list(dict.fromkeys((stream.task, stream.target) for stream in self.streams))

    @property
    def window_steps(self) -> int:
        """Enough for the average stream to use up two blocks."""
        tokens = sum(2 * BLOCK_EXAMPLES * stream.tokens / stream.corpus.examples for stream in self.streams)
        tokens = min(max(tokens, _MIN_WINDOW_TOKENS), _MAX_WINDOW_TOKENS)
        if media_per_token := sum(s.share * s.corpus.examples / s.tokens for s in self.streams if s.modality):
            tokens = min(tokens, _MEDIA_PER_WINDOW / media_per_token)
        return math.ceil(tokens / self.settings.batch_tokens)


class Windows:
    def __init__(self, plan: StreamPlan, partitioner: BatchPartitioner) -> None:
        self._plan, self._partitioner = plan, partitioner
        self._tokenizer = Tokenizer(plan.tokenizer)
        self._window_steps, self._group_of = plan.window_steps, {group: n for n, group in enumerate(plan.groups)}
        # Nothing is kept for each stream, because there may be ten thousand.
        corpora = {id(stream.corpus) for stream in plan.streams}
        self._read_index = lru_cache(maxsize=_INDICES_PER_CORPUS * len(corpora))(read_index)
        self._latest = lru_cache(maxsize=2)(self.make)

    def steps(self, window: int, rank: int) -> Steps:
        """Each rank asks for the same window, which is made and divided once."""
        return self._latest(window)[rank]

    def make(self, window: int) -> list[Steps]:
        """For each rank."""
        batch = Batch.concatenate(
            list(filter(None, (self._stream_part(n, window) for n in range(len(self._plan.streams)))))
        )
        order = generator(*self._plan.key, window).permutation(len(batch))
        rows_by_step = cut_evenly(order, batch.target_tokens[order], self._window_steps)
        return self._partitioner.steps(batch, rows_by_step, len(self._group_of))

    def _stream_part(self, index: int, window: int) -> Batch | None:
        stream, plan = self._plan.streams[index], self._plan
        epochs_per_window = stream.share * self._window_steps * plan.settings.batch_tokens / stream.tokens
        start, stop = (round(k * epochs_per_window * stream.corpus.examples) for k in (window, window + 1))
        if start == stop:
            return None
        return self.examples(index, start, stop, generator(*plan.key, stream.name, "noise", window))

    def examples(self, index: int, start: int, stop: int, rng: np.random.Generator) -> Batch:
        """A range of one stream, as the model sees it."""
        stream, plan, batches = self._plan.streams[index], self._plan, []
        for language, source, target, *before in self._sides(stream, start, stop):
            if len(target):
                context = Context(
                    self._tokenizer, plan.longest, plan.settings, plan.has_encoder, language, stream.target, rng, before
                )
                batches.append(task_named(stream.task, language).make_batch(source, target, context))
        return Batch.concatenate(batches).in_group(self._group_of[stream.task, stream.target])

    def _sides(
        self, stream: Stream, start: int, stop: int
    ) -> Iterator[tuple[str, Ragged, Ragged, *tuple[Ragged, ...]]]:
        """The source language, source and target of each part that has special tokens of its own; and any context."""
        corpus, tokenizer = stream.corpus, self._tokenizer
        if stream.modality:
            yield corpus.languages[0], *self._media_and_text(stream, start, stop)
            return
        longest, is_synthetic = task_named(stream.task).longest_side(self._plan.longest), corpus.kind == "synthetic"
        columns = None if is_synthetic else list(map(corpus.languages.index, [*stream.sources, stream.target]))
        if columns and corpus.has_context and self._plan.settings.context and not is_text_to_text(stream.target):
            columns += [column + len(corpus.languages) for column in columns]
        reader = CorpusReader(corpus, (*self._plan.key, stream.name), columns, self._read_index)
        if is_synthetic:
            source, target, source_tags = reader.read(start, stop)
            for codes in zip(stream.sources) if tokenizer.needs_source else [stream.sources]:
                wanted = np.isin(source_tags.tokens, [tokenizer.tags[code] for code in codes])
                wanted &= np.maximum(source.lengths, target.lengths) <= longest
                yield codes[0], source.take(wanted), target.take(wanted)
        elif not stream.sources:
            yield stream.target, Ragged.of([]), reader.read(start, stop)[0]
        elif is_text_to_text(stream.target):
            source, target = reader.read(start, stop)
            fits = target.lengths <= longest
            yield stream.sources[0], source.truncated(longest).take(fits), target.take(fits)
        else:
            # A row with any side too long is left out of every direction, as the manifest counts it.
            source, target, *before = reader.read(start, stop, longest)
            yield stream.sources[0], source, target, *before

    def _media_and_text(self, stream: Stream, start: int, stop: int) -> tuple[AttachedSources, Ragged]:
        corpus, plan = stream.corpus, self._plan
        stored, *texts = CorpusReader(corpus, (*plan.key, stream.name), None, self._read_index).read(start, stop)
        target = Ragged.empty(len(stored))
        if stream.sources:
            fits = np.max([text.lengths for text in texts], axis=0) <= task_named(stream.task).longest_side(
                plan.longest
            )
            stored, target = stored.take(fits), texts[corpus.languages.index(stream.target) - 1].take(fits)
        return attached_sources(corpus.languages[0], stored_in(stored), plan.modalities), target


def prefetched(request: Callable[[int], Future[Steps]], window_steps: int, first_step: int, ahead: int) -> Feed:
    first_window, skip = divmod(first_step, window_steps)
    pending = deque(request(first_window + n) for n in range(ahead))
    for window in count(first_window + ahead):
        steps = pending.popleft().result()
        pending.append(request(window))
        yield from steps.after(skip)
        skip = 0


def local_feed(plan: StreamPlan, partitioner: BatchPartitioner, rank: int, first_step: int) -> Feed:
    windows = Windows(plan, partitioner)
    with ThreadPoolExecutor(1) as thread:

        def request(window: int) -> Future[Steps]:
            return thread.submit(lambda: windows.make(window)[rank])

        yield from prefetched(request, plan.window_steps, first_step, ahead=1)
