"""A baseline as a `Backend`: alone, or with the network's choice among its best translations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polymt.core.ragged import Ragged, starts_of
from polymt.inference.backend import Line, Translation
from polymt.inference.options import TranslateOptions, require_plain_search
from polymt.inference.scoring import log_probabilities
from polymt.inference.search.searcher import Searcher
from polymt.smt.baseline import Baseline
from polymt.smt.decoder import QUICK, THOROUGH

# Tuned on MAFAND-MT's `dev`. More candidates, or scores of the reverse direction, gained little there.
_CANDIDATES, _NETWORK_WEIGHT = 8, 0.2
_REFUND = 0.8  # of what a letter costs the network on average, or else it would prefer the shortest


@dataclass(frozen=True)
class Statistical:
    """A phrase table, a dictionary or rules."""

    baseline: Baseline

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        require_plain_search(options.search)
        direction, pruning = (str(options.source), options.to), QUICK if options.search.beam == 1 else THOROUGH
        found = self.baseline.translate([text for text, _ in lines], direction, pruning, count=1)
        return [Translation([(best.text, best.score / best.words)]) for (best,) in found]


@dataclass(frozen=True)
class Reranking:
    """On little text the phrase system remembers the rare words, and the network is the better judge of grammar."""

    searcher: Searcher

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        texts, source, to = [text for text, _ in lines], str(options.source), options.to
        found = self.searcher.baseline.translate(texts, (source, to), THOROUGH, _CANDIDATES)
        counts = np.array(list(map(len, found)), int)
        sources = self._encoded(texts, source).take(np.arange(len(texts)).repeat(counts))
        targets = self._encoded([candidate.text for of_line in found for candidate in of_line], to)
        by_network = log_probabilities(self.searcher, sources, targets, source, to) * (targets.lengths + 1)

        translations = []
        for candidates, start in zip(found, starts_of(counts), strict=True):
            judged = np.nan_to_num(by_network[start : start + len(candidates)])  # a broken network has no say
            letters = np.array([len(candidate.text) + 1 for candidate in candidates])
            judged = judged - _REFUND * letters * judged.sum() / letters.sum()
            scores = [candidate.score for candidate in candidates] + _NETWORK_WEIGHT * judged
            order = np.argsort(-scores, kind="stable")[: options.n_best or 1]
            translations.append(Translation([(candidates[at].text, scores[at] / candidates[0].words) for at in order]))
        return translations

    def _encoded(self, texts: Sequence[str], language: str) -> Ragged:
        tokenizer = self.searcher.tokenizer
        ids = tokenizer.encode(map(tokenizer.with_known_punctuation, texts), language)
        return Ragged.of(ids).truncated(self.searcher.longest)
