"""A model as a config names it: one of polymt's, a transformers folder or a hub name."""

from pathlib import Path

import filelock

from polymt.convert.from_transformers import import_model, is_hub_name
from polymt.corpus.download import cache_folder
from polymt.store.find import find_model
from polymt.store.saved import DESCRIPTION, SavedModel


def import_folder(name: str) -> Path | None:
    """Where the cache keeps a transformers model once it is imported. None for a model of polymt's."""
    if is_hub_name(name):
        return cache_folder(f"hub:{name}") / "model"
    if (Path(name) / "config.json").is_file() and not (Path(name) / DESCRIPTION).exists():
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(name).glob("*.*"))]
        return cache_folder(f"{name}:{stamps}") / "model"
    return None


def is_at_hand(name: str) -> bool:
    folder = import_folder(name)
    return Path(name).exists() or (folder is not None and folder.exists())


def named_model(name: str) -> SavedModel:
    """A model of polymt's, or else a transformers folder or hub name, which is imported once."""
    if (folder := import_folder(name)) is None:
        return find_model(Path(name))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.parent / ".lock"):
        return SavedModel.open(folder) if folder.exists() else import_model(name, folder)
