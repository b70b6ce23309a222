"""`kind: distill`."""

from collections import defaultdict
from dataclasses import replace

from polymt.config.stages import DistillStage
from polymt.corpus.made import expected_synthetic, load_made
from polymt.curate.distill import distill, plan_lessons
from polymt.decode.teacher import Teacher
from polymt.parallel import ParallelMap
from polymt.stages.record import Result
from polymt.stages.seam import Plan, Start
from polymt.stages.taught import TaughtStage


class Distill(TaughtStage):
    stage: DistillStage
    activity = "distilling"

    def plan(self, before: Plan) -> Plan:
        lessons = plan_lessons(self.stage, before.corpora, before.languages)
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

    def make_corpora(self, start: Start, teacher: Teacher, parallel_map: ParallelMap) -> None:
        distill(self.stage, self.folder, teacher, start.corpora, self.config.seed, parallel_map)

    def after(self, start: Start, result: Result) -> Start:
        return replace(start, corpora=[*start.corpora, *load_made(self.folder)])
