"""Words, capitals and sentence boundaries, in any script."""

import unicodedata
from functools import cache
from itertools import accumulate, pairwise

import regex
import sentencex

from polymt.core.config.languages import base_language, locale_of, script_of

# Scripts without spaces between words. `Complex_Context` is Thai, Lao, Khmer, Myanmar and their relatives.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Yi}\p{Tibetan}\p{Line_Break=Complex_Context}"
# A run of letters and digits; or one sign, or one letter of a script without spaces.
WORD = regex.compile(rf"[^\W{UNSPACED}]+|(?=\S)\X")
# What spaces divide; and where a script has none, each letter.
UNIT = regex.compile(rf"[^\s{UNSPACED}]+|(?=\S)\X")
_LETTER = regex.compile(r"\p{L}")
_SPACED_LETTER = regex.compile(rf"[^\W{UNSPACED}]")
_LOOP = regex.compile(r"(\D{3,60}?)\1\1")

_GREEK_ACCENT = regex.compile(r"(?<=\p{Greek}\p{M}*)\u0301")

# Stops that Unicode cannot mark: Greek's question mark is a semicolon, and Ethiopic's full stop is often typed as two
# word spaces or colons.
_TYPED_STOP = r"(?<=\p{Greek}\p{M}*)[;\u037e]|(?<=\p{Ethiopic} ?)(?:፡፡|::)"
_INNER_STOP = regex.compile(rf"(?:\p{{Sentence_Terminal}}|{_TYPED_STOP})\W*+(*SKIP)\w")
# Only the full stop also ends abbreviations, and ! and ? also stand in names.
_SURE_END = regex.compile(
    rf"(?V1)(?:[\p{{Sentence_Terminal}}--[\p{{Sentence_Break=ATerm}}!?！？]]|{_TYPED_STOP})++(?![\p{{Pf}}\p{{Pe}}\"'])\s*+(?=\w)"
)
# A small letter follows, as in Unicode's rule SB8. A Georgian letter is in lower case, and yet not `Lower` here.
_GOES_ON = regex.compile(r"(?<=[.!?]\W{0,4})\W{0,4}+\p{Sentence_Break=Lower}")
# Within an abbreviation, or after an initial or a title such as "Dr."; or between a quotation and its particle.
_NO_END = regex.compile(
    r"(?<=\w\.)(?!\p{Lu})\w|(?<=(?<![\w'’])(?:\p{Lu}|[B-DF-HJ-NP-TV-Z][b-df-hj-np-tv-z])\.\s{0,4})|(?<=[\p{Pf}\p{Pe}\"])\p{Lo}"
)
_MAY_BE_ORDINAL = regex.compile(r"(?<=(?<![\d.,:])\d{1,2}\.\s{0,4})")
_WITHOUT_SPACES = ("Hans", "Hant", "Hani", "Jpan", "Yiii")
MIN_TELLING_SIZE = 20  # shorter text shows neither its language nor where it came from
_DENSE = regex.compile("[\u4e00-\U0003ffff]+")  # Han and Hangul, with little else


def text_size(text: str) -> int:
    """A length that is comparable across scripts: a Chinese character is worth about three letters."""
    return len(text) if text.isascii() else len(text) + 2 * sum(map(len, _DENSE.findall(text)))


def loops(text: str) -> bool:
    return _LOOP.search(text) is not None


def has_letters(text: str) -> bool:
    return _LETTER.search(text) is not None


def need_a_space(before: str, after: str) -> bool:
    """Whether the two would otherwise run together as one word."""
    return bool(_SPACED_LETTER.match(before[-1:]) and _SPACED_LETTER.match(after[:1]))


@cache
def _has_dotless_i(language: str) -> bool | None:
    """CLDR's text in the language tells. None if it has none."""
    locale = locale_of(language)
    return any("ı" in name for name in locale.territories.values()) if locale else None


def _keeps_dots(text: str, language: str | None) -> bool:
    known = _has_dotless_i(language) if language else None
    return ("ı" in text or "İ" in text) if known is None else known


def lower(text: str, language: str | None = None) -> str:
    if _keeps_dots(text, language):
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()


def upper(text: str, language: str | None = None) -> str:
    if _keeps_dots(text, language):
        text = text.replace("i", "İ")
    return unicodedata.normalize("NFC", _GREEK_ACCENT.sub("", unicodedata.normalize("NFD", text.upper())))


def capitalized(text: str, language: str | None = None) -> str:
    """Only its first letter changes. Georgian has capitals, but begins no word with one."""
    first = "İ" if text[:1] == "i" and _keeps_dots(text, language) else text[:1].title()
    return first + text[1:]


def may_have_sentences(text: str) -> bool:
    return _INNER_STOP.search(text) is not None


def split_sentences(text: str, language: str, is_guessed: bool = False) -> list[str]:
    """Sentences with the spaces that follow them: joined, they are `text` again.

    If the language `is_guessed`, what may be an ordinal number, as in "3. Mai", ends nothing.
    """
    if not may_have_sentences(text):
        return [text]
    parts = sentencex.segment(base_language(language), text)
    ends = set(accumulate(map(len, parts))) if "".join(parts) == text else set()
    ends = {end for end in ends if not _NO_END.match(text, end)}
    if not text.islower():  # where nothing has a capital, the lack of one tells nothing
        ends = {end for end in ends if not _GOES_ON.match(text, end)}
    if is_guessed:
        ends = {end for end in ends if not _MAY_BE_ORDINAL.match(text, end)}
    ends |= {found.end() for found in _SURE_END.finditer(text)}
    return [text[start:stop] for start, stop in pairwise(sorted({0, *ends, len(text)}))]


def sentence_separator(language: str) -> str:
    return "" if script_of(language) in _WITHOUT_SPACES else " "
