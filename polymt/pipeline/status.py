"""A run's stages, checkpoints, jobs and latest scores."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median

from rich.filesize import decimal

from polymt.core.config.load import load_config
from polymt.core.config.stages import Stage, TrainStage
from polymt.core.console import print_table
from polymt.core.errors import Damaged, PolymtError
from polymt.core.files import CONFIG, checkpoint_folders
from polymt.data.shards.manifest import MANIFEST
from polymt.data.shards.remote import is_url
from polymt.data.store import StoredFolder
from polymt.distributed.slurm import jobs as slurm
from polymt.pipeline.evaluation.results import Results, print_results, saved_scores
from polymt.pipeline.folder import exclusive, is_busy
from polymt.pipeline.stages.base import StageRecord
from polymt.pipeline.submit import submitted_jobs
from polymt.pipeline.sweep import RECORD, Sweep
from polymt.pipeline.sweep_report import print_ranking
from polymt.training.checkpoint import Checkpoint
from polymt.training.logging.metrics import MetricsRow, read_metrics

_STEADY_ROWS = 10


def _progress(stage: Stage, rows: list[MetricsRow], running: bool) -> str:
    trained = [row for row in rows if row.get("loss") is not None]
    if not isinstance(stage, TrainStage) or not trained:
        return ""
    last = trained[-1]
    budget = f"{stage.epochs:g} epochs" if stage.epochs else f"{stage.total_steps:,}"
    parts = [f"step {last['step']:,} of {budget}", f"loss {last['loss']:.3f}"]
    parts += [f"validation {row['valid_loss']:.3f}" for row in rows if row.get("valid_loss") is not None][-1:]
    if running and last["tokens_per_s"] and stage.total_steps:
        left = (stage.total_steps - last["step"]) * stage.batch_tokens / last["tokens_per_s"]
        parts.append(f"{timedelta(seconds=round(left))} left")
    return ", ".join(parts)


def _state(begun: bool, finished: bool, busy: bool, is_stored: bool) -> str:
    if finished:
        return "finished"
    if not begun:
        return "waiting"
    if busy:
        return "running"
    return "unfinished" if is_stored else "stopped"  # a store does not tell whether a machine is at work on it


def _last_error(log: Path) -> str | None:
    """The log's last error, unless a later attempt has written much since."""
    lines = log.read_text(errors="replace").splitlines()[-20:] if log.exists() else []
    return next((line for line in reversed(lines) if line.startswith("error:")), None)


def _checkpoints(run: Path, name: str, stage: TrainStage) -> Iterator[list[str]]:
    for folder in checkpoint_folders(run / name):
        try:
            cost, files = Checkpoint.open(folder).valid_loss, [path.stat() for path in folder.rglob("*")]
        except FileNotFoundError:  # the run has just deleted it
            continue
        except Damaged:
            yield [str(folder.relative_to(run)), "damaged", "", ""]
            continue
        written = datetime.fromtimestamp(max(file.st_mtime for file in files)).isoformat(" ", "minutes")
        validation = "" if cost is None else f"{stage.valid_metric} {abs(cost):.3f}"
        yield [str(folder.relative_to(run)), validation, written, decimal(sum(file.st_size for file in files))]


def _seconds_left(stages: Mapping[str, Stage], metrics: list[MetricsRow], unfinished: Collection[str]) -> float | None:
    """Of training, at its latest speed. None before there is one, and for a budget in epochs."""
    speeds = [row["tokens_per_s"] for row in metrics if row.get("tokens_per_s")][-_STEADY_ROWS:]
    left = {name: stage for name, stage in stages.items() if name in unfinished and isinstance(stage, TrainStage)}
    if not (speeds and left and all(stage.total_steps for stage in left.values())):
        return None
    steps = {row["stage"]: row["step"] for row in metrics}
    return sum((stage.total_steps - steps.get(name, 0)) * stage.batch_tokens for name, stage in left.items()) / median(
        speeds
    )


def _records_of(url: str) -> Path:
    stored = StoredFolder.at(url, "status")
    with exclusive(stored.folder):
        stored.fetch(lambda name: name.endswith((".json", ".jsonl", ".yaml")))
    return stored.folder


def print_status(place: str) -> None:
    run = _records_of(place) if is_url(place) else Path(place)
    if (run / RECORD).exists():
        return print_ranking(Sweep.open(run.resolve()))
    saved = next((path for path in (run / CONFIG, run / "slurm" / CONFIG) if path.exists()), None)
    if saved is None and not (run / "data").exists():
        raise PolymtError(f"{run} is not a run folder")
    stages = load_config(saved).stages if saved else {}
    jobs, metrics, busy = submitted_jobs(run), read_metrics(run), is_busy(run)
    states = slurm.job_states(list(jobs.values()))

    rows, errors = [], []
    for name in ("data", *stages):
        if name == "data":
            begun, finished = (run / name).exists(), (run / name / MANIFEST).exists()
        else:
            record = StageRecord.read(run / name)
            begun, finished = record is not None, record is not None and record.result is not None
        state = _state(begun, finished, busy, is_url(place))
        state = "diverged" if name in stages and record and record.diverged else state
        own_rows = [row for row in metrics if row["stage"] == name]
        progress = _progress(stages[name], own_rows, state == "running") if name in stages else ""
        job_state = states.get(jobs.get(name, ""), "ended")
        rows.append(
            [name, state, progress, *([f"{jobs[name]} {job_state.lower()}" if name in jobs else ""] if jobs else [])]
        )
        log = slurm.log_path(run / "slurm", name)
        if not finished and job_state in ("FAILED", "ended") and (error := _last_error(log)):
            errors.append(f"{log}: {error}")
    print_table(place, ["stage", "state", "progress", *(["job"] if jobs else [])], rows, text_columns=4)
    for error in errors:
        print(error)
    if seconds := _seconds_left(stages, metrics, [name for name, state, *_ in rows if state != "finished"]):
        print(f"Training has {timedelta(seconds=round(seconds))} left at its latest speed, without the other stages.")
    trained = {name: stage for name, stage in stages.items() if isinstance(stage, TrainStage)}
    if saved_rows := [row for name, stage in trained.items() for row in _checkpoints(run, name, stage)]:
        header = ["folder", "validation", *([] if is_url(place) else ["written", "size"])]
        print_table("Checkpoints", header, [row[: len(header)] for row in saved_rows], text_columns=3)
    for name in reversed(stages):
        if scores := saved_scores(run / name):
            print_results(name, Results(scores), each_direction=False)
            break
