"""Minimum-risk training (Shen et al. 2016), with scores normalised by length (Edunov et al. 2018).

The gradient of the expected cost is that of a cross-entropy on the samples, weighted by how far each is above the
sentence's mean reward. So a micro-batch only grows, and the engines need not know.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional

from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.core.seeds import derive_seed
from polymt.data.batch import NO_LABEL, Batch
from polymt.data.text.metrics import sentence_scorer
from polymt.data.text.pieces import EOS
from polymt.data.text.tokenizer import Tokenizer
from polymt.inference.search.beam import Hypothesis, LogitConstraints, beam_search
from polymt.inference.search.decoders import Request
from polymt.inference.search.searcher import length_limits
from polymt.models.layers.parts import EMBEDDING
from polymt.training.job import TrainJob
from polymt.training.module import TrainModule

_CACHE_BYTES = 2 << 30  # for sampling, beside all that training holds

Reward = Callable[
    [Sequence[int], Sequence[int], str], float
]  # from a sample's ids, the reference's, and their language
_POWER_OF_LENGTH_PENALTY = 0.25


def sample_weights(scores: np.ndarray, rewards: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, float]:
    """The weight of each sample's tokens, and the sentence's risk. `scores` are mean log-probabilities."""
    shares = np.exp(scores - scores.max())
    shares /= shares.sum()
    expected = float(shares @ rewards)
    return shares * (rewards - expected) / lengths, 1 - expected


class RiskSampler:
    def __init__(self, job: TrainJob, train_module: TrainModule) -> None:
        assert job.stage.minimum_risk
        self._job, self._train_module, self._settings = job, train_module, job.stage.minimum_risk
        self._tokenizer = Tokenizer(job.plan.tokenizer)
        self._reward = reward_of(job, self._tokenizer)
        self._prefix_length = len(self._tokenizer.template.decoder.split())

    def _draw(self, batch: Batch, key: tuple[int | str, ...]) -> list[Hypothesis]:
        plan, rows = self._job.plan, np.arange(len(batch) * self._settings.samples)
        limits = [
            length_limits(length, plan.groups[group][1], plan.longest)
            for length, group in zip(batch.source.lengths, batch.groups, strict=True)
        ]
        seeds = np.array([derive_seed(*key, "samples", row) for row in range(len(batch))])
        request = Request([(batch.source, batch.decoder_input.truncated(self._prefix_length))], np.array(limits), seeds)
        request = request.for_each_draw(self._settings.samples)
        constraints = LogitConstraints(Search(sample=True), self._tokenizer.never_generated, scored=True)
        model = self._train_module.model
        at_once = max(_CACHE_BYTES // (request.capacity(1).positions * model.slot_bytes), 1)
        with self._train_module.not_learning():
            return [
                drawn
                for start in range(0, len(rows), at_once)
                for (drawn,) in beam_search(model, request.take(rows[start : start + at_once]), constraints)
            ]

    def extend(self, batch: Batch, key: tuple[int | str, ...]) -> tuple[Batch, np.ndarray]:
        """The batch with its samples, which make one more group; and each group's risk, summed by target tokens."""
        groups, count = self._job.plan.groups, self._settings.samples
        risks = np.zeros(len(groups))
        if np.all(batch.labels.tokens == NO_LABEL):
            return batch, risks
        drawn, rows, texts, weights = self._draw(batch, key), [], [], []
        for row, ids in enumerate(batch.decoder_input.tolist()):
            distinct = list({tuple(sample.tokens): sample for sample in drawn[row * count :][:count]}.values())
            group, reference = batch.groups[row], ids[self._prefix_length :]
            own_weights, risk = sample_weights(
                np.array([sample.score for sample in distinct]),
                np.array([self._reward(sample.tokens, reference, groups[group][1]) for sample in distinct]),
                np.array([len(sample.tokens) + 1 for sample in distinct]),
            )
            risks[group] += risk * batch.target_tokens[row]
            rows += [row] * len(distinct)
            texts += [sample.tokens for sample in distinct]
            weights.append(own_weights * batch.target_tokens[row])
        of_rows, samples = batch.take(np.array(rows)), Ragged.of(texts)
        sampled = replace(
            of_rows.in_group(len(groups)),
            decoder_input=of_rows.decoder_input.truncated(self._prefix_length).followed_by(samples),
            labels=samples.wrapped([NO_LABEL] * (self._prefix_length - 1), [EOS]),
            weights=np.concatenate(weights),
            copy=None,
        )
        both = Batch.concatenate([replace(batch, weights=batch.weights * self._settings.cross_entropy), sampled])
        return both.take(np.argsort(both.sizes(), kind="stable")), risks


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
