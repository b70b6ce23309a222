"""What `compare` sets side by side: evaluations, grouped by the system that they are seeds of."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymt.config.load import Settings
from polymt.console import warn
from polymt.errors import PolymtError
from polymt.evaluate.table import RESAMPLES, SCORES, Results, saved_scores
from polymt.files import fingerprint, read_versioned
from polymt.layout import CONFIG, EVALUATION_RECORD, RUN_FORMAT, RUN_RECORD

_WITHOUT_EFFECT = ("seed", "run_dir", "cluster", "wandb", "tensorboard", "format", "text")


@dataclass(frozen=True)
class System:
    seeds: list[Results]
    settings: dict[str, str]  # by dotted key


def _evaluation(path: Path) -> Path:
    """A run stands for its latest evaluation."""
    stages = read_versioned(path / RUN_RECORD, RUN_FORMAT)["stages"] if (path / RUN_RECORD).is_file() else []
    for folder in [path, *(path / name for name in reversed(stages))]:
        if (folder / SCORES).is_file() and saved_scores(folder):
            return folder
    raise PolymtError(f"{path} is neither an evaluation of translations nor a run that has one")


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}".lstrip("."))
    elif value is not None:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _settings(folder: Path) -> dict[str, str]:
    if (folder / EVALUATION_RECORD).is_file():
        values = read_versioned(folder / EVALUATION_RECORD, RUN_FORMAT)
        values = {"model": values.pop("model")[:8], "search": values}
        values["search"] = {key: value for key, value in values["search"].items() if key not in _WITHOUT_EFFECT}
    elif (folder.parent / CONFIG).is_file():
        values = Settings(CONFIG).read(folder.parent / CONFIG) | {"evaluation": folder.name}
        if not isinstance(values.get("stages"), dict):
            raise PolymtError(f"{folder.parent / CONFIG} is damaged, or cut short")
    else:
        values = {"evaluation": str(folder)}
    return dict(_flattened({key: value for key, value in values.items() if key not in _WITHOUT_EFFECT}))


def differing(every: Sequence[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for settings in every for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in every}) > 1]


def _system(name: str, folders: Sequence[Path]) -> System:
    for folder in folders:
        if not (folder / RESAMPLES).is_file():
            raise PolymtError(f"{folder} has no {RESAMPLES}. Evaluate the model again.")
    every = list(map(_settings, folders))
    if keys := [key for key in differing(every) if key != "model"]:
        warn(f"the runs called '{name}' count as seeds, but also differ in {', '.join(keys[:5])}")
    return System(list(map(Results.load, folders)), every[0])


def systems_of(arguments: Sequence[str]) -> dict[str, System]:
    """Runs are one system's seeds if they have the same NAME, or have none and differ only in their seed."""
    names: dict[str, str] = {}
    members: dict[str, dict[Path, bool]] = {}  # whether each was given its name
    for argument in arguments:
        name, _, given = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        folder, is_named = _evaluation(Path(given)).resolve(), bool(name)
        if not name:
            short = Path(given).resolve().name
            is_unique = sum(Path(other).resolve().name == short for other in arguments if Path(other).exists()) == 1
            identity = str(folder) if (folder / EVALUATION_RECORD).is_file() else fingerprint(_settings(folder))
            name = names.setdefault(identity, short if is_unique else given)
        if folder in (others := members.setdefault(name, {})):
            raise PolymtError(f"{folder} is given twice, and would count as two seeds")
        if (not is_named) in others.values():
            raise PolymtError(f"two different systems would be called '{name}'. Name each, as NAME=RUN.")
        others[folder] = is_named
    return {name: _system(name, list(folders)) for name, folders in members.items()}
