"""The record by which a stage is skipped, resumed or refused."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from polymt.files import read_versioned, write_json
from polymt.layout import RUN_FORMAT, STAGE_RECORD

STARTING_MODEL = "starting model"  # among a stage's inputs

Fingerprints = dict[str, str | None]  # by what they stand for
Result = dict[str, Any]


@dataclass(frozen=True)
class StageRecord:
    settings: dict[str, Any]
    inputs: Fingerprints
    steps: float | None  # or epochs, where the settings say so
    result: Result | None = None  # None until the stage has finished
    diverged: bool = False  # then some of its settings may change

    @classmethod
    def read(cls, folder: Path) -> "StageRecord | None":
        if not (folder / STAGE_RECORD).exists():
            return None
        saved = read_versioned(folder / STAGE_RECORD, RUN_FORMAT)
        return cls(saved["settings"], saved["inputs"], saved["steps"], saved["result"], saved.get("diverged", False))

    def write(self, folder: Path) -> None:
        write_json(folder / STAGE_RECORD, {"format": RUN_FORMAT, **asdict(self)})
