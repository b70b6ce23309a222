"""A translation as words that can be exchanged, and a glossary's terms put into it."""

from dataclasses import dataclass

import numpy as np

from polymt.decode.protected.alignment import best_run
from polymt.decode.protected.glossary import Term, key_of
from polymt.decode.protected.sentences import Sentence
from polymt.text.words import WORD, need_a_space

_ENOUGH_TO_REPLACE = 0.3  # of a word's alignment. With less, the model left the term out, and it is added
_NEVER = -1e9


@dataclass
class Word:
    text: str
    gap: str  # the space before it
    alignment: np.ndarray  # [the source's words]
    is_fixed: bool = False


def words_of(translation: str, alignment: np.ndarray, sentence: Sentence) -> list[Word]:
    words, done = [], 0
    for found, row in zip(WORD.finditer(translation), alignment, strict=True):
        words.append(Word(found[0], translation[done : found.start()], row, found[0] in sentence.stand_ins))
        if words[-1].is_fixed:
            words[-1].alignment = np.array(sentence.words) == found[0]
        done = found.end()
    return words


def _put(words: list[Word], start: int, stop: int, term: Term, sentence: Sentence) -> None:
    """In place of these words. It is one word from now on, so that no tag divides it."""
    alignment, text = np.zeros(len(sentence.words)), term.translation
    alignment[term.start : term.stop] = 1 / (term.stop - term.start)
    if start == term.start == 0 and sentence.words[0][0].isupper() and text.islower():
        text = text[0].upper() + text[1:]
    words[start:stop] = [Word(text, words[start].gap if start < stop else "", alignment, is_fixed=True)]
    for at in range(max(start, 1), min(start + 2, len(words))):
        is_apart = need_a_space(words[at - 1].text, words[at].text) or (
            start == stop and need_a_space("a", words[at].text)
        )
        words[at].gap = words[at].gap or " " * is_apart


def _gains(words: list[Word], term: Term) -> np.ndarray:
    shares = np.array([word.alignment[term.start : term.stop].sum() for word in words])
    return np.where([word.is_fixed or not word.text[0].isalnum() for word in words], _NEVER, shares)


def _with_compounds_joined(words: list[Word]) -> list[Word]:
    """So that neither a term nor a tag takes half of T-Shirt."""
    joined: list[Word] = []
    for word in words:
        joined.append(word)
        if len(joined) > 2 and joined[-2].text == "-" and not (joined[-2].gap or word.gap):
            first = joined[-3]
            if all(part.text[0].isalnum() and not part.is_fixed for part in (first, word)):
                joined[-3:] = [Word(f"{first.text}-{word.text}", first.gap, (first.alignment + word.alignment) / 2)]
    return joined


def with_terms(words: list[Word], sentence: Sentence) -> list[Word]:
    """A term that the model wrote stays. Any other replaces the words that came from its source."""
    missing = []
    for term in sorted(sentence.terms, key=lambda term: -len(term.translation)):
        wanted, keys = (
            key_of(WORD.findall(term.translation)),
            key_of("" if each.is_fixed else each.text for each in words),
        )
        if starts := [at for at in range(len(words)) if keys[at : at + len(wanted)] == wanted]:
            start = max(starts, key=_gains(words, term).__getitem__)
            _put(words, start, start + len(wanted), term, sentence)
        else:
            missing.append(term)
    words = _with_compounds_joined(words)
    for term in sorted(missing):
        gains = _gains(words, term)
        start, stop = best_run(gains - 0.5)
        if not len(words) or gains[start] < _ENOUGH_TO_REPLACE:
            start = stop = sum(word.alignment[: term.start].sum() > 0.5 and word.text[0].isalnum() for word in words)
        _put(words, start, stop, term, sentence)
    return words
