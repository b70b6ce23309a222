"""Sequence-level distillation (Kim and Rush 2016): real sources, with a teacher's translations as their targets."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from polymt.backtranslate.generate import DROP_RULES, flaws_of, real_lines
from polymt.backtranslate.plan import CHUNK_LINES
from polymt.backtranslate.stage import gather_synthetic
from polymt.config.languages import is_text_to_text
from polymt.config.stages import DistillStage
from polymt.corpus.manifest import Corpus
from polymt.corpus.mapping import CHUNKS, Mapped, MappedChunks, map_corpus
from polymt.corpus.shares import divide
from polymt.decode.teacher import Teacher
from polymt.errors import PolymtError
from polymt.parallel import ParallelMap
from polymt.ragged import Ragged
from polymt.stream.mixture import allowed_corpora, allowed_directions


@dataclass(frozen=True)
class Lesson:
    """A range of one corpus's text in the `source` language."""

    corpus: Corpus
    source: str
    target: str
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.source}.{self.target}.{self.corpus.name}.{self.start}"


def plan_lessons(stage: DistillStage, corpora: Sequence[Corpus], languages: Collection[str]) -> list[Lesson]:
    """Monolingual text and each side of a bitext serve alike."""
    if not (stage.languages or stage.directions):  # an imported model may know hundreds more
        languages = {language for corpus in corpora for language in corpus.languages}
    real, lessons = [corpus for corpus in allowed_corpora(stage, corpora) if corpus.kind != "synthetic"], []
    for source, target in sorted(allowed_directions(stage, languages)):
        holding = [corpus for corpus in real if source in corpus.languages]
        sizes = {at: corpus.sentences // corpus.examples * corpus.examples for at, corpus in enumerate(holding)}
        counts = divide(stage.lines, sizes) if stage.lines and stage.lines < sum(sizes.values()) else sizes
        for corpus, count in zip(holding, counts.values(), strict=True):
            starts = range(0, count, CHUNK_LINES)
            lessons += [Lesson(corpus, source, target, at, min(at + CHUNK_LINES, count)) for at in starts]
    if not lessons:
        raise PolymtError("there is nothing to translate: no corpus has the source language of one of its directions")
    return lessons


def _teach(stage: DistillStage, teacher: Teacher, key: tuple[int | str, ...], lesson: Lesson) -> Mapped:
    columns = real_lines(lesson.corpus, lesson.source, lesson.start, lesson.stop, key)
    sources = columns[lesson.corpus.languages.index(lesson.source)]
    sources = sources.take(fits := sources.lengths <= teacher.longest)
    targets = teacher.translate(sources, lesson.source, lesson.target, stage.search, (*key, lesson.name))
    is_filtered = stage.filter and not is_text_to_text(lesson.target)
    flaws = flaws_of(teacher.tokenizer, targets, sources, [lesson.target] * len(sources), is_filtered)
    kept = np.flatnonzero([flaw is None for flaw in flaws])
    tags = Ragged.empty(len(kept)).framed([teacher.tokenizer.tags[lesson.source]])
    dropped = Counter([*filter(None, flaws), *["too_long"] * int(np.sum(~fits))])
    return [sources.take(kept), targets.take(kept), tags], dropped


def distill(
    stage: DistillStage, folder: Path, teacher: Teacher, corpora: Sequence[Corpus], seed: int, parallel_map: ParallelMap
) -> None:
    lessons, key = plan_lessons(stage, corpora, teacher.tokenizer.languages), (seed, folder.name)
    teacher = replace(teacher, lines=sum(lesson.stop - lesson.start for lesson in lessons))
    results = MappedChunks(folder / CHUNKS, DROP_RULES)
    map_corpus(lessons, partial(_teach, stage, teacher, key), results, parallel_map)
    gather_synthetic(folder, lessons, results, teacher.tokenizer, key, stage.filter)
