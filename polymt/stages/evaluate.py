"""`kind: evaluate`."""

from dataclasses import replace

from polymt.cluster.workers import Workers
from polymt.config.languages import known_language
from polymt.config.stages import EvaluateStage
from polymt.console import say
from polymt.corpus.report import warn_of_overlap
from polymt.errors import Damaged
from polymt.evaluate.job import Evaluation, plan_work
from polymt.evaluate.stage import evaluate
from polymt.evaluate.table import Results
from polymt.files import checksum, fingerprint
from polymt.stages.record import Fingerprints, Result
from polymt.stages.seam import Plan, StageKind, Start
from polymt.train.log import MetricsLog


class Evaluate(StageKind):
    stage: EvaluateStage
    is_needed_later = False
    takes_new_inputs = True  # only the added sets are translated

    def inputs(self, start: Start) -> Fingerprints:
        sets = getattr(start.data, self.stage.split)
        texts = {each.title: fingerprint([(x, checksum(each.path(x))) for x in each.languages]) for each in sets}
        return super().inputs(replace(start, model=start.baseline or start.model)) | texts

    def damage(self, result: Result) -> str | None:
        try:
            Results.load(self.folder)
        except Damaged as error:
            return str(error)
        return None

    def plan(self, before: Plan) -> Plan:
        if self.stage.pivot:
            known_language(self.stage.pivot, before.languages)
        shape, history = before.baseline or (before.shape, before.history)
        plan_work(self.stage, before.held_out[self.stage.split], sorted(before.languages), shape, history)
        return before

    def run(self, start: Start, workers: Workers, log: MetricsLog) -> Result:
        model = start.baseline or start.model
        assert model
        say(f"{self.name}: evaluating", style="bold")
        sets = getattr(start.data, self.stage.split)
        for held_out in sets:
            warn_of_overlap(start.data, held_out)
        none_found = None if self.config.model.init else 0  # a starting model's own data is not searched
        overlap = {each.name: max(start.data.overlap(each).values(), default=0) or none_found for each in sets}
        with workers.for_model() as parallel_map:
            job = Evaluation(self.stage, self.folder, model, workers.device)
            evaluate(self.name, job, sets, overlap, parallel_map)
        return {}
