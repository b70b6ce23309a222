"""The pairs that a model sees before each sentence: examples, a glossary's terms, and the sentences before it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from polymt.core.seeds import derive_seed
from polymt.data.text.tokenizer import Tokenizer
from polymt.data.text.wording import Pair
from polymt.data.text.words import WORD, has_letters
from polymt.inference.backend import Backend, Line, Translation, sentences_in
from polymt.inference.examples import examples_for
from polymt.inference.options import TranslateOptions

# A sentence waits for the translation of the one before. So that a batch has many, a long document is cut into
# stretches, each of which first translates the few sentences before it once more.
_SENTENCES_IN_A_STRETCH = 32


class _Sentence(NamedTuple):
    text: str
    key: int  # which no other has. It seeds its samples
    place: int | None  # among the lines that were given. None if it is translated only to be another's context


@dataclass(frozen=True)
class WithPairs:
    inner: Backend[str]
    tokenizer: Tokenizer

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        """Each line is a sentence. Those of one line of the input are adjacent, and have its number."""
        if not (options.context or options.search.examples or (options.glossary and self.tokenizer.template.chat)):
            return self.inner.translate(lines, options)
        stretches, found = list(self._stretches(lines, options)), dict[int, Translation[str]]()
        done: list[list[Pair]] = [[] for _ in stretches]
        for turn in range(max(map(len, stretches), default=0)):
            going = [
                (stretch[turn], before) for stretch, before in zip(stretches, done, strict=True) if turn < len(stretch)
            ]
            pairs = {
                sentence.key: self._examples_and_terms(sentence.text, options)
                + before[max(turn - options.context, 0) :]
                for sentence, before in going
            }
            given = [Line(sentence.text, sentence.key) for sentence, _ in going]
            for (sentence, before), made in zip(
                going, self.inner.translate(given, replace(options, pairs=pairs)), strict=True
            ):
                before.append((sentence.text, made.best))
                if sentence.place is not None:
                    found[sentence.place] = made
        return [found[place] for place in range(len(lines))]

    def _examples_and_terms(self, text: str, options: TranslateOptions) -> list[Pair]:
        if not self.tokenizer.template.chat:
            return []
        examples = examples_for(options.search.examples, options.source, options.to, options.encoding)
        words = list(WORD.finditer(text))
        terms = options.glossary.terms_in([word[0] for word in words])
        pairs = [(text[words[term.start].start() : words[term.stop - 1].end()], term.translation) for term in terms]
        return [*(examples.for_text(text, options.search.shot_count) if examples else ()), *dict.fromkeys(pairs)]

    def _stretches(self, lines: Sequence[Line[str]], options: TranslateOptions) -> Iterator[list[_Sentence]]:
        stretch, last, seen = list[_Sentence](), -2, Counter[int]()
        for number, places in groupby(range(len(lines)), lambda place: lines[place].number):
            goes_on = number == last + 1 and number not in options.document.starts
            if stretch and not (goes_on and len(stretch) < _SENTENCES_IN_A_STRETCH):
                yield stretch
                stretch = []
            if not stretch:
                before = self._sentences_before(number, options)
                stretch = [_Sentence(text, derive_seed("before", number, at), None) for at, text in enumerate(before)]
            for place in places:
                seen[number] += 1
                stretch.append(_Sentence(lines[place].content, derive_seed(number, seen[number]), place))
                if not options.context:
                    yield stretch
                    stretch = []
            last = number
        yield stretch

    def _sentences_before(self, number: int, options: TranslateOptions) -> list[str]:
        sentences, document = list[str](), options.document
        for earlier in range(number - 1, number - 1 - options.context, -1):
            text = document.lines.get(earlier, "").strip()
            if earlier + 1 in document.starts or not text:
                break
            if has_letters(text):
                parts = sentences_in(self.tokenizer, text, options.source) if options.split else [text]
                sentences = [part.strip() for part in parts if part.strip()] + sentences
        return sentences[-options.context :]
