"""Pairs as people really write them: in capitals, with typos, without a full stop, and with things to copy."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import regex

from polymt.core.config.training import Augment
from polymt.core.ragged import Ragged
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import upper

Pair = tuple[str, str]
_FINAL_PUNCTUATION = regex.compile(r"(?<=\w)\s?\p{Sentence_Terminal}+$")
_WORD, _WORD_START = regex.compile(r"\p{L}+"), regex.compile(r"(?<!\S)\p{Ll}")
_WORDS_WITH_A_TYPO = 0.15


def _upper_case(source: str, target: str, _: np.random.Generator) -> Pair:
    """A source in a script without capitals could not show that they are wanted."""
    return (upper(source), upper(target)) if source.upper() != source else (source, target)


def _title_case(source: str, target: str, _: np.random.Generator) -> Pair:
    return _WORD_START.sub(lambda letter: letter[0].title(), source), target


def with_a_typo(word: str, letters: str, rng: np.random.Generator) -> str:
    at, other = int(rng.integers(len(word))), letters[rng.integers(len(letters))]
    letter, following = word[at], word[at + 1 : at + 2]
    ways = following + letter, *(new + following for new in ("", letter + letter, other, letter + other))
    return word[:at] + ways[rng.integers(len(ways))] + word[at + 2 :]


def _typos(source: str, target: str, rng: np.random.Generator) -> Pair:
    """A wrong letter is one of the sentence's own, which suits any script."""
    letters = "".join(_WORD.findall(source)).lower()

    def perhaps(word: regex.Match[str]) -> str:
        return with_a_typo(word[0], letters, rng) if rng.random() < _WORDS_WITH_A_TYPO else word[0]

    return _WORD.sub(perhaps, source), target


def _no_final_punctuation(source: str, target: str, _: np.random.Generator) -> Pair:
    return _FINAL_PUNCTUATION.sub("", source), _FINAL_PUNCTUATION.sub("", target)


def _copied_tokens(source: str, target: str, rng: np.random.Generator) -> Pair:
    """Mostly what stands in for a placeholder while it is translated."""
    sides = [source.split(" "), target.split(" ")]
    for number, place in enumerate(np.sort(rng.random(rng.integers(1, 4))), 1):
        token = f"X{number}" if rng.random() < 0.75 else str(rng.integers(10_000))
        for words in sides:
            words.insert(int(place * len(words)), token)
    return " ".join(sides[0]), " ".join(sides[1])


_CHANGES: dict[str, Callable[[str, str, np.random.Generator], Pair]] = {
    "typos": _typos,
    "no_final_punctuation": _no_final_punctuation,
    "copied_tokens": _copied_tokens,
    "title_case": _title_case,
    "upper_case": _upper_case,
}


def augmented(
    sides: tuple[Ragged, Ragged],
    languages: tuple[str, str],
    shares: Augment,
    tokenizer: Tokenizer,
    longest: int,
    rng: np.random.Generator,
) -> tuple[Ragged, Ragged]:
    """A pair stays as it was if it would become too long, or has special ids, which its text cannot show."""
    source, target = sides
    is_chosen = rng.random((len(source), len(_CHANGES))) < [getattr(shares, name) for name in _CHANGES]
    rows = np.flatnonzero(is_chosen.any(1) & (source.count(np.isin(source.tokens, tokenizer.never_generated)) == 0))
    pairs = list(zip(*(tokenizer.decode_all(side.take(rows).tolist()) for side in sides), strict=True))
    for at, row in enumerate(rows):
        for change in compress(_CHANGES.values(), is_chosen[row]):
            pairs[at] = change(pairs[at][0], pairs[at][1], rng)
    changed = [Ragged.of(tokenizer.encode((pair[at] for pair in pairs), languages[at])) for at in (0, 1)]
    fits = np.flatnonzero(np.maximum(changed[0].lengths, changed[1].lengths) <= longest)
    order = np.arange(len(source))
    order[rows[fits]] = len(source) + fits
    return Ragged.concatenate([source, changed[0]]).take(order), Ragged.concatenate([target, changed[1]]).take(order)
