"""The training data as a function of the step.

Window k takes from each stream a range of examples that follows in closed form from its share, then noises and
shuffles them and cuts them into steps. Nothing carries over between windows, so anyone can make any of them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from polymt.config.languages import is_task
from polymt.config.schema import TrainSettings
from polymt.corpus.ragged import Ragged
from polymt.corpus.reader import CorpusReader
from polymt.corpus.shards import BLOCK_EXAMPLES
from polymt.seeds import generator
from polymt.stream.batch import Batch, Split, Steps, cut_evenly
from polymt.stream.mixture import Stream
from polymt.stream.tasks import Context, task_named
from polymt.text.tokenizer import Tokenizer

VERSION = 1  # of this algorithm: raise it with any change to the batches that a seed gives

_MIN_WINDOW_TOKENS, _MAX_WINDOW_TOKENS = 1 << 17, 1 << 22


@dataclass(frozen=True)
class StreamPlan:
    streams: list[Stream]
    tokenizer: Path
    longest: int
    settings: TrainSettings
    key: tuple[int | str, ...]  # seeds everything
    has_encoder: bool = True

    @property
    def window_steps(self) -> int:
        """Enough for the average stream to use up two blocks."""
        tokens = sum(2 * BLOCK_EXAMPLES * stream.tokens / stream.corpus.examples for stream in self.streams)
        return math.ceil(min(max(tokens, _MIN_WINDOW_TOKENS), _MAX_WINDOW_TOKENS) / self.settings.batch_tokens)


class Windows:
    def __init__(self, plan: StreamPlan, split: Split) -> None:
        self._plan, self._split = plan, split
        self._tokenizer = Tokenizer(plan.tokenizer)
        self._readers = [CorpusReader(stream.corpus, (*plan.key, stream.name)) for stream in plan.streams]
        self._window_steps = plan.window_steps
        self._whole = lru_cache(maxsize=2)(self._make)  # each rank asks for the same window

    def steps(self, window: int, rank: int) -> Steps:
        return self._split.steps(*self._whole(window), rank, len(self._plan.streams))

    def _make(self, window: int) -> tuple[Batch, list[np.ndarray]]:
        """The window's examples, and each step's rows."""
        parts = [self._stream_part(index, window) for index in range(len(self._plan.streams))]
        batch = Batch.concatenate([part for part in parts if part is not None])
        order = generator(*self._plan.key, window).permutation(len(batch))
        return batch, cut_evenly(order, batch.target_tokens[order], self._window_steps)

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
        for language, source, target in self._sides(stream, list(self._readers[index].read(start, stop))):
            if len(target):
                context = Context(
                    self._tokenizer, plan.longest, plan.settings, plan.has_encoder, language, stream.target, rng
                )
                batches.append(task_named(stream.task).make(source, target, context))
        return Batch.concatenate(batches).in_group(index)

    def _sides(self, stream: Stream, columns: list[Ragged]) -> Iterator[tuple[str, Ragged, Ragged]]:
        """The source language, source and target of each part that needs a frame of its own."""
        tokenizer, longest = self._tokenizer, task_named(stream.task).longest_side(self._plan.longest)
        if stream.corpus.kind == "synthetic":
            source, target, source_tags = columns
            for codes in zip(stream.sources) if tokenizer.needs_source else [stream.sources]:
                wanted = np.isin(source_tags.tokens, [tokenizer.tags[code] for code in codes])
                wanted &= np.maximum(source.lengths, target.lengths) <= longest
                yield codes[0], source.take(wanted), target.take(wanted)
            return
        column_of = dict(zip(stream.corpus.languages, columns, strict=True))
        target = column_of[stream.target]
        if not stream.sources:
            yield stream.target, Ragged.of([]), target
        elif is_task(stream.target):
            fits = target.lengths <= longest
            yield stream.sources[0], column_of[stream.sources[0]].truncated(longest).take(fits), target.take(fits)
        else:
            # A row with any side too long is left out of every direction, as the manifest counts it.
            fits = np.max([column.lengths for column in columns], axis=0) <= longest
            yield stream.sources[0], column_of[stream.sources[0]].take(fits), target.take(fits)
