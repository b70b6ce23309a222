"""A language model's perplexity."""

import math

import numpy as np

from polymt.config.languages import PIXELS
from polymt.corpus.manifest import HeldOutSet
from polymt.decode.searcher import Searcher, shared_searcher
from polymt.evaluate.job import Evaluation
from polymt.evaluate.table import Row
from polymt.model.seams import Pass
from polymt.ragged import Ragged
from polymt.stream.batch import Batch
from polymt.stream.noise import pack_instances
from polymt.stream.packing import pack


def _loss(searcher: Searcher, texts: Ragged, language: str) -> float:
    batch = Batch.of(Ragged.empty(len(texts)), texts, searcher.tokenizer.frame(language, language))

    def measure() -> float:
        inputs = (searcher.model.inputs(pack(batch.take(rows))) for rows in searcher.batches(texts.lengths, 1))
        return sum(float(searcher.model(Pass(each)).total) for each in inputs)

    return searcher.run(measure)


def perplexity_row(job: Evaluation, text: tuple[HeldOutSet, str]) -> Row:
    """Each line stands alone, and its end counts as a token. One that is too long for the model is scored in parts."""
    (test, language), searcher = text, shared_searcher(job.model, job.device)
    lines = [line for line in test.lines(language) if line]
    texts = pack_instances(Ragged.of(searcher.tokenizer.encode(lines)), searcher.longest).joined()
    if job.model.shape.is_baseline:
        ngrams = searcher.baseline.language_model(language)
        loss = -sum(ngrams.log_probability(list(map(str, ids))) for ids in texts.tolist())
    else:
        loss = _loss(searcher, texts, language)
    return {
        "test": test.name,
        "language": language,
        "perplexity": math.exp(min(loss / max(np.sum(texts.lengths + 1), 1), 700)),
        "bits_per_character": loss
        / math.log(2)
        / max(len(texts.tokens) if language == PIXELS else sum(map(len, lines)), 1),
    }
