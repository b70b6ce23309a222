"""A sentence's translation options: the table's phrases, copies of its words, and guesses from words like them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import regex
from rapidfuzz import process
from rapidfuzz.distance import Indel

from polymt.core.parallel import in_lists_of
from polymt.core.ragged import ranges
from polymt.data.text.words import lower
from polymt.smt.alignment import Sentences
from polymt.smt.ngrams import NGrams
from polymt.smt.phrases import LONGEST_PHRASE, TABLE_FEATURES, PhraseTable
from polymt.smt.tokens import GLUE, unaccented

_OF_ORIGIN = "copied_name", "copied_word", "copied_known", "guessed", "unlikeness"
OPTION_FEATURES = *TABLE_FEATURES, *_OF_ORIGIN, "words", "letters", "phrases"
_RARE, _SHORTEST_GUESSED, _LEAST_LIKENESS, _NEIGHBOURS = 2, 4, 0.6, 4
_SENTENCES_AT_ONCE = 128
_LETTERS = regex.compile(r"[\p{L}\p{M}]+")


@dataclass(frozen=True)
class Options:
    """Those of several sentences. Row 0 is no option: it stands before a sentence's first."""

    lengths: np.ndarray  # of the sentences
    words: np.ndarray  # of strings. The last is empty
    sentences: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    targets: np.ndarray  # [options, LONGEST_PHRASE], numbers of words, padded with -1
    for_models: list[np.ndarray]  # the same in each language model's numbers
    fluency: np.ndarray  # [options, language models]: their log-probabilities, out of context
    features: np.ndarray  # [options, OPTION_FEATURES]
    orders: np.ndarray  # [options, before or after, jump or none]: log-probabilities


class OptionFinder:
    def __init__(self, table: PhraseTable, models: Sequence[NGrams], source: str) -> None:
        self.table, self.models, self._source = table, models, source
        self._for_models = [model.numbers(table.words) for model in models]
        self._words = np.array(table.words, object)
        self._letters = np.array([len(word.strip(GLUE)) for word in table.words], int)
        self._known = [number for number, phrase in enumerate(table.sources) if " " not in phrase]
        self._spellings = [unaccented(table.sources[number]) for number in self._known]
        self._neighbours = lru_cache(1 << 16)(self._find_neighbours)

    def _find_neighbours(self, word: str) -> list[tuple[int, float]]:
        """Most unknown words are other forms, or other spellings, of known ones."""
        found = process.extract(
            unaccented(word),
            self._spellings,
            scorer=Indel.normalized_similarity,
            limit=_NEIGHBOURS,
            score_cutoff=_LEAST_LIKENESS,
        )
        return [
            (self._known[at], 1 - likeness) for _, likeness, at in found if self.table.sources[self._known[at]] != word
        ]

    def in_batches(self, sentences: Sentences) -> Iterator[tuple[list[int], Options]]:
        """The sentences that have words, the longest first, with their numbers."""
        order = sorted((row for row, words in enumerate(sentences) if words), key=lambda row: -len(sentences[row]))
        for rows in in_lists_of(_SENTENCES_AT_ONCE, order):
            yield rows, self._options([sentences[row] for row in rows])

    def _options(self, sentences: Sentences) -> Options:
        table = self.table
        spans: list[tuple[int, int, int, int]] = []  # the sentence, start, stop and source phrase
        guesses: list[tuple[bool, float]] = []
        copied, copies, kinds = [""], [(0, 0, 0)], [(False, False, 0.0)]
        for row, words in enumerate(sentences):
            keys = [lower(word, self._source) for word in words]
            for start, word in enumerate(words):
                for stop in range(start + 1, min(start + LONGEST_PHRASE, len(words)) + 1):
                    if (number := table.numbers.get(" ".join(keys[start:stop]))) is not None:
                        spans.append((row, start, stop, number))
                        guesses.append((False, 0))
                number = table.numbers.get(keys[start])
                seen = 0 if number is None else table.source_counts[number]
                is_name = word != keys[start] or not _LETTERS.fullmatch(word.strip(GLUE))  # or a number, or a sign
                copied.append(word)
                copies.append((row, start, start + 1))
                kinds.append((is_name, not is_name, np.log1p(seen)))
                if seen <= _RARE and not is_name and len(word) >= _SHORTEST_GUESSED:
                    for number, unlikeness in self._neighbours(word):
                        spans.append((row, start, start + 1, number))
                        guesses.append((True, unlikeness))

        found = np.array(spans, int).reshape(-1, 4)
        counts = table.lengths[found[:, 3]]
        rows = ranges(table.starts[found[:, 3]], counts)
        places = np.concatenate([copies, found[:, :3].repeat(counts, 0)])
        targets = np.concatenate([np.full((len(copies), LONGEST_PHRASE), -1), table.targets[rows]])
        targets[1 : len(copies), 0] = len(table.words) + np.arange(1, len(copies))
        letters = np.concatenate([self._letters, [len(word.strip(GLUE)) for word in copied], [0]])

        features, column = np.zeros((len(places), len(OPTION_FEATURES)), np.float32), OPTION_FEATURES.index
        features[len(copies) :, : len(TABLE_FEATURES)] = table.features[rows]
        features[: len(copies), column("copied_name") : column("guessed")] = kinds
        features[len(copies) :, column("guessed") : column("words")] = np.reshape(guesses, (-1, 2)).repeat(counts, 0)
        features[:, column("words")] = (targets >= 0).sum(1)
        features[:, column("letters")] = letters[targets].sum(1)
        features[1:, column("phrases")] = 1

        for_models = [
            np.concatenate([known, model.numbers(copied), [-1]])[targets]
            for model, known in zip(self.models, self._for_models, strict=True)
        ]
        no_context = np.zeros(len(places), np.int64)
        fluency = [model.continued(no_context, words)[0] for model, words in zip(self.models, for_models, strict=True)]
        in_order = np.concatenate([np.full((len(copies), 2), 0.5), table.in_order[rows]])
        return Options(
            np.array(list(map(len, sentences))),
            np.concatenate([self._words, np.array([*copied, ""], object)]),
            places[:, 0],
            places[:, 1],
            places[:, 2],
            targets,
            for_models,
            np.stack(fluency, 1),
            features,
            np.log(np.stack([1 - in_order, in_order], 2)),
        )
