"""A run as a chain of SLURM jobs, one for each stage."""

from pathlib import Path

from polymt.commands.check import outlook_of
from polymt.commands.status import JOBS, submitted_jobs
from polymt.config.load import config_from_values, load_site, to_yaml
from polymt.config.recipe import Recipe
from polymt.config.schema import Config
from polymt.config.site import Resources, Site
from polymt.console import say
from polymt.corpus.prepare import existing_data, is_complete
from polymt.corpus.sources import missing_downloads
from polymt.errors import PolymtError, suggest
from polymt.files import write_bytes, write_json
from polymt.layout import CONFIG, RUN_FORMAT
from polymt.pipeline.folder import exclusive, refuse_changes, unfinished_stages
from polymt.pipeline.initial import models_to_download, starting_model, tokenizer_source
from polymt.pipeline.run import PREPARE
from polymt.slurm import jobs as slurm
from polymt.stages import KINDS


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
        write_bytes(folder / CONFIG, to_yaml(config.resolved()).encode())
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
