"""Lines of text to translated lines, with nothing dropped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import regex

from polymt.config.languages import is_task
from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged
from polymt.decode.decoder import Decoder
from polymt.decode.search import Hypothesis
from polymt.text.identify import identify
from polymt.text.pieces import UNK
from polymt.text.sentences import may_have_sentences, sentence_separator, split_sentences

_ORDINAL = regex.compile(r"\b\d\d?\.\s*$")

Candidate = tuple[str, float]  # a translation and its score


@dataclass(frozen=True)
class Translations:
    candidates: list[list[Candidate]]  # for each line, best first
    losses: Counter[str]  # numbers of lines, by what they lost

    @property
    def lines(self) -> list[str]:
        return [candidates[0][0] for candidates in self.candidates]


def _sentences(decoder: Decoder, line: str, source: str | None) -> list[str]:
    if source:
        return split_sentences(line, source)
    # A short line's language is easily mistaken, so what may be an ordinal number, as in "3. Mai", ends nothing.
    sentences = [""]
    for part in split_sentences(line, identify([line[:1000]], decoder.tokenizer.languages)[0]):
        sentences[-1] += part
        sentences += [] if _ORDINAL.search(part[-8:]) else [""]
    return sentences


def _segments(decoder: Decoder, sentences: list[str]) -> Iterator[list[int]]:
    """A sentence that is too long for the model is cut between words."""
    for tokens in decoder.tokenizer.encode(sentence.strip() for sentence in sentences):
        start = 0
        while start < len(tokens):
            stop = start + decoder.longest
            if stop < len(tokens):
                starts_word = decoder.tokenizer.starts_word
                stop = next((at for at in range(stop, start, -1) if starts_word[tokens[at]]), stop)
            yield tokens[start:stop]
            start = stop


def _joined(decoder: Decoder, segments: list[list[Hypothesis]], to: str, count: int) -> list[Candidate]:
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
            texts.append(decoder.tokenizer.decode(hypothesis.tokens))
        candidates.append((sentence_separator(to).join(reversed(texts)), score / max(len(segments), 1)))
    return candidates


def translate_lines(
    decoder: Decoder,
    lines: Sequence[str],
    source: str | None,
    to: str,
    search: Search,
    key: tuple[int | str, ...] = (),
    split: bool = False,
    n_best: int | None = None,
) -> Translations:
    """Without `split`, only a line that is too long is split. A task's input is never split, but cut short."""
    parts, losses = [], Counter[str]()
    for line, tokens in zip(lines, decoder.tokenizer.encode(line.strip() for line in lines), strict=True):
        is_too_long = len(tokens) > decoder.longest
        losses["had characters that the model's tokenizer lacks"] += UNK in tokens
        losses["were too long for the task, which saw only their start"] += is_too_long and is_task(to)
        if not is_task(to) and (is_too_long or (split and may_have_sentences(line))):
            parts.append(list(_segments(decoder, _sentences(decoder, line.strip(), source))))
        else:
            parts.append([tokens[: decoder.longest]] * bool(tokens))
    texts = Ragged.of([part for line in parts for part in line])
    hypotheses = iter(decoder.translate(texts, source, to, search, key, scored=n_best is not None))
    by_line = [list(islice(hypotheses, len(line))) for line in parts]
    losses["reached the length limit, and were cut off"] = sum(any(h[0].cut_off for h in line) for line in by_line)
    return Translations([_joined(decoder, line, to, n_best or 1) for line in by_line], +losses)
