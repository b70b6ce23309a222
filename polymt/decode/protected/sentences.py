"""A segment as the sentences that the model sees, each with its marks."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from polymt.decode.protected.glossary import Glossary, Term
from polymt.text.marks import Mark, Segment
from polymt.text.words import WORD, need_a_space

MOST_WORDS = 400  # a longer sentence is cut, since each word is weighed against every other
_STAND_IN_LETTERS = "XYZQWK"


class Placed(NamedTuple):
    """A mark among a sentence's words."""

    mark: Mark
    at: int  # the number of words before it
    space_before: bool
    space_after: bool


@dataclass
class Sentence:
    text: str = ""
    words: list[str] = field(default_factory=list)
    marks: list[Placed] = field(default_factory=list)
    stand_ins: dict[str, Mark] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    parts: Segment = field(default_factory=list)  # as it was, without the spaces around it


def _begins_with_space(part: str | Mark) -> bool:
    return isinstance(part, str) and part[:1].isspace()


def _ends_in_space(part: str | Mark) -> bool:
    return isinstance(part, str) and part[-1:].isspace()


def _shown(parts: Segment, uses_stand_ins: bool) -> tuple[list[str], dict[str, Mark]]:
    """What the model sees of each part."""
    plain = "".join(part for part in parts if isinstance(part, str))
    letter = next((letter for letter in _STAND_IN_LETTERS if not regex.search(rf"{letter}\d", plain)), None)
    shown, stand_ins, last = list[str](), dict[str, Mark](), ""
    for at, part in enumerate(parts):
        following = next((each for each in parts[at + 1 : at + 9] if isinstance(each, str)), "")
        if isinstance(part, str):
            text = part
        elif part.role == "word" and uses_stand_ins and letter:
            stand_ins[name := f"{letter}{len(stand_ins) + 1}"] = part
            text = " " * need_a_space(last, name) + name + " " * need_a_space(name, following)
        else:
            divides = part.role == "cut" or (part.role in ("word", "aside") and need_a_space(last, following))
            text = " " * divides
        shown.append(text)
        last = text or last
    return shown, stand_ins


def sentence_of(parts: Segment, glossary: Glossary, uses_stand_ins: bool) -> Sentence:
    shown, stand_ins = _shown(parts, uses_stand_ins)
    text, marks, replaced = "".join(shown), [], set(stand_ins.values())
    words = list(WORD.finditer(text))
    starts, stops = [word.start() for word in words], [word.end() for word in words]
    for at, (part, offset) in enumerate(zip(parts, accumulate(map(len, shown), initial=0), strict=False)):
        if isinstance(part, Mark) and part not in replaced:
            # A tag within a word goes around all of it.
            before = bisect_right(stops, offset) if part.role == "open" else bisect_left(starts, offset)
            spaces = (
                _ends_in_space(parts[at - 1]) if at else False,
                any(map(_begins_with_space, parts[at + 1 : at + 2])),
            )
            marks.append(Placed(part, before, *spaces))
    texts = [word[0] for word in words]
    # A placeholder that has been taken out may leave a space before a full stop.
    text = regex.sub(r" +(?=[.,](?:\s|$))", "", text) if marks else text
    return Sentence(text.strip(), texts, marks, stand_ins, glossary.terms_in(texts) if glossary else [], parts)


def in_sentences(parts: Segment, glossary: Glossary, split: Callable[[str], list[str]]) -> Iterator[Segment]:
    """`parts` has no wall. A mark between two sentences goes with the one that it touches, and no term is divided."""
    shown, _ = _shown(parts, uses_stand_ins=True)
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
    for part, own in zip(parts, shown, strict=True):
        start, offset = offset, offset + len(own)
        if isinstance(part, Mark):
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
