"""The run folder, and the records by which a stage is skipped, resumed or refused."""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from polymt.core.config.load import Settings, save_config
from polymt.core.config.schema import Config
from polymt.core.config.section import current_defaults, differences
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.core.files import (
    CONFIG,
    INITIAL_MODEL,
    RUN_FORMAT,
    RUN_RECORD,
    TRAIN_RECORD,
    expanded,
    folder_made,
    read_versioned,
    sweep,
    write_bytes,
    write_json,
)
from polymt.data.shards.remote import is_url
from polymt.data.store import StoredFolder
from polymt.pipeline.stages import stage_named
from polymt.pipeline.stages.base import Fingerprints, StageKind, StageRecord

_LOCK = ".lock"


def local_folder(place: str) -> Path:
    """Where a run works. For one in an object store, that is a copy in the cache."""
    if not is_url(place):
        return expanded(place).resolve()
    stored = StoredFolder.at(place)
    with exclusive(stored.folder):
        stored.fetch()
    return stored.folder


def checked_config(settings: Settings) -> Config:
    """A run that has begun keeps the defaults that it began with. One in an object store is first fetched."""
    if is_url(place := str(settings.values.get("run_dir"))):
        settings.values["run_dir"] = str(local_folder(place))
    record = Path(str(settings.values.get("run_dir"))) / RUN_RECORD
    return settings.check(Config, read_versioned(record, RUN_FORMAT)["defaults"] if record.exists() else None)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """A thread that holds the folder may ask for it again."""
    with folder_made(folder):
        # `is_busy` holds it for a moment.
        lock = filelock.FileLock(folder.resolve() / _LOCK, timeout=1, is_singleton=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise PolymtError(f"{folder} is busy: another polymt is working in it") from None
        try:
            yield
        except BaseException:
            if lock.lock_counter == 1 and [path.name for path in folder.glob("*")] == [_LOCK]:
                (folder / _LOCK).unlink()
            raise
        finally:
            lock.release()


def is_busy(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / _LOCK, blocking=False):
            return False
    except OSError as error:  # a reader may not be allowed to write here
        return isinstance(error, filelock.Timeout)


def _changed(folder: Path, changes: list[str]) -> PolymtError:
    return PolymtError(
        f"the stage '{folder.name}' has changed since it was run: {'; '.join(changes)}. "
        f"Change it back, use another run_dir, or delete {folder} to do it again."
    )


def refuse_changes(config: Config) -> None:
    """Stages that have begun must have the settings that they began with, or a longer budget."""
    if not (config.run_dir / RUN_RECORD).exists():
        for name in (CONFIG, "metrics.jsonl", INITIAL_MODEL, *config.stages):
            if (config.run_dir / name).exists():
                raise PolymtError(f"{config.run_dir / name} exists, and polymt did not make it. Use another run_dir.")
    for name in config.stages:
        if record := StageRecord.read(config.run_dir / name):
            stage = stage_named(name, config)
            saved, now = stage.with_added_keys(record.settings), stage.settings()
            free = stage.free_after_diverging() if record.diverged else ()
            changes = list(differences(saved | {key: now[key] for key in free}, now))
            if (stage.budget or 0) < (record.steps or 0):
                changes.append(f"its budget was {record.steps:,} and is now shorter")
            if changes:
                raise _changed(config.run_dir / name, changes)


def unfinished_stages(config: Config) -> list[str]:
    """The first stage with work left, and all after it."""

    def finished(name: str) -> bool:
        record, stage = StageRecord.read(config.run_dir / name), stage_named(name, config)
        if record is None or record.result is None:
            return False
        return record.steps == stage.budget and not stage.damage(record.result)

    return list(itertools.dropwhile(finished, config.stages))


class RunFolder:
    """Open it only under `exclusive`."""

    def __init__(self, config: Config) -> None:
        self.config, self.path = config, config.run_dir
        refuse_changes(config)
        sweep(self.path)
        saved: dict[str, Any] = {"id": uuid.uuid4().hex, "defaults": current_defaults()}
        if (self.path / RUN_RECORD).exists():
            saved = read_versioned(self.path / RUN_RECORD, RUN_FORMAT)
        self.id: str = saved["id"]
        write_json(self.path / RUN_RECORD, saved | {"format": RUN_FORMAT, "stages": list(config.stages)})
        self._accept_longer_budgets(saved.get("stages", []))

    def save_config(self, data: Path) -> None:
        """Prepared data that is kept elsewhere appears as a link."""
        link = self.path / "data"
        if link.resolve() != data.resolve() and (link.is_symlink() or not link.exists()):
            link.unlink(missing_ok=True)
            link.symlink_to(data)
        record = read_versioned(self.path / RUN_RECORD, RUN_FORMAT)
        was_chosen = (self.path / TRAIN_RECORD).exists()  # by `polymt train`, so its config shows only the choices
        save_config(self.config, self.path / CONFIG, record["defaults"] if was_chosen else None)
        write_json(self.path / RUN_RECORD, record | {"run_dir": str(self.path)})  # which tells a copy from an edit

    def _accept_longer_budgets(self, previous: list[str]) -> None:
        """`previous` are the last run's stages, some of which may now be turned off."""
        names = list(self.config.stages)
        for place, name in enumerate(names):
            record, steps = StageRecord.read(self.path / name), stage_named(name, self.config).budget
            if record and record.steps != steps:
                warn(f"{name}: the budget grew from {record.steps:,} to {steps:,}; the schedule stretches")
                dropped = [stage for stage in itertools.dropwhile(name.__ne__, previous) if stage not in names]
                for later in reversed(names[place + 1 :] + dropped):
                    self._set_aside(later, f"it started from the shorter '{name}'")
                replace(record, steps=steps, result=None).write(self.path / name)

    def _set_aside(self, name: str, reason: str) -> None:
        if (self.path / name).exists():
            temporary = next(path for n in itertools.count(1) if not (path := self.path / f"{name}.old-{n}").exists())
            if (self.path / "metrics.jsonl").exists():
                write_bytes(self.path / name / "metrics.jsonl", (self.path / "metrics.jsonl").read_bytes())
            (self.path / name).rename(temporary)
            warn(f"{name} will be run again, because {reason}. Its results are kept in {temporary}")

    def refuse_other_inputs(self, stage: StageKind, inputs: Fingerprints) -> None:
        before = record.inputs if (record := StageRecord.read(stage.folder)) else {}
        if changed := [what for what in before if before[what] != inputs.get(what)]:
            raise _changed(stage.folder, [f"it had another {what}" for what in changed[:5]])

    def record(self, stage: StageKind, inputs: Fingerprints) -> StageRecord:
        """The stage's record, or a new one if it has not begun. It has a result only if nothing is left to do."""
        self.refuse_other_inputs(stage, inputs)
        record = StageRecord.read(stage.folder)
        if record is None:
            return StageRecord(stage.settings(), inputs, stage.budget)
        if record.diverged:
            return replace(record, settings=stage.settings())
        if record.result is not None and (damage := stage.damage(record.result)):
            warn(f"{damage}. {stage.name} had finished, and its last work will be done again.")
            return replace(record, inputs=inputs if stage.takes_new_inputs else record.inputs, result=None)
        if stage.takes_new_inputs and inputs != record.inputs:
            return replace(record, inputs=inputs, result=None)
        return record
