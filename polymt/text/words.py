"""Words, as tags, glossaries and the baselines see them."""

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# A run of letters and digits; or one sign, or one letter of a script without spaces.
WORD = regex.compile(rf"[^\W{UNSPACED}]+|(?=\S)\X")
_LETTER = regex.compile(r"\p{L}")
_SPACED_LETTER = regex.compile(rf"[^\W{UNSPACED}]")


def has_letters(text: str) -> bool:
    return _LETTER.search(text) is not None


def need_a_space(before: str, after: str) -> bool:
    """Whether the two would otherwise run together as one word."""
    return bool(_SPACED_LETTER.match(before[-1:]) and _SPACED_LETTER.match(after[:1]))
