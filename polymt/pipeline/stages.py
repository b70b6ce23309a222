"""Each kind of stage: what it depends on, how it is run, and what it leaves for the next."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from polymt.backtranslate.plan import with_synthetic
from polymt.backtranslate.stage import back_translate, synthetic_corpora
from polymt.cluster.workers import Workers
from polymt.config.languages import is_task
from polymt.config.schema import BacktranslateStage, Config, EvaluateStage, ExportStage, TrainStage
from polymt.console import say, warn
from polymt.corpus.manifest import Corpus, PreparedData, fingerprint_of
from polymt.corpus.report import warn_of_overlap
from polymt.errors import PolymtError, WorkersLost
from polymt.evaluate.job import Evaluation
from polymt.evaluate.stage import evaluate
from polymt.files import checksum, fingerprint, write_json
from polymt.layout import MIXTURE, checkpoint_folders
from polymt.model.shape import Shape
from polymt.model.store import SavedModel
from polymt.model.transformer import EMBEDDING, frozen_parameters
from polymt.pipeline.export import export
from polymt.pipeline.folder import STARTING_MODEL
from polymt.stream.mixture import plan_mixture
from polymt.stream.windows import StreamPlan
from polymt.text.tokenizer import Tokenizer
from polymt.train import checkpoint
from polymt.train.job import TrainJob
from polymt.train.log import MetricsLog
from polymt.train.loop import train


@dataclass(frozen=True)
class Start:
    """What the stages before have left."""

    config: Config
    data: PreparedData
    corpora: list[Corpus]
    model: SavedModel | None = None

    def inputs(self, name: str) -> dict[str, str | None]:
        stage = self.config.stages[name]
        inputs = {
            "tokenizer": self.data.tokenizer.fingerprint,
            STARTING_MODEL: self.model.fingerprint if self.model else None,
        }
        if isinstance(stage, ExportStage):
            return inputs
        if isinstance(stage, EvaluateStage):
            sets = getattr(self.data, stage.split)
            return inputs | {s.title: fingerprint([(x, checksum(s.path(x))) for x in s.languages]) for s in sets}
        inputs["synthetic corpus"] = fingerprint_of(corpus for corpus in self.corpora if corpus.kind == "synthetic")
        return inputs | {f"corpus '{corpus.name}'": fingerprint_of([corpus]) for corpus in self.data.corpora}

    def as_begun(self, name: str, inputs: Collection[str]) -> "Start":
        """A stage keeps to the corpora that it began with, so that adding one to shared data disturbs no run."""
        added = [c.name for c in self.data.corpora if f"corpus '{c.name}'" not in inputs]
        if added and isinstance(self.config.stages[name], TrainStage | BacktranslateStage):
            warn(f"{name} began before {', '.join(added)} joined the data, and so does without")
        return replace(self, corpora=[corpus for corpus in self.corpora if corpus.name not in added])

    def after(self, name: str, result: dict[str, Any]) -> "Start":
        folder = self.config.run_dir / name
        if isinstance(stage := self.config.stages[name], BacktranslateStage):
            return replace(self, corpora=with_synthetic(self.corpora, stage, synthetic_corpora(folder)))
        return replace(self, model=SavedModel.open(folder / result["model"])) if "model" in result else self


def train_job(name: str, stage: TrainStage, start: Start) -> TrainJob:
    config, tokenizer = start.config, start.data.tokenizer
    shape = start.model.shape if start.model else Shape.of(config.model, len(tokenizer))
    shape = shape.for_tasks(stage.tasks, config.model)
    longest = (config.model.max_length or shape.max_length) - tokenizer.overhead
    streams = plan_mixture(stage, start.corpora, tokenizer.languages, longest)
    return TrainJob(
        name=name,
        stage=stage,
        seed=config.seed,
        shape=shape,
        dropout=config.model.dropout if stage.dropout is None else stage.dropout,
        plan=StreamPlan(streams, tokenizer.folder, longest, stage, (config.seed, name), shape.encoder_layers > 0),
        valid=start.data.valid,
        data_fingerprint=fingerprint([tokenizer.fingerprint, fingerprint_of(start.corpora)]),
        init=start.model,
    )


def _train_through_failures(job: TrainJob, folder: Path, workers: Workers, log: MetricsLog, max_restarts: int) -> None:
    """Restarts are counted since the last checkpoint, so that a run of weeks outlives any number of rare faults."""
    restarts, newest = 0, checkpoint_folders(folder)[-1:]
    while True:
        try:
            return train(job, folder, workers.launch, log)
        except WorkersLost as loss:
            restarts = restarts + 1 if checkpoint_folders(folder)[-1:] == newest else 1
            newest = checkpoint_folders(folder)[-1:]
            if restarts > max_restarts:
                raise PolymtError(f"{loss}. Gave up after {max_restarts} restarts (cluster.max_restarts).") from None
            warn(f"{loss}. Restarting from the last checkpoint ({restarts} of {max_restarts}).")


def _trained_model(stage: TrainStage, folder: Path) -> SavedModel:
    saved = checkpoint.scheduled_checkpoints(folder)
    if stage.result == "average":
        return checkpoint.average([one.model for one in saved[-stage.keep_checkpoints :]], folder / "average")
    return ((stage.result == "best" and checkpoint.best_of(saved)) or saved[-1]).model


def _warn_of_surprises(job: TrainJob, tokenizer: Tokenizer) -> None:
    name, stage, streams = job.name, job.stage, job.plan.streams
    for corpus, stream in {stream.corpus.name: stream for stream in streams if stream.too_long}.items():
        pairs = f"{stream.too_long:,} pairs of '{corpus}' that are longer than model.max_length"
        if is_task(stream.target):
            warn(f"{name}: cutting the source of {pairs}, and skipping those whose target is too long")
        else:
            warn(f"{name}: skipping {pairs}")
    epochs = max(stream.share * stage.total_steps * stage.batch_tokens / stream.tokens for stream in streams)
    if stage.unimax and epochs > 1.01 * stage.unimax:
        warn(f"{name}: its budget and weights repeat some text {epochs:.1f} times, though unimax is {stage.unimax:g}")
    learnt = {language for direction in (job.init.history.supervised if job.init else ()) for language in direction}
    new = sorted(tokenizer.scheme.related.keys() - learnt)
    if new and f"{EMBEDDING}.weight" in frozen_parameters(job.shape, stage.freeze):
        warn(f"{name}: the embeddings are frozen, so the new tags and pieces of {', '.join(new)} cannot be learnt")


def run_stage(name: str, start: Start, workers: Workers, log: MetricsLog) -> dict[str, Any]:
    """Run or resume a stage. Returns the result to record."""
    config, stage, folder = start.config, start.config.stages[name], start.config.run_dir / name
    for corpus in start.corpora if isinstance(stage, TrainStage | BacktranslateStage) else ():
        corpus.check_shards()
    if start.model:
        start.model.verify()
    if isinstance(stage, TrainStage):
        job = train_job(name, stage, start)
        _warn_of_surprises(job, start.data.tokenizer)
        say(f"{name}: training for {stage.total_steps:,} steps of {stage.batch_tokens:,} tokens", style="bold")
        write_json(
            folder / MIXTURE,
            [
                {"task": s.task, "languages": s.label, "corpus": s.corpus.name, "share": s.share}
                for s in job.plan.streams
            ],
        )
        _train_through_failures(job, folder, workers, log, config.cluster.max_restarts)
        return {"model": str(_trained_model(stage, folder).folder.relative_to(folder))}

    assert start.model is not None
    if isinstance(stage, ExportStage):
        for format_ in stage.formats:
            export(start.model, folder / format_, format_, stage.quantization)
        return {}
    say(f"{name}: {'back-translating' if isinstance(stage, BacktranslateStage) else 'evaluating'}", style="bold")
    with workers.for_model() as task_map:
        if isinstance(stage, BacktranslateStage):
            back_translate(stage, folder, start.model, start.corpora, config.seed, workers.device, task_map)
        else:
            sets = getattr(start.data, stage.split)
            for held_out in sets:
                warn_of_overlap(start.data, held_out)
            none_found = None if config.model.init else 0  # a starting model's own data is not searched
            overlap = {each.name: max(start.data.overlap(each).values(), default=0) or none_found for each in sets}
            evaluate(name, Evaluation(stage, folder, start.model, workers.device), sets, overlap, task_map)
    return {}
