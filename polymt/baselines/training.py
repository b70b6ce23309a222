"""Making a baseline's tables from a run's corpora."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymt.baselines.alignment import MOST_CELLS, align
from polymt.baselines.ngrams import NGrams
from polymt.baselines.phrases import dictionary, phrase_table
from polymt.baselines.tokens import in_true_case, tokens_of
from polymt.config.languages import Direction
from polymt.config.stages import BaselineStage
from polymt.console import warn
from polymt.corpus.manifest import Corpus
from polymt.corpus.reader import CorpusReader
from polymt.files import write_bytes
from polymt.text.pieces import EOS
from polymt.text.tokenizer import Tokenizer

MOST_TOKENS, LONGEST_SENTENCE = 5_000_000, 100  # of a language model's text; of a pair that is aligned, in words
_AT_ONCE = 2000


def table_file(kind: str, *languages: str) -> str:
    return ".".join([kind, *languages, "json"])


def write_table(path: Path, table: Any) -> None:
    write_bytes(path, json.dumps(table, ensure_ascii=False, separators=(",", ":")).encode())


@dataclass(frozen=True)
class Training:
    """Everything is counted in memory, so it takes only so much text. Shards are shuffled, so that is a fair sample."""

    name: str
    stage: BaselineStage
    corpora: Sequence[Corpus]
    tokenizer: Tokenizer
    folder: Path

    def _rows(self, *languages: str) -> Iterator[tuple[list[int], ...]]:
        """Of the corpora that have them all, in turns."""
        holding = [corpus for corpus in self.corpora if set(languages) <= set(corpus.languages)]
        for start in range(0, max(corpus.examples for corpus in holding), _AT_ONCE):
            for corpus in (corpus for corpus in holding if start < corpus.examples):
                reader = CorpusReader(corpus, (), list(map(corpus.languages.index, languages)))
                columns = reader.read(start, min(start + _AT_ONCE, corpus.examples))
                yield from zip(*(column.split_at(EOS)[0].tolist() for column in columns), strict=True)

    def _sentences(self, language: str) -> Iterator[list[int]]:
        """Each once, since monolingual text often repeats a bitext's side."""
        seen, tokens = set[tuple[int, ...]](), 0
        for (ids,) in self._rows(language):
            if tokens > MOST_TOKENS:
                return warn(f"{self.name}: the language model of {language} is from only {MOST_TOKENS:,} of its tokens")
            if tuple(ids) not in seen:
                seen.add(tuple(ids))
                tokens += len(ids)
                yield ids

    def language_model(self, language: str) -> None:
        """`ngram` is over the tokenizer's pieces, so that it can spell any word, and compares with a neural model."""
        if self.stage.method == "ngram":
            sentences, vocabulary = [list(map(str, ids)) for ids in self._sentences(language)], len(self.tokenizer)
        else:
            sentences = in_true_case([tokens_of(self.tokenizer.decode(ids)) for ids in self._sentences(language)])
            vocabulary = len({word for sentence in sentences for word in sentence}) + 2  # the end, and any other word
        model = NGrams.train(sentences, self.stage.order, vocabulary)
        write_table(self.folder / table_file("ngrams", language), vars(model))

    def _pairs(self, direction: Direction) -> Iterator[tuple[list[str], list[str]]]:
        cells, kept, too_long = 0, 0, 0
        for row in self._rows(*direction):
            source, target = (tokens_of(self.tokenizer.decode(ids)) for ids in row)
            if max(len(source), len(target)) > LONGEST_SENTENCE:
                too_long += 1
            elif (cells := cells + len(source) * len(target)) > MOST_CELLS:
                warn(f"{self.name}: {'-'.join(direction)} is learnt from only {kept:,} of its pairs")
                break
            else:
                kept += 1
                yield source, target
        if too_long:
            warn(
                f"{self.name}: skipping {too_long:,} pairs of {'-'.join(direction)} with over {LONGEST_SENTENCE} words"
            )

    def translation_table(self, direction: Direction) -> None:
        pairs = list(self._pairs(direction))
        sources = [[word.lower() for word in source] for source, _ in pairs]
        targets = in_true_case([target for _, target in pairs])
        make = phrase_table if self.stage.method == "phrases" else dictionary
        table = make(sources, targets, align(sources, targets))
        write_table(self.folder / table_file(self.stage.method, *direction), table)

    def make(self, languages: tuple[str, ...]) -> None:
        """The table of a direction, or a language's model."""
        if len(languages) == 1:
            self.language_model(*languages)
        else:
            self.translation_table((languages[0], languages[1]))
