"""Lines of text to translated lines, with nothing dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged
from polymt.decode.decoder import Decoder
from polymt.text.sentences import sentence_separator, split_sentences


@dataclass(frozen=True)
class Translations:
    lines: list[str]
    cut_off: int  # lines that reached the length limit


def _segments(decoder: Decoder, line: str, language: str) -> Iterator[list[int]]:
    """A line too long for the model goes in as sentences, and a sentence that is too long is cut between words."""
    starts_word = decoder.tokenizer.starts_word
    for tokens in decoder.tokenizer.encode(split_sentences(line, language)):
        start = 0
        while start < len(tokens):
            stop = start + decoder.longest
            if stop < len(tokens):
                stop = next((at for at in range(stop, start, -1) if starts_word[tokens[at]]), stop)
            yield tokens[start:stop]
            start = stop


def translate_lines(
    decoder: Decoder, lines: Sequence[str], source: str | None, to: str, search: Search, key: tuple[int | str, ...] = ()
) -> Translations:
    encoded = decoder.tokenizer.encode(line.strip() for line in lines)
    parts = [
        list(_segments(decoder, line, source or "en")) if len(tokens) > decoder.longest else [tokens] * bool(tokens)
        for line, tokens in zip(lines, encoded, strict=True)
    ]
    hypotheses = iter(decoder.translate(Ragged.of([part for line in parts for part in line]), to, search, key))
    by_line = [list(islice(hypotheses, len(line))) for line in parts]
    return Translations(
        [sentence_separator(to).join(decoder.tokenizer.decode(h.tokens) for h in line) for line in by_line],
        sum(any(h.cut_off for h in line) for line in by_line),
    )
