"""A baseline on disk, put to work."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from polymt.baselines.decoder import PhraseDecoder
from polymt.baselines.ngrams import NGrams
from polymt.baselines.rules import RuleTranslator
from polymt.baselines.tokens import text_of, tokens_of
from polymt.baselines.training import LONGEST_SENTENCE, table_file
from polymt.config.languages import Direction
from polymt.config.rules import Rules
from polymt.errors import PolymtError
from polymt.files import read_json
from polymt.store.saved import SavedModel
from polymt.text.identify import likeliest
from polymt.text.lines import normalize

System = Callable[[Sequence[str]], tuple[Sequence[str], float]]  # a sentence's words to its translation's, and a score


class Baseline:
    def __init__(self, saved: SavedModel) -> None:
        saved.verify()
        self._saved, self._method = saved, saved.shape.architecture
        self._systems: dict[Direction, System] = {}
        self._language_models: dict[str, NGrams] = {}

    def _table(self, kind: str, *languages: str) -> Any:
        if table_file(kind, *languages) not in self._saved.files:
            raise PolymtError(f"this baseline was not trained on {'-'.join(languages)}")
        return read_json(self._saved.folder / table_file(kind, *languages))

    def language_model(self, language: str) -> NGrams:
        if language not in self._language_models:
            self._language_models[language] = NGrams(**self._table("ngrams", language))
        return self._language_models[language]

    def _system(self, direction: Direction) -> System:
        table = self._table(self._method, *direction)
        if self._method == "phrases":
            return PhraseDecoder(table, self.language_model(direction[1]))
        if self._method == "rules":
            return RuleTranslator(Rules(**table))
        return lambda words: ([part for word in words for part in table.get(word.lower(), word).split()], 0.0)

    def _directly(self, line: str, direction: Direction) -> tuple[str, float]:
        if direction not in self._systems:
            self._systems[direction] = self._system(direction)
        words, output, total = tokens_of(normalize(line)), list[str](), 0.0
        for start in range(0, len(words), LONGEST_SENTENCE):
            translated, score = self._systems[direction](words[start : start + LONGEST_SENTENCE])
            output += translated
            total += score
        return text_of(output, capitalised=not line.lstrip()[:1].islower()), total / max(len(output), 1)

    def translate(self, line: str, source: str | None, to: str) -> tuple[str, float]:
        """A direction without a table goes through the pivot. A source that is not given is guessed."""
        history, score = self._saved.history, 0.0
        sources = sorted({own for own, _ in history.supervised} - {to})
        source = source or likeliest(line, sources or [to])[0]
        pivot = [str(history.best_pivot())] * history.goes_through(history.best_pivot(), source, to)
        for direction in pairwise([source, *pivot, to]) if source != to else ():
            line, score = self._directly(line, direction)
        return line, score
