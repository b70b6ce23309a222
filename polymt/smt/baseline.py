"""A baseline on disk, put to work."""

from collections.abc import Sequence
from functools import cache
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from polymt.core.config.languages import Direction
from polymt.core.config.stages import Rules
from polymt.core.errors import PolymtError
from polymt.core.files import read_json
from polymt.core.parallel import in_lists_of
from polymt.data.text.lines import normalize
from polymt.data.text.words import lower
from polymt.models.io.saved import SavedModel
from polymt.smt.alignment import Sentences
from polymt.smt.decoder import Pruning, translations
from polymt.smt.ngrams import NGrams
from polymt.smt.options import OptionFinder
from polymt.smt.phrases import PhraseTable
from polymt.smt.rules import RuleTranslator
from polymt.smt.tables import json_file, read_large, read_weights
from polymt.smt.tokens import begun_like, detokenized, tokens_of
from polymt.smt.training import LONGEST_SENTENCE

Scored = tuple[Sequence[str], float]  # words, and their score


class Candidate(NamedTuple):
    text: str
    score: float  # of the whole
    words: int  # at least 1


def _candidates(parts: Sequence[Sequence[Scored]], source: str, to: str) -> list[Candidate]:
    """A long line has several parts. Its second candidate has the second of each, and so on."""
    found: dict[str, Candidate] = {}
    for chosen in zip(*parts, strict=False) if parts else [()]:
        output = [word for words, _ in chosen for text in words for word in text.split()]
        text = begun_like(detokenized(output), source, to)
        found.setdefault(text, Candidate(text, sum(score for _, score in chosen), max(len(output), 1)))
    return list(found.values())


class Baseline:
    def __init__(self, saved: SavedModel) -> None:
        saved.verify()
        self._saved, self._method = saved, saved.config.architecture
        self._ngrams = cache(lambda *languages: read_large(saved.folder, languages, NGrams))
        self._weights = cache(lambda direction: read_weights(saved.folder, direction))
        self._system = cache(self._read_system)

    def language_model(self, language: str) -> NGrams:
        if (model := self._ngrams(language)) is None:
            raise PolymtError(f"this baseline was not trained on {language}")
        return model

    def _read_system(self, direction: Direction) -> Any:
        if direction not in self._saved.history.supervised:
            raise PolymtError(f"this baseline was not trained on {'-'.join(direction)}")
        if table := read_large(self._saved.folder, direction, PhraseTable):
            models = [model for model in (self._ngrams(*direction), self._ngrams(direction[1])) if model]
            return OptionFinder(table, models, direction[0])
        saved = read_json(json_file(self._saved.folder, self._method, direction))
        return RuleTranslator(Rules(**saved)) if self._method == "rules" else saved

    def _translated(
        self, sentences: Sentences, direction: Direction, pruning: Pruning, count: int
    ) -> list[list[Scored]]:
        system = self._system(direction)
        if self._method == "phrases":
            return translations(system, self._weights(direction), sentences, pruning, count)
        if self._method == "rules":
            return [[system(words)] for words in sentences]
        return [[([system.get(lower(w, direction[0]), w) for w in words], 0.0)] for words in sentences]

    def translate(
        self, lines: Sequence[str], direction: Direction, pruning: Pruning, count: int
    ) -> list[list[Candidate]]:
        """At most `count` for each line, the best first, in a direction that has a table."""
        if direction[0] == direction[1]:
            return [[Candidate(line, 0.0, 1)] for line in lines]
        parts = [in_lists_of(LONGEST_SENTENCE, tokens_of(normalize(line))) for line in lines]
        found = iter(self._translated([part for of_line in parts for part in of_line], direction, pruning, count))
        return [
            _candidates(list(islice(found, len(of_line))), line, direction[1])
            for line, of_line in zip(lines, parts, strict=True)
        ]

    def likeliest(self, text: str, among: Sequence[str]) -> tuple[str, float]:
        """The language whose tables have the most of the text's words, and the share that they have."""
        words, shares = tokens_of(normalize(text)), dict.fromkeys(among, 0.0)
        if self._method != "rules":
            for source, to in dict(sorted(self._saved.history.supervised)).items():
                if source in shares and words:
                    system = self._system((source, to))
                    known = system.table.numbers if self._method == "phrases" else system
                    shares[source] = fmean(lower(word, source) in known for word in words)
        return max(shares.items(), key=lambda scored: scored[1])
