"""`kind: distill`: real sources, with a teacher's translations as their targets (Kim and Rush 2016)."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from polymt.core.config.languages import is_text_to_text
from polymt.core.config.stages import DistillStage
from polymt.core.errors import PolymtError
from polymt.core.parallel import ParallelMap
from polymt.core.ragged import Ragged
from polymt.data.loader.sampler import allowed_corpora, allowed_directions, divide
from polymt.data.shards.manifest import Corpus
from polymt.data.shards.synthetic import CHUNKS, Mapped, MappedChunks, expected_synthetic, load_corpora, map_corpus
from polymt.inference.teacher import CHUNK_LINES, Teacher
from polymt.pipeline.stages.backtranslate import DROP_RULES, flaws_of, gather_synthetic, real_lines
from polymt.pipeline.stages.base import Plan, StageResult, StageStart
from polymt.pipeline.stages.teacher import TeacherStageKind


@dataclass(frozen=True)
class DistillChunk:
    """A range of one corpus's text in the `source` language."""

    corpus: Corpus
    source: str
    target: str
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.source}.{self.target}.{self.corpus.name}.{self.start}"


def plan_distillation(
    stage: DistillStage, corpora: Sequence[Corpus], languages: Collection[str], size: int = CHUNK_LINES
) -> list[DistillChunk]:
    """Monolingual text and each side of a bitext serve alike."""
    if not (stage.languages or stage.directions):  # an imported model may know hundreds more
        languages = {language for corpus in corpora for language in corpus.languages}
    real, lessons = [corpus for corpus in allowed_corpora(stage, corpora) if corpus.kind != "synthetic"], []
    for source, target in sorted(allowed_directions(stage, languages)):
        holding = [corpus for corpus in real if source in corpus.languages]
        sizes = {at: corpus.drawable_lines for at, corpus in enumerate(holding)}
        counts = divide(stage.lines, sizes) if stage.lines and stage.lines < sum(sizes.values()) else sizes
        for corpus, count in zip(holding, counts.values(), strict=True):
            starts = range(0, count, size)
            lessons += [DistillChunk(corpus, source, target, at, min(at + size, count)) for at in starts]
    if not lessons:
        raise PolymtError("there is nothing to translate: no corpus has the source language of one of its directions")
    return lessons


def _teach(stage: DistillStage, teacher: Teacher, key: tuple[int | str, ...], lesson: DistillChunk) -> Mapped:
    columns = real_lines(lesson.corpus, lesson.source, lesson.start, lesson.stop, key)
    sources = columns[lesson.corpus.languages.index(lesson.source)]
    sources = sources.take(fits := sources.lengths <= teacher.longest)
    targets = teacher.translate_by_route(sources, lesson.source, lesson.target, stage.search, (*key, lesson.name))
    is_filtered = stage.filter and not is_text_to_text(lesson.target)
    flaws = flaws_of(teacher.tokenizer, targets, sources, [lesson.target] * len(sources), is_filtered)
    kept = np.flatnonzero([flaw is None for flaw in flaws])
    tags = Ragged.empty(len(kept)).wrapped([teacher.tokenizer.tags[lesson.source]])
    dropped = Counter([*filter(None, flaws), *["too_long"] * int(np.sum(~fits))])
    return [sources.take(kept), targets.take(kept), tags], dropped


def distill(
    stage: DistillStage, folder: Path, teacher: Teacher, corpora: Sequence[Corpus], seed: int, parallel_map: ParallelMap
) -> None:
    lessons, key = (
        plan_distillation(stage, corpora, teacher.tokenizer.languages, teacher.chunk_lines),
        (seed, folder.name),
    )
    teacher = replace(teacher, lines=sum(lesson.stop - lesson.start for lesson in lessons))
    results = MappedChunks(folder / CHUNKS, DROP_RULES)
    map_corpus(lessons, partial(_teach, stage, teacher, key), results, parallel_map)
    gather_synthetic(folder, lessons, results, teacher.tokenizer, key, stage.filter)


class Distill(TeacherStageKind):
    stage: DistillStage
    activity = "distilling"

    def plan(self, before: Plan) -> Plan:
        lessons = plan_distillation(self.stage, before.corpora, before.languages)
        self.require_translator(before, {code for lesson in lessons for code in (lesson.source, lesson.target)})
        self.require_free_name(before)
        sizes: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for lesson in lessons:
            _, tokens = lesson.corpus.count(lesson.corpus.languages.index(lesson.source))
            counts = sizes[lesson.target].setdefault(lesson.source, [0, 0])
            counts[0] += lesson.stop - lesson.start
            counts[1] += (lesson.stop - lesson.start) * tokens // lesson.corpus.sentences
        expected = [expected_synthetic(self.name, target, sources) for target, sources in sizes.items()]
        return replace(before, corpora=[*before.corpora, *expected])

    def make_corpora(self, start: StageStart, teacher: Teacher, parallel_map: ParallelMap) -> None:
        distill(self.stage, self.folder, teacher, start.corpora, self.config.seed, parallel_map)

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        return replace(start, corpora=[*start.corpora, *load_corpora(self.folder)])
