"""A record of the recipe and files that a folder was prepared from, so that a change never goes unnoticed."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from polymt.config.differences import differences
from polymt.config.entries import Cleaning, TextSet
from polymt.config.recipe import SPLITS, Recipe
from polymt.corpus.download import check_sha256
from polymt.corpus.sources import addresses
from polymt.corpus.store import find_tokenizer
from polymt.files import checksum

Inputs = dict[str, Any]  # `tokenizer`, `holdout`, and for each split: name -> {settings, files}

_EXPANDED = {"name", "root", "files", "file", "languages", "each_language", "each_pair", "columns", "audio", "image"}


def _settings(text_set: TextSet) -> dict[str, Any]:
    """The same however the entry is written, and wherever its root is."""
    columns = {column.language: {"file": column.file, "column": column.key} for column in text_set.columns}
    return columns | text_set.entry.model_dump(mode="json", exclude=_EXPANDED)


def _as_known(text_set: TextSet, saved: dict[str, Any]) -> dict[str, Any]:
    """Without the rules that did not exist when the set was prepared. Its shards stand as they are."""
    settings = _settings(text_set)
    for rule in Cleaning.before_keys_were_added().keys() - saved["settings"].get("clean", {}).keys():
        settings.get("clean", {}).pop(rule, None)
    return settings


def _files(text_set: TextSet) -> dict[str, Path]:
    return {
        address.name_of(match): address.path(match)
        for address in addresses([text_set])
        for match in address.matches().values()
    }


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


@lru_cache(maxsize=1024)  # a hundred corpora may share one archive
def _checksum(path: Path, stamp: tuple[int, int], sha256: str | None = None) -> str:
    if sha256:
        check_sha256(path, sha256, str(path))
    return checksum(path)


def tokenizer_input(recipe: Recipe) -> dict[str, Any]:
    if recipe.tokenizer.path:
        return {"checksum": find_tokenizer(recipe.tokenizer.path).fingerprint}
    if recipe.tokenizer.adapt:  # the tokenizer itself records from which
        return {"adapted": True, "trim": recipe.tokenizer.trim, "sample_lines": recipe.tokenizer.sample_lines}
    unused = set() if recipe.tokenizer.upper_case else {"upper_case"}  # which the first release did not note
    unused |= set() if recipe.tokenizer.type == "palette" else {"picture_size"}
    return recipe.tokenizer.model_dump(mode="json", exclude={"path", "adapt", "trim", *unused})


def record_inputs(recipe: Recipe, sets: dict[str, list[TextSet]]) -> Inputs:
    def described(text_set: TextSet) -> dict[str, Any]:
        files = {
            name: {"stamp": _stamp(path), "checksum": _checksum(path, _stamp(path), recipe.checksums.get(name))}
            for name, path in _files(text_set).items()
        }
        return {"settings": _settings(text_set), "files": files}

    by_split = {split: {text_set.name: described(text_set) for text_set in sets[split]} for split in SPLITS}
    return {"tokenizer": tokenizer_input(recipe), "holdout": recipe.holdout, **by_split}


def added_sets(recipe: Recipe, saved: Inputs) -> dict[str, list[TextSet]]:
    return {split: [each for each in recipe.sets[split] if each.name not in saved.get(split, ())] for split in SPLITS}


def changed_inputs(recipe: Recipe, saved: Inputs, tokenizer: str | None = None) -> Iterator[str]:
    """Added sets are no change, nor are raw files that have been deleted since: the shards stand for them.

    `tokenizer` is the fingerprint of the one that the folder has, which the recipe may name by its path.
    """
    if (now := tokenizer_input(recipe)) != {"checksum": tokenizer}:
        yield from differences(saved["tokenizer"], now, "tokenizer")
    yield from differences(saved["holdout"], recipe.holdout, "valid.holdout")
    for split in SPLITS:
        sets = {text_set.name: text_set for text_set in recipe.sets[split]}
        for name, before in saved[split].items():
            if name not in sets:
                yield f"{split}.{name} is no longer in the recipe"
            elif changes := list(differences(before["settings"], _as_known(sets[name], before), f"{split}.{name}")):
                yield from changes
            else:
                yield from _changed_files(sets[name], before["files"])


def _changed_files(text_set: TextSet, saved: dict[str, Any]) -> Iterator[str]:
    for name, path in _files(text_set).items():
        if name not in saved:
            yield f"{path} is new"
        elif path.is_file() and not _is_as_saved(path, saved[name]):
            yield f"the content of {path} has changed"


def _is_as_saved(path: Path, saved: dict[str, Any]) -> bool:
    return _stamp(path) == tuple(saved["stamp"]) or _checksum(path, _stamp(path)) == saved["checksum"]
