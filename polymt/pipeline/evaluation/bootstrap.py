"""Scores of resampled test sets. Sets of one size are resampled alike, which pairs directions and runs."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from polymt.core.seeds import generator

RESAMPLES = 1000
FEWEST_LINES = 20  # resamples of fewer vary far less than other test sets would, and of one line not at all
METRICS = ("bleu", "chrf")
_LINES_AT_ONCE = 20_000


def line_statistics(metric: BLEU | CHRF, hypotheses: Sequence[str]) -> np.ndarray:
    """[lines, counts], against the metric's own references. sacreBLEU has no public way to them."""
    return np.array(metric._extract_corpus_statistics(hypotheses, None), np.float64)


def bleu_of(sums: np.ndarray) -> np.ndarray:
    """sacreBLEU's formula, for each row of summed statistics."""
    length, reference_length, matched, total = sums[:, 0], sums[:, 1], sums[:, 2:6], sums[:, 6:]
    smoothed = np.where(matched > 0, matched, 0.5 ** np.cumsum(matched == 0, axis=1))
    brevity = np.minimum(1 - reference_length / np.maximum(length, 1), 0)
    scores = 100 * np.exp(brevity + np.log(smoothed / np.maximum(total, 1)).mean(1))
    return scores * (matched.any(1) & total.all(1))


def chrf_of(sums: np.ndarray) -> np.ndarray:
    made, wanted, matched = np.moveaxis(sums.reshape(len(sums), -1, 3), 2, 0)
    orders = np.maximum(np.sum((made > 0) & (wanted > 0), axis=1), 1)
    precision, recall = ((matched / np.maximum(count, 1)).sum(1) / orders for count in (made, wanted))
    return 100 * 5 * precision * recall / np.maximum(4 * precision + recall, 1e-30)


FORMULAS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"bleu": bleu_of, "chrf": chrf_of}


@lru_cache(maxsize=2)
def _times_drawn(lines: int) -> np.ndarray:
    rng = generator("bootstrap", lines)
    draws = (np.bincount(rng.integers(lines, size=lines), minlength=lines) for _ in range(RESAMPLES))
    return np.stack([times.astype(np.uint8) for times in draws])


def resampled(metric: str, statistics: np.ndarray) -> np.ndarray:
    times, parts = _times_drawn(len(statistics)), range(0, len(statistics), _LINES_AT_ONCE)
    sums = [times[:, at : at + _LINES_AT_ONCE] @ statistics[at : at + _LINES_AT_ONCE] for at in parts]
    return FORMULAS[metric](np.sum(sums, axis=0)).astype(np.float32)


def interval(scores: np.ndarray) -> list[float]:
    return np.percentile(scores.astype(np.float64), [2.5, 97.5]).tolist()


def half_width(scores: np.ndarray) -> float:
    low, high = interval(scores)
    return (high - low) / 2


def p_value(observed: float, differences: np.ndarray) -> float:
    """Two-sided: how often a resampled difference strays from its mean by as much as the observed one is from 0."""
    return (1 + int(np.sum(np.abs(differences - differences.mean()) >= abs(observed)))) / (1 + len(differences))
