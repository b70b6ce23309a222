"""A model that works on a run's data, whose tokenizer and language codes may not be its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from polymt.core.config.languages import known_language
from polymt.core.config.stages import Search
from polymt.core.ragged import Ragged
from polymt.data.text.tokenizer import Tokenizer
from polymt.inference.backend import CUT_OFF, numbered
from polymt.inference.compose import corpus_backend
from polymt.inference.options import TranslateOptions
from polymt.inference.scoring import ratings, sentence_vectors
from polymt.inference.search.searcher import Searcher, shared_searcher
from polymt.inference.sentence_encoder import encode_sentences, similarities
from polymt.models.io.saved import SavedModel

_LINES_WORTH_COMPILING = 2_000_000
CHUNK_LINES = 4000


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
    def chunk_lines(self) -> int:
        """What a restart may have to do again. A language model takes far longer for each line."""
        return 64 if self.model.address else 512 if self.model.config.is_prompted else CHUNK_LINES

    @property
    def _searcher(self) -> Searcher:
        return shared_searcher(self.model, self.device, compiled=self.lines >= _LINES_WORTH_COMPILING)

    def code_of(self, language: str) -> str:
        return known_language(language, self.model.tokenizer.languages)

    def _in_own_ids(self, texts: Ragged, language: str) -> Ragged:
        if self.shares_tokenizer:
            return texts
        lines = map(self.model.tokenizer.with_known_punctuation, self.tokenizer.decode_all(texts.tolist()))
        return Ragged.of(self.model.tokenizer.encode(lines, self.code_of(language)))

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
        searcher, in_own_ids, outputs = self._searcher, self._in_own_ids(texts, source), [""] * len(texts)
        rows = np.flatnonzero((in_own_ids.lengths > 0) & (in_own_ids.lengths <= searcher.longest))
        direction = self.code_of(source), self.code_of(to)
        if self.model.uses_baseline(*direction, search) or searcher.tokenizer.template.chat:
            lines = searcher.tokenizer.decode_all(in_own_ids.take(rows).tolist())
            translations = corpus_backend(searcher).translate(
                numbered(lines), TranslateOptions(*direction, search, direct=True, key=key)
            )
            made = ["" if CUT_OFF in translation.problems else translation.best for translation in translations]
        else:
            found = searcher.translate(in_own_ids.take(rows), *direction, search, key, banned=banned)
            made = ["" if best.cut_off else searcher.tokenizer.decode(best.tokens) for best, *_ in found]
        for row, output in zip(rows, made, strict=True):
            outputs[row] = output
        # Tokenized anew, because a model may spell a word in pieces that real input never has.
        return Ragged.of([ids if len(ids) <= self.longest else [] for ids in self.tokenizer.encode(outputs, to)])

    def translate_by_route(
        self, texts: Ragged, source: str, to: str, search: Search, key: tuple[int | str, ...]
    ) -> Ragged:
        """Through a pivot where that is better, if the data's tokenizer has its language."""
        pivots = self.model.pivots(self.code_of(source), self.code_of(to)) or []
        if search.vote or not set(pivots) <= self.tokenizer.tags.keys():
            pivots = []
        for direction in pairwise([source, *pivots, to]):
            texts = self.translate(texts, *direction, search, key)
        return texts

    def rate(self, sources: Ragged, targets: Ragged, source: str, to: str) -> np.ndarray:
        if self.model.config.is_sentence_encoder:
            first, second = (self.tokenizer.decode_all(side.tolist()) for side in (sources, targets))
            return similarities(Path(self.model.address), first, second, self.device)
        sides = self._in_own_ids(sources, source), self._in_own_ids(targets, to)
        return ratings(self._searcher, *sides, self.code_of(source), self.code_of(to))

    def embed(self, texts: Ragged, language: str) -> np.ndarray:
        if self.model.config.is_sentence_encoder:
            return encode_sentences(Path(self.model.address), self.tokenizer.decode_all(texts.tolist()), self.device)
        return sentence_vectors(self._searcher, self._in_own_ids(texts, language), self.code_of(language))
