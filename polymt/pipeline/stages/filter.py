"""`kind: filter`: keeping a bitext's best pairs, by a model's ratings."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from polymt.core.config.languages import Direction
from polymt.core.config.stages import FilterStage
from polymt.core.console import say
from polymt.core.errors import PolymtError
from polymt.core.parallel import ParallelMap
from polymt.data.loader.sampler import allowed_corpora, allowed_directions
from polymt.data.shards.manifest import Corpus, CorpusReader
from polymt.data.shards.synthetic import (
    CHUNKS,
    Mapped,
    by_shard,
    load_corpora,
    map_to_arrays,
    save_corpora,
    write_corpus,
)
from polymt.inference.teacher import Teacher
from polymt.pipeline.stages.base import Plan, StageResult, StageStart
from polymt.pipeline.stages.teacher import CorpusChunk, TeacherStageKind, chunks_of

_CHUNK_PAIRS, _SHOWN = 8000, 3


def bitexts_to_filter(
    stage: FilterStage, corpora: Sequence[Corpus], languages: Collection[str]
) -> list[tuple[Corpus, list[Direction]]]:
    """Each with its pairs of languages that are rated."""
    directions, found = allowed_directions(stage, languages), []
    for corpus in allowed_corpora(stage, corpora):
        pairs = combinations(corpus.languages if corpus.kind == "parallel" else (), 2)
        if rated := [pair if pair in directions else pair[::-1] for pair in pairs if {pair, pair[::-1]} & directions]:
            found.append((corpus, rated))
    if not found:
        raise PolymtError("there is no bitext to filter")
    return found


def _rate(teacher: Teacher, pairs: Sequence[Direction], chunk: CorpusChunk) -> np.ndarray:
    """A row in several languages is as good as its worst pair."""
    texts = dict(zip(chunk.corpus.languages, chunk.read(), strict=True))
    return np.min([teacher.rate(texts[a], texts[b], a, b) for a, b in pairs], axis=0).astype(np.float32)


def _best_of(chunks: Sequence[CorpusChunk], is_kept: np.ndarray, numbers: Iterable[int]) -> Iterator[Mapped]:
    for chunk in (chunks[number] for number in numbers):
        kept_in_chunk = is_kept[chunk.start : chunk.stop]
        yield [column.take(kept_in_chunk) for column in chunk.read()], Counter(rating=int(np.sum(~kept_in_chunk)))


def _report(name: str, corpus: Corpus, teacher: Teacher, ratings: np.ndarray, dropped: np.ndarray) -> None:
    """`dropped` has their numbers, best first."""
    say(f"{name}: kept {corpus.examples - len(dropped):,} of the {corpus.examples:,} pairs of '{corpus.name}'")
    for number in dropped[:: len(dropped) // _SHOWN + 1].tolist():
        sides = [
            teacher.tokenizer.decode(side.tokens.tolist()) for side in CorpusReader(corpus, ()).read(number, number + 1)
        ]
        say(f"  dropped at {ratings[number]:.2f}: {' | '.join(side[:100] for side in sides)}")


def filter_bitexts(
    stage: FilterStage, folder: Path, teacher: Teacher, corpora: Sequence[Corpus], parallel_map: ParallelMap
) -> None:
    made: list[Corpus] = []
    for corpus, pairs in bitexts_to_filter(stage, corpora, teacher.tokenizer.languages):
        chunks = chunks_of(corpus, _CHUNK_PAIRS)
        ratings = np.concatenate(map_to_arrays(chunks, partial(_rate, teacher, pairs), folder / CHUNKS, parallel_map))
        dropped = np.argsort(-ratings, kind="stable")[max(round(stage.keep * len(ratings)), 1) :]
        is_kept = np.ones(len(ratings), bool)
        is_kept[dropped] = False
        shards = (_best_of(chunks, is_kept, numbers) for numbers in by_shard(len(chunks), (corpus.name,)))
        made.append(write_corpus(folder / f"corpus-{len(made)}", corpus.name, "parallel", corpus.languages, shards, {}))
        _report(folder.name, corpus, teacher, ratings, dropped)
    save_corpora(folder, made)


class Filter(TeacherStageKind):
    stage: FilterStage
    activity = "filtering"

    def plan(self, before: Plan) -> Plan:
        bitexts = bitexts_to_filter(self.stage, before.corpora, before.languages)
        judge = self.teacher_shape(before, {code for _, pairs in bitexts for pair in pairs for code in pair})
        if judge and not judge.is_sentence_encoder:
            self.require_translator(before, ())
        if judge and not judge.rates_pairs:
            raise PolymtError(f"filtering needs a model that can rate a pair, and this one is {judge.kind}")
        return before

    def make_corpora(self, start: StageStart, teacher: Teacher, parallel_map: ParallelMap) -> None:
        filter_bitexts(self.stage, self.folder, teacher, start.corpora, parallel_map)

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        kept = {(corpus.name, *corpus.languages): corpus for corpus in load_corpora(self.folder)}
        return replace(start, corpora=[kept.get((corpus.name, *corpus.languages), corpus) for corpus in start.corpora])
