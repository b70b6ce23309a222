"""A segment as the sentences that the model sees, each with its markup."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from polymt.data.text.words import WORD, need_a_space
from polymt.inference.markup.glossary import Glossary, Term
from polymt.inference.markup.segments import Markup, Segment

MOST_WORDS = 400  # a longer sentence is cut, since each word is weighed against every other
_PLACEHOLDER_LETTERS = "XYZQWK"


class Placed(NamedTuple):
    """A piece of markup among a sentence's words."""

    markup: Markup
    at: int  # the number of words before it
    space_before: bool
    space_after: bool


@dataclass
class Sentence:
    text: str = ""
    words: list[str] = field(default_factory=list)
    markups: list[Placed] = field(default_factory=list)
    placeholders: dict[str, Markup] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    parts: Segment = field(default_factory=list)  # as it was, without the spaces around it


def _begins_with_space(part: str | Markup) -> bool:
    return isinstance(part, str) and part[:1].isspace()


def _ends_in_space(part: str | Markup) -> bool:
    return isinstance(part, str) and part[-1:].isspace()


def _shown(parts: Segment, uses_placeholders: bool) -> tuple[list[str], dict[str, Markup]]:
    """What the model sees of each part."""
    plain = "".join(part for part in parts if isinstance(part, str))
    letter = next((letter for letter in _PLACEHOLDER_LETTERS if not regex.search(rf"{letter}\d", plain)), None)
    shown, placeholders, last = list[str](), dict[str, Markup](), ""
    for at, part in enumerate(parts):
        following = next((later for later in parts[at + 1 : at + 9] if isinstance(later, str)), "")
        if isinstance(part, str):
            text = part
        elif part.role == "word" and uses_placeholders and letter:
            is_free = part.example and part.example not in placeholders and part.example not in plain
            placeholders[name := part.example if is_free else f"{letter}{len(placeholders) + 1}"] = part
            text = (" " if need_a_space(last, name) else "") + name + (" " if need_a_space(name, following) else "")
        else:
            divides = part.role == "cut" or (part.role in ("word", "aside") and need_a_space(last, following))
            text = " " if divides else ""
        shown.append(text)
        last = text or last
    return shown, placeholders


def sentence_of(parts: Segment, glossary: Glossary, uses_placeholders: bool) -> Sentence:
    shown, placeholders = _shown(parts, uses_placeholders)
    text, markups, replaced = "".join(shown), [], set(placeholders.values())
    words = list(WORD.finditer(text))
    starts, stops = [word.start() for word in words], [word.end() for word in words]
    for at, (part, offset) in enumerate(zip(parts, accumulate(map(len, shown), initial=0), strict=False)):
        if isinstance(part, Markup) and part not in replaced:
            # A tag within a word goes around all of it.
            before = bisect_right(stops, offset) if part.role == "open" else bisect_left(starts, offset)
            spaces = (
                _ends_in_space(parts[at - 1]) if at else False,
                any(map(_begins_with_space, parts[at + 1 : at + 2])),
            )
            markups.append(Placed(part, before, *spaces))
    texts = [word[0] for word in words]
    # A placeholder that has been taken out may leave a space before a full stop.
    text = regex.sub(r" +(?=[.,](?:\s|$))", "", text) if markups else text
    return Sentence(text.strip(), texts, markups, placeholders, glossary.terms_in(texts) if glossary else [], parts)


def in_sentences(parts: Segment, glossary: Glossary, split: Callable[[str], list[str]]) -> Iterator[Segment]:
    """`parts` has no wall. Markup between two sentences goes with the one that it touches. No term is divided."""
    shown, _ = _shown(parts, uses_placeholders=True)
    words = list(WORD.finditer(text := "".join(shown)))
    starts = [word.start() for word in words]
    in_terms = {at for term in glossary.terms_in([w[0] for w in words]) for at in range(term.start + 1, term.stop)}
    bounds = sorted({0, len(words), *(bisect_left(starts, offset) for offset in accumulate(map(len, split(text))))})
    firsts = [
        at for start, stop in pairwise(bounds) for at in range(start, stop, MOST_WORDS) if at and at not in in_terms
    ]
    gaps = iter([(words[at - 1].end(), starts[at]) for at in firsts])
    beyond = len(text) + 1, len(text) + 1

    (gap_start, gap_stop), sentence, offset = next(gaps, beyond), Segment(), 0
    for part, shown_text in zip(parts, shown, strict=True):
        start, offset = offset, offset + len(shown_text)
        if isinstance(part, Markup):
            if start >= gap_stop > gap_start or (start >= gap_start and part.role in ("open", "word")):
                yield sentence
                (gap_start, gap_stop), sentence = next(gaps, beyond), []
            sentence.append(part)
            continue
        done = 0
        while gap_stop < offset:
            cut = max(gap_stop - start, 0)
            yield [*sentence, part[done:cut]]
            (gap_start, gap_stop), sentence, done = next(gaps, beyond), [], cut
        sentence.append(part[done:])
    yield sentence
