"""The weights of a phrase system's features, by minimum-risk training on validation pairs (Smith and Eisner 2006)."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
from fastchrf import pairwise_chrf

from polymt.smt.alignment import Sentences
from polymt.smt.decoder import FEATURES, Lattice
from polymt.smt.options import OptionFinder
from polymt.smt.tokens import GLUE

# Near what tuning finds on MAFAND-MT's `dev`. It starts from them, and stays the nearer the fewer pairs it has.
USUAL_WEIGHTS = {
    "forward": 0.23, "backward": 0.2, "lexical_forward": 0.18, "lexical_backward": 0.15,
    "rare_pair": -1.4, "rare_source": 0.0,
    "copied_name": -0.5, "copied_word": -3.0, "copied_known": -1.0, "guessed": -0.8, "unlikeness": -3.0,
    "words": 0.65, "letters": 0.07, "phrases": 0.45,
    "distance": -0.16, "jumps": -0.14, "order_before": 0.3, "order_after": 0.2,
    "bitext_model": 0.32, "language_model": 0.12,
}  # fmt: skip
FEWEST_PAIRS, MOST_PAIRS = 30, 500
# How far each round may go, in standard deviations of the features. Samples say little of weights that are far away.
_REACHES = 0.3, 0.7, 0.6, 0.4
_SAMPLES, _TEMPERATURE, _SHARPNESS, _STEPS = 16, 0.7, 3.0, 60
_COST_OF_LENGTH = 300.0  # chrF rewards mere length, so the output is held to the references'
_COST_OF_CHANGE = 60.0
_LETTERS = FEATURES.index("letters")


def _letters(words: Sequence[str]) -> str:
    return "".join(words).replace(GLUE, "")


def _quality(candidates: Sequence[tuple[str, ...]], reference: Sequence[str]) -> list[float]:
    """chrF, plus the same measure over words, which stands in for BLEU."""
    distinct, symbols = list(set(candidates)), defaultdict[str, str](map(chr, count(0x10000)).__next__)
    letters = [_letters(words) for words in (reference, *distinct)]
    spelt = ["".join([symbols[word] for word in words]) for words in (reference, *distinct)]
    of_letters = pairwise_chrf([letters[1:]], [letters[:1]])
    of_words = pairwise_chrf([spelt[1:]], [spelt[:1]], char_order=4, beta=1.0)
    scores = dict(zip(distinct, np.add(of_letters, of_words).ravel(), strict=True))
    return [scores[candidate] for candidate in candidates]


def _improved(
    weights: np.ndarray, usual: np.ndarray, features: np.ndarray, gains: np.ndarray, length: int, reach: float
) -> np.ndarray:
    """By gradient descent on the expected risk. `features` and `gains` are [sentences, samples, ...]."""
    shares = features[..., _LETTERS] / length
    centred = features - features.mean(1, keepdims=True)
    spread = features[:, :_SAMPLES].std(1).mean(0).clip(0.3)
    velocity = np.zeros_like(weights)
    for step in range(_STEPS):
        scores = _SHARPNESS * centred @ weights.astype(np.float32)
        chances = np.exp(scores - scores.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        risks = 2 * _COST_OF_LENGTH * ((chances * shares).sum() - 1) * shares - gains
        pulls = chances * (risks - (chances * risks).sum(1, keepdims=True))
        gradient = _SHARPNESS * np.tensordot(pulls.astype(np.float32), centred) / spread
        gradient += _COST_OF_CHANGE / len(features) * (weights - usual) * spread
        velocity = 0.7 * velocity + 0.3 * gradient / (np.linalg.norm(gradient) + 1e-9)
        weights = weights - 2 * reach / _STEPS * (1 - step / _STEPS) * velocity / spread
    return weights


def tuned(finder: OptionFinder, sources: Sentences, references: Sentences) -> dict[str, float]:
    """Each round searches with new weights, adds its samples to the earlier ones, and goes on from the best weights."""
    if len(sources) < FEWEST_PAIRS:
        return USUAL_WEIGHTS
    weights = usual = np.array([USUAL_WEIGHTS[name] for name in FEATURES])
    batches = list(finder.in_batches(sources))
    references = [references[row] for rows, _ in batches for row in rows]
    lengths = np.array([len(_letters(words)) for words in references])
    features, gains, tried = [], [], []
    for seed, reach in enumerate([*_REACHES, None]):
        of_round, candidates = [], []
        for _, options in batches:
            lattice = Lattice(options, finder.models, weights)
            paths = lattice.paths(_SAMPLES if reach else 1, seed, _TEMPERATURE)
            of_round.append(paths.features)
            candidates += lattice.words(paths)
        features.append(np.concatenate(of_round))
        gains.append(np.array(list(map(_quality, candidates, references))) * lengths[:, None] / lengths.sum())
        excess = features[-1][:, 0, _LETTERS].sum() / lengths.sum() - 1
        tried.append((gains[-1][:, 0].sum() - _COST_OF_LENGTH * excess**2, weights))
        _, best = max(tried, key=lambda scored: scored[0])
        if reach:
            weights = _improved(best, usual, np.hstack(features), np.hstack(gains), lengths.sum(), reach)
    return dict(zip(FEATURES, best.round(4).tolist(), strict=True))
