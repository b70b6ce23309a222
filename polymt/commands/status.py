"""A run's stages, progress, jobs and latest scores."""

from datetime import timedelta
from pathlib import Path

from polymt.config.load import load_config
from polymt.config.stages import Stage, TrainStage
from polymt.console import print_table
from polymt.corpus.manifest import MANIFEST
from polymt.errors import PolymtError
from polymt.evaluate.table import Results, print_results, saved_scores
from polymt.files import read_versioned
from polymt.layout import CONFIG, RUN_FORMAT
from polymt.pipeline.folder import is_busy
from polymt.slurm import jobs as slurm
from polymt.stages.record import StageRecord
from polymt.train.log import Row, read_metrics

JOBS = "jobs.json"


def submitted_jobs(run: Path) -> dict[str, str]:
    """The last submission's job for each stage."""
    path = run / "slurm" / JOBS
    return read_versioned(path, RUN_FORMAT)["jobs"] if path.exists() else {}


def _progress(stage: Stage, rows: list[Row], running: bool) -> str:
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


def _last_error(log: Path) -> str | None:
    """The log's last error, unless a later attempt has written much since."""
    lines = log.read_text(errors="replace").splitlines()[-20:] if log.exists() else []
    return next((line for line in reversed(lines) if line.startswith("error:")), None)


def print_status(run: Path) -> None:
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
        state = "finished" if finished else "waiting" if not begun else "running" if busy else "stopped"
        state = "diverged" if name in stages and record and record.diverged else state
        own_rows = [row for row in metrics if row["stage"] == name]
        progress = _progress(stages[name], own_rows, state == "running") if name in stages else ""
        job_state = states.get(jobs.get(name, ""), "ended")
        rows.append(
            [name, state, progress, *([f"{jobs[name]} {job_state.lower()}" if name in jobs else ""] * bool(jobs))]
        )
        log = slurm.log_path(run / "slurm", name)
        if not finished and job_state in ("FAILED", "ended") and (error := _last_error(log)):
            errors.append(f"{log}: {error}")
    print_table(str(run), ["stage", "state", "progress", *["job"] * bool(jobs)], rows, text_columns=4)
    for error in errors:
        print(error)
    for name in reversed(stages):
        if scores := saved_scores(run / name):
            print_results(name, Results(scores), each_direction=False)
            break
