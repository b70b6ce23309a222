"""A checkpoint is a model's folder plus the optimizer's state by weight's name, and the stage's progress.

It records nothing about the layout that wrote it, so any layout can continue from it.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from polymt.core.config.stages import TrainStage
from polymt.core.console import warn
from polymt.core.errors import Damaged, PolymtError
from polymt.core.files import checkpoint_folder, checkpoint_folders, fingerprint, read_versioned, remove, write_json
from polymt.models.io.saved import SavedModel
from polymt.models.io.tensors import TensorFile, TensorFiles, TensorReader
from polymt.training.optim.base import Optimization

FORMAT = 2
STATE = "checkpoint.json"


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    optimization: Optimization = field(default_factory=Optimization)
    skipped_in_a_row: int = 0
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # TASK/LANGUAGE -> [loss, tokens] since the last row
    best: float | None = None  # of the validations so far
    since_best: int = 0
    first_loss: float | None = None
    last_loss: float | None = None
    wild_in_a_row: int = 0  # steps that `divergence.py` takes for a sign of it

    def validated(self, cost: float | None) -> None:
        is_best = cost is not None and (self.best is None or cost < self.best)
        self.best, self.since_best = (cost, 0) if is_best else (self.best, self.since_best + 1)


@dataclass(frozen=True)
class Checkpoint:
    model: SavedModel
    progress: Progress
    scheduled: bool  # False if it was written because the run was told to stop
    valid_loss: float | None  # or the negated score, where `valid_metric` names one
    data_fingerprint: str
    stream_version: int
    optimizer_files: TensorFiles
    awaits_validation: bool = False  # then `valid_loss` and `progress` do not know of it yet

    @property
    def folder(self) -> Path:
        return self.model.folder

    @property
    def optimizer_state(self) -> TensorReader:
        """Tensors named WEIGHT/NAME, with the names that the optimizer gives."""
        return TensorReader(self.folder, self.optimizer_files)

    def verify_what_is_left(self) -> None:
        """The optimizer's files may have been deleted, to save room."""
        self.model.verify()
        left = {name: file for name, file in self.optimizer_files.items() if (self.folder / name).exists()}
        TensorReader(self.folder, left).verify()

    def save_metadata(self) -> None:
        """Complete a model's folder whose optimizer files have been written."""
        state = asdict(self)
        del state["model"]
        write_json(self.folder / STATE, {"format": FORMAT, "checksum": fingerprint(state), **state})

    @classmethod
    def open(cls, folder: Path) -> Self:
        state = read_versioned(folder / STATE, FORMAT)
        del state["format"]
        if state.pop("checksum", None) != fingerprint(state):
            raise Damaged(f"{folder / STATE} is damaged: its checksum has changed")
        optimization = Optimization(**state["progress"]["optimization"])
        state["progress"] = Progress(**state["progress"] | {"optimization": optimization})
        state["optimizer_files"] = {name: TensorFile(**file) for name, file in state["optimizer_files"].items()}
        return cls(model=SavedModel.open(folder), **state)


def set_aside(folder: Path, because: str) -> None:
    remove(folder.with_name(f"{because}-{folder.name}"))
    folder.rename(folder.with_name(f"{because}-{folder.name}"))


def _damage(folder: Path) -> str | None:
    try:
        checkpoint = Checkpoint.open(folder)
        checkpoint.model.verify()
        checkpoint.optimizer_state.verify()
    except (Damaged, FileNotFoundError) as error:
        return str(error)
    return None


def latest_intact(stage_folder: Path, stage: TrainStage) -> Checkpoint | None:
    """Damaged checkpoints after it are renamed, not deleted. So are those after a damaged one that the result needs."""
    folders, reasons = checkpoint_folders(stage_folder), []
    scheduled = scheduled_checkpoints(stage_folder) if stage.result != "last" else []
    needed = scheduled[-stage.keep_checkpoints :] if stage.result == "average" else filter(None, [best_of(scheduled)])
    usable = list(folders)
    for checkpoint in needed:
        if checkpoint.folder in usable and (reason := _damage(checkpoint.folder)):
            usable, reasons = usable[: usable.index(checkpoint.folder)], [reason]
    while usable and (reason := _damage(usable[-1])):
        usable, reasons = usable[:-1], [*reasons, reason]
    if reasons and not usable and folders[0] > checkpoint_folder(stage_folder, stage.checkpoint_every):
        raise PolymtError(f"{reasons[0]}, and no earlier checkpoint is whole. Delete {stage_folder} to train it again.")
    for reason in reasons:
        warn(f"{reason}. Continuing from {usable[-1].name if usable else 'the start'} instead.")
    for folder in folders[len(usable) :]:
        set_aside(folder, "damaged")
    return Checkpoint.open(usable[-1]) if usable else None


def scheduled_checkpoints(stage_folder: Path) -> list[Checkpoint]:
    readable = []
    for folder in checkpoint_folders(stage_folder):
        try:
            readable.append(Checkpoint.open(folder))
        except (Damaged, FileNotFoundError) as error:
            warn(str(error))
    return [checkpoint for checkpoint in readable if checkpoint.scheduled]


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    validated = [checkpoint for checkpoint in checkpoints if checkpoint.valid_loss is not None]
    return min(validated, key=lambda checkpoint: checkpoint.valid_loss or 0.0, default=None)


def prune(stage_folder: Path, keep: int) -> None:
    """Keep the newest, the last scheduled ones and the best. So stops never change which scheduled ones remain."""
    scheduled = scheduled_checkpoints(stage_folder)
    kept = {checkpoint.folder for checkpoint in [*scheduled[-keep:], best_of(scheduled)] if checkpoint}
    folders = checkpoint_folders(stage_folder)
    for folder in folders[: -1 if len(kept) > 1 else -2]:  # there is always one to fall back on
        if folder not in kept:
            remove(folder)
