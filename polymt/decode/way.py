"""A user's options for translating, checked against a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from polymt.config.languages import is_text_to_text, known_language
from polymt.config.load import check_values
from polymt.config.search import Search
from polymt.console import warn
from polymt.decode.protected.glossary import Glossary
from polymt.errors import PolymtError
from polymt.store.saved import SavedModel


@dataclass(frozen=True)
class Way:
    source: str | None
    to: str
    search: Search
    pivot: str | None = None
    seed: int = 1
    split: bool = True
    n_best: int | None = None
    glossary: Glossary = field(default_factory=Glossary)

    @property
    def written(self) -> list[str]:
        """The languages that the model has to write."""
        return [self.pivot, self.to] if self.pivot else [self.to]


def checked_way(
    model: SavedModel,
    to: str,
    n_best: int | None = None,
    source: str | None = None,
    seed: int = 1,
    split: bool = True,
    pivot: str | None = None,
    glossary: str | PathLike[str] | Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    **options: Any,
) -> Way:
    """`encoding` is the glossary's, and `options` are the search's."""
    require_translator(model)
    search, tokenizer = check_values(Search, "translate", {"beam": max(n_best or 1, 4)} | options), model.tokenizer
    if n_best is not None and not 1 <= n_best <= (search.draws or search.beam):
        raise PolymtError(f"the {n_best} best translations need a beam, or an mbr, of at least that size")
    source, pivot = (known_language(code, tokenizer.languages) if code else None for code in (source, pivot))
    to = known_language(to, tokenizer.languages)
    if tokenizer.scheme.uses_prompts or tokenizer.scheme.target_side or model.shape.is_baseline:
        source = source or model.history.only_source(to)
    if glossary and is_text_to_text(to):
        raise PolymtError(f"a glossary is for translating, and {to} is another task")
    if isinstance(glossary, str | PathLike):
        sources = [source] if source else [code for code in tokenizer.languages if code != to]
        terms = Glossary.read(Path(glossary), sources or [to], to, encoding)
    else:
        terms = Glossary((glossary or {}).items())
    return Way(source, to, search, None if pivot in (source, to) else pivot, seed, split, n_best, terms)


def warn_if_unwritten(model: SavedModel, to: str) -> None:
    if not model.can_write(to):
        warn(f"this model was never trained to translate into {to}, so expect another language, or nonsense")


def require_translator(model: SavedModel) -> None:
    if not model.shape.translates:
        advice = " `model.init` can build on it." * (not model.shape.is_baseline)
        raise PolymtError(f"{model.folder} is {model.shape.kind}, and cannot translate.{advice}")
