"""Making a baseline's tables from a run's corpora."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from polymt.core.config.languages import Direction
from polymt.core.config.stages import BaselineStage
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.data.shards.manifest import Corpus, HeldOutSet, held_out_pairs, read_in_turns
from polymt.data.text.pieces import EOS
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import lower
from polymt.smt.alignment import MOST_CELLS
from polymt.smt.ngrams import NGrams
from polymt.smt.options import OptionFinder
from polymt.smt.phrases import dictionary, phrase_table
from polymt.smt.tables import read_large, write_large, write_small
from polymt.smt.tokens import in_true_case, tokens_of
from polymt.smt.tuning import MOST_PAIRS, tuned

MOST_TOKENS, LONGEST_SENTENCE = 5_000_000, 100  # of a language model's text; of a pair that is aligned, in words
_MOST_CELLS_OF_PAIR = 250**2  # in a script without spaces each letter is a word, so one side may have more
_AT_ONCE = 2000


@dataclass(frozen=True)
class BaselineTraining:
    """Everything is counted in memory, so it takes only so much text. Shards are shuffled, so that is a fair sample."""

    name: str
    stage: BaselineStage
    corpora: Sequence[Corpus]
    valid: Sequence[HeldOutSet]
    tokenizer: Tokenizer
    folder: Path

    def _rows(self, *languages: str) -> Iterator[tuple[list[int], ...]]:
        for _, columns in read_in_turns(self.corpora, languages, _AT_ONCE):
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
            pieces = [list(map(str, ids)) for ids in self._sentences(language)]
            model = NGrams.train(pieces, self.stage.order, len(self.tokenizer))
        else:
            sentences = [tokens_of(self.tokenizer.decode(ids)) for ids in self._sentences(language)]
            model = NGrams.train(in_true_case(sentences, language), self.stage.order)
        write_large(self.folder, [language], model)

    def _pairs(self, direction: Direction) -> Iterator[tuple[list[str], list[str]]]:
        cells, kept, too_long = 0, 0, 0
        for row in self._rows(*direction):
            source, target = (tokens_of(self.tokenizer.decode(ids)) for ids in row)
            if min(len(source), len(target)) > LONGEST_SENTENCE or len(source) * len(target) > _MOST_CELLS_OF_PAIR:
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
        sources = [[lower(word, direction[0]) for word in source] for source, _ in pairs]
        targets = in_true_case([target for _, target in pairs], direction[1])
        if self.stage.method == "words":
            return write_small(self.folder, "words", direction, dictionary(sources, targets))
        if not pairs:
            raise PolymtError(f"{'-'.join(direction)} has no pair that is short enough to align")
        table, models = phrase_table(sources, targets), [NGrams.train(targets, self.stage.order)]
        write_large(self.folder, direction, table)
        write_large(self.folder, direction, models[0])
        if of_all_text := read_large(self.folder, direction[1:], NGrams):
            models.append(of_all_text)
        write_small(
            self.folder, "weights", direction, self._weights(OptionFinder(table, models, direction[0]), direction)
        )

    def _weights(self, finder: OptionFinder, direction: Direction) -> dict[str, float]:
        pairs = [list(map(tokens_of, pair)) for pair in held_out_pairs(self.valid, *direction, MOST_PAIRS)]
        pairs = [pair for pair in pairs if all(pair) and len(pair[0]) <= LONGEST_SENTENCE]
        return tuned(
            finder, [source for source, _ in pairs], in_true_case([target for _, target in pairs], direction[1])
        )
