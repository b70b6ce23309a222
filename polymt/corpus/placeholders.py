"""Text such as `<range>` or `TODO`, which stands where a translation is missing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from statistics import median

import fastchrf
import numpy as np
import regex

from polymt.config.languages import are_translations
from polymt.corpus.cleaning import MIN_TELLING_SIZE, text_size
from polymt.corpus.formats.file import MARK, Row

_FEW, _MANY, _LARGE_SHARE = 3, 10, 0.01
_COMPARED, _PARAPHRASE_CHRF = 8, 40
_SIGN = regex.compile(r"[<\[{#].*|[^\p{L}\p{N}]+", regex.DOTALL)


def _are_paraphrases(texts: list[str]) -> bool:
    texts = [text[:200] for text in texts[:_COMPARED]]
    (agreement,) = fastchrf.pairwise_chrf([texts], [texts])
    return np.array(agreement)[~np.eye(len(texts), dtype=bool)].mean() > _PARAPHRASE_CHRF


def _is_placeholder(side: str, others: Counter[str], rows: int) -> bool:
    """A real sentence may have many translations too, but they are alike, or one is usual, or all are short."""
    if len(others) < _FEW or 2 * max(others.values()) > others.total():
        return False
    size = median(map(text_size, others))
    if _SIGN.fullmatch(side) and 2 * sum(_SIGN.fullmatch(other) is not None for other in others) < len(others):
        return True
    faces_sentences = size >= MIN_TELLING_SIZE and (len(others) >= _MANY or size >= 2.5 * text_size(side))
    return (faces_sentences or len(others) >= max(_MANY, _LARGE_SHARE * rows)) and not _are_paraphrases(list(others))


def placeholders_in(rows: Sequence[Row], languages: Sequence[str]) -> set[str]:
    """Sides that stand against many different lines. A text-to-text target may rightly do so."""
    found: set[str] = set()
    for at in range(len(languages)) if len(languages) > 1 and are_translations(languages) else ():
        repeated = {side for side, count in Counter(row[at] for row in rows).items() if count >= _FEW}
        others: dict[str, Counter[str]] = defaultdict(Counter)
        for row in rows:
            if row[at] in repeated and row[at] and MARK not in row[at]:
                facing = (side for side in row if side and side != row[at] and MARK not in side)
                others[row[at]].update(islice(facing, 1))
        found |= {side for side, own in others.items() if _is_placeholder(side, own, len(rows))}
    return found
