"""What every part of a config has in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError
from regex import fullmatch

from polymt.errors import suggest

Defaults = dict[str, dict[str, Any]]
Count = Annotated[int, Field(gt=0, le=10**15)]

# For each key that the first release lacked, the value that does what polymt did without it. A run that began without
# the key gets this value, whatever the default has become. A section also has the keys of those that it derives from.
ADDED_SINCE_FIRST_RELEASE: Defaults = {
    "TokenizerSpec": {"upper_case": 0.0, "picture_size": 16},
    "Cleaning": {"placeholders": False},
    "ModelSpec": {
        "architecture": "transformer",
        "attention": "luong",
        "kernel_width": 5,
        "window": None,
        "source_gain": 1.0,
        "speech": None,
        "image": None,
    },
    "TrainSettings": {"optimizer": "adamw", "muon_scale": 1.0, "lora": None, "augment": None, "spec_augment": True},
    "TrainStage": {"epochs": None},
    "Config": {"tensorboard": False},
    "Search": {"int8": False, "shortlist": False, "vote": False},
    "Taught": {"teacher": []},
    "Cluster": {"communication": "fp32"},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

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
        return {**cls.before_keys_were_added(), **info.context.get(cls.__name__, {}), **given}

    @classmethod
    def before_keys_were_added(cls) -> dict[str, Any]:
        added = (ADDED_SINCE_FIRST_RELEASE.get(base.__name__, {}) for base in cls.__mro__)
        return {key: value for keys in added for key, value in keys.items()}

    def completing(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Settings like these, saved by an earlier release, with the keys that have been added since."""
        completed = self.before_keys_were_added() | saved
        for key, own in self:
            if isinstance(own, Section) and isinstance(completed.get(key), dict):
                completed[key] = own.completing(completed[key])
        return completed


def current_defaults(base: type[Section] = Section) -> Defaults:
    """Every section's plain defaults. A run keeps those it began with, so an upgrade never changes its settings."""
    defaults: Defaults = {}
    for section in base.__subclasses__():
        plain = {name: field.default for name, field in section.model_fields.items()}
        defaults[section.__name__] = {k: v for k, v in plain.items() if isinstance(v, int | float | str)}
        defaults |= current_defaults(section)
    return defaults


def _usable_as_folder(name: str) -> str:
    if not fullmatch(r"\w[\w.+-]{0,99}", name):
        raise ValueError(f"'{name}' will name a folder: use up to 100 letters, digits and _ . + -")
    return name


Name = Annotated[str, AfterValidator(_usable_as_folder)]
OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
