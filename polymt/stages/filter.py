"""`kind: filter`."""

from dataclasses import replace

from polymt.config.stages import FilterStage
from polymt.corpus.made import load_made
from polymt.curate.filter import bitexts_to_filter, filter_bitexts
from polymt.decode.teacher import Teacher
from polymt.parallel import ParallelMap
from polymt.stages.record import Result
from polymt.stages.seam import Plan, Start
from polymt.stages.taught import TaughtStage


class Filter(TaughtStage):
    stage: FilterStage
    activity = "filtering"

    def plan(self, before: Plan) -> Plan:
        bitexts = bitexts_to_filter(self.stage, before.corpora, before.languages)
        self.require_translator(before, {code for _, pairs in bitexts for pair in pairs for code in pair})
        self.require_encoder(before, ())
        return before

    def make_corpora(self, start: Start, teacher: Teacher, parallel_map: ParallelMap) -> None:
        filter_bitexts(self.stage, self.folder, teacher, start.corpora, parallel_map)

    def after(self, start: Start, result: Result) -> Start:
        kept = {(corpus.name, *corpus.languages): corpus for corpus in load_made(self.folder)}
        return replace(start, corpora=[kept.get((each.name, *each.languages), each) for each in start.corpora])
