"""A run as a chain of SLURM jobs, one for each stage; and a sweep as an array."""

import math
from pathlib import Path

from polymt.core.config.load import config_from_values, load_site, save_config
from polymt.core.config.recipe import Recipe
from polymt.core.config.schema import Config
from polymt.core.config.site import Resources, Site
from polymt.core.console import say, warn
from polymt.core.errors import PolymtError, suggest
from polymt.core.files import CONFIG, RUN_FORMAT, read_versioned, write_bytes, write_json
from polymt.data.download import missing_downloads
from polymt.data.prepare.estimate import corpus_sizes
from polymt.data.prepare.folder import existing_data, is_complete
from polymt.data.shards.manifest import MANIFEST
from polymt.distributed.slurm import jobs as slurm
from polymt.pipeline.check import outlook_of
from polymt.pipeline.folder import exclusive, refuse_changes, unfinished_stages
from polymt.pipeline.initial import models_to_download, starting_model, tokenizer_source
from polymt.pipeline.run import PREPARE
from polymt.pipeline.stages import KINDS
from polymt.pipeline.sweep import Sweep

JOBS, TRIALS = "jobs.json", "trials"
_TEXT_PER_CORE = 1 << 30  # bytes; a few minutes' work, so that another node would save little


def submitted_jobs(run: Path) -> dict[str, str]:
    """The last submission's job for each stage."""
    path = run / "slurm" / JOBS
    return read_versioned(path, RUN_FORMAT)["jobs"] if path.exists() else {}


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


def _needs_preparing(config: Config) -> bool:
    if not isinstance(config.data, Recipe) or not (config.run_dir / PREPARE / MANIFEST).exists():
        return isinstance(config.data, Recipe)
    recipe = config.data.adapting(tokenizer_source(config, starting_model(config)))
    return not is_complete(recipe, existing_data(recipe, config.run_dir / PREPARE))


def _check(config: Config, dry_run: bool = False) -> None:
    """A dry run downloads nothing, so it checks a config against a model only if that is at hand."""
    missing = models_to_download(config)
    if not missing:
        outlook_of(config)
    if isinstance(config.data, Recipe) and _needs_preparing(config) and (files := missing_downloads(config.data)):
        missing.append(f"{len(files)} files")
    if missing:
        message = f"compute nodes cannot download {' and '.join(missing)}. Run `polymt fetch` first."
        if not dry_run:
            raise PolymtError(message)
        warn(message)


def refuse_queued(folder: Path) -> None:
    states = slurm.job_states(list(submitted_jobs(folder).values()))
    if active := [job for job, state in states.items() if state not in slurm.ENDED]:
        raise PolymtError(f"{folder} already has jobs in the queue. To replace them: scancel {' '.join(active)}")


def _nodes_to_prepare(config: Config, site: Site) -> int:
    assert isinstance(config.data, Recipe)
    return (
        math.ceil(sum(sum(size.text_bytes) for size in corpus_sizes(config.data)) / (site.cpus * _TEXT_PER_CORE)) or 1
    )


def _scripts(config: Config, site: Site, folder: Path) -> dict[str, str]:
    kinds: dict[str, str] = {name: config.stages[name].kind for name in unfinished_stages(config)}
    kinds = ({PREPARE: PREPARE} if _needs_preparing(config) else {}) | kinds
    scripts = {}
    for name, kind in kinds.items():
        resources = site.resources(name, kind, _nodes_to_prepare(config, site) if kind == PREPARE else 1)
        arguments = [str(folder / CONFIG), *_layout(config, name, kind, resources), "--only", name]
        scripts[name] = slurm.batch_script(site, resources, name, folder, arguments)
    return scripts


def submit(config: Config, site_file: Path, dry_run: bool) -> None:
    site, folder = load_site(site_file), config.run_dir / "slurm"
    known = {PREPARE, *KINDS, *config.stages}
    for name in site.stages.keys() - known:
        raise PolymtError(f"{site_file}: stages.{name} is no stage or kind of stage; {suggest(name, known)}")
    refuse_queued(config.run_dir)
    refuse_changes(config)
    _check(config, dry_run)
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


def submit_sweep(sweep: Sweep, site_file: Path) -> None:
    """A trial is one job, with what the site gives a train stage."""
    site, folder = load_site(site_file), sweep.folder / "slurm"
    resources = site.resources(sweep.trials[0].judged_stage, "train")
    layouts = {tuple(_layout(trial.config, TRIALS, "train", resources)) for trial in sweep.trials}
    if len(layouts) > 1:
        raise PolymtError("the trials of an array have one number of workers, which the site file sets")
    for trial in sweep.trials:
        _check(trial.config)
    script = slurm.batch_script(site, resources, TRIALS, folder, [str(sweep.folder), *layouts.pop()], len(sweep.trials))
    write_bytes(folder / slurm.ENVIRONMENT, slurm.environment_script(site).encode(), is_private=True)
    write_bytes(folder / f"{TRIALS}.sbatch", script.encode())
    _queue_all(folder, [TRIALS])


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
