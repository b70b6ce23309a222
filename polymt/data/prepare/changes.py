"""A record of the recipe and files that a folder was prepared from, so that a change never goes unnoticed."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from polymt.core.config.recipe import FILE_KEYS, SPLITS, Recipe, TextSet
from polymt.core.config.section import differences
from polymt.core.errors import redacted
from polymt.core.files import checksum
from polymt.core.migrations import upgrade_set_settings, upgrade_tokenizer_settings
from polymt.data.download import addresses, check_sha256
from polymt.data.shards.remote import find_tokenizer

Inputs = dict[str, Any]  # `tokenizer`, `holdout`, and for each split: name -> {settings, files}

_EXPANDED = {"name", "root", "files", "file", "languages", "each_language", "each_pair", "columns", *FILE_KEYS}


def _settings(text_set: TextSet) -> dict[str, Any]:
    """The same however the entry is written, and wherever its root is."""
    columns = {column.language: {"file": column.file, "column": column.key} for column in text_set.columns}
    return columns | text_set.entry.model_dump(mode="json", exclude=_EXPANDED)


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Files are known by their content, so that they can move. Of a name, only an archive's member counts."""
    settings = deepcopy(settings)
    for column in settings.values():
        if isinstance(column, dict) and "file" in column:
            column["file"] = column["file"].partition("::")[2]
    return settings


def _files(text_set: TextSet) -> dict[str, Path]:
    """By their names without secrets. Names that differ only in those are numbered."""
    names = {
        address.path(match): redacted(address.name_of(match))
        for address in addresses([text_set])
        for match in address.matches().values()
    }
    files, seen = {}, Counter[str]()
    for path, name in names.items():
        files[f"{name} ({seen[name]})" if seen[name] else name] = path
        seen[name] += 1
    return files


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
    return recipe.tokenizer.model_dump(mode="json", exclude={"path", "adapt", "trim"})


def record_inputs(recipe: Recipe, sets: dict[str, list[TextSet]]) -> Inputs:
    sha256 = redacted(recipe.checksums)

    def described(text_set: TextSet) -> dict[str, Any]:
        files = {
            name: {"stamp": _stamp(path), "checksum": _checksum(path, _stamp(path), sha256.get(name))}
            for name, path in _files(text_set).items()
        }
        return {"settings": _settings(text_set), "files": files}

    by_split = {split: {text_set.name: described(text_set) for text_set in sets[split]} for split in SPLITS}
    return {"tokenizer": tokenizer_input(recipe), "holdout": recipe.holdout, **by_split}


def added_sets(recipe: Recipe, saved: Inputs) -> dict[str, list[TextSet]]:
    return {
        split: [text_set for text_set in recipe.sets[split] if text_set.name not in saved.get(split, ())]
        for split in SPLITS
    }


def changed_inputs(recipe: Recipe, saved: Inputs, tokenizer: str | None = None) -> Iterator[str]:
    """Added sets are no change, nor are raw files that have been deleted since: the shards stand for them.

    `tokenizer` is the fingerprint of the one that the folder has, which the recipe may name by its path.
    """
    if (now := tokenizer_input(recipe)) != {"checksum": tokenizer}:
        yield from differences(upgrade_tokenizer_settings(saved["tokenizer"]), now, "tokenizer")
    yield from differences(saved["holdout"], recipe.holdout, "valid.holdout")
    for split in SPLITS:
        sets = {text_set.name: text_set for text_set in recipe.sets[split]}
        for name, before in saved[split].items():
            if name not in sets:
                yield f"{split}.{name} is no longer in the recipe"
            else:
                yield from _changes_to_set(sets[name], before, f"{split}.{name}")


def _changes_to_set(text_set: TextSet, saved: dict[str, Any], title: str) -> Iterator[str]:
    then, now = redacted(saved["settings"]), redacted(_settings(text_set))
    if changes := list(differences(_comparable(upgrade_set_settings(then, now)), _comparable(now), title)):
        yield from changes
        return
    files, known = _files(text_set), redacted(saved["files"])
    if all(then[code] == now[code] for code in text_set.languages):
        for name, path in files.items():
            if name not in known:
                yield f"{path} is new"
            elif path.is_file() and not _is_as_saved(path, known[name]):
                yield f"the content of {path} has changed"
        return
    are_the_same = len(files) == len(known) and all(
        path.is_file() and _checksum(path, _stamp(path)) == before["checksum"]
        for path, before in zip(files.values(), known.values(), strict=True)
    )
    if not are_the_same:
        yield from differences(then, then | {code: now[code] for code in text_set.languages}, title)


def _is_as_saved(path: Path, saved: dict[str, Any]) -> bool:
    return _stamp(path) == tuple(saved["stamp"]) or _checksum(path, _stamp(path)) == saved["checksum"]
