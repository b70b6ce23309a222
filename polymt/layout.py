"""Where things are in a run folder."""

from pathlib import Path

RUN_FORMAT = 1
CONFIG, MIXTURE = "config.yaml", "mixture.json"
RUN_RECORD, STAGE_RECORD = "run.json", "stage.json"
EVALUATION_RECORD = "evaluation.json"  # in the folder of an evaluation outside any run
INITIAL_MODEL = "initial.model"  # no stage can have a dot in its name


def checkpoint_folder(stage_folder: Path, step: int) -> Path:
    return stage_folder / "checkpoints" / f"step-{step:09d}"


def checkpoint_folders(stage_folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((stage_folder / "checkpoints").glob("step-*"))


def run_holding(folder: Path) -> Path | None:
    """The run that a model's folder lies in."""
    return next((parent for parent in folder.resolve().parents[:3] if (parent / RUN_RECORD).is_file()), None)
