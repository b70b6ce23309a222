"""Text to the words that a baseline counts, and back."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import regex

from polymt.data.text.words import WORD, capitalized, lower

GLUE = "\uffed"  # on the side of a token that has no space. A sign takes it, so that a word is the same everywhere
_LONGEST_ENTRY = 2  # words
_ACCENT = regex.compile(r"[\u0300-\u036f]")


def tokens_of(text: str) -> list[str]:
    tokens, end = list[str](), -1
    for found in WORD.finditer(text.replace(GLUE, "")):
        is_glued, end = found.start() == end, found.end()
        if is_glued and found[0][0].isalnum() and not tokens[-1].strip(GLUE)[0].isalnum():
            tokens[-1] += GLUE
            is_glued = False
        token = found[0].replace(" ", "")
        tokens.append(GLUE + token if is_glued else token)
    return tokens


def detokenized(tokens: Iterable[str]) -> str:
    return " ".join(tokens).replace(f" {GLUE}", GLUE).replace(f"{GLUE} ", GLUE).replace(GLUE, "")


def begun_like(text: str, source: str, language: str) -> str:
    """With a capital, unless the source could have had one and has none. A word such as iPhone stays as it is."""
    first = source.lstrip()[:1]
    return text if capitalized(first) != first or not text.partition(" ")[0].islower() else capitalized(text, language)


def in_true_case(sentences: Sequence[list[str]], language: str) -> list[list[str]]:
    """A first word loses its capital, unless it has others, as NATO does, or usually has one elsewhere too.

    An entry of a word list is no sentence, and so keeps its capital unless the word is known without one.
    """
    counts = Counter(word for sentence in sentences for word in sentence[1:])

    def first_word(sentence: list[str]) -> str:
        word, small = sentence[0], lower(sentence[0], language)
        is_entry = len(sentence) <= _LONGEST_ENTRY and sentence[-1].isalpha()
        return word if counts[word] + is_entry > counts[small] or word[1:] != word[1:].lower() else small

    return [[first_word(sentence), *sentence[1:]] if sentence else [] for sentence in sentences]


def unaccented(word: str) -> str:
    """Writers of many languages differ in their marks of tone. Marks that are vowels stay."""
    return _ACCENT.sub("", unicodedata.normalize("NFD", word.replace(GLUE, "")))
