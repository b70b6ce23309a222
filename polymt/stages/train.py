"""`kind: train`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from polymt.cluster.workers import Workers
from polymt.config.languages import is_text_to_text
from polymt.config.stages import TrainStage
from polymt.config.training import BUDGETS
from polymt.console import say, warn
from polymt.corpus.manifest import HeldOutSet, fingerprint_of
from polymt.errors import Damaged, Diverged, OutOfMemory, PolymtError, WorkersLost
from polymt.files import fingerprint, write_json
from polymt.layout import MIXTURE, checkpoint_folders
from polymt.model.network import layers_of
from polymt.model.parts import EMBEDDING
from polymt.model.shape import Shape
from polymt.model.weights import frozen_parameters, parameter_sizes
from polymt.planning.memory import require_memory
from polymt.stages.front_ends import with_front_ends_for
from polymt.stages.record import Result, StageRecord
from polymt.stages.seam import Mixture, Plan, StageKind, Start
from polymt.store.average import average
from polymt.store.saved import SavedModel
from polymt.stream.mixture import Stream, in_steps, names_matching, plan_mixture
from polymt.stream.windows import StreamPlan
from polymt.text.tokenizer import Tokenizer
from polymt.train import checkpoint
from polymt.train.job import TrainJob
from polymt.train.log import MetricsLog
from polymt.train.loop import train

_MOST_HALVINGS = 4
# These change how a stage is computed or watched, but not what it computes.
_FREE_TO_CHANGE = {
    "micro_batch_tokens",
    "activation_checkpointing",
    "precision",
    "compile",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
}
_AGAINST_DIVERGING = ("lr", "muon_scale", "warmup", "decay", "clip_norm", "beta1", "beta2", "epsilon", "weight_decay")


def train_job(name: str, stage: TrainStage, start: Start) -> TrainJob:
    config, tokenizer = start.config, start.data.tokenizer
    shape = start.model.shape if start.model else Shape.of(config.model, len(tokenizer))
    shape = shape.for_tasks(stage.tasks, config.model).with_lora(stage.lora)
    longest = (config.model.max_length or shape.max_length) - tokenizer.overhead
    stage = in_steps(stage, start.corpora, tokenizer.languages, longest)
    streams = plan_mixture(stage, start.corpora, tokenizer.languages, longest)
    shape, parts = with_front_ends_for(streams, stage, shape, config.model, config.run_dir)
    image_size = shape.image.size if shape.image else 0
    return TrainJob(
        name=name,
        stage=stage,
        seed=config.seed,
        shape=shape,
        dropout=config.model.dropout if stage.dropout is None else stage.dropout,
        plan=StreamPlan(
            streams, tokenizer.folder, longest, stage, (config.seed, name), shape.encoder_layers > 0, image_size
        ),
        valid=start.data.valid,
        data_fingerprint=fingerprint([tokenizer.fingerprint, fingerprint_of(start.corpora)]),
        init=start.model,
        pretrained=[part.kept_in(folder) for folder, part in parts.items()],
        deadline=start.deadline,
        source_gain=config.model.source_gain,
    )


def _check_validation(stage: TrainStage, streams: list[Stream], valid: list[HeldOutSet]) -> None:
    validated = {s.task for s in streams for one in valid if {s.target, *s.sources[:1]} <= set(one.languages)}
    if (stage.result == "best" or stage.patience) and not validated:
        raise PolymtError("`result: best` and `patience` need a validation set in the recipe, in the stage's languages")
    if stage.valid_metric != "loss" and "translate" in stage.tasks and "translate" not in validated:
        raise PolymtError(f"`valid_metric: {stage.valid_metric}` needs a validation set in a trained direction")


def _warn_of_surprises(job: TrainJob, tokenizer: Tokenizer) -> None:
    name, stage, streams = job.name, job.stage, job.plan.streams
    for corpus, stream in {stream.corpus.name: stream for stream in streams if stream.too_long}.items():
        pairs = f"{stream.too_long:,} pairs of '{corpus}' that are longer than model.max_length"
        if is_text_to_text(stream.target):
            warn(f"{name}: cutting the source of {pairs}, and skipping those whose target is too long")
        else:
            warn(f"{name}: skipping {pairs}")
    epochs = max(stream.share * stage.total_steps * stage.batch_tokens / stream.tokens for stream in streams)
    if stage.unimax and epochs > 1.01 * stage.unimax:
        warn(f"{name}: its budget and weights repeat some text {epochs:.1f} times, though unimax is {stage.unimax:g}")
    learnt = {language for direction in (job.init.history.supervised if job.init else ()) for language in direction}
    new = sorted(tokenizer.scheme.related.keys() - learnt)
    if (
        new
        and not tokenizer.scheme.uses_prompts
        and f"{EMBEDDING}.weight" in frozen_parameters(job.shape, stage.freeze)
    ):
        warn(f"{name}: the embeddings are frozen, so the new tags and pieces of {', '.join(new)} cannot be learnt")


class Train(StageKind):
    stage: TrainStage
    reads_corpora = trains = True

    @property
    def budget(self) -> float:
        return self.stage.epochs or self.stage.total_steps

    def settings(self) -> dict[str, Any]:
        model = self.config.model
        own = {key: value for key, value in super().settings().items() if key not in {*_FREE_TO_CHANGE, *BUDGETS}}
        own["epochs"] = self.stage.epochs and "the budget"  # which may grow, but not change its unit
        return own | {"model": model.model_dump(include={"dropout", *model.before_keys_were_added()}) | model.sizes}

    def completing(self, saved: dict[str, Any]) -> dict[str, Any]:
        return super().completing(saved) | {"model": self.config.model.completing(saved.get("model", {}))}

    def free_after_diverging(self) -> Collection[str]:
        return _AGAINST_DIVERGING if checkpoint_folders(self.folder) else self.settings().keys()

    def damage(self, result: Result) -> str | None:
        """Once a later stage has trained on from them, its weights are no longer read, and may have been deleted."""
        names = list(self.config.train_stages)
        later = [StageRecord.read(self.config.run_dir / name) for name in names[names.index(self.name) + 1 :]]
        try:
            model = SavedModel.open(self.folder / result["model"])
            if not any(record and record.result is not None for record in later):
                model.verify()
                for last in checkpoint_folders(self.folder)[-1:]:
                    checkpoint.Checkpoint.open(last).verify_what_is_left()
        except (Damaged, FileNotFoundError) as error:
            return str(error)
        return None

    def plan(self, before: Plan) -> Plan:
        stage, model = self.stage, self.config.model
        if "span_corruption" in stage.tasks and before.tokenizer and not before.tokenizer.sentinels:
            raise PolymtError("span_corruption needs sentinels, which only a tokenizer that polymt trained has")
        shape = before.shape.for_tasks(stage.tasks, model)
        longest = (model.max_length or shape.max_length) - Tokenizer.overhead
        if stage.lora and not (model.init or before.mixtures):
            raise PolymtError("`lora` adapts a trained model: set model.init, or put a train stage before this one")
        if stage.lora and parameter_sizes(shape).keys() - parameter_sizes(before.shape).keys():
            raise PolymtError("`lora` cannot train the new stack or head that these tasks need")
        if stage.lora and shape.architecture != "transformer":
            raise PolymtError("`lora` is for Transformers")
        if (parts := self.config.cluster.pipeline_stages) > (most := sum(bool(each.cost) for each in layers_of(shape))):
            raise PolymtError(f"this model can fill {most} pipeline stages, and not {parts}")
        stage = in_steps(stage, before.corpora, before.languages, longest)
        streams = plan_mixture(stage, before.corpora, before.languages, longest)
        shape, _ = with_front_ends_for(streams, stage, shape, model, self.config.run_dir)
        if "btmlm" in stage.tasks and len({stream.target for stream in streams}) < 2:
            raise PolymtError("btmlm needs text in at least two languages")
        if stage.minimum_risk and stage.minimum_risk.metric == "simile" and not (model.init or before.mixtures):
            raise PolymtError("simile needs trained embeddings: set model.init, or put a train stage before this one")
        frozen_parameters(shape.with_lora(stage.lora), stage.freeze)
        _check_validation(stage, streams, before.held_out["valid"])
        if stage.warmup > stage.total_steps:
            warn(f"{self.name}: its {stage.total_steps:,} steps end before its `warmup`, so it never reaches `lr`")
        history = before.history.plus((), (), tasks=stage.tasks)
        return replace(
            before,
            shape=shape,
            history=history,
            baseline=None,
            mixtures={**before.mixtures, self.name: Mixture(stage, streams)},
        )

    def check_whole_plan(self, plan: Plan) -> None:
        for pattern in self.stage.weights:  # `train.weights` may name a synthetic corpus that only later stages have
            names = {corpus.name for corpus in plan.corpora}
            names_matching(pattern, names, f"corpus for stages.{self.name}.weights called")

    def run(self, start: Start, workers: Workers, log: MetricsLog) -> Result:
        job = train_job(self.name, self.stage, start)
        if workers.device == "cpu" and not self.config.cluster.address:
            require_memory(job.shape, job.stage, self.config.cluster)
        _warn_of_surprises(job, start.data.tokenizer)
        say(
            f"{self.name}: training for {job.stage.total_steps:,} steps of {self.stage.batch_tokens:,} tokens",
            style="bold",
        )
        shares = [
            {"task": s.task, "languages": s.label, "corpus": s.corpus.name, "share": s.share} for s in job.plan.streams
        ]
        write_json(self.folder / MIXTURE, shares)
        self._train_through_failures(job, workers, log)
        return {"model": str(self._trained_model().folder.relative_to(self.folder))}

    def after(self, start: Start, result: Result) -> Start:
        return replace(start, model=SavedModel.open(self.folder / result["model"]), baseline=None)

    def _train_through_failures(self, job: TrainJob, workers: Workers, log: MetricsLog) -> None:
        """Restarts are counted since the last checkpoint, so that a run of weeks outlives any number of rare faults."""
        restarts, most, newest = 0, self.config.cluster.max_restarts, checkpoint_folders(self.folder)[-1:]
        while True:
            try:
                return train(job, self.folder, workers.launch, log)
            except Diverged as error:
                raise Diverged(f"{self.name} diverged: {error}. {self._advice_on_diverging(job)}") from None
            except OutOfMemory as error:
                if self.stage.micro_batch_tokens != "auto" or job.halvings == _MOST_HALVINGS:
                    raise PolymtError(f"{self.name} ran out of memory. {self._advice_on_memory()} ({error})") from None
                warn(f"{self.name} ran out of memory. Restarting from the last checkpoint with half the micro-batch.")
                job = replace(job, halvings=job.halvings + 1)
            except WorkersLost as loss:
                restarts = restarts + 1 if checkpoint_folders(self.folder)[-1:] == newest else 1
                newest = checkpoint_folders(self.folder)[-1:]
                if restarts > most:
                    raise PolymtError(f"{loss}. Gave up after {most} restarts (cluster.max_restarts).") from None
                warn(f"{loss}. Restarting from the last checkpoint ({restarts} of {most}).")

    def _advice_on_diverging(self, job: TrainJob) -> str:
        stage, last = self.stage, checkpoint_folders(self.folder)[-1:]
        ways = {
            f"a lower lr, as in stages.{self.name}.lr={min(stage.lr / 3, 0.003):.1g}": True,
            f"stages.{self.name}.clip_norm=1": not stage.clip_norm,
            "model.norm=pre": job.shape.norm == "post" and not (last or job.init),
            "train.precision=bf16": stage.precision == "fp16",
        }
        place = f"continues from {last[0].name}, the last good checkpoint" if last else "starts again"
        return f"Run it again with {', or '.join(filter(ways.get, ways))}. It then {place}."

    def _advice_on_memory(self) -> str:
        stage, cluster = self.stage, self.config.cluster
        ways = {
            "train.micro_batch_tokens=auto": stage.micro_batch_tokens != "auto",
            "train.activation_checkpointing=true": not stage.activation_checkpointing,
            f"cluster.zero={cluster.zero + 1}": cluster.workers > 1
            and cluster.pipeline_stages == 1
            and cluster.zero < 3,
            "more workers": True,
        }
        return (
            f"Try {', '.join(filter(ways.get, ways))} or a smaller model; `polymt check` shows what each layout needs."
        )

    def _trained_model(self) -> SavedModel:
        saved, stage = checkpoint.scheduled_checkpoints(self.folder), self.stage
        if stage.result == "average":
            return average([one.model for one in saved[-stage.keep_checkpoints :]], self.folder / "average")
        return ((stage.result == "best" and checkpoint.best_of(saved)) or saved[-1]).model
