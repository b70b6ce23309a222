"""`kind: backtranslate`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from polymt.backtranslate.plan import Chunk, plan_chunks, with_synthetic
from polymt.backtranslate.stage import back_translate
from polymt.config.languages import known_language
from polymt.config.stages import BacktranslateStage
from polymt.corpus.made import expected_synthetic, load_made
from polymt.corpus.manifest import Corpus
from polymt.decode.teacher import Teacher
from polymt.errors import PolymtError
from polymt.parallel import ParallelMap
from polymt.stages.record import Result
from polymt.stages.seam import Plan, Start
from polymt.stages.taught import TaughtStage


def _expected_corpora(name: str, chunks: Sequence[Chunk]) -> list[Corpus]:
    sizes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for chunk in chunks:
        examples, tokens = chunk.corpus.count(chunk.corpus.languages.index(chunk.target))
        each = -(-(chunk.stop - chunk.start) // len(chunk.sources))
        for source in chunk.sources:
            sizes[chunk.target][source][0] += each
            sizes[chunk.target][source][1] += each * tokens // examples
    return [expected_synthetic(name, target, dict(sources)) for target, sources in sizes.items()]


class Backtranslate(TaughtStage):
    stage: BacktranslateStage
    activity = "back-translating"

    def plan(self, before: Plan) -> Plan:
        stage = self.stage
        if stage.tag and before.tokenizer and before.tokenizer.synthetic_tag is None:
            raise PolymtError("`tag` needs the piece <bt>, which only a tokenizer that polymt trained has")
        if stage.pivot:
            known_language(stage.pivot, before.languages)
        self.require_translator(before, ())
        self.require_free_name(before)
        chunks = plan_chunks(stage, before.corpora, before.languages)
        self.teacher_shape(before, {code for chunk in chunks for code in (chunk.target, *chunk.sources)})
        return replace(before, corpora=with_synthetic(before.corpora, stage, _expected_corpora(self.name, chunks)))

    def make_corpora(self, start: Start, teacher: Teacher, parallel_map: ParallelMap) -> None:
        back_translate(self.stage, self.folder, teacher, start.corpora, self.config.seed, parallel_map)

    def after(self, start: Start, result: Result) -> Start:
        return replace(start, corpora=with_synthetic(start.corpora, self.stage, load_made(self.folder)))
