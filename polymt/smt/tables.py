"""A baseline's files. Large tables are arrays in safetensors, and small ones are JSON."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.numpy import load_file, save

from polymt.core.files import read_json, write_bytes
from polymt.core.migrations import FIXED_PHRASE_WEIGHTS, upgrade_ngrams, upgrade_phrase_table
from polymt.smt.ngrams import NGrams
from polymt.smt.phrases import PhraseTable

Table = TypeVar("Table", NGrams, PhraseTable)
_KINDS = {NGrams: ("ngrams", upgrade_ngrams), PhraseTable: ("phrases", upgrade_phrase_table)}
_OF_STRINGS = "words", "sources"  # stored as JSON


def json_file(folder: Path, kind: str, languages: Sequence[str]) -> Path:
    return folder / ".".join([kind, *languages, "json"])


def _as_json(values: Any) -> bytes:
    return json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode()


def write_small(folder: Path, kind: str, languages: Sequence[str], table: Any) -> None:
    write_bytes(json_file(folder, kind, languages), _as_json(table))


def write_large(folder: Path, languages: Sequence[str], table: Table) -> None:
    arrays = {field.name: getattr(table, field.name) for field in fields(table)}
    for name, values in arrays.items():
        arrays[name] = (
            np.frombuffer(_as_json(values), np.uint8) if name in _OF_STRINGS else np.ascontiguousarray(values)
        )
    write_bytes(json_file(folder, _KINDS[type(table)][0], languages).with_suffix(".safetensors"), save(arrays))


def read_large(folder: Path, languages: Sequence[str], kind: type[Table]) -> Table | None:
    """None if the baseline has no such table."""
    name, upgrade = _KINDS[kind]
    if (older := json_file(folder, name, languages)).exists():
        return kind(**upgrade(read_json(older)))
    if not (path := older.with_suffix(".safetensors")).exists():
        return None
    arrays: dict[str, Any] = load_file(path)
    return kind(**arrays | {name: json.loads(arrays[name].tobytes()) for name in _OF_STRINGS if name in arrays})


def read_weights(folder: Path, direction: Sequence[str]) -> dict[str, float]:
    path = json_file(folder, "weights", direction)
    return read_json(path) if path.exists() else FIXED_PHRASE_WEIGHTS
