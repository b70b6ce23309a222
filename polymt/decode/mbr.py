"""Minimum Bayes risk: of many samples, the best is the one that agrees most with all of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import fastchrf
import numpy as np

from polymt.decode.moves import Hypothesis
from polymt.text.tokenizer import Tokenizer


def by_expected_chrf(samples: Sequence[Hypothesis], tokenizer: Tokenizer) -> list[Hypothesis]:
    """The distinct samples, best first, each scored by its mean chrF against all."""
    texts = tokenizer.decode_all([sample.tokens for sample in samples])
    counts, sample_of = Counter(texts), dict(zip(texts, samples, strict=True))
    (agreement,) = fastchrf.pairwise_chrf([list(counts)], [list(counts)])
    means = np.average(agreement, axis=1, weights=list(counts.values())).tolist()
    scored = [replace(sample_of[text], score=mean) for text, mean in zip(counts, means, strict=True)]
    return sorted(scored, key=lambda sample: -sample.score)
