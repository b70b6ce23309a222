"""Putting a sentence's glossary terms and inline markup into its translation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from polymt.data.text.words import WORD, need_a_space
from polymt.inference.markup.alignment import best_run
from polymt.inference.markup.glossary import Term, key_of
from polymt.inference.markup.segments import Segment
from polymt.inference.markup.sentences import Placed, Sentence

_ENOUGH_TO_REPLACE = 0.3  # of a word's alignment. With less, the model left the term out, and it is added
_NEVER = -1e9

MOST_NESTED = 50
_LOOSE = ("word", "aside")  # these keep the spaces that they had. Tags hug their words


@dataclass
class Word:
    text: str
    gap: str  # the space before it
    alignment: np.ndarray  # [the source's words]
    is_fixed: bool = False


def words_of(translation: str, alignment: np.ndarray, sentence: Sentence) -> list[Word]:
    words, done = [], 0
    for found, row in zip(WORD.finditer(translation), alignment, strict=True):
        words.append(Word(found[0], translation[done : found.start()], row, found[0] in sentence.placeholders))
        if words[-1].is_fixed:
            words[-1].alignment = np.array(sentence.words) == found[0]
        done = found.end()
    return words


def _put(words: list[Word], start: int, stop: int, term: Term, sentence: Sentence) -> None:
    """In place of these words. It is one word from now on, so that no tag divides it."""
    alignment, text = np.zeros(len(sentence.words)), term.translation
    alignment[term.start : term.stop] = 1 / (term.stop - term.start)
    if start == term.start == 0 and sentence.words[0][0].isupper() and text.islower():
        text = text[0].upper() + text[1:]
    words[start:stop] = [Word(text, words[start].gap if start < stop else "", alignment, is_fixed=True)]
    for at in range(max(start, 1), min(start + 2, len(words))):
        is_apart = need_a_space(words[at - 1].text, words[at].text) or (
            start == stop and need_a_space("a", words[at].text)
        )
        words[at].gap = words[at].gap or (" " if is_apart else "")


def _gains(words: list[Word], term: Term) -> np.ndarray:
    shares = np.array([word.alignment[term.start : term.stop].sum() for word in words])
    return np.where([word.is_fixed or not word.text[0].isalnum() for word in words], _NEVER, shares)


def _with_compounds_joined(words: list[Word]) -> list[Word]:
    """So that neither a term nor a tag takes half of T-Shirt."""
    joined: list[Word] = []
    for word in words:
        joined.append(word)
        if len(joined) > 2 and joined[-2].text == "-" and not (joined[-2].gap or word.gap):
            first = joined[-3]
            if all(part.text[0].isalnum() and not part.is_fixed for part in (first, word)):
                joined[-3:] = [Word(f"{first.text}-{word.text}", first.gap, (first.alignment + word.alignment) / 2)]
    return joined


def with_terms(words: list[Word], sentence: Sentence) -> list[Word]:
    """A term that the model wrote stays. Any other replaces the words that came from its source."""
    missing = []
    for term in sorted(sentence.terms, key=lambda term: -len(term.translation)):
        wanted = key_of(WORD.findall(term.translation))
        keys = key_of("" if word.is_fixed else word.text for word in words)
        if starts := [at for at in range(len(words)) if keys[at : at + len(wanted)] == wanted]:
            start = max(starts, key=_gains(words, term).__getitem__)
            _put(words, start, start + len(wanted), term, sentence)
        else:
            missing.append(term)
    words = _with_compounds_joined(words)
    for term in sorted(missing):
        gains = _gains(words, term)
        start, stop = best_run(gains - 0.5)
        if not len(words) or gains[start] < _ENOUGH_TO_REPLACE:
            start = stop = sum(word.alignment[: term.start].sum() > 0.5 and word.text[0].isalnum() for word in words)
        _put(words, start, stop, term, sentence)
    return words


class NoRoom(Exception):
    """The translation has too few words for every pair of tags, and each side of a cut, to get one."""


@dataclass
class _Node:
    """A piece of markup, or a pair with what it holds."""

    first: Placed
    last: Placed
    inside: list["_Node"] = field(default_factory=list)

    @property
    def has_words(self) -> bool:
        return self.last.at > self.first.at

    @property
    def divides(self) -> bool:
        """A cut, or a tag whose other half is in another sentence: nothing may move across it."""
        return self.first is self.last and self.first.markup.role not in _LOOSE

    def markups(self) -> Iterator[Placed]:
        yield self.first
        for node in self.inside:
            yield from node.markups()
        if self.last is not self.first:
            yield self.last


def _tree(markups: Sequence[Placed]) -> list[_Node]:
    levels: list[list[_Node]] = [[]]
    for placed in markups:
        if placed.markup.role == "close" and len(levels) > 1:
            inside = levels.pop()
            levels[-1][-1].last, levels[-1][-1].inside = placed, inside
        else:
            levels[-1].append(_Node(placed, placed))
            if placed.markup.role == "open":
                levels += [[]]
        if len(levels) > MOST_NESTED:
            raise NoRoom
    return [node for level in levels for node in level]


class _Placer:
    """Ranges are of words: `source` in the sentence, and `target` in its translation."""

    def __init__(self, words: list[Word], sentence: Sentence) -> None:
        self._words, self._sentence = words, sentence
        alignment = np.array([word.alignment for word in words], float).reshape(len(words), len(sentence.words))
        self._before = np.pad(alignment.cumsum(1), ((0, 0), (1, 0)))  # [target, n]: the share from the first n words
        self._is_sign = np.array([not word.text[0].isalnum() for word in words], bool)

    def _boundary(self, at: int, source: range, target: range, spare: int = 0) -> int:
        """Where most of what came from before `at` lies to the left. `spare` words must be left on the right."""
        if at <= source.start or at >= source.stop:
            return target.start if at <= source.start else target.stop
        gains = np.cumsum([0, *(2 * self._before[target, at] - 1)])
        follows_sign = not self._sentence.words[at][0].isalnum()
        for place in range(1, len(target)):  # not between a word and its comma, unless it was there
            gains[place] -= 2 * (self._is_sign[target[place]] and not (self._words[target[place]].gap or follows_sign))
        if spare:
            words_before = np.cumsum([0, *~self._is_sign[target]])
            gains[(words_before == 0) | (words_before[-1] - words_before < spare)] = _NEVER
            if gains.max() == _NEVER:
                raise NoRoom
        return target.start + int(gains.argmax())

    def _run_of(self, node: _Node, source: range, target: range, is_free: np.ndarray) -> range:
        if node.first.at <= source.start and node.last.at >= source.stop and is_free.all() and len(target):
            return target
        gains = self._before[target, node.last.at] - self._before[target, node.first.at] - 0.5
        if all(word[0].isalnum() for word in self._sentence.words[node.first.at : node.last.at]):
            gains = np.where(self._is_sign[target], np.minimum(gains, 0) - 0.5, gains)
        if not is_free.any():
            raise NoRoom
        start, stop = best_run(np.where(is_free, gains, _NEVER))
        is_free[start:stop] = False
        return target[start:stop]

    def _undivided(self, nodes: list[_Node], source: range, target: range) -> list[Word | Placed]:
        is_free = np.ones(len(target), bool)
        runs = {id(node): self._run_of(node, source, target, is_free) for node in nodes if node.has_words}
        starting = {runs[id(node)].start: node for node in nodes if node.has_words}
        between: dict[int, list[Placed]] = {}
        place = target.start
        for node in (node for node in nodes if not node.has_words):
            place = max(place, self._boundary(node.first.at, source, target))  # they keep their order
            place = next((run.stop for run in runs.values() if run.start < place < run.stop), place)
            between.setdefault(place, []).extend(node.markups())

        items: list[Word | Placed] = []
        place = target.start
        while place < target.stop:
            items += between.get(place, [])
            if pair := starting.get(place):
                run = runs[id(pair)]
                items += [pair.first, *self.arranged(pair.inside, range(pair.first.at, pair.last.at), run), pair.last]
                place = run.stop
            else:
                items.append(self._words[place])
                place += 1
        return items + between.get(target.stop, [])

    def arranged(self, nodes: list[_Node], source: range, target: range) -> list[Word | Placed]:
        items: list[Word | Placed] = []
        group: list[_Node] = []
        inner = sorted({node.first.at for node in nodes if node.divides and source.start < node.first.at < source.stop})
        if len(source) and not len(target):
            raise NoRoom
        for node in nodes:
            if not node.divides:
                group.append(node)
                continue
            at = min(max(node.first.at, source.start), source.stop)
            place = self._boundary(at, source, target, spare=sum(later >= at for later in inner))
            items += [*self._undivided(group, range(source.start, at), range(target.start, place)), node.first]
            group, source, target = [], range(at, source.stop), range(place, target.stop)
        return items + self._undivided(group, source, target)


def _has_space_before(item: Word | Placed, before: Word | Placed | None) -> bool:
    """`before` is the last item that is no tag."""
    if before is None:
        return False
    if isinstance(item, Placed):
        follows_word = isinstance(before, Word) and item.markup.role == "word" and need_a_space(before.text, "a")
        was_apart = isinstance(before, Placed) and (before.space_after or before.at != item.at)
        return item.space_before or follows_word or was_apart
    return bool(item.gap) or (isinstance(before, Placed) and before.space_after and item.text[0].isalnum())


def with_markup(words: list[Word], sentence: Sentence) -> Segment:
    items = _Placer(words, sentence).arranged(_tree(sentence.markups), range(len(sentence.words)), range(len(words)))
    segment, opening, before = Segment(), list[Placed](), None
    for item in items:
        if isinstance(item, Placed) and item.markup.role == "open":
            opening.append(item)
        elif isinstance(item, Placed) and item.markup.role not in _LOOSE:
            segment += ([" "] if opening and opening[0].space_before else []) + [
                placed.markup for placed in [*opening, item]
            ]
            opening = []
            if item.markup.role == "cut":
                before = None
            elif isinstance(before, Placed):
                before = before._replace(space_after=item.space_after)
        else:
            if _has_space_before(item, before) or (
                before and opening and isinstance(item, Placed) and opening[0].space_before
            ):
                segment.append(item.gap or " " if isinstance(item, Word) else " ")
            segment += [placed.markup for placed in opening]
            segment.append(sentence.placeholders.get(item.text, item.text) if isinstance(item, Word) else item.markup)
            opening, before = [], item
    return segment + [placed.markup for placed in opening]
