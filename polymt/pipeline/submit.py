"""A run as a chain of SLURM jobs, one for each stage; and a run's stages, jobs and latest scores."""

from datetime import timedelta
from pathlib import Path

from polymt.core.config.load import config_from_values, load_config, load_site, save_config
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Config
from polymt.core.config.site import Resources, Site
from polymt.core.config.stages import Stage, TrainStage
from polymt.core.console import print_table, say
from polymt.core.errors import PolymtError, suggest
from polymt.core.files import CONFIG, RUN_FORMAT, read_versioned, write_bytes, write_json
from polymt.data.download import missing_downloads
from polymt.data.prepare.folder import existing_data, is_complete
from polymt.data.shards.manifest import MANIFEST
from polymt.distributed.slurm import jobs as slurm
from polymt.pipeline.check import outlook_of
from polymt.pipeline.evaluation.results import Results, print_results, saved_scores
from polymt.pipeline.folder import exclusive, is_busy, refuse_changes, unfinished_stages
from polymt.pipeline.initial import models_to_download, starting_model, tokenizer_source
from polymt.pipeline.run import PREPARE
from polymt.pipeline.stages import KINDS
from polymt.pipeline.stages.base import StageRecord
from polymt.training.logging.metrics import MetricsRow, read_metrics

JOBS = "jobs.json"


def submitted_jobs(run: Path) -> dict[str, str]:
    """The last submission's job for each stage."""
    path = run / "slurm" / JOBS
    return read_versioned(path, RUN_FORMAT)["jobs"] if path.exists() else {}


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
            [name, state, progress, *([f"{jobs[name]} {job_state.lower()}" if name in jobs else ""] if jobs else [])]
        )
        log = slurm.log_path(run / "slurm", name)
        if not finished and job_state in ("FAILED", "ended") and (error := _last_error(log)):
            errors.append(f"{log}: {error}")
    print_table(str(run), ["stage", "state", "progress", *(["job"] if jobs else [])], rows, text_columns=4)
    for error in errors:
        print(error)
    for name in reversed(stages):
        if scores := saved_scores(run / name):
            print_results(name, Results(scores), each_direction=False)
            break


def _layout(config: Config, name: str, kind: str, resources: Resources) -> list[str]:
    """Overrides that fit the config to the job's allocation: a worker for each GPU, or at least one on each node."""
    on_gpus, trains = resources.gpus > 0 and config.cluster.device != "cpu", kind in KINDS and KINDS[kind].trains
    if on_gpus:
        workers = resources.nodes * resources.gpus
    else:
        workers = max(config.cluster.workers, resources.nodes) if trains else resources.nodes
    overrides = [f"cluster.workers={workers}", f"cluster.device={'cuda' if on_gpus else 'cpu'}"]
    if not trains:
        overrides += ["cluster.pipeline_stages=1"] + ([] if kind != PREPARE else ["cluster.threads=null"])
    elif config.cluster.device == "cuda" and not on_gpus:
        raise PolymtError(f"the config asks for GPUs, and the site file gives the job '{name}' none")
    try:
        cluster = config_from_values(config.resolved(), overrides).check(Config).cluster
    except PolymtError as error:
        raise PolymtError(f"the job '{name}' would have {workers} workers: {error}") from None
    if resources.nodes * (resources.cpus // (cluster.threads or 1)) < workers:
        raise PolymtError(f"the job '{name}' has too few CPUs for {workers} workers; raise the site's `cpus`")
    return overrides


def _scripts(config: Config, site: Site, folder: Path) -> dict[str, str]:
    kinds: dict[str, str] = {name: config.stages[name].kind for name in unfinished_stages(config)}
    recipe = config.data
    if isinstance(recipe, Recipe):
        recipe = recipe.adapting(tokenizer_source(config, starting_model(config)))
    if isinstance(recipe, Recipe) and not is_complete(recipe, existing_data(recipe, config.run_dir / "data")):
        if missing := missing_downloads(recipe):
            raise PolymtError(
                f"{len(missing)} files are missing, and compute nodes download nothing. Run `polymt fetch` first."
            )
        kinds = {PREPARE: PREPARE} | kinds
    scripts = {}
    for name, kind in kinds.items():
        resources = site.resources(name, kind)
        arguments = [str(folder / CONFIG), *_layout(config, name, kind, resources), "--only", name]
        scripts[name] = slurm.batch_script(site, resources, name, folder, arguments)
    return scripts


def submit(config: Config, site_file: Path, dry_run: bool) -> None:
    site, folder = load_site(site_file), config.run_dir / "slurm"
    known = {PREPARE, *KINDS, *config.stages}
    for name in site.stages.keys() - known:
        raise PolymtError(f"{site_file}: stages.{name} is no stage or kind of stage; {suggest(name, known)}")
    states = slurm.job_states(list(submitted_jobs(config.run_dir).values()))
    if active := [job for job, state in states.items() if state not in slurm.ENDED]:
        raise PolymtError(
            f"{config.run_dir} already has jobs in the queue. To replace them: scancel {' '.join(active)}"
        )
    refuse_changes(config)
    if missing := models_to_download(config):
        raise PolymtError(f"compute nodes cannot download {missing[0]}. Run `polymt fetch` first.")
    outlook_of(config)
    scripts = _scripts(config, site, folder)

    with exclusive(config.run_dir):
        # Jobs read this copy, so editing the config while they wait changes nothing.
        save_config(config, folder / CONFIG)
        write_bytes(folder / slurm.ENVIRONMENT, slurm.environment_script(site).encode(), is_private=True)
        for name, script in scripts.items():
            write_bytes(folder / f"{name}.sbatch", script.encode())
    if not scripts:
        say("Every stage has finished; there is nothing to submit.")
    elif dry_run:
        for name, script in scripts.items():
            print(f"==> {folder / name}.sbatch <==\n{script}")
    else:
        _queue_all(folder, list(scripts))


def _queue_all(folder: Path, names: list[str]) -> None:
    jobs: dict[str, str] = {}
    try:
        for name in names:
            jobs[name] = slurm.queue(folder / f"{name}.sbatch", after=next(reversed(jobs.values()), None))
    except PolymtError:
        if jobs:  # half a chain would look like a whole one
            slurm.cancel(list(jobs.values()))
        raise
    write_json(folder / JOBS, {"format": RUN_FORMAT, "jobs": jobs})
    for name, job in jobs.items():
        print(f"{name}: job {job}")
    say(f"Follow them with: polymt status {folder.parent}")
