"""A neural model as a `Backend`, and second attempts at translations that loop or leave out much of their source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from statistics import fmean

import numpy as np
import regex

from polymt.core.config.languages import is_text_to_text, modality_of
from polymt.core.ragged import Ragged
from polymt.data.text.pieces import UNK
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.words import loops, sentence_separator, text_size
from polymt.inference.backend import CUT_OFF, Line, Translation, joined
from polymt.inference.options import TranslateOptions
from polymt.inference.search.beam import NOTHING, Hypothesis
from polymt.inference.search.searcher import Searcher

_SHORTEST_USUAL_LENGTH = 16
_NO_REPEAT_SYLLABLES = 2  # under a ban on longer runs, most looping lines loop again with variations
_LETTERS_PER_SYLLABLE = 2.5
_FEWEST_TOKENS_TO_HALVE, _FEWEST_LETTERS_TO_LOSE = 8, 100
_SUSPECT_SHARE, _GAIN_OF_HALVES = 0.75, 1.2  # of the source's letters, and of the whole translation's
_STOP, _PAUSE = regex.compile(r"\p{Sentence_Terminal}$"), regex.compile(r"\p{Terminal_Punctuation}$")

Found = list[list[Hypothesis]]  # for each text, best first


@dataclass(frozen=True)
class Neural:
    """The model's first attempt at each text as it stands, which is what other libraries give."""

    searcher: Searcher

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        """A line that is too long for the model is cut between words. Text-to-text input loses its end instead."""
        encoded = self.searcher.tokenizer.encode((text for text, _ in lines), options.source)
        parts = [list(self._cut(ids, options.to)) for ids in encoded]
        numbers = np.array([line.number for line in lines], int).repeat(list(map(len, parts)))
        translations = iter(self.translate_ids(Ragged.of(list(chain.from_iterable(parts))), numbers, options))
        results = [joined(list(islice(translations, len(of_line))), options) for of_line in parts]
        for at, ids in enumerate(encoded):
            if UNK in ids:
                results[at] = results[at].with_problems(["had characters that the model's tokenizer lacks"])
            if len(ids) > self.searcher.longest and is_text_to_text(options.to):
                results[at] = results[at].with_problems(["were too long for the model, which saw only their start"])
        return results

    def _cut(self, ids: list[int], to: str) -> Iterator[list[int]]:
        start, longest, starts_word = 0, self.searcher.longest, self.searcher.tokenizer.starts_word
        if is_text_to_text(to):
            ids = ids[:longest]
        while start < len(ids):
            stop = start + longest
            if stop < len(ids):
                stop = next((at for at in range(stop, start, -1) if starts_word[ids[at]]), stop)
            yield ids[start:stop]
            start = stop

    def translate_ids(self, texts: Ragged, numbers: np.ndarray, options: TranslateOptions) -> list[Translation[str]]:
        decode, translations = self.searcher.tokenizer.decode, []
        for hypotheses in self._hypotheses(texts, numbers, options):
            candidates = [(decode(found.tokens), found.score) for found in hypotheses[: options.n_best or 1]]
            translations.append(Translation(candidates, frozenset([CUT_OFF] if hypotheses[0].cut_off else [])))
        return translations

    def _hypotheses(self, texts: Ragged, numbers: np.ndarray, options: TranslateOptions) -> Found:
        return _search(self.searcher, texts, numbers, options)


class RetryingNeural(Neural):
    """It spares the model signs and lengths that it never saw, and searches again where a translation went wrong."""

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        known = self.searcher.tokenizer.with_known_punctuation
        return super().translate([Line(known(text), number) for text, number in lines], options)

    def _hypotheses(self, texts: Ragged, numbers: np.ndarray, options: TranslateOptions) -> Found:
        if modality_of(options.source or "") or is_text_to_text(options.to):  # these have no halves
            return _without_loops(self.searcher, texts, numbers, options)
        parts = [_within_usual_length(self.searcher, ids) for ids in texts.tolist()]
        flat, numbers = Ragged.of(list(chain.from_iterable(parts))), numbers.repeat(list(map(len, parts)))
        found, tokenizer = iter(_in_halves_if_lossy(self.searcher, flat, numbers, options)), self.searcher.tokenizer
        return [
            next(found)
            if len(of_text) == 1
            else [_joined(tokenizer, of_text, [next(found)[0] for _ in of_text], options.to)]
            for of_text in parts
        ]


def _search(searcher: Searcher, texts: Ragged, numbers: np.ndarray, options: TranslateOptions) -> Found:
    scored, (source, to), encode = options.n_best is not None, (options.source, options.to), searcher.tokenizer.encode
    pairs = [
        list(
            zip(encode((first for first, _ in shown), source), encode((second for _, second in shown), to), strict=True)
        )
        for shown in (options.pairs.get(number, ()) for number in (numbers.tolist() if options.pairs else ()))
    ]
    return searcher.translate(texts, source, to, options.search, options.key, scored, numbers=numbers, pairs=pairs)


def _is_stuck(tokenizer: Tokenizer, best: Hypothesis, texts: Ragged, row: int, options: TranslateOptions) -> bool:
    if best.cut_off:
        return best is not NOTHING
    has_repeats = len(set(pairwise(best.tokens))) < len(best.tokens) - 1  # which is much quicker to tell
    if not (has_repeats and loops(tokenizer.decode(best.tokens))):
        return False
    return bool(modality_of(options.source or "")) or not loops(
        tokenizer.decode(texts.slice(row, row + 1).tokens.tolist())
    )


def _tokens_per_syllable(tokenizer: Tokenizer, ids: list[int]) -> int:
    """1, unless the vocabulary spells the text in letters or bytes, whose short runs must be free to recur."""
    return min(max(round(_LETTERS_PER_SYLLABLE * len(ids) / max(text_size(tokenizer.decode(ids)), 1)), 1), 8)


def _without_loops(searcher: Searcher, texts: Ragged, numbers: np.ndarray, options: TranslateOptions) -> Found:
    found, tokenizer = _search(searcher, texts, numbers, options), searcher.tokenizer

    def stuck(rows: Iterable[int]) -> list[int]:
        return [row for row in rows if _is_stuck(tokenizer, found[row][0], texts, row, options)]

    waiting = defaultdict(list)  # by the number of tokens in the runs that may not recur
    for row in stuck(range(len(texts))):
        waiting[_NO_REPEAT_SYLLABLES * _tokens_per_syllable(tokenizer, found[row][0].tokens)].append(row)
    while waiting:
        rows = waiting.pop(size := max(waiting))
        if size < (options.search.no_repeat_ngram or np.inf):
            stricter = replace(options, search=options.search.model_copy(update={"no_repeat_ngram": size}))
            again = _search(searcher, texts.take(np.array(rows)), numbers[rows], stricter)
            for row, hypotheses in zip(rows, again, strict=True):
                found[row] = hypotheses
        if size > 2 and (rows := stuck(rows)):  # a loop of single tokens fits under a longer ban
            waiting[max(size // 2, 2)] += rows
    return found


def _halves(tokenizer: Tokenizer, ids: list[int]) -> list[list[int]]:
    """Cut near the middle: at a stop if there is one, or else at a comma, or else between any words, if it can."""
    pieces, middle = tokenizer.pieces(), len(ids) / 2

    def merit(at: int) -> tuple[bool, bool, bool, float]:
        before = pieces[ids[at - 1]]
        return (
            tokenizer.starts_word[ids[at]],
            bool(_STOP.search(before)),
            bool(_PAUSE.search(before)),
            -abs(at - middle),
        )

    cut = max(range(len(ids) // 4, len(ids) - len(ids) // 4), key=merit)
    return [ids[:cut], ids[cut:]] if tokenizer.starts_word[ids[cut]] else [ids]


def _joined(tokenizer: Tokenizer, sources: list[list[int]], parts: list[Hypothesis], to: str) -> Hypothesis:
    """A model ends each part as a sentence. It does not end there if its source does not."""
    texts = tokenizer.decode_all([part.tokens for part in parts])
    for at, source in enumerate(tokenizer.decode_all(sources[:-1])):
        if not _STOP.search(source):
            texts[at] = _STOP.sub("", texts[at])
    (tokens,) = tokenizer.encode([sentence_separator(to).join(texts)], to)
    return Hypothesis(tokens, any(part.cut_off for part in parts), fmean(part.score for part in parts))


def _in_halves_if_lossy(searcher: Searcher, texts: Ragged, numbers: np.ndarray, options: TranslateOptions) -> Found:
    """A model stops early on a text that is longer than those that it was trained on."""
    tokenizer, found = searcher.tokenizer, _without_loops(searcher, texts, numbers, options)

    sources, bests = texts.tolist(), [best for best, *_ in found]
    given, made = (list(map(text_size, tokenizer.decode_all(side))) for side in (sources, [x.tokens for x in bests]))

    def is_suspect(row: int) -> bool:
        is_short = given[row] >= _FEWEST_LETTERS_TO_LOSE and made[row] < _SUSPECT_SHARE * given[row]
        if not (is_short or bests[row].cut_off) or bests[row] is NOTHING:
            return False
        return len(sources[row]) >= _FEWEST_TOKENS_TO_HALVE and len(_halves(tokenizer, sources[row])) == 2

    if not (rows := list(filter(is_suspect, range(len(sources))))):
        return found
    halves = [_halves(tokenizer, sources[row]) for row in rows]
    parts = Ragged.of([half for both in halves for half in both])
    again = _in_halves_if_lossy(searcher, parts, numbers[rows].repeat(2), options)
    for row, both, left, right in zip(rows, halves, again[::2], again[1::2], strict=True):
        whole, joined = found[row][0], _joined(tokenizer, both, [left[0], right[0]], options.to)
        if not joined.cut_off and (
            whole.cut_off or text_size(tokenizer.decode(joined.tokens)) > _GAIN_OF_HALVES * made[row]
        ):
            found[row] = [joined]
    return found


def _within_usual_length(searcher: Searcher, ids: list[int]) -> list[list[int]]:
    """Beyond the lengths that it was trained on, a model leaves words out, or makes them up."""
    usual = searcher.saved.history.usual_length
    if usual is None or len(ids) <= max(usual, _SHORTEST_USUAL_LENGTH):
        return [ids]
    halves = _halves(searcher.tokenizer, ids)
    return [part for half in halves for part in _within_usual_length(searcher, half)] if len(halves) == 2 else halves
