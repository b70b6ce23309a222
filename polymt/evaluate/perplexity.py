"""A language model's perplexity."""

import math

import numpy as np

from polymt.corpus.manifest import HeldOutSet
from polymt.corpus.ragged import Ragged
from polymt.decode.decoder import shared_decoder
from polymt.evaluate.job import Evaluation
from polymt.evaluate.table import Row
from polymt.model.layers import Pass
from polymt.model.packing import pack
from polymt.stream.batch import Batch
from polymt.stream.noise import pack_instances


def perplexity_row(job: Evaluation, text: tuple[HeldOutSet, str]) -> Row:
    """Each line stands alone, and its end counts as a token. One that is too long for the model is scored in parts."""
    (test, language), decoder = text, shared_decoder(job.model, job.device)
    lines = [line for line in test.lines(language) if line]
    texts = pack_instances(Ragged.of(decoder.tokenizer.encode(lines)), decoder.longest).joined()
    batch = Batch.of(Ragged.empty(len(texts)), texts, decoder.tokenizer.frame(language, language))
    loss = 0.0
    for rows in decoder.batches(texts.lengths, 1):
        with decoder.computing():
            loss += float(decoder.model(Pass(pack(batch.take(rows), job.model.shape.heads, decoder.device)))[0])
    return {
        "test": test.name,
        "language": language,
        "perplexity": math.exp(min(loss / max(np.sum(batch.target_tokens), 1), 700)),
        "bits_per_character": loss / math.log(2) / max(sum(map(len, lines)), 1),
    }
