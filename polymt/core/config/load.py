"""YAML files and KEY=VALUE overrides to checked settings, with errors that name the file and line."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import regex
from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import BaseConstructor, RoundTripConstructor

from polymt.core.config.recipe import SPLITS, Recipe
from polymt.core.config.schema import Config, overlay
from polymt.core.config.section import Defaults, Section
from polymt.core.config.site import Site
from polymt.core.config.stages import Rules
from polymt.core.errors import PolymtError, redacted, suggest
from polymt.core.files import (
    CONFIG,
    RUN_FORMAT,
    RUN_RECORD,
    cache_folder,
    expanded,
    read_json,
    read_versioned,
    write_bytes,
    write_json,
)

MAX_FILE_BYTES = 4 << 20
MAX_ENTRIES = 200_000  # aliases let a few lines stand for billions of entries

Key = tuple[str, ...]
SomeSection = TypeVar("SomeSection", bound=Section)


class _DatesAsText(RoundTripConstructor):
    """No setting is a date, and a name may look like one."""


class _AllAsText(_DatesAsText):
    """For files whose values go into scripts, where 1.10 is not 1.1. The schema makes numbers where it needs them."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", BaseConstructor.construct_scalar)
for _kind in ("int", "float", "bool"):
    _AllAsText.add_constructor(f"tag:yaml.org,2002:{_kind}", BaseConstructor.construct_scalar)
_UNREADABLE = (YAMLError, RecursionError, ValueError, TypeError, KeyError)  # the last three from tags such as !!int


def _parsed(source: Path | str, constructor: type[RoundTripConstructor] = _DatesAsText) -> Any:
    yaml = YAML()
    yaml.Constructor = constructor
    return yaml.load(source)


@dataclass
class Settings:
    """Unchecked settings, and where each was written."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    entries: int = 0

    def read(self, path: Path, under: Key = (), as_text: bool = False) -> dict[str, Any]:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PolymtError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, too large for a file of settings")
        try:
            values = self._plain(_parsed(path, _AllAsText if as_text else _DatesAsText), str(path), under)
        except _UNREADABLE as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{path}:{mark.line + 1}" if mark else path
            problem = str(getattr(error, "problem", error)).partition(" with value")[0]  # which may be a token
            if regex.search(r"(got|found) '[][{}]'|<scalar>", problem):
                problem += ". If a file's name has brackets or braces, put it in quotes."
            raise PolymtError(f"{place}: not valid YAML: {problem}") from None
        if not isinstance(values, dict):
            raise PolymtError(f"{path}:1: expected lines of the form `key: value`")
        return values

    def _plain(self, node: Any, file: str, key: Key) -> Any:
        self.entries += 1
        if self.entries > MAX_ENTRIES:
            raise PolymtError(f"{file} has over {MAX_ENTRIES:,} entries")
        if isinstance(node, CommentedMap | CommentedSeq):
            for name, position in (node.lc.data or {}).items():
                self.origins[*key, str(name)] = f"{file}:{position[0] + 1}"
        if isinstance(node, CommentedMap):
            return {str(name): self._plain(value, file, (*key, str(name))) for name, value in node.items()}
        if isinstance(node, CommentedSeq):
            return [self._plain(value, file, (*key, str(index))) for index, value in enumerate(node)]
        return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)

    def override(self, text: str) -> Key:
        dotted, equals, written = text.partition("=")
        if not equals or not dotted:
            raise PolymtError(f"'{text}' is not an override; write KEY=VALUE, as in cluster.workers=2")
        key = tuple(dotted.split("."))
        try:
            is_path = dotted in _PATH_KEYS and written[:1] != "{"
            value = written if is_path else Settings(text)._plain(_parsed(written), text, ())
        except _UNREADABLE:
            raise PolymtError(f"{text}: the value is not valid YAML; put it in quotes") from None
        if key[0] == "stages" and len(key) > 2 and key[1] not in (stages := self.values.get("stages") or {}):
            raise PolymtError(f"{text}: there is no stage '{key[1]}'; {suggest(key[1], stages)}")
        self.values = _with_value(self.values, key, value, text)
        self.origins = {known: origin for known, origin in self.origins.items() if known[: len(key)] != key}
        self.origins[key] = text
        return key

    def check(self, section: type[SomeSection], defaults: Defaults | None = None) -> SomeSection:
        try:
            return section.model_validate(self.values, context=defaults)
        except ValidationError as failure:
            raise PolymtError(self._explain(section, failure.errors()[0])) from None

    def _explain(self, section: type[Section], error: Mapping[str, Any]) -> str:
        # Pydantic's location also names the member of a union: a stage's kind, or a tag in brackets.
        key = tuple(str(part) for part in error["loc"] if not str(part).startswith(("(", "[")))
        key = key[:2] + key[3:] if key[:1] == ("stages",) and section is Config else key
        if error["type"] == "unknown_key":
            key += (error["ctx"]["key"],)
        problem = error["msg"].removeprefix("Value error, ")
        problem = {"missing": "this key is required", "union_tag_not_found": "needs a `kind`"}.get(
            error["type"], problem
        )
        around = (self.origins.get(key[:length]) for length in range(len(key), 0, -1))
        within = (origin for known, origin in self.origins.items() if key and known[: len(key)] == key)
        origin = self.origins.get(key) or next(within, None) or next(filter(None, around), self.name)
        return ": ".join(filter(None, [origin, ".".join(key), problem]))


_PATH_KEYS = {"run_dir", "data", "model.init"}
_PATH_KEYS |= {under + key for under in ("", "data.") for key in ("root", "tokenizer.path", "tokenizer.adapt")}


def _with_value(node: Any, key: Key, value: Any, override: str) -> Any:
    if not key:
        return value
    if isinstance(node, list) and key[0].isdecimal() and int(key[0]) < len(node):
        return [
            _with_value(item, key[1:], value, override) if at == int(key[0]) else item for at, item in enumerate(node)
        ]
    if node is not None and not isinstance(node, dict):
        raise PolymtError(f"{override}: there is no entry '{key[0]}' to set")
    changed = {key[0]: _with_value((node or {}).get(key[0]), key[1:], value, override)}
    return overlay(node or {}, changed) | changed


def _absolute(path: str, base: Path) -> str:
    return path if "://" in path else str((base / expanded(path)).resolve())


def keeping_name(path: Path) -> str:
    """Absolute, though it is a link. In the hub's cache, the file that it leads to has no suffix and no neighbours."""
    return str(path.parent.resolve() / path.name)


def anchored_comet(name: str, base: Path) -> str:
    """A name that is no checkpoint's may be one on the Hugging Face hub."""
    path = base / expanded(name)
    return keeping_name(path) if name.endswith(".ckpt") or path.exists() else name


def _anchored_model(name: Any, base: Path) -> Any:
    """A name that is no folder may be one on the Hugging Face hub."""
    if isinstance(name, list):
        return [_anchored_model(item, base) for item in name]
    if not (isinstance(name, str) and name):
        return name
    path = _absolute(name, base)
    return path if Path(path).exists() or name.startswith((".", "~")) else name


def _anchor_model(section: Any, key: str, base: Path) -> None:
    if isinstance(section, dict) and key in section:
        section[key] = _anchored_model(section[key], base)


def _entries(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    lists = [recipe[split] for split in SPLITS if isinstance(recipe.get(split), list)]
    return [entry for entries in lists for entry in entries if isinstance(entry, dict)]


def _anchor_recipe(settings: Settings, recipe: dict[str, Any], base: Path, under: Key) -> None:
    if _entries(recipe):
        recipe.setdefault("root", ".")
    places = [(recipe, "root"), (recipe.get("tokenizer"), "path"), *((entry, "root") for entry in _entries(recipe))]
    for section, key in places:
        if isinstance(section, dict) and isinstance(section.get(key), str):
            section[key] = _absolute(section[key], base)
    _anchor_model(recipe.get("tokenizer"), "adapt", base)
    names = recipe.pop("include", [])
    for name in names if isinstance(names, list) else [names]:
        _include(settings, recipe, base / str(name), under)


def _include(settings: Settings, recipe: dict[str, Any], path: Path, under: Key) -> None:
    """Add another recipe's sets and checksums. Its sets keep its root."""
    other = Settings(str(path))
    values = other.read(path)
    if "include" in values:
        raise PolymtError(f"{path} is included, and so cannot include others")
    _anchor_recipe(other, values, path.parent, ())
    for entry in _entries(values):
        entry.setdefault("root", values["root"])
    for split in SPLITS:
        earlier, added = recipe.get(split, []), values.get(split, [])
        if added and not (isinstance(earlier, list) and isinstance(added, list)):
            raise PolymtError(f"cannot include {path}: `{split}` must be a list in both recipes")
        for key, origin in other.origins.items():
            if key[0] == split and len(key) > 1:
                settings.origins[*under, split, str(len(earlier) + int(key[1])), *key[2:]] = origin
        if added:
            recipe[split] = earlier + added
    if all(isinstance(part.get("checksums", {}), dict) for part in (values, recipe)):
        recipe["checksums"] = values.get("checksums", {}) | recipe.get("checksums", {})


def _anchor_config(settings: Settings, config: dict[str, Any], base: Path) -> None:
    """Make paths absolute, and put a recipe file's content in place of its name."""
    _anchor_model(config.get("model"), "init", base)
    if isinstance(config.get("stages"), dict):
        for stage in config["stages"].values():
            _anchor_model(stage, "teacher", base)
            if isinstance(stage, dict) and isinstance(files := stage.get("rules"), str | list):
                stage["rules"] = [_absolute(str(file), base) for file in ([files] if isinstance(files, str) else files)]
            search = stage.get("search") if isinstance(stage, dict) else None
            if isinstance(search, dict) and isinstance(examples := search.get("examples"), dict):
                search["examples"] = {code: _absolute(str(file), base) for code, file in examples.items()}
            for key in ("spbleu", "comet"):
                if isinstance(stage, dict) and isinstance(stage.get(key), str):
                    stage[key] = anchored_comet(stage[key], base) if key == "comet" else _absolute(stage[key], base)
    if isinstance(config.get("data"), str) and "://" not in config["data"]:
        path = Path(_absolute(config["data"], base))
        if path.suffix.lower() in (".yaml", ".yml") or path.is_file():
            config["data"], base = settings.read(path, under=("data",)), path.parent
        else:
            config["data"] = str(path)
    if isinstance(config.get("data"), dict):
        _anchor_recipe(settings, config["data"], base, ("data",))


def _read_config(settings: Settings, path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in extended_by:
        raise PolymtError(f"{path} extends itself")
    values = settings.read(path)
    replaces_data = isinstance(values.get("data"), str)
    _anchor_config(settings, values, path.parent)
    if (parent := values.pop("extends", None)) is None:
        return values
    own_origins = dict(settings.origins)
    inherited = _read_config(settings, path.parent / str(parent), (*extended_by, path.resolve()))
    settings.origins |= own_origins
    if replaces_data:
        inherited.pop("data", None)
    return overlay(inherited, values)


def moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [moved(item, old, new) for item in value]
    return new + value[len(old) :] if isinstance(value, str) and f"{value}/".startswith(f"{old}/") else value


def _in_its_own_run(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """The config that a run saved goes with its folder, if that is copied or moved. An edited `run_dir` holds."""
    run, old = path.parent.parent if path.parent.name == "slurm" else path.parent, values.get("run_dir")
    if path.name != CONFIG or not (run / RUN_RECORD).is_file() or not isinstance(old, str):
        return values
    was_edited = read_versioned(run / RUN_RECORD, RUN_FORMAT).get("run_dir", old) != old
    return values if was_edited and path.parent == run else moved(values, old, str(run))


def _secrets_file(run_dir: object, saved: Path) -> Path:
    return cache_folder(f"secrets:{run_dir}") / f"{'slurm' if saved.parent.name == 'slurm' else 'run'}.json"


def save_config(config: Config, path: Path, leave_out: Defaults | None = None) -> None:
    """A run folder is copied and shared. So URLs lose their secrets, which only the user's own cache keeps."""
    values = config.resolved() if leave_out is None else config.chosen(leave_out)
    if redacted(values) != values:
        write_json(_secrets_file(values["run_dir"], path), values, is_private=True)
    write_bytes(path, to_yaml(redacted(values)).encode())


def _with_secrets(value: Any, whole: Any) -> Any:
    """What has been edited since it was saved stays as it is."""
    if redacted(whole) == value:
        return whole
    if isinstance(value, dict) and isinstance(whole, dict):
        return {key: _with_secrets(item, whole.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(whole, list):
        return [*map(_with_secrets, value, whole), *value[len(whole) :]]
    return value


def read_config(path: Path, overrides: Sequence[str] = ()) -> Settings:
    settings = Settings(str(path))
    values = _read_config(settings, path)
    if (secrets := _secrets_file(values.get("run_dir"), path.resolve())).is_file():
        values = _with_secrets(values, read_json(secrets))
    settings.values = _in_its_own_run(values, path.resolve())
    return _overridden(settings, overrides)


def _overridden(settings: Settings, overrides: Sequence[str]) -> Settings:
    for override in overrides:
        settings.override(override)
        _anchor_config(settings, settings.values, Path.cwd())
    if isinstance(settings.values.get("run_dir"), str):
        settings.values["run_dir"] = _absolute(settings.values["run_dir"], Path.cwd())
    return settings


def config_from_values(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Settings:
    settings = Settings("config", json.loads(json.dumps(dict(values), default=str)))  # a copy, with paths as text
    _anchor_config(settings, settings.values, Path.cwd())
    return _overridden(settings, overrides)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return read_config(path, overrides).check(Config)


def load_recipe(path: Path, overrides: Sequence[str] = (), encoding: str | None = None) -> Recipe:
    """`encoding` is for the entries that name none."""
    settings = Settings(str(path))
    settings.values = settings.read(path)
    if settings.values.keys() & {"run_dir", "stages", "extends", "data"}:
        raise PolymtError(
            f"{path} is a config, and not a data recipe. To prepare its data: polymt run {path} --only data"
        )
    _anchor_recipe(settings, settings.values, path.parent, ())
    for override in overrides:
        settings.override(override)
    _anchor_recipe(settings, settings.values, Path.cwd(), ())
    if encoding:
        for entry in _entries(settings.values):
            entry.setdefault("encoding", encoding)
    return settings.check(Recipe)


def _load_as_text(section: type[SomeSection], path: Path) -> SomeSection:
    settings = Settings(str(path))
    settings.values = settings.read(path, as_text=True)
    return settings.check(section)


def load_site(path: Path) -> Site:
    return _load_as_text(Site, path)


def load_rules(path: Path) -> Rules:
    return _load_as_text(Rules, path)


def check_values(section: type[SomeSection], name: str, values: dict[str, Any]) -> SomeSection:
    """Check settings that came from flags or arguments."""
    return Settings(name, values).check(section)


def to_yaml(values: dict[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(values, text)
    return text.getvalue()
