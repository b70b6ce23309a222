"""Search and scores by CTranslate2, for a MODEL that is an export to it."""

import numpy as np
import torch

from polymt.core.errors import require
from polymt.core.ragged import Ragged
from polymt.inference.search.beam import Hypothesis, LogitConstraints, ranked
from polymt.inference.search.decoders import Request
from polymt.models.io.saved import SavedModel

_SENTENCES_AT_ONCE = 64


class Exported:
    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        require("ctranslate2")
        import ctranslate2

        saved.verify()
        self._pieces, self._tags = saved.tokenizer.pieces(), set(saved.tokenizer.tags.values())
        self._id_of = saved.tokenizer.id_of
        threads = torch.get_num_threads()
        self._translator = ctranslate2.Translator(str(saved.folder), device.type, intra_threads=threads)

    def _named(self, texts: Ragged) -> list[list[str]]:
        return [[self._pieces[id_] for id_ in ids] for ids in texts.tolist()]

    def _forced(self, prefixes: Ragged) -> Ragged:
        """CTranslate2 itself supplies a first token that is no tag."""
        return prefixes.keep(np.isin(prefixes.tokens, list(self._tags)))

    def _search(self, request: Request, constraints: LogitConstraints) -> list[list[Hypothesis]]:
        search, forced = constraints.search, self._forced(request.variants[0][1])
        skipped = int(forced.lengths[0])
        results = self._translator.translate_batch(
            self._named(request.sources),
            target_prefix=self._named(forced),
            beam_size=search.beam,
            num_hypotheses=search.beam,
            length_penalty=search.length_penalty,
            no_repeat_ngram_size=search.no_repeat_ngram or 0,
            suppress_sequences=[[self._pieces[id_]] for id_ in constraints.banned],
            max_input_length=0,
            min_decoding_length=request.prefix_length,
            max_decoding_length=skipped + int(request.limits.max()) + 1,
            return_scores=True,
        )
        found = []
        for result, limit in zip(results, request.limits.tolist(), strict=True):
            outputs = (
                [id_ for id_ in map(self._id_of, pieces) if id_ not in self._tags] for pieces in result.hypotheses
            )
            scored = zip(outputs, result.scores, strict=True)
            found.append(
                ranked([Hypothesis(ids[:limit], len(ids) > limit, score) for ids, score in scored], search.beam)
            )
        return found

    def search(self, request: Request, constraints: LogitConstraints) -> list[list[Hypothesis]]:
        order, found = np.argsort(request.limits, kind="stable"), dict[int, list[Hypothesis]]()
        for rows in np.array_split(order, -(-len(order) // _SENTENCES_AT_ONCE)):
            found.update(zip(rows.tolist(), self._search(request.take(rows), constraints), strict=True))
        return [found[row] for row in range(len(request))]

    def log_probabilities(self, sources: Ragged, prefixes: Ragged, targets: Ragged) -> np.ndarray:
        """Of each whole target, with its end."""
        results = self._translator.score_batch(
            self._named(sources),
            self._named(self._forced(prefixes).followed_by(targets)),
            max_batch_size=_SENTENCES_AT_ONCE,
            max_input_length=0,
        )
        return np.array(
            [sum(one.log_probs[-length - 1 :]) for one, length in zip(results, targets.lengths, strict=True)]
        )
