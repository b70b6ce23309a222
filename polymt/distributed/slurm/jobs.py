"""Batch scripts, and the SLURM commands that the login node runs."""

import getpass
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import jinja2

from polymt.core.config.site import Resources, Site
from polymt.core.errors import PolymtError

ENDED = {
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
    "PREEMPTED",
}
ENVIRONMENT = "environment.sh"  # beside the scripts. Only its owner may read it, since it may hold tokens


def environment_script(site: Site) -> str:
    exports = [f"export {name}={shlex.quote(value)}" for name, value in site.env.items()]
    return "".join(f"{line}\n" for line in [*site.setup, *exports])


def log_path(folder: Path, stage: str) -> Path:
    return folder / f"{stage}.log"


def batch_script(
    site: Site, resources: Resources, stage: str, folder: Path, arguments: Sequence[str], array: int = 0
) -> str:
    """`folder` is the run's `slurm/`. `arguments` are those of `polymt slurm-task`. An `array` has so many jobs."""
    log = str(log_path(folder, stage))
    if set(log) & set('\n\r"\\'):
        raise PolymtError(f"SLURM cannot log to {log!r}: use a run_dir without quotes, backslashes or line breaks")
    run_name = "".join(letter if letter.isalnum() else "-" for letter in folder.parent.name)
    options = {
        "job-name": f"{run_name}-{stage}",
        "partition": resources.partition,
        "account": resources.account,
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": resources.cpus,
        "gres": f"gpu:{resources.gpus}" if resources.gpus else None,
        "mem": resources.memory,
        "time": resources.time,
        "signal": f"B:USR1@{resources.grace}",  # B: to the script alone, because USR1 would kill Ray
        "output": f'"{log.replace("%", "%%")}{".%a" if array else ""}"',
        "array": f"0-{array - 1}" if array else None,
        "open-mode": "append",  # or a requeue empties the log
    }
    directives = [f"--{name}={value}" for name, value in options.items() if value is not None]
    python = site.python or ("python3" if site.launcher else sys.executable)
    interface = ["--interface", site.interface] if site.interface else []
    command = shlex.join([python, "-m", "polymt", "slurm-task", *arguments, *interface])

    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    return templates.from_string(Path(__file__).with_name("job.sbatch.j2").read_text()).render(
        resources=resources,
        stage=stage,
        folder=folder,
        directives=[*directives, "--requeue", *resources.directives],
        environment=folder / ENVIRONMENT,
        command=f"{site.launcher} {command}" if site.launcher else command,
    )


def _call(*command: str) -> str:
    if not shutil.which(command[0]):
        raise PolymtError(f"there is no `{command[0]}` here. Submit from a login node, outside any container.")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise PolymtError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def queue(script: Path, after: str | None) -> str:
    """Returns the job's id. If the job before it fails, SLURM cancels this one."""
    dependency = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
    return _call("sbatch", "--parsable", *dependency, str(script)).split()[-1].partition(";")[0]


def cancel(jobs: Sequence[str]) -> None:
    _call("scancel", *jobs)


def job_states(jobs: Sequence[str]) -> dict[str, str]:
    """For the jobs that SLURM still remembers. `sacct` is not used, because many sites have no accounting."""
    if not jobs or not shutil.which("squeue"):
        return {}
    listing = _call("squeue", "--noheader", "--states=all", f"--user={getpass.getuser()}", "--format=%F %T")
    states = sorted(map(str.split, listing.splitlines()), key=lambda found: found[1] not in ENDED)
    return {job: state for job, state in states if job in jobs}  # an array has not ended while any of its jobs has not
