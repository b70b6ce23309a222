"""A language model's perplexity, and an encoder's cross-lingual retrieval."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from polymt.core.config.languages import NO_LANGUAGE
from polymt.core.files import remove
from polymt.core.parallel import ParallelMap
from polymt.core.ragged import Ragged
from polymt.data.batch import Batch
from polymt.data.objectives.noise import pack_instances
from polymt.data.shards.manifest import HeldOutSet
from polymt.inference.scoring import sentence_vectors
from polymt.inference.search.searcher import Searcher, shared_searcher
from polymt.models.batch import pack
from polymt.pipeline.evaluation.job import Evaluation, Route
from polymt.pipeline.evaluation.results import ScoreRow

MAX_LINES = 5000  # every line is compared with every other


def _loss(searcher: Searcher, texts: Ragged, language: str) -> float:
    batch = Batch.of(Ragged.empty(len(texts)), texts, searcher.tokenizer.special_tokens(language, language))

    def measure() -> float:
        model = searcher.model
        batches = (
            pack(batch.take(rows), is_prompted=model.config.is_prompted) for rows in searcher.batches(texts.lengths, 1)
        )
        return sum(float(model(model.to_device(packed)).total) for packed in batches)

    return searcher.run(measure)


def perplexity_row(job: Evaluation, text: tuple[HeldOutSet, str]) -> ScoreRow:
    """Each line stands alone, and its end counts as a token. One that is too long for the model is scored in parts."""
    (test, language), searcher = text, shared_searcher(job.model, job.device)
    lines = [line for line in test.lines(language) if line]
    texts = pack_instances(Ragged.of(searcher.tokenizer.encode(lines)), searcher.longest).joined()
    if job.model.config.is_baseline:
        ngrams = searcher.baseline.language_model(language)
        loss = -ngrams.log_probability([list(map(str, ids)) for ids in texts.tolist()])
    else:
        loss = _loss(searcher, texts, language)
    return {
        "test": test.name,
        "language": language,
        "perplexity": math.exp(min(loss / max(np.sum(texts.lengths + 1), 1), 700)),
        "bits_per_character": loss
        / math.log(2)
        / max(len(texts.tokens) if language == NO_LANGUAGE else sum(map(len, lines)), 1),
    }


def _vectors_path(job: Evaluation, test: HeldOutSet, language: str) -> Path:
    return job.folder / "vectors" / f"{test.name}.{language}.npy"


def _embed(job: Evaluation, text: tuple[HeldOutSet, str]) -> None:
    (test, language), searcher = text, shared_searcher(job.model, job.device)
    texts = Ragged.of(searcher.tokenizer.encode(test.lines(language)[:MAX_LINES], language))
    np.save(_vectors_path(job, test, language), sentence_vectors(searcher, texts, language))


def _accuracy(job: Evaluation, route: Route) -> ScoreRow:
    rows = route.scored_lines
    rows = rows[rows < MAX_LINES]
    source, target = (np.load(_vectors_path(job, route.test, code))[rows] for code in (route.source, route.target))
    lines = np.array(route.test.lines(route.target), object)[rows]  # a line may occur twice, and either is right
    right = (
        [lines[nearest] == lines[row] for row, nearest in enumerate((source @ target.T).argmax(1))] if len(rows) else []
    )
    row = {"test": route.test.name, "source": route.source, "target": route.target}
    return row | {"accuracy": 100 * sum(right) / max(len(right), 1), "lines": len(right)}


def retrieval_rows(job: Evaluation, routes: Sequence[Route], parallel_map: ParallelMap) -> list[ScoreRow]:
    texts = {(r.test.name, code): (r.test, code) for r in routes for code in (r.source, r.target)}
    (job.folder / "vectors").mkdir(parents=True, exist_ok=True)
    list(parallel_map(partial(_embed, job), texts.values()))
    rows = list(parallel_map(partial(_accuracy, job), routes))
    remove(job.folder / "vectors")
    return rows
