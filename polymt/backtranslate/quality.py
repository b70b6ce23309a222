"""Which synthetic sources are dropped, and the noise that the rest may get."""

from collections.abc import Collection

import numpy as np
import regex

from polymt.corpus.cleaning import MIN_TELLING_SIZE, text_size
from polymt.ragged import Ragged
from polymt.stream.spans import words_of
from polymt.text.identify import other_language

FLAWS = ("copied", "looping", "length", "off_target")

_MAX_RATIO, _RATIO_SLACK = 2, 15  # in letters
_MOST_SHARED, _WORDS_TO_TELL = 0.8, 4
_LOOP = regex.compile(r"(\D{3,60}?)\1\1")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_DELETED, _BLANKED, _FARTHEST_MOVE = 0.1, 0.1, 3  # Edunov et al. 2018


def flaw_of(made: str, real: str, language: str, among: Collection[str]) -> str | None:
    """`made` should be `real`, in `language`."""
    words, real_words = _WORD.findall(made.casefold()), set(_WORD.findall(real.casefold()))
    shared = sum(word in real_words for word in words)
    if made == real or (len(words) >= _WORDS_TO_TELL and shared > _MOST_SHARED * len(words)):
        return "copied"
    if _LOOP.search(made) and not _LOOP.search(real):
        return "looping"
    shorter, longer = sorted(text_size(text) + _RATIO_SLACK for text in (made, real))
    if longer > _MAX_RATIO * shorter:
        return "length"
    is_telling = text_size("".join(words)) >= MIN_TELLING_SIZE
    return "off_target" if is_telling and other_language(made, language, among) else None


def with_noise(texts: Ragged, starts_word: np.ndarray, mask_id: int, rng: np.random.Generator) -> Ragged:
    """Words are deleted, replaced by a mask, and moved a few places. No text becomes empty."""
    if not len(texts):
        return texts
    words, counts = words_of(texts, starts_word)
    text_of, fates = np.repeat(np.arange(len(texts)), counts), rng.random(len(words))
    deleted = fates < _DELETED
    deleted &= (np.bincount(text_of, deleted) < counts)[text_of]
    blanked = fates > 1 - _BLANKED
    order = np.lexsort([np.arange(len(words)) + rng.uniform(0, _FARTHEST_MOVE + 1, len(words)), text_of])
    order = order[~deleted[order]]
    chosen = Ragged.concatenate([words, Ragged.of([[mask_id]])]).take(np.where(blanked[order], len(words), order))
    return Ragged(chosen.tokens, np.bincount(text_of[order], chosen.lengths, len(texts)).astype(np.int64))
