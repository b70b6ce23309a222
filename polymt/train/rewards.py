"""What minimum-risk training rewards a sample with: from 0 to 1, and 1 for the reference itself."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from polymt.model.parts import EMBEDDING
from polymt.text.metrics import sentence_scorer
from polymt.text.tokenizer import Tokenizer
from polymt.train.job import TrainJob

Reward = Callable[
    [Sequence[int], Sequence[int], str], float
]  # from a sample's ids, the reference's, and their language
_POWER_OF_LENGTH_PENALTY = 0.25


def simile(table: Tensor, sample: Sequence[int], reference: Sequence[int]) -> float:
    """The cosine of their mean embeddings, times a penalty for differing in length (Wieting et al. 2019)."""
    if not (sample and reference):
        return 0.0
    similarity = functional.cosine_similarity(table[list(sample)].mean(0), table[list(reference)].mean(0), dim=0)
    shorter, longer = sorted([len(sample), len(reference)])
    return max(float(similarity), 0) * math.exp(1 - longer / shorter) ** _POWER_OF_LENGTH_PENALTY


def reward_of(job: TrainJob, tokenizer: Tokenizer) -> Reward:
    assert job.stage.minimum_risk
    if (metric := job.stage.minimum_risk.metric) != "simile":
        return lambda sample, reference, language: (
            sentence_scorer(metric, language)(*map(tokenizer.decode, (sample, reference))) / 100
        )
    assert job.init
    table = job.init.weights(f"{EMBEDDING}.weight")  # as the stage began, so that training cannot move its own goal
    table = table - table.mean(0)  # what all pieces share would make all sentences alike
    return lambda sample, reference, _: simile(table, sample, reference)
