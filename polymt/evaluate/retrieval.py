"""Cross-lingual retrieval: how often the nearest sentence in the other language is the translation."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from polymt.corpus.manifest import HeldOutSet
from polymt.decode.measures import sentence_vectors
from polymt.decode.searcher import shared_searcher
from polymt.evaluate.job import Evaluation, Route
from polymt.evaluate.table import Row
from polymt.files import remove
from polymt.parallel import ParallelMap
from polymt.ragged import Ragged

MAX_LINES = 5000  # every line is compared with every other


def _vectors_path(job: Evaluation, test: HeldOutSet, language: str) -> Path:
    return job.folder / "vectors" / f"{test.name}.{language}.npy"


def _embed(job: Evaluation, text: tuple[HeldOutSet, str]) -> None:
    (test, language), searcher = text, shared_searcher(job.model, job.device)
    texts = Ragged.of(searcher.tokenizer.encode(test.lines(language)[:MAX_LINES], language))
    np.save(_vectors_path(job, test, language), sentence_vectors(searcher, texts, language))


def _accuracy(job: Evaluation, route: Route) -> Row:
    rows = route.scored_lines
    rows = rows[rows < MAX_LINES]
    source, target = (np.load(_vectors_path(job, route.test, code))[rows] for code in (route.source, route.target))
    lines = np.array(route.test.lines(route.target), object)[rows]  # a line may occur twice, and either is right
    right = (
        [lines[nearest] == lines[own] for own, nearest in enumerate((source @ target.T).argmax(1))] if len(rows) else []
    )
    row = {"test": route.test.name, "source": route.source, "target": route.target}
    return row | {"accuracy": 100 * sum(right) / max(len(right), 1), "lines": len(right)}


def retrieval_rows(job: Evaluation, routes: Sequence[Route], parallel_map: ParallelMap) -> list[Row]:
    texts = {(r.test.name, code): (r.test, code) for r in routes for code in (r.source, r.target)}
    (job.folder / "vectors").mkdir(parents=True, exist_ok=True)
    list(parallel_map(partial(_embed, job), texts.values()))
    rows = list(parallel_map(partial(_accuracy, job), routes))
    remove(job.folder / "vectors")
    return rows
