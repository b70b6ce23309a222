"""Language identification."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from polymt.config.languages import PIXELS, base_language, medium_of, script_of
from polymt.text.scripts import other_script

_LABELS = {"nb": "no", "fil": "tl"}  # where the identifier's name is not the standard one
# It often takes one of these for another of the same group.
_RELATIVES = "bs hr sr, id ms, no nn da, zh yue wuu, ar ary arz, es ext an gl, xh zu, nso st, el grc, he hbo, lv ltg"
_GROUPS = {label: frozenset(group.split()) for group in _RELATIVES.split(",") for label in group.split()}


@cache
def _full_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)


@cache
def label_of(language: str) -> str | None:
    """The identifier's name for a language, or None if it does not know it."""
    base = base_language(language)
    if medium_of(language) or language == PIXELS:
        return None
    if script_of(language) != script_of(base) and base not in ("zh", "yue", "sr"):
        return None  # it knows any other language only in its usual script
    label = _LABELS.get(base_language(language), base_language(language))
    return label if label in _full_identifier().labels else None


@lru_cache(maxsize=4)
def _identifier(labels: frozenset[str], gives_probabilities: bool = False) -> LanguageIdentifier:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=gives_probabilities)
    identifier.set_languages(labels)
    return identifier


def identify(lines: Iterable[str], among: Iterable[str] | None = None) -> list[str]:
    """Each line's label. Choosing only `among` the languages in play halves the errors."""
    labels = frozenset(filter(None, map(label_of, among or ())))
    identifier = _identifier(labels) if len(labels) > 1 else _full_identifier()
    return [identifier.classify(line)[0] for line in lines]


def likeliest(text: str, among: Sequence[str]) -> tuple[str, float]:
    """One of those languages, and its probability. That is 0 where the identifier cannot tell."""
    by_label = {label: language for language in reversed(among) if (label := label_of(language))}
    if len(by_label) < 2 or not any(map(str.isalpha, text)):
        return by_label.get("en", among[0]), 0.0
    label, probability = _identifier(frozenset(by_label), True).classify(text)
    return by_label[label], float(probability)


def other_language(line: str, language: str, among: Iterable[str] | None = None) -> str | None:
    """The label of the language that the line is surely in instead. A close relative's is never sure."""
    if (own := label_of(language)) is None:
        return None
    (label,) = identify([line], among)
    return None if label in _GROUPS.get(own, {own}) else label


def languages_found(lines: Iterable[str], language: str, among: Iterable[str] | None = None) -> Counter[str]:
    """Of the lines with letters: `language` itself for those on target, and otherwise a label or a script.

    A close relative is off target only if it is `among` the languages in play. Where the identifier does not know
    `language`, only the script can be judged, and the result is empty unless some line is in another.
    """
    worded, own = [line for line in lines if any(map(str.isalpha, line))], label_of(language)
    in_play = None if among is None else {language, *among}
    on_target = _GROUPS.get(own or "", frozenset()).difference(map(label_of, in_play or ())) | {own}
    found: Counter[str] = Counter()
    for line, label in zip(worded, identify(worded, in_play) if own else [None] * len(worded), strict=True):
        if label not in on_target:
            found[str(label)] += 1
        elif script := other_script(line, language):
            found[f"{base_language(language)}-{script}" if own else script] += 1
        else:
            found[language] += 1
    return found if own or found.keys() - {language} else Counter()


def percent_off_target(found: Counter[str], language: str) -> float | None:
    return 100 - 100 * found[language] / found.total() if found else None


def off_target_percent(lines: Iterable[str], language: str, among: Iterable[str] | None = None) -> float | None:
    """None where it cannot be told."""
    return percent_off_target(languages_found(lines, language, among), language)
