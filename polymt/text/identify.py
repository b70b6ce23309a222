"""Language identification."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from polymt.config.languages import base_language

_LABELS = {"nb": "no", "fil": "tl"}  # where the identifier's name is not the standard one


@cache
def _full_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)


@cache
def label_of(language: str) -> str | None:
    """The identifier's name for a language, or None if it does not know it."""
    if len(language.partition("-")[2].partition("-")[0]) == 4 and base_language(language) != "zh":
        return None  # it knows each language in its usual script
    label = _LABELS.get(base_language(language), base_language(language))
    return label if label in _full_identifier().labels else None


@lru_cache(maxsize=4)
def _identifier(labels: frozenset[str]) -> LanguageIdentifier:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(labels)
    return identifier


def identify(lines: Iterable[str], among: Iterable[str] | None = None) -> list[str]:
    """Each line's label. Choosing only `among` the languages in play halves the errors."""
    labels = frozenset(filter(None, map(label_of, among or ())))
    identifier = _identifier(labels) if len(labels) > 1 else _full_identifier()
    return [identifier.classify(line)[0] for line in lines]


def off_target_percent(lines: Sequence[str], language: str, among: Iterable[str] | None = None) -> float | None:
    """The share of the lines with letters that are in another language. None where that cannot be told."""
    label = label_of(language)
    worded = [line for line in lines if any(map(str.isalpha, line))]
    if label is None or not worded:
        return None
    found = identify(worded, None if among is None else {language, *among})
    return 100 * sum(other != label for other in found) / len(found)
