"""Lines of text to translated lines, with nothing dropped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import regex

from polymt.config.languages import is_text_to_text
from polymt.config.search import Search
from polymt.decode.moves import Hypothesis
from polymt.decode.searcher import Searcher
from polymt.errors import PolymtError
from polymt.ragged import Ragged
from polymt.text.identify import identify
from polymt.text.pieces import UNK
from polymt.text.sentences import may_have_sentences, sentence_separator, split_sentences

_ORDINAL = regex.compile(r"\b\d\d?\.\s*$")

CUT_OFF = "reached the length limit, and were cut off"
Candidate = tuple[str, float]  # a translation and its score


@dataclass(frozen=True)
class Translations:
    candidates: list[list[Candidate]]  # for each line, best first
    troubles: dict[str, set[int]]  # the lines' numbers, by what went wrong with them

    @property
    def warnings(self) -> Counter[str]:
        return +Counter({trouble: len(lines) for trouble, lines in self.troubles.items()})

    @property
    def lines(self) -> list[str]:
        return [candidates[0][0] for candidates in self.candidates]


def sentences_in(searcher: Searcher, line: str, source: str | None) -> list[str]:
    if source:
        return split_sentences(line, source)
    # A short line's language is easily mistaken, so what may be an ordinal number, as in "3. Mai", ends nothing.
    sentences = [""]
    for part in split_sentences(line, identify([line[:1000]], searcher.tokenizer.languages)[0]):
        sentences[-1] += part
        sentences += [] if _ORDINAL.search(part[-8:]) else [""]
    return sentences


def _segments(searcher: Searcher, sentences: list[str], source: str | None) -> Iterator[list[int]]:
    """A sentence that is too long for the model is cut between words."""
    for tokens in searcher.tokenizer.encode((sentence.strip() for sentence in sentences), source):
        start = 0
        while start < len(tokens):
            stop = start + searcher.longest
            if stop < len(tokens):
                starts_word = searcher.tokenizer.starts_word
                stop = next((at for at in range(stop, start, -1) if starts_word[tokens[at]]), stop)
            yield tokens[start:stop]
            start = stop


def _joined(searcher: Searcher, segments: list[list[Hypothesis]], to: str, count: int) -> list[Candidate]:
    """The best ways to take one hypothesis for each segment. A line scores the mean of its segments."""
    best: list[tuple[float, tuple]] = [(0.0, ())]  # a score, and a linked list of hypotheses from last to first
    for hypotheses in segments:
        longer = [(score + each.score, (each, chosen)) for score, chosen in best for each in hypotheses[:count]]
        best = sorted(longer, key=lambda way: -way[0])[:count]
    candidates = []
    for score, chosen in best:
        texts = []
        while chosen:
            hypothesis, chosen = chosen
            texts.append(searcher.tokenizer.decode(hypothesis.tokens))
        candidates.append((sentence_separator(to).join(reversed(texts)), score / max(len(segments), 1)))
    return candidates


def require_plain_search(search: Search) -> None:
    if search.draws or search.contrast or search.vote or search.no_repeat_ngram:
        raise PolymtError("a baseline has its own search, without sample, mbr, contrast, vote or no_repeat_ngram")


def _by_baseline(searcher: Searcher, line: str, source: str | None, to: str, split: bool) -> Candidate:
    sentences = sentences_in(searcher, line, source) if split and may_have_sentences(line) else [line]
    found = [searcher.baseline.translate(sentence, source, to) for sentence in sentences if sentence.strip()]
    return sentence_separator(to).join(text for text, _ in found), fmean([score for _, score in found] or [0])


def translate_lines(
    searcher: Searcher,
    lines: Sequence[str],
    source: str | None,
    to: str,
    search: Search,
    key: tuple[int | str, ...] = (),
    split: bool = False,
    n_best: int | None = None,
) -> Translations:
    """Without `split`, only a line that is too long is split. Text-to-text input is cut short instead."""
    if searcher.saved.shape.is_baseline:
        require_plain_search(search)
        return Translations([[_by_baseline(searcher, line, source, to, split)] for line in lines], {})
    parts, troubles = [], defaultdict(set)
    encoded = searcher.tokenizer.encode((line.strip() for line in lines), source)
    for number, (line, tokens) in enumerate(zip(lines, encoded, strict=True)):
        is_too_long = len(tokens) > searcher.longest
        if UNK in tokens:
            troubles["had characters that the model's tokenizer lacks"].add(number)
        if is_too_long and is_text_to_text(to):
            troubles["were too long for the model, which saw only their start"].add(number)
        if not is_text_to_text(to) and (is_too_long or (split and may_have_sentences(line))):
            parts.append(list(_segments(searcher, sentences_in(searcher, line.strip(), source), source)))
        else:
            parts.append([tokens[: searcher.longest]] * bool(tokens))
    texts = Ragged.of([part for line in parts for part in line])
    hypotheses = iter(searcher.translate(texts, source, to, search, key, scored=n_best is not None))
    by_line = [list(islice(hypotheses, len(line))) for line in parts]
    cut_off = {number for number, line in enumerate(by_line) if any(best.cut_off for best, *_ in line)}
    troubles[CUT_OFF] = cut_off
    return Translations([_joined(searcher, line, to, n_best or 1) for line in by_line], troubles)
