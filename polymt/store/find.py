"""What a MODEL argument means."""

from collections.abc import Sequence
from pathlib import Path

from polymt.errors import PolymtError
from polymt.files import read_versioned
from polymt.layout import INITIAL_MODEL, RUN_FORMAT, RUN_RECORD, STAGE_RECORD, checkpoint_folders
from polymt.store.saved import DESCRIPTION, SavedModel


def _weights_of_stage(folder: Path) -> Path | None:
    if not (folder / STAGE_RECORD).is_file():
        return None
    result = read_versioned(folder / STAGE_RECORD, RUN_FORMAT)["result"] or {}
    return folder / result["model"] if "model" in result else next(reversed(checkpoint_folders(folder)), None)


def find_model(path: Path) -> SavedModel:
    """A model's folder or checkpoint; a stage's result, or else its newest checkpoint; or a run's latest such stage."""
    if (path / DESCRIPTION).is_file():
        return SavedModel.open(path)
    if (path / RUN_RECORD).is_file():
        stages = [path / name for name in read_versioned(path / RUN_RECORD, RUN_FORMAT)["stages"]]
    elif (path / STAGE_RECORD).is_file():
        stages = [path]
    else:
        hint = ". It looks like a transformers model: `polymt import` it" * (path / "config.json").is_file()
        raise PolymtError(f"{path} is not a run folder, a stage's folder, a checkpoint or an imported model{hint}")
    for folder in filter(None, map(_weights_of_stage, reversed(stages))):
        return SavedModel.open(folder)
    if (path / INITIAL_MODEL).exists():
        return SavedModel.open(path / INITIAL_MODEL)
    raise PolymtError(f"{path} has no checkpoint yet")


def find_ensemble(paths: Sequence[Path]) -> SavedModel:
    first, *partners = map(find_model, paths)
    return first.together_with(partners)
