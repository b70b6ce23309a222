"""Text to the words that a baseline counts, and back."""

from collections import Counter
from collections.abc import Iterable, Sequence

from polymt.text.words import WORD

GLUE = "\uffed"  # on the side of a token that has no space. A sign takes it, so that a word is the same everywhere


def tokens_of(text: str) -> list[str]:
    tokens, end = list[str](), -1
    for found in WORD.finditer(text.replace(GLUE, "")):
        is_glued, end = found.start() == end, found.end()
        if is_glued and found[0][0].isalnum() and not tokens[-1].strip(GLUE)[0].isalnum():
            tokens[-1] += GLUE
            is_glued = False
        tokens.append(GLUE * is_glued + found[0].replace(" ", ""))
    return tokens


def text_of(tokens: Iterable[str], capitalised: bool) -> str:
    text = " ".join(tokens).replace(f" {GLUE}", GLUE).replace(f"{GLUE} ", GLUE).replace(GLUE, "")
    return text[:1].upper() + text[1:] if capitalised else text


def in_true_case(sentences: Sequence[list[str]]) -> list[list[str]]:
    """A first word loses its capital, unless it usually has one elsewhere too."""
    counts = Counter(word for sentence in sentences for word in sentence[1:])
    return [
        [first if counts[first] > counts[first.lower()] else first.lower() for first in sentence[:1]] + sentence[1:]
        for sentence in sentences
    ]
