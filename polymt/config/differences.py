"""Naming what changed between two sets of settings."""

import json
from collections.abc import Iterator
from typing import Any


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
