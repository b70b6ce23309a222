"""`kind: mine`."""

from dataclasses import replace
from pathlib import Path

from polymt.config.stages import MineStage
from polymt.corpus.made import load_made
from polymt.corpus.manifest import Corpus
from polymt.corpus.shards import Shard
from polymt.curate.mine import mine, texts_to_mine
from polymt.decode.teacher import Teacher
from polymt.errors import require
from polymt.parallel import ParallelMap
from polymt.stages.record import Result
from polymt.stages.seam import Plan, Start
from polymt.stages.taught import TaughtStage

_GUESSED_SHARE, _GUESSED_TOKENS = 0.05, 20  # of the sentences that have a translation, and in each, for planning


class Mine(TaughtStage):
    stage: MineStage
    activity = "mining"

    def plan(self, before: Plan) -> Plan:
        require("faiss", "mine")
        (texts, pairs), expected = texts_to_mine(self.stage, before.corpora, before.languages), []
        self.require_encoder(before, {code for pair in pairs for code in pair})
        self.require_free_name(before)
        for pair in pairs:
            count = int(_GUESSED_SHARE * min(sum(each.sentences for each in texts[code]) for code in pair)) + 1
            histogram = [[1, count, count * _GUESSED_TOKENS, count * _GUESSED_TOKENS]]
            expected.append(Corpus(Path(), self.name, "parallel", list(pair), [Shard("", count, 0, "", 0)], histogram))
        return replace(before, corpora=[*before.corpora, *expected])

    def make_corpora(self, start: Start, teacher: Teacher, parallel_map: ParallelMap) -> None:
        mine(self.stage, self.folder, teacher, start.corpora, parallel_map)

    def after(self, start: Start, result: Result) -> Start:
        return replace(start, corpora=[*start.corpora, *load_made(self.folder)])
