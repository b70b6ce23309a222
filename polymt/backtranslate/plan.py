"""Which lines are back-translated, from which languages, and by what route."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polymt.config.languages import is_text_to_text
from polymt.config.stages import BacktranslateStage
from polymt.corpus.manifest import Corpus
from polymt.corpus.shares import divide, divide_within
from polymt.decode.shortlist import piece_counts
from polymt.errors import PolymtError
from polymt.store.history import History
from polymt.stream.mixture import allowed_corpora, allowed_directions
from polymt.text.pieces import EOS

CHUNK_LINES = 4000
_FOREIGN_SHARE = 0.005


@dataclass(frozen=True)
class Chunk:
    """A range of one corpus's text in the `target` language. Each line gets one of the `sources`, drawn at random."""

    corpus: Corpus
    target: str
    sources: list[str]
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.target}.{self.corpus.name}.{self.start}"


def route(target: str, source: str, history: History, pivot: str | None, named: bool = False) -> list[str]:
    """The languages that text in `target` passes through to become `source`. Without bitext, the pivot is one."""
    return [str(pivot), source] if history.goes_through(pivot, target, source, named) else [source]


def plan_chunks(stage: BacktranslateStage, corpora: Sequence[Corpus], languages: Collection[str]) -> list[Chunk]:
    """Monolingual text and each side of a bitext serve alike, but a line never gets a source that it already has."""
    if not (stage.languages or stage.directions):  # an imported model may know hundreds more
        languages = {language for corpus in corpora for language in corpus.languages}
    directions = {
        (source, target) for source, target in allowed_directions(stage, languages) if not is_text_to_text(target)
    }
    pools = [
        Chunk(corpus, target, sources, 0, corpus.sentences // corpus.examples * corpus.examples)  # a sentence a pass
        for corpus in allowed_corpora(stage, corpora)
        if corpus.kind != "synthetic"
        for target in corpus.languages
        if (sources := sorted({source for source, to in directions if to == target} - set(corpus.languages)))
    ]
    if not pools:
        raise PolymtError(
            "there is nothing to back-translate: it needs monolingual text, or a direction that some bitext lacks"
        )
    available: Counter[str] = Counter()
    for pool in pools:
        available[pool.target] += pool.stop

    chunks = []
    for target, lines in divide_within(stage.lines, available, stage.temperature).items():
        own = [pool for pool in pools if pool.target == target]
        for pool, count in zip(own, divide(lines, {n: p.stop for n, p in enumerate(own)}).values(), strict=True):
            starts = range(0, count, CHUNK_LINES)
            chunks += [Chunk(pool.corpus, target, pool.sources, at, min(at + CHUNK_LINES, count)) for at in starts]
    return chunks


def foreign_ids(language: str, corpora: Sequence[Corpus], vocabulary: int) -> np.ndarray:
    """The ids that the language's text hardly has. A model that is new to it would copy its input with them."""
    counts = piece_counts(language, corpora, vocabulary)
    rarest_first = np.argsort(counts, kind="stable")
    return np.setdiff1d(rarest_first[np.cumsum(counts[rarest_first]) < _FOREIGN_SHARE * counts.sum()], [EOS])


def with_synthetic(corpora: Sequence[Corpus], stage: BacktranslateStage, made: Sequence[Corpus]) -> list[Corpus]:
    """The corpora after the stage."""
    kept = [corpus for corpus in corpora if (corpus.kind, corpus.name) != ("synthetic", stage.replaces)]
    if stage.replaces and len(kept) == len(corpora):
        raise PolymtError(f"it replaces '{stage.replaces}', which is no back-translation stage before it")
    return [*kept, *(replace(corpus, name=stage.replaces or corpus.name) for corpus in made)]
