"""Bringing two languages' sentence vectors into one space.

A small or bilingual model keeps each language in its own. Its translations of a sample show how the two correspond.
"""

from typing import NamedTuple

import numpy as np

from polymt.config.search import Search
from polymt.decode.teacher import Teacher
from polymt.ragged import Ragged

_SAMPLE = 5000  # lines that are translated
_RIDGE_FOR_ONE_SPACE, _RIDGE_FOR_TWO = 0.1, 0.001


class Embedded(NamedTuple):
    language: str
    texts: Ragged
    vectors: np.ndarray


def _whitening(centred: np.ndarray, ridge: float) -> np.ndarray:
    """It makes every direction vary alike. `ridge`, a share of the mean variance, holds back those that hardly do."""
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return (axes / np.sqrt(variances.clip(0) + ridge * variances.mean() + 1e-12)).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def _already_in_one_space(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    if min(len(first), len(second)) < first.shape[1]:  # too few to tell what a language's lines share
        return [first, second]
    centred = [side - side.mean(0) for side in (first, second)]
    whitening = _whitening(np.concatenate(centred), _RIDGE_FOR_ONE_SPACE)
    return [_unit(side @ whitening) for side in centred]


def _correlated(sides: list[np.ndarray], examples: list[np.ndarray]) -> list[np.ndarray]:
    """Canonical correlation analysis of the examples, which are pairs. Each direction counts by its correlation."""
    centred = [each - each.mean(0) for each in examples]
    whitenings = [_whitening(each, _RIDGE_FOR_TWO) for each in centred]
    left, correlations, right = np.linalg.svd((centred[0] @ whitenings[0]).T @ (centred[1] @ whitenings[1]))
    weights = (correlations / len(centred[0])) ** 2
    maps = whitenings[0] @ left * weights, whitenings[1] @ right.T * weights
    return [_unit((side - each.mean(0)) @ own) for side, each, own in zip(sides, examples, maps, strict=True)]


def in_one_space(teacher: Teacher, first: Embedded, second: Embedded) -> list[np.ndarray]:
    model = teacher.model
    writes = [model.shape.translates and model.can_write(teacher.code_of(side.language)) for side in (first, second)]
    if not any(writes):
        return _already_in_one_space(first.vectors, second.vectors)
    if not writes[0]:
        return in_one_space(teacher, second, first)[::-1]
    rows = np.unique(np.linspace(0, len(second.texts) - 1, _SAMPLE).astype(int))
    translations = teacher.translate(second.texts.take(rows), second.language, first.language, Search(beam=1), ())
    vectors = teacher.embed(translations, first.language)
    if len(rows) == len(second.texts):
        return _already_in_one_space(first.vectors, vectors)
    return _correlated([first.vectors, second.vectors], [vectors, second.vectors[rows]])
