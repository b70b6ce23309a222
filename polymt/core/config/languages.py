"""Language codes as people write them, and the one spelling that polymt uses for each."""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from itertools import permutations
from pathlib import Path
from typing import Annotated

import langcodes
import regex
from babel import Locale, UnknownLocaleError
from langcodes.registry_parser import parse_registry
from pydantic import AfterValidator

from polymt.core.errors import PolymtError

Direction = tuple[str, str]

# Here the likeliest region is a variety of its own, which corpora set beside the plain code.
_REGION_ALWAYS_COUNTS = {"pt"}
# What models call these. NLLB's tag for Santali names a script that its text is not in.
_SAME_LANGUAGE = {"ps": ["pbt-Arab"], "sat": ["sat-Beng"], "nb": ["no"], "no": ["nb"], "ku": ["kmr"], "qu": ["quy"]}
_SAME_LANGUAGE |= {"ff": ["fuv"], "kr": ["knc"], "din": ["dik"], "ak": ["tw"], "tw": ["ak"]}
_TEXT_TO_TEXT = "-x-"  # en-x-summary is a text-to-text target, written in English
# A modality stands where a source language does: en.speech is spoken English.
SPEECH, IMAGE = "speech", "image"
_MODALITY_BY_SUFFIX = dict.fromkeys([".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"], SPEECH)
_MODALITY_BY_SUFFIX |= dict.fromkeys([".png", ".jpg", ".jpeg"], IMAGE)
MANY = "mul"  # ISO's code for several languages. It stands for the sources of a model that does not list them
NO_LANGUAGE = "zxx"  # ISO's code for what has no language. Under a palette, pictures are texts in it


@lru_cache(maxsize=4096)
def _shortest_tag(code: str) -> str:
    if target := regex.fullmatch(rf"(.+?){_TEXT_TO_TEXT}([a-z0-9_]+)", code.strip().lower()):
        return f"{_shortest_tag(target[1])}{_TEXT_TO_TEXT}{target[2]}"
    if locale := regex.fullmatch(r"(\w+?)(_\w\w)?(?:\.[\w-]+)?@(latin|cyrillic)", code.strip().lower()):  # gettext's
        return _shortest_tag(f"{locale[1]}_{'Latn' if locale[3] == 'latin' else 'Cyrl'}{locale[2] or ''}")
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
        region = None  # mBART's paddings, as in en_XX and ar_AR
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


@lru_cache(maxsize=1)
def _groups() -> set[str]:
    return {entry["Subtag"] for entry in parse_registry() if entry.get("Scope") == "collection"}


def is_group(code: str) -> bool:
    """Whether it names a family of languages, as roa does."""
    return code == MANY or code in _groups()


def english_name(language: str) -> str:
    names, locale = Locale("en").languages, locale_of(language) if "-" in language else None
    is_variety = locale and not is_text_to_text(language) and (locale.script or locale.territory)
    return str(names.get(language.replace("-", "_")) or (locale.english_name if locale and is_variety else language))


@lru_cache(maxsize=1)
def named_languages() -> list[str]:
    """Those that CLDR has an English name for, which is how a language model is told of them."""
    codes = {language_if_any(str(code)) for code in Locale("en").languages if code not in (MANY, NO_LANGUAGE, "root")}
    return sorted(code for code in {*codes, "sr-Latn"} if code)


@lru_cache(maxsize=4096)
def locale_of(language: str) -> Locale | None:
    """What CLDR knows of it."""
    for code in (language_written(language), base_language(language)):
        with suppress(UnknownLocaleError, ValueError):
            return Locale.parse(code, sep="-", resolve_likely_subtags=False)
    return None


def are_same_language(one: str, other: str) -> bool:
    """In the same script, whatever the region, and under any of its codes."""
    bases = base_language(one), base_language(other)
    is_alias = any(b in map(base_language, _SAME_LANGUAGE.get(a, ())) for a, b in permutations(bases))
    return (bases[0] == bases[1] or is_alias) and script_of(one) == script_of(other)


def without_region(language: str) -> str:
    return regex.sub(r"-([A-Z]{2}|\d{3})$", "", language)


@lru_cache(maxsize=4096)
def script_of(language: str) -> str | None:
    """Its ISO 15924 code. None for a private code, unless that names one."""
    if modality_of(language) or language == NO_LANGUAGE:
        return None
    parsed = langcodes.Language.get(language_written(language), normalize=False)
    return parsed.script or (None if "qaa" <= base_language(language) <= "qtz" else parsed.maximize().script)


def language_written(language: str) -> str:
    return language.partition(_TEXT_TO_TEXT)[0]


def task_of(target: str) -> str:
    """`summary`, for en-x-summary."""
    return target.rpartition(_TEXT_TO_TEXT)[2]


def is_text_to_text(language: str) -> bool:
    return _TEXT_TO_TEXT in language


def speech_in(language: str) -> str:
    return f"{language}.{SPEECH}"


def modality_of(source: str) -> str | None:
    """SPEECH, IMAGE, or None for text."""
    return SPEECH if source.endswith(f".{SPEECH}") else IMAGE if source == IMAGE else None


def modality_of_file(path: Path) -> str | None:
    return _MODALITY_BY_SUFFIX.get(path.suffix.lower())


def is_transcription(source: str, target: str) -> bool:
    return source == speech_in(target)


def language_in(source: str) -> str | None:
    """That of a text or a recording. A picture has none."""
    return None if source == IMAGE else source.removesuffix(f".{SPEECH}")


def are_translations(languages: Collection[str]) -> bool:
    """Whether such columns say the same, in text of about the same length."""
    return not any(is_text_to_text(language) or modality_of(language) for language in languages)


def nearest_known(language: str, known: Collection[str]) -> str:
    """Itself; or else the one language of a model's that is the same under another code, as bn-IN is for bn."""
    if language in known:
        return language
    variants = [code for code in known if without_region(code) == language and code != language]
    others = [code for code in _SAME_LANGUAGE.get(language, ()) if code in known]
    return (variants if len(variants) == 1 else others or [language])[0]


def known_language(code: str, known: Collection[str]) -> str:
    """A region that is not known is ignored, so pt-BR is pt."""
    exact = language_if_any(code) or code
    language = nearest_known(exact, known)
    if language not in known and without_region(exact) != exact:
        language = nearest_known(without_region(exact), known)
    if language not in known:
        raise PolymtError(f"unknown language '{code}'. The known ones are: {', '.join(sorted(known))}")
    return language


def known_source(code: str, known: Collection[str]) -> str:
    """A model that does not list its sources takes any."""
    try:
        return known_language(code, known)
    except PolymtError:
        if MANY in known and language_if_any(code):
            return MANY
        raise


def match_directions(patterns: Collection[str] | None, languages: Collection[str]) -> set[Direction]:
    """The directions that patterns such as `cs-en`, `en-*` and `zh-Hant-en` name. No patterns name them all."""
    every = {(a, b) for a, b in permutations(languages, 2) if not is_text_to_text(a) and not modality_of(b)}
    if patterns is None:
        return every

    def side(code: str) -> set[str]:
        if code in ("*", SPEECH):
            return {language for language in languages if code in ("*", modality_of(language))}
        return {code if modality_of(code) else language_if_any(code) or code}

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
