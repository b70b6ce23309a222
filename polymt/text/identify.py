"""Language identification."""

from collections import Counter
from collections.abc import Iterable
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


def languages_found(lines: Iterable[str], language: str, among: Iterable[str] | None = None) -> Counter[str]:
    """The labels of the lines with letters. Empty if the identifier does not know `language`."""
    if label_of(language) is None:
        return Counter()
    worded = [line for line in lines if any(map(str.isalpha, line))]
    return Counter(identify(worded, None if among is None else {language, *among}))


def percent_off_target(found: Counter[str], language: str) -> float | None:
    return 100 - 100 * found[str(label_of(language))] / found.total() if found else None


def off_target_percent(lines: Iterable[str], language: str, among: Iterable[str] | None = None) -> float | None:
    """None where it cannot be told."""
    return percent_off_target(languages_found(lines, language, among), language)
