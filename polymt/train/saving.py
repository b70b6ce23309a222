"""Committing a checkpoint once every rank has written its share."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path

from polymt.files import written_aside
from polymt.layout import checkpoint_folder
from polymt.store.lora import Adapter
from polymt.store.saved import SavedModel
from polymt.stream import windows
from polymt.train.checkpoint import Checkpoint, Progress
from polymt.train.job import TrainJob
from polymt.train.log import MetricsLog
from polymt.train.rank import Rank, WrittenShare
from polymt.train.team import Team


class PendingCheckpoint:
    """The ranks begin to write at once. If `cleanup` ends before `commit`, their files are deleted."""

    def __init__(
        self, job: TrainJob, team: Team, folder: Path, progress: Progress, scheduled: bool, cleanup: ExitStack
    ) -> None:
        self._job, self._team, self._progress, self._scheduled = job, team, deepcopy(progress), scheduled
        self._final, self._renaming = checkpoint_folder(folder, progress.step), cleanup.enter_context(ExitStack())
        self._aside = self._renaming.enter_context(written_aside(self._final))
        self._aside.mkdir()
        self._written: list[WrittenShare] = []
        self._ranks = len(team.start(Rank.begin_writing, self._aside).wait())

    def note(self, written: Sequence[WrittenShare | None]) -> bool:
        """Whether all ranks have now finished."""
        self._written += filter(None, written)
        return len(self._written) == self._ranks

    def _adapter(self) -> Adapter | None:
        base, lora = self._job.init, self._job.stage.lora
        if not (base and lora):
            return None
        return Adapter(
            os.path.relpath(base.folder.resolve(), self._final.resolve()), base.fingerprint, lora.rank, lora.scale
        )

    def commit(self, log: MetricsLog, awaits_validation: bool = False) -> Checkpoint:
        """It waits for the ranks, unless they have finished. Then they must have no other work."""
        if len(self._written) < self._ranks:
            self.note(self._team.start(Rank.finish_writing).wait())
        weights, state = (
            {name: file for files in kind for name, file in sorted(files.items())}
            for kind in zip(*self._written, strict=True)
        )
        job = self._job
        with self._renaming:
            model = SavedModel(
                self._aside, job.shape.with_lora(None), job.history, dict(sorted(weights.items())), self._adapter()
            )
            model.describe(job.plan.tokenizer)
            log.flush_to_disk()
            stream = job.data_fingerprint, windows.VERSION
            Checkpoint(model, self._progress, self._scheduled, None, *stream, state, awaits_validation).describe()
        return Checkpoint.open(self._final)
