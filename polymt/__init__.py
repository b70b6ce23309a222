"""Raw text in many languages to one translation model.

The public API is what `__all__` lists. Every other name may change between releases.
"""

from importlib import import_module
from typing import Any

from polymt.core.errors import PolymtError

__all__ = ["PolymtError", "Translator", "compare", "evaluate", "export", "run", "score", "train"]

# Imported on first use, so that `polymt --help` does not wait for torch.
_HOMES = {"Translator": "polymt.inference.translator", "run": "polymt.pipeline.run"}
_HOMES |= dict.fromkeys(["compare", "evaluate", "export", "score", "train"], "polymt.pipeline.api")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'polymt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
