"""Which script a text is written in, which the language identifier does not tell."""

from collections import Counter
from functools import cache

import regex
from babel import Locale

from polymt.config.languages import script_of

_COMBINED = {"Hans": "Hani", "Hant": "Hani", "Jpan": "Hani Hira Kana", "Kore": "Hang Hani", "Aran": "Arab"}
_COMMON = "Latn Cyrl Hani Hira Kana Hang Arab Deva Beng Grek Hebr Thai Ethi Taml Geor Armn Guru Mong Tibt Tfng"
_LETTER, _HAN = regex.compile(r"\p{L}"), regex.compile(r"\p{Han}")
_FOREIGN_PER_OWN = 9  # names, addresses and code are in Latin letters in any language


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
    own = _count(wanted, text)
    if len(_LETTER.findall(text)) - own > _FOREIGN_PER_OWN * own:
        count, script = max((_count(script, text), script) for script in _COMMON.split())
        return script if count and script != wanted else "Zzzz"  # ISO 15924's unknown script
    if wanted not in ("Hans", "Hant"):
        return None
    forms = Counter(map(_chinese_form, _HAN.findall(text)))
    other = "Hant" if wanted == "Hans" else "Hans"
    return other if forms[other] > forms[wanted] else None


def script_name(script: str) -> str:
    return str(Locale("en").scripts.get(script, script))
