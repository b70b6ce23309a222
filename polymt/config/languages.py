"""Language codes as people write them, and the one spelling that polymt uses for each."""

from collections.abc import Collection
from functools import lru_cache
from itertools import permutations
from typing import Annotated

import langcodes
import regex
from babel import Locale
from pydantic import AfterValidator

from polymt.errors import PolymtError

Direction = tuple[str, str]

# Here the likeliest region is a variety of its own, which corpora set beside the plain code.
_REGION_ALWAYS_COUNTS = {"pt"}
# What models call these. NLLB's tag for Santali names a script that its text is not in.
_SAME_LANGUAGE = {"ps": ["pbt-Arab"], "sat": ["sat-Beng"], "nb": ["no"], "no": ["nb"], "ku": ["kmr"], "qu": ["quy"]}
_SAME_LANGUAGE |= {"ff": ["fuv"], "kr": ["knc"], "din": ["dik"], "ak": ["tw"], "tw": ["ak"]}
_TEXT_TO_TEXT = "-x-"  # en-x-summary is a text-to-text target, written in English
# A medium stands where a source language does: en.speech is spoken English.
SPEECH, IMAGE = "speech", "image"
PIXELS = "zxx"  # ISO's code for what has no language. Under a palette, pictures are texts in it


@lru_cache(maxsize=4096)
def _shortest_tag(code: str) -> str:
    if target := regex.fullmatch(rf"(.+?){_TEXT_TO_TEXT}([a-z0-9_]+)", code.strip().lower()):
        return f"{_shortest_tag(target[1])}{_TEXT_TO_TEXT}{target[2]}"
    if regex.fullmatch(r"twi?([-_]latn)?", code.strip().lower()):
        return "tw"  # CLDR merges Twi into Akan, and NLLB and FLORES keep them apart
    try:
        written = langcodes.Language.get(code.strip())
    except ValueError:
        written = None
    if (
        written is None
        or not written.language
        or written.private
        or not langcodes.Language.make(written.language).is_valid()
    ):
        raise ValueError(
            f"'{code}' is not a language code. Use ISO 639 (de, deu, zh-Hant), or qaa to qtz for a language without one"
        )
    written = written.prefer_macrolanguage()
    language, region = str(written.language), written.territory
    if region == "XX" or (region == language.upper() and language not in _REGION_ALWAYS_COUNTS):
        region = None  # mBART's fillers, as in en_XX and ar_AR
    usual_script = langcodes.Language.make(language).maximize().script
    script = written.script or langcodes.Language.make(language, territory=region).maximize().script
    if (language, script) == ("ko", "Hang"):
        script = usual_script  # FLORES names Korean's script Hang, and CLDR Kore
    if region == langcodes.Language.make(language, script=script).maximize().territory:
        region = region if language in _REGION_ALWAYS_COUNTS else None
    parts = [language, script if script != usual_script else None, region, *(written.variants or [])]
    return "-".join(part for part in parts if part)


def canonical(code: str) -> str:
    """`DE`, `deu`, `deu_Latn` and `de_DE` are all `de`. A script or region stays unless it is the usual one."""
    try:
        return _shortest_tag(code)
    except ValueError as error:
        raise PolymtError(str(error)) from None


def language_if_any(code: str) -> str | None:
    try:
        return _shortest_tag(code) if len(code) < 40 else None
    except ValueError:
        return None


def sides_of_pair(pair: str) -> list[str]:
    """`de-en`, or `pt-BR-de`, where lower case tells the second language from a region."""
    match = regex.fullmatch(r"(\w+)-(\w+)", pair) or regex.fullmatch(r"([\w-]+?)-([a-z]{2,3}(?:[-_][\w-]+)?)", pair)
    if not match or not all(map(language_if_any, match.groups())):
        raise ValueError(f"'{pair}' is not a pair of language codes, such as de-en or zh-Hant-en")
    return list(match.groups())


def base_language(language: str) -> str:
    return language.partition("-")[0]


def english_name(language: str) -> str:
    names = Locale("en").languages
    return str(names.get(language.replace("-", "_")) or names.get(language) or language)


def without_region(language: str) -> str:
    return regex.sub(r"-([A-Z]{2}|\d{3})$", "", language)


@lru_cache(maxsize=4096)
def script_of(language: str) -> str | None:
    """Its ISO 15924 code. None for a private code, unless that names one."""
    if medium_of(language) or language == PIXELS:
        return None
    parsed = langcodes.Language.get(language_written(language), normalize=False)
    return parsed.script or (None if "qaa" <= base_language(language) <= "qtz" else parsed.maximize().script)


def language_written(language: str) -> str:
    return language.partition(_TEXT_TO_TEXT)[0]


def is_text_to_text(language: str) -> bool:
    return _TEXT_TO_TEXT in language


def speech_in(language: str) -> str:
    return f"{language}.{SPEECH}"


def medium_of(source: str) -> str | None:
    """SPEECH, IMAGE, or None for text."""
    return SPEECH if source.endswith(f".{SPEECH}") else IMAGE if source == IMAGE else None


def language_in(source: str) -> str | None:
    """That of a text or a recording. A picture has none."""
    return None if source == IMAGE else source.removesuffix(f".{SPEECH}")


def are_translations(languages: Collection[str]) -> bool:
    """Whether such columns say the same, in text of about the same length."""
    return not any(is_text_to_text(language) or medium_of(language) for language in languages)


def nearest_known(language: str, known: Collection[str]) -> str:
    """Itself; or else the one language of a model's that is the same under another code, as bn-IN is for bn."""
    if language in known:
        return language
    variants = [code for code in known if without_region(code) == language and code != language]
    others = [code for code in _SAME_LANGUAGE.get(language, ()) if code in known]
    return (variants if len(variants) == 1 else others or [language])[0]


def known_language(code: str, known: Collection[str]) -> str:
    language = nearest_known(language_if_any(code) or code, known)
    if language not in known:
        raise PolymtError(f"unknown language '{code}'. The known ones are: {', '.join(sorted(known))}")
    return language


def match_directions(patterns: Collection[str] | None, languages: Collection[str]) -> set[Direction]:
    """The directions that patterns such as `cs-en`, `en-*` and `zh-Hant-en` name. No patterns name them all."""
    every = {(a, b) for a, b in permutations(languages, 2) if not is_text_to_text(a) and not medium_of(b)}
    if patterns is None:
        return every

    def side(code: str) -> set[str]:
        if code in ("*", SPEECH):
            return {language for language in languages if code in ("*", medium_of(language))}
        return {code if medium_of(code) else language_if_any(code) or code}

    matched: set[Direction] = set()
    for pattern in patterns:
        parts = pattern.split("-")
        cuts = [(side("-".join(parts[:at])), side("-".join(parts[at:]))) for at in range(1, len(parts))]
        found = {(source, target) for sources, targets in cuts for source in sources for target in targets} & every
        if not found:
            raise PolymtError(
                f"the direction '{pattern}' matches nothing. Write SOURCE-TARGET, each * or one of: "
                + ", ".join(sorted(languages))
            )
        matched |= found
    return matched


Language = Annotated[str, AfterValidator(_shortest_tag)]
WrittenLanguage = Annotated[str, AfterValidator(lambda code: _shortest_tag(code) and code)]  # checked, and left as is
