"""`kind: train`."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from polymt.core.config.languages import is_text_to_text
from polymt.core.config.schema import Config
from polymt.core.config.stages import TrainStage
from polymt.core.config.training import BUDGETS
from polymt.core.console import say, warn
from polymt.core.errors import Damaged, Diverged, OutOfMemory, PolymtError, WorkersLost
from polymt.core.files import MIXTURE, checkpoint_folders, fingerprint, write_json
from polymt.core.registry import MULTIMODAL
from polymt.data.loader.sampler import Stream, in_steps, names_matching, plan_mixture
from polymt.data.loader.windows import StreamPlan
from polymt.data.shards.manifest import HeldOutSet, fingerprint_of
from polymt.data.text.tokenizer import Tokenizer
from polymt.distributed.workers import Workers
from polymt.models.config import ModelConfig
from polymt.models.io.edit import average
from polymt.models.io.saved import History, SavedModel, model_of, with_baseline
from polymt.models.layers.parts import EMBEDDING
from polymt.models.pipeline import layers_of
from polymt.models.weights import frozen_parameters, parameter_sizes
from polymt.pipeline.stages.base import Mixture, Plan, StageKind, StageRecord, StageResult, StageStart
from polymt.pipeline.stages.rivals import handed_on
from polymt.training import checkpoint
from polymt.training.job import TrainJob
from polymt.training.logging.metrics import MetricsLog
from polymt.training.loop import train
from polymt.training.planning import require_memory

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


def _new_languages(streams: list[Stream], tokenizer: Tokenizer, history: History) -> list[str]:
    """Those of the streams whose tags or pieces the model has yet to learn."""
    learnt = {language for direction in history.supervised | history.synthetic for language in direction}
    used = {language for stream in streams for language in (*stream.sources, stream.target)}
    return [] if tokenizer.template.chat else sorted(used.intersection(tokenizer.template.related) - learnt)


class _SetUp(NamedTuple):
    stage: TrainStage  # with its budget in steps or tokens, and with nothing left to `auto` in its LoRA
    model_config: ModelConfig
    longest: int
    streams: list[Stream]
    new_languages: list[str]
    pretrained: dict[Path, Any]  # the parts of new modality encoders, by where the run keeps its copy


def _set_up(stage: TrainStage, config: Config, before: Plan) -> _SetUp:
    """For planning and for running alike."""
    model_config = before.model_config.for_tasks(stage.tasks, config.model)
    longest = (config.model.max_length or model_config.max_length) - (before.tokenizer or Tokenizer).overhead
    stage = in_steps(stage, before.corpora, before.languages, longest)
    streams, pretrained = plan_mixture(stage, before.corpora, before.languages, longest), {}
    if modalities := {stream.modality for stream in streams if stream.modality}:
        add_encoders = MULTIMODAL["add_encoders"]
        model_config, pretrained = add_encoders(modalities, stage, model_config, config.model, config.run_dir)
    new = _new_languages(streams, before.tokenizer, before.history) if before.tokenizer else []
    if stage.lora and stage.lora.embeddings == "auto":
        stage = stage.model_copy(update={"lora": stage.lora.model_copy(update={"embeddings": bool(new)})})
    return _SetUp(stage, model_config, longest, streams, new, pretrained)


def train_job(name: str, stage: TrainStage, start: StageStart) -> TrainJob:
    config, tokenizer, model = start.config, start.data.tokenizer, start.model
    model_config = model.config if model else ModelConfig.of(config.model, len(tokenizer))
    before = Plan(
        tokenizer, tokenizer.languages, start.corpora, {}, model_config, model.history if model else History()
    )
    stage, model_config, longest, streams, _, pretrained = _set_up(stage, config, before)
    has_encoder, key = model_config.encoder_layers > 0, (config.seed, name)
    return TrainJob(
        name=name,
        stage=stage,
        seed=config.seed,
        model_config=model_config,
        dropout=config.model.dropout if stage.dropout is None else stage.dropout,
        plan=StreamPlan(streams, tokenizer.folder, longest, stage, key, has_encoder, model_config.modalities),
        valid=start.data.valid,
        data_fingerprint=fingerprint([tokenizer.fingerprint, fingerprint_of(start.corpora)]),
        init=model,
        pretrained=[part.kept_in(folder).weights for folder, part in pretrained.items()],
        deadline=start.deadline,
        source_gain=config.model.source_gain,
    )


def _check_validation(stage: TrainStage, streams: list[Stream], valid: list[HeldOutSet]) -> None:
    validated = {s.task for s in streams for one in valid if {s.target, *s.sources[:1]} <= set(one.languages)}
    if (stage.result == "best" or stage.patience) and not validated:
        raise PolymtError("`result: best` and `patience` need a validation set in the recipe, in the stage's languages")
    if stage.valid_metric != "loss" and "translate" in stage.tasks and "translate" not in validated:
        raise PolymtError(f"`valid_metric: {stage.valid_metric}` needs a validation set in a trained direction")


def _warn_of_surprises(job: TrainJob) -> None:
    name, stage, streams = job.name, job.stage, job.plan.streams
    # A synthetic corpus has a part for each target, under one name.
    parts = {(stream.corpus.name, *stream.corpus.languages): stream for stream in streams if stream.too_long}
    for corpus, stream in {stream.corpus.name: stream for stream in parts.values()}.items():
        too_long = sum(part.too_long for part in parts.values() if part.corpus.name == corpus)
        pairs = f"{too_long:,} pairs of '{corpus}' that are longer than model.max_length"
        if is_text_to_text(stream.target):
            warn(f"{name}: cutting the source of {pairs}, and skipping those whose target is too long")
        else:
            warn(f"{name}: skipping {pairs}")
    epochs = max(stream.share * stage.total_steps * stage.batch_tokens / stream.tokens for stream in streams)
    if stage.unimax and epochs > 1.01 * stage.unimax:
        warn(f"{name}: its budget and weights repeat some text {epochs:.1f} times, though unimax is {stage.unimax:g}")


class Train(StageKind):
    stage: TrainStage
    reads_corpora = trains = True

    @property
    def budget(self) -> float:
        return self.stage.epochs or self.stage.total_steps

    def settings(self) -> dict[str, Any]:
        model = self.config.model
        of_stage = {key: value for key, value in super().settings().items() if key not in {*_FREE_TO_CHANGE, *BUDGETS}}
        of_stage["epochs"] = self.stage.epochs and "the budget"  # which may grow, but not change its unit
        return of_stage | {"model": model.model_dump(include={"dropout", *model.added_keys()}) | model.sizes}

    def with_added_keys(self, saved: dict[str, Any]) -> dict[str, Any]:
        return super().with_added_keys(saved) | {"model": self.config.model.with_added_keys(saved.get("model", {}))}

    def free_after_diverging(self) -> Collection[str]:
        return _AGAINST_DIVERGING if checkpoint_folders(self.folder) else self.settings().keys()

    def damage(self, result: StageResult) -> str | None:
        """Once a later stage has trained on from them, its weights are no longer read, and may have been deleted."""
        names = list(self.config.train_stages)
        later = [StageRecord.read(self.config.run_dir / name) for name in names[names.index(self.name) + 1 :]]
        try:
            model = model_of(self.folder, result)
            if not any(record and record.result is not None for record in later):
                model.verify()
                for last in checkpoint_folders(self.folder)[-1:]:
                    checkpoint.Checkpoint.open(last).verify_what_is_left()
        except (Damaged, FileNotFoundError) as error:
            return str(error)
        return None

    def plan(self, before: Plan) -> Plan:
        is_trained = bool(self.config.model.init or before.mixtures)
        if "span_corruption" in self.stage.tasks and before.tokenizer and not before.tokenizer.sentinels:
            raise PolymtError("span_corruption needs sentinels, which only a tokenizer that polymt trained has")
        if self.stage.lora and not is_trained:
            raise PolymtError("`lora` adapts a trained model: set model.init, or put a train stage before this one")
        stage, model_config, _, streams, new_languages, _ = _set_up(self.stage, self.config, before)
        if stage.lora and parameter_sizes(model_config).keys() - parameter_sizes(before.model_config).keys():
            raise PolymtError("`lora` cannot train the new stack or head that these tasks need")
        if stage.lora and model_config.architecture != "transformer":
            raise PolymtError("`lora` is for Transformers")
        most = sum(bool(layer.cost.multiply_adds) for layer in layers_of(model_config))
        wanted = self.config.cluster.pipeline_stages
        if wanted > most:
            raise PolymtError(f"this model can fill {most} pipeline stages, and not {wanted}")
        if "btmlm" in stage.tasks and len({stream.target for stream in streams}) < 2:
            raise PolymtError("btmlm needs text in at least two languages")
        if stage.consistency and model_config.is_prompted:
            raise PolymtError("`consistency` needs an encoder, and a language model has none")
        if stage.context and "translate" in stage.tasks and not any(stream.corpus.has_context for stream in streams):
            raise PolymtError("`context` needs a bitext whose entry in the recipe has `documents`")
        if stage.minimum_risk and stage.minimum_risk.metric == "simile" and not is_trained:
            raise PolymtError("simile needs trained embeddings: set model.init, or put a train stage before this one")
        frozen_parameters(model_config, stage.freeze, stage.lora)  # it refuses bad patterns
        uses_tags = before.tokenizer and not before.tokenizer.template.uses_prompts
        needs_tags = new_languages and uses_tags and not (before.mixtures or StageRecord.read(self.folder))
        if needs_tags and f"{EMBEDDING}.weight" in frozen_parameters(model_config, stage.freeze):
            new = ", ".join(new_languages)
            raise PolymtError(f"the tags of {new} are new, and frozen embeddings could not learn them")
        _check_validation(stage, streams, before.held_out["valid"])
        if stage.warmup > stage.total_steps:
            warn(f"{self.name}: its {stage.total_steps:,} steps end before its `warmup`, so it never reaches `lr`")
        return replace(
            before,
            model_config=model_config,
            history=before.history.plus((), (), tasks=stage.tasks),
            baseline=None,
            mixtures={**before.mixtures, self.name: Mixture(stage, streams)},
        )

    def check_whole_plan(self, plan: Plan) -> None:
        for pattern in self.stage.weights:  # `train.weights` may name a synthetic corpus that only later stages have
            names = {corpus.name for corpus in plan.corpora}
            names_matching(pattern, names, f"corpus for stages.{self.name}.weights called")

    def run(self, start: StageStart, workers: Workers, log: MetricsLog) -> StageResult:
        job = train_job(self.name, self.stage, start)
        if workers.device == "cpu" and not self.config.cluster.address:
            require_memory(job.model_config, job.stage, self.config.cluster)
        _warn_of_surprises(job)
        say(
            f"{self.name}: training for {job.stage.total_steps:,} steps of {self.stage.batch_tokens:,} tokens",
            style="bold",
        )
        shares = [
            {"task": s.task, "languages": s.label, "corpus": s.corpus.name, "share": s.share} for s in job.plan.streams
        ]
        write_json(self.folder / MIXTURE, shares)
        self._train_through_failures(job, workers, log)
        is_last = self.name == list(self.config.train_stages)[-1]
        return handed_on(job, self._trained_model(), self.folder, is_last, workers)

    def after(self, start: StageStart, result: StageResult) -> StageStart:
        return replace(start, model=with_baseline(model_of(self.folder, result), self.folder, result), baseline=None)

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
            "model.norm=pre": job.model_config.norm == "post" and not (last or job.init),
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
