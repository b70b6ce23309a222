"""A record of the recipe and files that a folder was prepared from, so that a change never goes unnoticed."""

from pathlib import Path
from typing import Any

from polymt.config.differences import differences
from polymt.config.recipe import Recipe
from polymt.corpus.manifest import FORMAT
from polymt.corpus.sources import file_names, local_path, verify
from polymt.files import checksum, read_versioned, write_json

INPUTS = "inputs.json"


def _settings(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude={"root", "checksums"})


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def record_inputs(recipe: Recipe, folder: Path) -> None:
    files = {}
    for name in file_names(recipe):
        path = local_path(recipe, name)
        verify(recipe, name, path)
        files[name] = {"stamp": _stamp(path), "checksum": checksum(path)}
    write_json(folder / INPUTS, {"format": FORMAT, "recipe": _settings(recipe), "files": files})


def changed_inputs(recipe: Recipe, folder: Path) -> list[str]:
    """Raw files that have been deleted since are no change: the shards stand for them."""
    saved = read_versioned(folder / INPUTS, FORMAT)
    changes = list(differences(_settings(Recipe.model_validate(saved["recipe"])), _settings(recipe)))
    for name, file in saved["files"].items():
        path = local_path(recipe, name)
        if path.is_file() and _stamp(path) != file["stamp"] and checksum(path) != file["checksum"]:
            changes.append(f"the content of {path} has changed")
    return changes
