"""What every part of a config has in common, and naming what changed between two."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError, core_schema
from regex import fullmatch

from polymt.core.errors import suggest
from polymt.core.migrations import ADDED_KEYS, upgrade_section

Defaults = dict[str, dict[str, Any]]
Count = Annotated[int, Field(gt=0, le=10**15)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    stored_as: ClassVar[str] = ""  # run.json keeps its defaults under this name, which must never change

    def __init_subclass__(cls, stored_as: str) -> None:
        cls.stored_as = stored_as

    @model_validator(mode="before")
    @classmethod
    def _known_keys_over_saved_defaults(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        for key in map(str, given):
            if key not in cls.model_fields:
                hint = suggest(key, cls.model_fields)
                raise PydanticCustomError("unknown_key", "unknown key; {hint}", {"key": key, "hint": hint})
        if info.context is None:
            return given
        return upgrade_section(cls.stored_as, cls.added_keys() | info.context.get(cls.stored_as, {}) | given)

    @classmethod
    def added_keys(cls) -> dict[str, Any]:
        """Its own, and those of the sections that it derives from."""
        bases = [base for base in cls.__mro__ if issubclass(base, Section)]
        return {key: value for base in bases for key, value in ADDED_KEYS.get(base.stored_as, {}).items()}

    def with_added_keys(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Settings like these, saved by an earlier release, with the keys that have been added since."""
        completed = self.added_keys() | saved
        for key, section in self:
            if isinstance(section, Section) and isinstance(completed.get(key), dict):
                completed[key] = section.with_added_keys(completed[key])
        return completed


def without_defaults(given: Any, dumped: Any, defaults: Defaults) -> Any:
    """`dumped` is `given` as plain data. It loses each key that a run with those `defaults` would fill in alike."""
    if isinstance(given, list):
        return [without_defaults(*pair, defaults) for pair in zip(given, dumped, strict=True)]
    if not isinstance(given, Section):
        return dumped
    usual = {key: info.default for key, info in type(given).model_fields.items()}
    usual |= given.added_keys() | defaults.get(given.stored_as, {})
    values = {key: without_defaults(getattr(given, key), value, defaults) for key, value in dumped.items()}
    return {key: value for key, value in values.items() if value != usual[key]}


def current_defaults(base: type[Section] = Section) -> Defaults:
    """Every section's plain defaults. A run keeps those it began with, so an upgrade never changes its settings."""
    defaults: Defaults = {}
    for section in base.__subclasses__():
        plain = {name: info.default for name, info in section.model_fields.items()}
        defaults[section.stored_as] = {k: v for k, v in plain.items() if isinstance(v, int | float | str)}
        defaults |= current_defaults(section)
    return defaults


@dataclass(frozen=True, eq=False)
class OneOf:
    """In `Annotated`: the value must be one of a registry's names."""

    names: Collection[str]

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        return core_schema.literal_schema(list(self.names))


def _usable_as_folder(name: str) -> str:
    if not fullmatch(r"\w[\w.+-]{0,99}", name):
        raise ValueError(f"'{name}' will name a folder: use up to 100 letters, digits and _ . + -")
    return name


Name = Annotated[str, AfterValidator(_usable_as_folder)]
OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def differences(before: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(before, list) and isinstance(now, list) and all(isinstance(item, dict) for item in before + now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif before != now:
        yield f"{key} was {_shown(before)} and is now {_shown(now)}"
