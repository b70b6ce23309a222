"""Putting a sentence's marks into its translation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from polymt.decode.protected.alignment import best_run
from polymt.decode.protected.sentences import Placed, Sentence
from polymt.decode.protected.terms import Word
from polymt.text.marks import Segment
from polymt.text.words import need_a_space

MOST_NESTED = 50
_NEVER = -1e9
_LOOSE = ("word", "aside")  # these keep the spaces that they had. Tags hug their words


class NoRoom(Exception):
    """The translation has too few words for every pair of tags, and each side of a cut, to get one."""


@dataclass
class _Node:
    """A mark, or a pair with what it holds."""

    first: Placed
    last: Placed
    inside: list["_Node"] = field(default_factory=list)

    @property
    def has_words(self) -> bool:
        return self.last.at > self.first.at

    @property
    def divides(self) -> bool:
        """A cut, or a tag whose other half is in another sentence: nothing may move across it."""
        return self.first is self.last and self.first.mark.role not in _LOOSE

    def marks(self) -> Iterator[Placed]:
        yield self.first
        for node in self.inside:
            yield from node.marks()
        yield from [self.last] * (self.last is not self.first)


def _tree(marks: Sequence[Placed]) -> list[_Node]:
    levels: list[list[_Node]] = [[]]
    for placed in marks:
        if placed.mark.role == "close" and len(levels) > 1:
            inside = levels.pop()
            levels[-1][-1].last, levels[-1][-1].inside = placed, inside
        else:
            levels[-1].append(_Node(placed, placed))
            levels += [[]] * (placed.mark.role == "open")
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
            gains[0], gains[max(len(gains) - spare, 0) :] = _NEVER, _NEVER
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
            between.setdefault(place, []).extend(node.marks())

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
        follows_word = isinstance(before, Word) and item.mark.role == "word" and need_a_space(before.text, "a")
        was_apart = isinstance(before, Placed) and (before.space_after or before.at != item.at)
        return item.space_before or follows_word or was_apart
    return bool(item.gap) or (isinstance(before, Placed) and before.space_after and item.text[0].isalnum())


def with_marks(words: list[Word], sentence: Sentence) -> Segment:
    items = _Placer(words, sentence).arranged(_tree(sentence.marks), range(len(sentence.words)), range(len(words)))
    segment, opening, before = Segment(), list[Placed](), None
    for item in items:
        if isinstance(item, Placed) and item.mark.role == "open":
            opening.append(item)
        elif isinstance(item, Placed) and item.mark.role not in _LOOSE:
            segment += [" "] * (bool(opening) and opening[0].space_before) + [each.mark for each in [*opening, item]]
            opening = []
            if item.mark.role == "cut":
                before = None
            elif isinstance(before, Placed):
                before = before._replace(space_after=item.space_after)
        else:
            if _has_space_before(item, before) or (
                before and opening and isinstance(item, Placed) and opening[0].space_before
            ):
                segment.append(item.gap or " " if isinstance(item, Word) else " ")
            segment += [each.mark for each in opening]
            segment.append(sentence.stand_ins.get(item.text, item.text) if isinstance(item, Word) else item.mark)
            opening, before = [], item
    return segment + [each.mark for each in opening]
