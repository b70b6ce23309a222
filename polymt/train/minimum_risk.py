"""Minimum-risk training (Shen et al. 2016), with scores normalised by length (Edunov et al. 2018).

The gradient of the expected cost is that of a cross-entropy on the samples, weighted by how far each is above the
sentence's mean reward. So a micro-batch only grows, and the engines need not know.
"""

from dataclasses import replace

import numpy as np
import torch

from polymt.config.search import Search
from polymt.decode.moves import Hypothesis, Rules
from polymt.decode.search import search_batch
from polymt.decode.searcher import length_limits
from polymt.decode.steppers import Request
from polymt.ragged import Ragged
from polymt.seeds import derive_seed
from polymt.stream.batch import NO_LABEL, Batch
from polymt.text.pieces import EOS
from polymt.text.tokenizer import Tokenizer
from polymt.train.job import TrainJob
from polymt.train.learner import Learner
from polymt.train.rewards import reward_of

_CACHE_BYTES = 2 << 30  # for sampling, beside all that training holds


def sample_weights(scores: np.ndarray, rewards: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, float]:
    """The weight of each sample's tokens, and the sentence's risk. `scores` are mean log-probabilities."""
    shares = np.exp(scores - scores.max())
    shares /= shares.sum()
    expected = float(shares @ rewards)
    return shares * (rewards - expected) / lengths, 1 - expected


class RiskSampler:
    def __init__(self, job: TrainJob, learner: Learner) -> None:
        assert job.stage.minimum_risk
        self._job, self._learner, self._settings = job, learner, job.stage.minimum_risk
        self._tokenizer = Tokenizer(job.plan.tokenizer)
        self._reward = reward_of(job, self._tokenizer)
        self._opening_length = len(self._tokenizer.scheme.decoder.split())

    def _draw(self, batch: Batch, key: tuple[int | str, ...]) -> list[Hypothesis]:
        plan, rows = self._job.plan, np.arange(len(batch)).repeat(self._settings.samples)
        limits = [
            length_limits(length, plan.groups[group][1], plan.longest)
            for length, group in zip(batch.source.lengths, batch.groups, strict=True)
        ]
        request = Request([(batch.source, batch.decoder_input.truncated(self._opening_length))], np.array(limits))
        rules = Rules(Search(sample=True), self._tokenizer.never_generated, scored=True)
        generator = torch.Generator(self._learner.device).manual_seed(derive_seed(*key, "samples"))
        model = self._learner.model
        at_once = max(_CACHE_BYTES // (request.room(1).positions * model.slot_bytes), 1)
        with self._learner.not_learning():
            return [
                drawn
                for start in range(0, len(rows), at_once)
                for (drawn,) in search_batch(model, request.take(rows[start : start + at_once]), rules, generator)
            ]

    def extend(self, batch: Batch, key: tuple[int | str, ...]) -> tuple[Batch, np.ndarray]:
        """The batch with its samples, which make one more group; and each group's risk, summed by target tokens."""
        groups, count = self._job.plan.groups, self._settings.samples
        risks = np.zeros(len(groups))
        if np.all(batch.labels.tokens == NO_LABEL):
            return batch, risks
        drawn, rows, texts, weights = self._draw(batch, key), [], [], []
        for row, ids in enumerate(batch.decoder_input.tolist()):
            distinct = list({tuple(each.tokens): each for each in drawn[row * count :][:count]}.values())
            group, reference = batch.groups[row], ids[self._opening_length :]
            own_weights, risk = sample_weights(
                np.array([each.score for each in distinct]),
                np.array([self._reward(each.tokens, reference, groups[group][1]) for each in distinct]),
                np.array([len(each.tokens) + 1 for each in distinct]),
            )
            risks[group] += risk * batch.target_tokens[row]
            rows += [row] * len(distinct)
            texts += [each.tokens for each in distinct]
            weights.append(own_weights * batch.target_tokens[row])
        of_rows, samples = batch.take(np.array(rows)), Ragged.of(texts)
        sampled = replace(
            of_rows.in_group(len(groups)),
            decoder_input=of_rows.decoder_input.truncated(self._opening_length).followed_by(samples),
            labels=samples.framed([NO_LABEL] * (self._opening_length - 1), [EOS]),
            weights=np.concatenate(weights),
            copy=None,
        )
        both = Batch.concatenate([replace(batch, weights=batch.weights * self._settings.cross_entropy), sampled])
        return both.take(np.argsort(both.sizes(), kind="stable")), risks
