"""Which language a text is in, and which script, which the language identifier does not tell."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

import regex
from babel import Locale
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from polymt.core.config.languages import NO_LANGUAGE, base_language, modality_of, script_of

_COMBINED = {"Hans": "Hani", "Hant": "Hani", "Jpan": "Hani Hira Kana", "Kore": "Hang Hani", "Aran": "Arab"}
_COMMON = "Latn Cyrl Hani Hira Kana Hang Arab Deva Beng Grek Hebr Thai Ethi Taml Geor Armn Guru Mong Tibt Tfng"
_LETTER, _HAN = regex.compile(r"(?V1)[\p{L}--\p{Script=Common}]"), regex.compile(r"\p{Han}")
_LATIN_PER_OWN = 9  # names, addresses and code are in Latin letters in any language

_LABELS = {"nb": "no", "fil": "tl"}  # where the identifier's name is not the standard one
# It often takes one of these for another of the same group.
_RELATIVES = "bs hr sr, id ms, no nn da, zh yue wuu, ar ary arz, es ext an gl, xh zu, nso st, el grc, he hbo, lv ltg"
_GROUPS = {label: frozenset(group.split()) for group in _RELATIVES.split(",") for label in group.split()}


@cache
def _letters_of(script: str) -> regex.Pattern[str] | None:
    try:
        return regex.compile("|".join(rf"\p{{Script={name}}}" for name in _COMBINED.get(script, script).split()))
    except regex.error:
        return None


@cache
def _chinese_form(letter: str) -> str | None:
    """GB 2312 has the simplified characters, and Big5 the traditional ones. Most are in both."""
    simplified, traditional = (bool(letter.encode(standard, "ignore")) for standard in ("gb2312", "big5"))
    return None if simplified == traditional else "Hans" if simplified else "Hant"


def _count(script: str, text: str) -> int:
    return len(letters.findall(text)) if (letters := _letters_of(script)) else 0


def other_script(text: str, language: str) -> str | None:
    """The script that the text is in, if that is not its language's."""
    wanted, text = script_of(language), text[:2000]
    if wanted is None or _letters_of(wanted) is None or (wanted == "Latn" and text.isascii()):
        return None
    in_script = _count(wanted, text)
    latin = 0 if wanted == "Latn" else _count("Latn", text)
    if latin > _LATIN_PER_OWN * in_script or len(_LETTER.findall(text)) - in_script - latin > in_script:
        count, script = max((_count(script, text), script) for script in _COMMON.split() if script != wanted)
        return script if count else "Zzzz"  # ISO 15924's unknown script
    if wanted not in ("Hans", "Hant"):
        return None
    forms = Counter(map(_chinese_form, _HAN.findall(text)))
    other = "Hant" if wanted == "Hans" else "Hans"
    return other if forms[other] > forms[wanted] else None


def letters_like(letter: str) -> Iterator[str]:
    """Others of its script, those that Unicode has had longest first."""
    script = unicodedata.name(letter, "?").split()[0]  # each letter's name begins with its script's
    others = map(chr, range(0x100, 0xD800))
    return (letter for letter in others if letter.isalpha() and unicodedata.name(letter, "?").split()[0] == script)


def script_name(script: str) -> str:
    return str(Locale("en").scripts.get(script, script))


@cache
def _full_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)


@cache
def label_of(language: str) -> str | None:
    """The identifier's name for a language, or None if it does not know it."""
    base = base_language(language)
    if modality_of(language) or language == NO_LANGUAGE:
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
    if (its_label := label_of(language)) is None:
        return None
    (label,) = identify([line], among)
    return None if label in _GROUPS.get(its_label, {its_label}) else label


def languages_found(lines: Iterable[str], language: str, among: Iterable[str] | None = None) -> Counter[str]:
    """Of the lines with letters: `language` itself for those on target, and otherwise a label or a script.

    A close relative is off target only if it is `among` the languages in play. Where the identifier does not know
    `language`, only the script can be judged, and the result is empty unless some line is in another.
    """
    worded, its_label = [line for line in lines if any(map(str.isalpha, line))], label_of(language)
    in_play = None if among is None else {language, *among}
    on_target = _GROUPS.get(its_label or "", frozenset()).difference(map(label_of, in_play or ())) | {its_label}
    found: Counter[str] = Counter()
    for line, label in zip(worded, identify(worded, in_play) if its_label else [None] * len(worded), strict=True):
        if label not in on_target:
            found[str(label)] += 1
        elif script := other_script(line, language):
            found[f"{base_language(language)}-{script}" if its_label else script] += 1
        else:
            found[language] += 1
    return found if its_label or found.keys() - {language} else Counter()


def percent_off_target(found: Counter[str], language: str) -> float | None:
    return 100 - 100 * found[language] / found.total() if found else None


def off_target_percent(lines: Iterable[str], language: str, among: Iterable[str] | None = None) -> float | None:
    """None where it cannot be told."""
    return percent_off_target(languages_found(lines, language, among), language)
