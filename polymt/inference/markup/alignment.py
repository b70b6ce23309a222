"""Which of the source's words each word of a translation came from."""

from collections.abc import Sequence

import numpy as np

from polymt.core.ragged import Ragged
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import WORD
from polymt.inference.scoring import attention_of
from polymt.inference.search.searcher import Searcher

_WEIGHT_OF_PLACE, _WEIGHT_OF_SPELLING = 0.05, 1.0  # beside attention's 1
_SIGNS_COUNT = 0.2  # a word's attention to punctuation, where a model rests it, counts this much
_LETTERS_ALIKE = 5


def _word_of_each_token(tokenizer: Tokenizer, ids: list[int], words: Sequence[str]) -> np.ndarray:
    """[tokens, words], with the share of each token's letters in each word."""
    beginnings = tokenizer.decode_all([ids[:count] for count in range(len(ids) + 1)])
    token_ends = np.maximum.accumulate([len("".join(text.replace("\ufffd", "").split())) for text in beginnings])
    word_ends = np.cumsum([0, *map(len, words)])
    token_ends = token_ends * (word_ends[-1] / max(token_ends[-1], 1))  # its normalisation may have changed the length
    starts = np.minimum(token_ends[:-1], word_ends[-1] - 0.5)
    stops = np.maximum(token_ends[1:], starts + 0.5)  # a lone space or byte goes with what follows
    shared = (np.minimum(stops[:, None], word_ends[1:]) - np.maximum(starts[:, None], word_ends[:-1])).clip(0)
    return shared / shared.sum(1, keepdims=True).clip(1e-9)


def _by_attention(
    searcher: Searcher, pairs: Sequence[tuple[str, str]], source: str | None, to: str
) -> dict[int, np.ndarray]:
    """For the pairs that the model can read whole."""
    tokenizer = searcher.tokenizer
    sides = [tokenizer.encode((pair[at] for pair in pairs), code) for at, code in enumerate((source, to))]
    rows = [row for row in range(len(pairs)) if all(0 < len(side[row]) <= searcher.longest for side in sides)]
    sources, outputs = (Ragged.of([side[row] for row in rows]) for side in sides)
    first, found = len(tokenizer.special_tokens(source, to).before_source), {}
    for row, weights in zip(rows, attention_of(searcher, sources, outputs, source, to), strict=True):
        read, written = (_word_of_each_token(tokenizer, sides[at][row], WORD.findall(pairs[row][at])) for at in (0, 1))
        by_word = written.T @ np.nan_to_num(weights[:, first : first + len(read)]) @ read
        found[row] = by_word / written.sum(0)[:, None].clip(1e-9)
    return found


def _with_hints(attention: np.ndarray | None, source: Sequence[str], output: Sequence[str]) -> np.ndarray:
    places = [(np.arange(len(words)) + 0.5) / len(words) for words in (output, source)]
    by_place = np.exp(-np.abs(places[0][:, None] - places[1]) * min(len(source), 8))
    spellings = [np.array([word.casefold()[:_LETTERS_ALIKE] for word in words], str) for words in (output, source)]
    is_word = [np.array([word[0].isalnum() for word in words], bool) for words in (output, source)]
    is_telling = np.array([len(word) > 3 or not word.isalpha() for word in source], bool)
    weights = _WEIGHT_OF_PLACE * by_place / by_place.sum(1, keepdims=True)
    weights += _WEIGHT_OF_SPELLING * ((spellings[0][:, None] == spellings[1]) & is_telling) * by_place**0.25
    if attention is not None:
        weights += attention * np.where(is_word[0][:, None] == is_word[1], 1, _SIGNS_COUNT)
    weights = weights**2
    return weights / weights.sum(1, keepdims=True)


def alignments(searcher: Searcher, pairs: Sequence[tuple[str, str]], source: str | None, to: str) -> list[np.ndarray]:
    """For each source and translation: [the translation's words, the source's], in which each row sums to 1.

    Without attention, as in a baseline or a language model, only the words' places and spellings tell.
    """
    attention = (
        _by_attention(searcher, pairs, source, to) if pairs and searcher.saved.has_cross_attention(source, to) else {}
    )
    return [_with_hints(attention.get(row), *map(WORD.findall, pair)) for row, pair in enumerate(pairs)]


def best_run(gains: np.ndarray) -> tuple[int, int]:
    """The start and stop of the consecutive entries with the largest sum. There is at least one."""
    best, found, total, start = -np.inf, (0, 1), 0.0, 0
    for at, gain in enumerate(gains.tolist()):
        total, start = (total + gain, start) if total > 0 else (gain, at)
        if total > best:
            best, found = total, (start, at + 1)
    return found
