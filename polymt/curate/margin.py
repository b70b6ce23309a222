"""Finding translations among two sets of unit vectors, by margin (Artetxe and Schwenk 2019)."""

from typing import NamedTuple

import numpy as np

from polymt.errors import require

_NEIGHBOURS = 4
_MOST_COMPARED_IN_FULL = 20_000  # lines; beyond that a graph of neighbours is searched, in about linear time
_LINKS, _EFFORT_TO_BUILD, _EFFORT_TO_SEARCH = 24, 48, 64


class Pairs(NamedTuple):
    """Best first."""

    first: np.ndarray
    second: np.ndarray
    margins: np.ndarray


def _nearest(queries: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's cosines with its neighbours, and their numbers."""
    import faiss

    index: faiss.Index = faiss.IndexFlatIP(among.shape[1])
    if min(len(queries), len(among)) > _MOST_COMPARED_IN_FULL:
        index = graph = faiss.IndexHNSWFlat(among.shape[1], _LINKS, faiss.METRIC_INNER_PRODUCT)
        graph.hnsw.efConstruction, graph.hnsw.efSearch = _EFFORT_TO_BUILD, _EFFORT_TO_SEARCH
    index.add(among)
    cosines, numbers = index.search(queries, min(_NEIGHBOURS, len(among)))
    return np.where(numbers < 0, 0, cosines), numbers.clip(0)  # a graph may find too few


def best_pairs(first: np.ndarray, second: np.ndarray, threshold: float) -> Pairs:
    """A pair's margin is its cosine, over the mean cosine of both lines with their neighbours. No line is in two."""
    require("faiss", "mine")
    (onward, of_first), (back, of_second) = _nearest(first, second), _nearest(second, first)
    firsts = np.concatenate([np.arange(len(first)).repeat(of_first.shape[1]), of_second.ravel()])
    seconds = np.concatenate([of_first.ravel(), np.arange(len(second)).repeat(of_second.shape[1])])
    usual = (onward.mean(1)[firsts] + back.mean(1)[seconds]) / 2
    margins = np.concatenate([onward.ravel(), back.ravel()]) / usual.clip(1e-6)

    candidates, chosen = np.flatnonzero(margins >= threshold), []
    is_free = np.ones(len(first), bool), np.ones(len(second), bool)
    for at in candidates[np.argsort(-margins[candidates], kind="stable")].tolist():
        if is_free[0][firsts[at]] and is_free[1][seconds[at]]:
            is_free[0][firsts[at]] = is_free[1][seconds[at]] = False
            chosen.append(at)
    return Pairs(firsts[chosen], seconds[chosen], margins[chosen])
