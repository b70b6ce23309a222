"""New bitexts, from the sentences of monolingual corpora."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from polymt.config.languages import Direction
from polymt.config.stages import MineStage
from polymt.console import say, warn
from polymt.corpus.made import save_made, write_corpus
from polymt.corpus.manifest import Corpus
from polymt.corpus.mapping import CHUNKS, map_to_arrays
from polymt.curate.chunks import Chunk, chunks_of
from polymt.curate.margin import best_pairs
from polymt.curate.spaces import Embedded, in_one_space
from polymt.decode.teacher import Teacher
from polymt.errors import PolymtError
from polymt.parallel import ParallelMap
from polymt.ragged import Ragged
from polymt.seeds import generator
from polymt.stream.mixture import allowed_corpora, allowed_directions
from polymt.text.pieces import EOS

MOST_LINES = 20_000_000  # in a language; their vectors are held in memory
_CHUNK_DOCUMENTS = 16_000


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


def _sentences(chunk: Chunk) -> Ragged:
    return chunk.read()[0].split_at(EOS)[0]


def _embed(teacher: Teacher, chunk: Chunk) -> np.ndarray:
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
        (first, second), vectors = (side.texts for side in both), in_one_space(teacher, *both)
        found = best_pairs(vectors[0], vectors[1], stage.threshold)
        sides = first.take(found.first), second.take(found.second)
        differs = np.flatnonzero([a != b for a, b in zip(sides[0].tolist(), sides[1].tolist(), strict=True)])
        kept = generator(*pair).permutation(differs)
        examples = [side.take(kept) for side in sides], Counter(copy=len(found.first) - len(kept))
        made.append(write_corpus(folder / ".".join(pair), folder.name, "parallel", list(pair), [[examples]], {}))
        (say if len(kept) else warn)(
            f"{folder.name}: found {len(kept):,} pairs among {len(first):,} sentences in {pair[0]} and {len(second):,} "
            f"in {pair[1]}, and left out {examples[1]['copy']:,} whose sides are the same"
        )
    save_made(folder, made)
