"""A site file: how to ask one SLURM cluster for nodes."""

from typing import Annotated, Any, Self

import regex
from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, field_validator, model_validator

from polymt.core.config.section import Section

# What goes into an #SBATCH line must not be able to end it.
ShellWord = Annotated[str, StringConstraints(pattern=r"^[\w.,:@+-]+$"), Field(coerce_numbers_to_str=True)]
Directive = Annotated[str, StringConstraints(pattern=r"^-[^\r\n]+$")]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]

_TIME = regex.compile(r"(?<d>\d+)-(?<h>\d+)(:(?<m>\d+)(:(?<s>\d+))?)?|((?<h>\d+):(?=\d+:))?(?<m>\d+)(:(?<s>\d+))?")


class Resources(Section, stored_as="Resources"):
    partition: ShellWord | None = None
    """SLURM's."""
    account: ShellWord | None = None
    """SLURM's."""
    nodes: PositiveInt = 1
    """For each job."""
    gpus: NonNegativeInt = 0
    """For each node."""
    cpus: PositiveInt = 4
    """For each node."""
    memory: ShellWord | None = None
    """For each node."""
    time: ShellWord = "4:00:00"
    """A job that reaches it checkpoints, and queues itself again."""
    grace: Annotated[int, Field(ge=10, le=65535)] = 300
    """Seconds before the limit at which a job stops. A step and a checkpoint must fit in it."""
    directives: list[Directive] = []
    """More `#SBATCH` options, such as `[--constraint=h100]`."""

    @field_validator("time")
    @classmethod
    def _a_slurm_time(cls, time: str) -> str:
        if not _TIME.fullmatch(time):
            raise ValueError(f"'{time}' is not a time; write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS")
        return time

    @model_validator(mode="after")
    def _time_to_work(self) -> Self:
        parts = _TIME.fullmatch(self.time).groupdict(default="0")
        seconds = ((int(parts["d"]) * 24 + int(parts["h"])) * 60 + int(parts["m"])) * 60 + int(parts["s"])
        if seconds <= self.grace + 30:  # SLURM may signal 30 seconds early
            raise ValueError(f"a time of {self.time} ({seconds} seconds) leaves none before the grace of {self.grace}")
        if self.cpus < self.gpus:
            raise ValueError(f"{self.gpus} GPUs on a node need at least as many cpus, not {self.cpus}")
        return self


class Site(Resources, stored_as="Site"):
    setup: list[str] = []
    """Shell lines to run first, such as `module load cuda`."""
    env: dict[Variable, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}
    """Variables. Their values stay text, so 1.10 is not 1.1."""
    interface: ShellWord | None = None
    """The network interface between nodes, such as `ib0`. By default, the host name's."""
    launcher: str | None = None
    """A prefix such as `apptainer exec --nv polymt.sif`. Only the batch script calls SLURM."""
    python: str | None = None
    """The interpreter inside the job. By default, the one that submits."""
    stages: dict[str, Resources] = {}
    """By a stage's name or kind. By default `data` (preparing), `export` and `baseline` get no GPU."""

    @model_validator(mode="before")
    @classmethod
    def _stages_inherit_from_the_site(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("stages"), dict):
            return given
        shared = {key: value for key, value in given.items() if key in Resources.model_fields}
        stages = {
            name: shared | resources if isinstance(resources, dict) else resources
            for name, resources in given["stages"].items()
        }
        return given | {"stages": stages}

    def resources(self, name: str, kind: str, useful_nodes: int = 1) -> Resources:
        """Unless the site file says otherwise, work that needs no GPU gets none, and at most `useful_nodes`."""
        on_cpus = self.model_copy(update={"nodes": min(self.nodes, useful_nodes), "gpus": 0})
        default = on_cpus if kind in ("data", "export", "baseline") else self
        return self.stages.get(name) or self.stages.get(kind) or default
