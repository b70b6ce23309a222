"""`kind: mine`: new bitexts from monolingual corpora, by the margin of sentence vectors (Artetxe and Schwenk 2019)."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polymt.core.config.languages import Direction
from polymt.core.config.stages import MineStage, Search
from polymt.core.console import say, warn
from polymt.core.errors import PolymtError, require
from polymt.core.parallel import ParallelMap
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.loader.sampler import allowed_corpora, allowed_directions
from polymt.data.shards.manifest import Corpus
from polymt.data.shards.synthetic import CHUNKS, load_corpora, map_to_arrays, save_corpora, write_corpus
from polymt.data.shards.webdataset import Shard
from polymt.data.text.pieces import EOS
from polymt.data.text.words import text_size
from polymt.inference.teacher import Teacher
from polymt.pipeline.stages.base import Plan, StageResult, StageStart
from polymt.pipeline.stages.teacher import CorpusChunk, TeacherStageKind, chunks_of
from polymt.smt.evidence import log_odds, stems

_NEIGHBOURS = 4
_MOST_COMPARED_IN_FULL = 20_000  # lines; beyond that a graph of neighbours is searched, in about linear time
_LINKS, _EFFORT_TO_BUILD, _EFFORT_TO_SEARCH = 24, 48, 64

_SAMPLE = 5000  # lines that are translated
_RIDGE_FOR_ONE_SPACE, _RIDGE_FOR_AN_ENCODER, _RIDGE_FOR_TWO = 0.1, 0.01, 0.001
# For a sentence encoder's pairs, fitted by logistic regression on Multi30k's validation set.
_SURE_MARGIN, _WEIGHT_OF_WORDS, _WEIGHT_OF_LENGTHS, _OFFSET = 1.3, 0.009, 0.3, 0.31

MOST_LINES = 20_000_000  # in a language; their vectors are held in memory
_CHUNK_DOCUMENTS = 16_000

_GUESSED_SHARE, _GUESSED_TOKENS = 0.05, 20  # of the sentences that have a translation, and in each, for planning


class Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    margins: np.ndarray


def _nearest(queries: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's cosines with its neighbours, and their numbers."""
    import faiss

    index: faiss.Index = faiss.IndexFlatIP(among.shape[1])
    if min(len(queries), len(among)) > _MOST_COMPARED_IN_FULL:
        index = graph = faiss.IndexHNSWFlat(among.shape[1], _LINKS, faiss.METRIC_INNER_PRODUCT)
        graph.hnsw.efConstruction, graph.hnsw.efSearch = _EFFORT_TO_BUILD, _EFFORT_TO_SEARCH
    index.add(among)
    cosines, numbers = index.search(queries, min(_NEIGHBOURS, len(among)))
    return np.where(numbers < 0, 0, cosines), numbers.clip(0)  # a graph may find too few


def near_pairs(first: np.ndarray, second: np.ndarray) -> Pairs:
    """A pair's margin is its cosine, over the mean cosine of both lines with their neighbours."""
    require("faiss", "mine")
    (onward, of_first), (back, of_second) = _nearest(first, second), _nearest(second, first)
    firsts = np.concatenate([np.arange(len(first)).repeat(of_first.shape[1]), of_second.ravel()])
    seconds = np.concatenate([of_first.ravel(), np.arange(len(second)).repeat(of_second.shape[1])])
    usual = (onward.mean(1)[firsts] + back.mean(1)[seconds]) / 2
    return Pairs(firsts, seconds, np.concatenate([onward.ravel(), back.ravel()]) / usual.clip(1e-6))


def best_pairs(near: Pairs, threshold: float) -> Pairs:
    """Best first. No line is in two."""
    firsts, seconds, margins = near
    candidates, chosen = np.flatnonzero(margins >= threshold), []
    is_free = np.ones(firsts.max(initial=0) + 1, bool), np.ones(seconds.max(initial=0) + 1, bool)
    for at in candidates[np.argsort(-margins[candidates], kind="stable")].tolist():
        if is_free[0][firsts[at]] and is_free[1][seconds[at]]:
            is_free[0][firsts[at]] = is_free[1][seconds[at]] = False
            chosen.append(at)
    return Pairs(firsts[chosen], seconds[chosen], margins[chosen])


class Embedded(NamedTuple):
    language: str
    texts: Ragged
    vectors: np.ndarray


def _whitening(centred: np.ndarray, ridge: float) -> np.ndarray:
    """It makes every direction vary alike. `ridge`, a share of the mean variance, holds back those that hardly do."""
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return (axes / np.sqrt(variances.clip(0) + ridge * variances.mean() + 1e-12)).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def _already_in_one_space(
    first: np.ndarray, second: np.ndarray, ridge: float = _RIDGE_FOR_ONE_SPACE
) -> list[np.ndarray]:
    if min(len(first), len(second)) < first.shape[1]:  # too few to tell what a language's lines share
        return [first, second]
    centred = [side - side.mean(0) for side in (first, second)]
    whitening = _whitening(np.concatenate(centred), ridge)
    return [_unit(side @ whitening) for side in centred]


def _correlated(sides: list[np.ndarray], examples: list[np.ndarray]) -> list[np.ndarray]:
    """Canonical correlation analysis of the examples, which are pairs. Each direction counts by its correlation."""
    centred = [vectors - vectors.mean(0) for vectors in examples]
    whitenings = [_whitening(vectors, _RIDGE_FOR_TWO) for vectors in centred]
    left, correlations, right = np.linalg.svd((centred[0] @ whitenings[0]).T @ (centred[1] @ whitenings[1]))
    weights = (correlations / len(centred[0])) ** 2
    maps = whitenings[0] @ left * weights, whitenings[1] @ right.T * weights
    return [
        _unit((side - mapping.mean(0)) @ vectors) for side, mapping, vectors in zip(sides, examples, maps, strict=True)
    ]


def in_one_space(teacher: Teacher, first: Embedded, second: Embedded) -> list[np.ndarray]:
    """A small model keeps each language in its own space. Its translations of a sample show how two correspond."""
    model = teacher.model
    writes = [model.config.translates and model.can_write(teacher.code_of(side.language)) for side in (first, second)]
    if not any(writes):
        return _already_in_one_space(first.vectors, second.vectors)
    if not writes[0]:
        return in_one_space(teacher, second, first)[::-1]
    rows = np.unique(np.linspace(0, len(second.texts) - 1, _SAMPLE).astype(int))
    translations = teacher.translate(second.texts.take(rows), second.language, first.language, Search(beam=1), ())
    vectors = teacher.embed(translations, first.language)
    if len(rows) == len(second.texts):
        return _already_in_one_space(first.vectors, vectors)
    return _correlated([first.vectors, second.vectors], [vectors, second.vectors[rows]])


def with_words_weighed(near: Pairs, first: list[str], second: list[str]) -> Pairs:
    """A sentence encoder rates a paraphrase almost as it does a translation. Words and lengths tell the two apart."""
    sure = best_pairs(near, _SURE_MARGIN)
    firsts, seconds, margins = (column[near.margins > 1] for column in near)
    words = log_odds(stems(first), stems(second), np.stack(sure[:2]), np.stack([firsts, seconds]))
    sizes = [np.log1p(list(map(text_size, lines))) for lines in (first, second)]
    usual_gap = np.median(sizes[0][sure.first] - sizes[1][sure.second]) if len(sure.first) else 0
    gaps = np.abs(sizes[0][firsts] - sizes[1][seconds] - usual_gap)
    return Pairs(firsts, seconds, margins + _WEIGHT_OF_WORDS * words - _WEIGHT_OF_LENGTHS * gaps - _OFFSET)


def mined_pairs(teacher: Teacher, first: Embedded, second: Embedded, threshold: float) -> Pairs:
    has_many_lines = min(len(first.vectors), len(second.vectors)) >= first.vectors.shape[1]
    if not (teacher.model.config.is_sentence_encoder and has_many_lines):
        return best_pairs(near_pairs(*in_one_space(teacher, first, second)), threshold)
    near = near_pairs(*_already_in_one_space(first.vectors, second.vectors, _RIDGE_FOR_AN_ENCODER))
    lines = [teacher.tokenizer.decode_all(side.texts.tolist()) for side in (first, second)]
    return best_pairs(with_words_weighed(near, *lines), threshold)


def texts_to_mine(
    stage: MineStage, corpora: Sequence[Corpus], languages: Collection[str]
) -> tuple[dict[str, list[Corpus]], list[Direction]]:
    """Each language's corpora, and the pairs of languages."""
    texts: dict[str, list[Corpus]] = {}
    for corpus in allowed_corpora(stage, corpora):
        if corpus.kind == "monolingual":
            texts.setdefault(corpus.languages[0], []).append(corpus)
    directions = allowed_directions(stage, languages)
    pairs = [pair for pair in combinations(sorted(texts), 2) if {pair, pair[::-1]} & directions]
    if not pairs:
        raise PolymtError("there is nothing to mine: it needs monolingual text in both languages of a direction")
    for language in {code for pair in pairs for code in pair}:
        if sum(corpus.sentences for corpus in texts[language]) > MOST_LINES:
            raise PolymtError(f"there are over {MOST_LINES:,} sentences in {language}. Name fewer `corpora`.")
    return texts, pairs


def _sentences(chunk: CorpusChunk) -> Ragged:
    return chunk.read()[0].split_at(EOS)[0]


def _embed(teacher: Teacher, chunk: CorpusChunk) -> np.ndarray:
    return teacher.embed(_sentences(chunk), chunk.corpus.languages[0])


def mine(
    stage: MineStage, folder: Path, teacher: Teacher, corpora: Sequence[Corpus], parallel_map: ParallelMap
) -> None:
    texts, pairs = texts_to_mine(stage, corpora, teacher.tokenizer.languages)

    def read(language: str) -> Embedded:
        chunks = [chunk for corpus in texts[language] for chunk in chunks_of(corpus, _CHUNK_DOCUMENTS)]
        vectors = map_to_arrays(chunks, partial(_embed, teacher), folder / CHUNKS, parallel_map)
        return Embedded(language, Ragged.concatenate([_sentences(chunk) for chunk in chunks]), np.concatenate(vectors))

    made = []
    for pair in pairs:
        both = list(map(read, pair))
        (first, second), found = (side.texts for side in both), mined_pairs(teacher, both[0], both[1], stage.threshold)
        sides = first.take(found.first), second.take(found.second)
        differs = np.flatnonzero([a != b for a, b in zip(sides[0].tolist(), sides[1].tolist(), strict=True)])
        kept = generator(*pair).permutation(differs)
        examples = [side.take(kept) for side in sides], Counter(copy=len(found.first) - len(kept))
        made.append(write_corpus(folder / ".".join(pair), folder.name, "parallel", list(pair), [[examples]], {}))
        (say if len(kept) else warn)(
            f"{folder.name}: found {len(kept):,} pairs among {len(first):,} sentences in {pair[0]} and {len(second):,} "
            f"in {pair[1]}, and left out {examples[1]['copy']:,} whose sides are the same"
        )
    save_corpora(folder, made)


class Mine(TeacherStageKind):
    stage: MineStage
    activity = "mining"

    def plan(self, before: Plan) -> Plan:
        require("faiss", "mine")
        (texts, pairs), expected = texts_to_mine(self.stage, before.corpora, before.languages), []
        self.require_encoder(before, {code for pair in pairs for code in pair})
        self.require_free_name(before)
        for pair in pairs:
            count = int(_GUESSED_SHARE * min(sum(corpus.sentences for corpus in texts[code]) for code in pair)) + 1
            histogram = [[1, count, count * _GUESSED_TOKENS, count * _GUESSED_TOKENS]]
            expected.append(Corpus(Path(), self.name, "parallel", list(pair), [Shard("", count, 0, "", 0)], histogram))
        return replace(before, corpora=[*before.corpora, *expected])

    def make_corpora(self, start: StageStart, teacher: Teacher, parallel_map: ParallelMap) -> None:
        mine(self.stage, self.folder, teacher, start.corpora, parallel_map)

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        return replace(start, corpora=[*start.corpora, *load_corpora(self.folder)])
