"""Which of a model's languages a text is in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polymt.core.config.languages import is_text_to_text
from polymt.core.errors import PolymtError
from polymt.core.ragged import Ragged
from polymt.data.text.identify import label_of, likeliest
from polymt.data.text.words import MIN_TELLING_SIZE, has_letters, text_size
from polymt.inference.backend import Backend, Line, Translation
from polymt.inference.markup.segments import Segment, text_of
from polymt.inference.options import TranslateOptions, possible_sources, usable_sources
from polymt.inference.scoring import log_probabilities
from polymt.inference.search.searcher import Searcher

_CHARACTERS, _TOKENS = 2000, 64  # of a text, that are looked at
_SURE = 0.99
_LINES_TO_TELL = 50

Guess = tuple[str, float]  # a language and its probability


def _by_model(searcher: Searcher, texts: Sequence[str], among: Sequence[str]) -> list[Guess]:
    """A model finds a text likeliest when it is asked for the text's own language."""
    ids = Ragged.of(searcher.tokenizer.encode(texts)).truncated(min(_TOKENS, searcher.longest))
    scores = np.stack([log_probabilities(searcher, ids, ids, code, code) * (ids.lengths + 1) for code in among], axis=1)
    shares = np.exp(scores - scores.max(1, keepdims=True))
    return [(among[row.argmax()], float(1 / row.sum())) for row in shares]


def detect(searcher: Searcher, texts: Sequence[str], among: Sequence[str]) -> list[Guess]:
    """By the identifier, if it tells all those languages apart."""
    texts, labels, model = [text[:_CHARACTERS] for text in texts], set(map(label_of, among)), searcher.saved
    if len(among) == 1:
        return [(among[0], 1.0)] * len(texts)
    if len(labels - {None}) == len(among) or model.history.imported or not texts:
        return [likeliest(text, among) for text in texts]
    if model.config.is_baseline:
        return [searcher.baseline.likeliest(text, among) for text in texts]
    return _by_model(searcher, texts, among)


def detect_sources(
    searcher: Searcher, texts: Sequence[str], usable: Sequence[str], others: Sequence[str]
) -> list[Guess]:
    """A short text is easily mistaken, so each is in one of the `usable` languages, unless it is surely in another."""
    found = detect(searcher, texts, [*usable, *others])
    doubtful = [
        at
        for at, (language, probability) in enumerate(found)
        if language in others and (probability < _SURE or text_size(texts[at]) < MIN_TELLING_SIZE)
    ]
    for at, guess in zip(doubtful, detect(searcher, [texts[at] for at in doubtful], usable), strict=True):
        found[at] = guess
    return found


@dataclass(frozen=True)
class SourceDetection:
    """Without a source language, each line takes the route from its own."""

    inner: Backend[Segment]
    searcher: Searcher

    def translate(self, lines: Sequence[Line[Segment]], options: TranslateOptions) -> list[Translation[Segment]]:
        self._refuse_other_languages(lines, options)
        if not (possible := possible_sources(self.searcher.saved, options)):
            return self.inner.translate(lines, options)
        guesses = detect_sources(self.searcher, [text_of(segment) for segment, _ in lines], possible, [])
        found = dict[int, Translation[Segment]]()
        for source in dict.fromkeys(language for language, _ in guesses):
            places = [at for at, (language, _) in enumerate(guesses) if language == source]
            translations = self.inner.translate([lines[at] for at in places], replace(options, source=source))
            found.update(zip(places, translations, strict=True))
        return [found[at] for at in range(len(lines))]

    def _refuse_other_languages(self, lines: Sequence[Line[Segment]], options: TranslateOptions) -> None:
        """A model gives back or garbles text that it has no route from. The user's word on the language holds."""
        model, to = self.searcher.saved, options.to
        if (options.source and not options.is_source_assumed) or not model.history.is_whole or is_text_to_text(to):
            return
        usable = usable_sources(model, options)
        others = [code for code in model.tokenizer.languages if code not in (*usable, to) and not is_text_to_text(code)]
        texts = list(filter(has_letters, (text_of(segment) for segment, _ in lines[:_LINES_TO_TELL])))
        if not (usable and others and texts):
            return
        languages = Counter(code for code, _ in detect_sources(self.searcher, texts, usable, others))
        ((language, count),) = languages.most_common(1)
        if language in others and 2 * count > len(texts):
            raise PolymtError(
                f"the text seems to be in {language}, which this model cannot translate into {to}. If it is in "
                f"{' or '.join(usable[:5])}, give --from, or `source` in Python."
            )
