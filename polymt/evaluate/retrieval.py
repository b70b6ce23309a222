"""Cross-lingual retrieval: how often the nearest sentence in the other language is the translation."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from polymt.corpus.manifest import HeldOutSet
from polymt.decode.searcher import shared_searcher
from polymt.evaluate.job import Evaluation, Route
from polymt.evaluate.table import Row
from polymt.files import remove
from polymt.parallel import ParallelMap
from polymt.ragged import Ragged
from polymt.stream.batch import ENCODER_FRAME

MAX_LINES = 5000  # every line is compared with every other


def _vectors_path(job: Evaluation, test: HeldOutSet, language: str) -> Path:
    return job.folder / "vectors" / f"{test.name}.{language}.npy"


def _embed(job: Evaluation, text: tuple[HeldOutSet, str]) -> None:
    """The mean of the last layer. Every language is framed for the same target, so that its tag tells none apart."""
    (test, language), searcher = text, shared_searcher(job.model, job.device)
    tokenizer, history = searcher.tokenizer, job.model.history
    texts = Ragged.of(tokenizer.encode(test.lines(language)[:MAX_LINES], language)).truncated(searcher.longest)
    frame = tokenizer.frame(language, history.best_pivot() or tokenizer.languages[0])
    frame = frame if job.model.shape.translates else ENCODER_FRAME
    vectors = np.empty((len(texts), job.model.shape.width), np.float32)
    for rows in searcher.batches(texts.lengths, 1):
        framed = texts.take(rows).framed(frame.before_source, frame.after_source)
        with torch.no_grad():
            states = searcher.model.encode(framed)[: len(framed.tokens)].float().cpu()
        vectors[rows] = functional.normalize(torch.from_numpy(np.add.reduceat(states.numpy(), framed.starts))).numpy()
    np.save(_vectors_path(job, test, language), vectors)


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
