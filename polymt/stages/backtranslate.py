"""`kind: backtranslate`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from polymt.backtranslate.plan import Chunk, plan_chunks, with_synthetic
from polymt.backtranslate.stage import back_translate, synthetic_corpora
from polymt.cluster.workers import Workers
from polymt.config.languages import known_language
from polymt.config.schema import BacktranslateStage
from polymt.console import say
from polymt.corpus.manifest import Corpus
from polymt.corpus.shards import Shard
from polymt.errors import PolymtError
from polymt.stages.record import Result
from polymt.stages.seam import Plan, StageKind, Start
from polymt.train.log import MetricsLog


def _expected_corpora(name: str, chunks: Sequence[Chunk]) -> list[Corpus]:
    sizes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for chunk in chunks:
        examples, tokens = chunk.corpus.count(chunk.corpus.languages.index(chunk.target))
        each = -(-(chunk.stop - chunk.start) // len(chunk.sources))
        for source in chunk.sources:
            sizes[chunk.target][source][0] += each
            sizes[chunk.target][source][1] += each * tokens // examples
    return [
        Corpus(
            Path(),
            name,
            "synthetic",
            [target],
            [Shard("", sum(n for n, _ in sources.values()), 0, "", 0)],
            [],
            dict(sources),
        )
        for target, sources in sizes.items()
    ]


class Backtranslate(StageKind):
    stage: BacktranslateStage
    reads_corpora = True

    def plan(self, before: Plan) -> Plan:
        stage = self.stage
        if stage.tag and before.tokenizer and before.tokenizer.synthetic_tag is None:
            raise PolymtError("`tag` needs the piece <bt>, which only a tokenizer that polymt trained has")
        if stage.pivot:
            known_language(stage.pivot, before.languages)
        writes = self.config.model.init or {"translate", "denoise"}.intersection(before.history.tasks)
        if not (writes and before.shape.translates):
            raise PolymtError("back-translation needs a model that was trained to translate, or to denoise")
        if any(corpus.name == self.name for corpus in before.corpora):
            raise PolymtError("a corpus has the same name, and this stage's own would be confused with it")
        expected = _expected_corpora(self.name, plan_chunks(stage, before.corpora, before.languages))
        return replace(before, corpora=with_synthetic(before.corpora, stage, expected))

    def run(self, start: Start, workers: Workers, log: MetricsLog) -> Result:
        assert start.model
        say(f"{self.name}: back-translating", style="bold")
        with workers.for_model() as parallel_map:
            seed, device = self.config.seed, workers.device
            back_translate(self.stage, self.folder, start.model, start.corpora, seed, device, parallel_map)
        return {}

    def after(self, start: Start, result: Result) -> Start:
        return replace(start, corpora=with_synthetic(start.corpora, self.stage, synthetic_corpora(self.folder)))
