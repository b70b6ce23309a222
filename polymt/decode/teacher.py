"""A model that works on a run's data, whose tokenizer and language codes may not be its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polymt.config.languages import known_language
from polymt.config.search import Search
from polymt.decode.lines import translate_lines
from polymt.decode.measures import ratings, sentence_vectors
from polymt.decode.searcher import Searcher, shared_searcher
from polymt.ragged import Ragged
from polymt.store.saved import SavedModel
from polymt.text.tokenizer import Tokenizer

_LINES_WORTH_COMPILING = 2_000_000


@dataclass(frozen=True)
class Teacher:
    model: SavedModel
    tokenizer: Tokenizer  # the data's
    longest: int  # the most tokens of the data's that a text may have, to be trained on
    device: str
    lines: int = 0  # that it will translate in all

    @property
    def shares_tokenizer(self) -> bool:
        return self.model.tokenizer.fingerprint == self.tokenizer.fingerprint

    @property
    def _searcher(self) -> Searcher:
        return shared_searcher(self.model, self.device, compiled=self.lines >= _LINES_WORTH_COMPILING)

    def code_of(self, language: str) -> str:
        return known_language(language, self.model.tokenizer.languages)

    def _in_own_ids(self, texts: Ragged, language: str) -> Ragged:
        if self.shares_tokenizer:
            return texts
        return Ragged.of(self.model.tokenizer.encode(self.tokenizer.decode_all(texts.tolist()), self.code_of(language)))

    def translate(
        self,
        texts: Ragged,
        source: str,
        to: str,
        search: Search,
        key: tuple[int | str, ...],
        banned: Sequence[int] = (),
    ) -> Ragged:
        """A text comes out empty if it or its translation is too long. `banned` are ids of the model's own."""
        searcher, own, outputs = self._searcher, self._in_own_ids(texts, source), [""] * len(texts)
        rows = np.flatnonzero((own.lengths > 0) & (own.lengths <= searcher.longest))
        direction = self.code_of(source), self.code_of(to)
        if self.model.shape.is_baseline:
            lines = translate_lines(
                searcher, searcher.tokenizer.decode_all(own.take(rows).tolist()), *direction, search
            )
            made = lines.lines
        else:
            found = searcher.translate(own.take(rows), *direction, search, key, banned=banned)
            made = ["" if best.cut_off else searcher.tokenizer.decode(best.tokens) for best, *_ in found]
        for row, output in zip(rows, made, strict=True):
            outputs[row] = output
        # Tokenized anew, because a model may spell a word in pieces that real input never has.
        return Ragged.of([ids if len(ids) <= self.longest else [] for ids in self.tokenizer.encode(outputs, to)])

    def rate(self, sources: Ragged, targets: Ragged, source: str, to: str) -> np.ndarray:
        own = self._in_own_ids(sources, source), self._in_own_ids(targets, to)
        return ratings(self._searcher, *own, self.code_of(source), self.code_of(to))

    def embed(self, texts: Ragged, language: str) -> np.ndarray:
        return sentence_vectors(self._searcher, self._in_own_ids(texts, language), self.code_of(language))
