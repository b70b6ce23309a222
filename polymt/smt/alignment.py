"""Word alignments by expectation maximisation: IBM's Model 1, and then an HMM of jumps (Vogel et al. 1996).

Both directions share their counts, and a link counts as far as they agree on it (Liang et al. 2006). Most words of a
small corpus are rare, so their stems are counted too, and words that are spelt alike attract each other.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polymt.core.ragged import Ragged
from polymt.smt.tokens import unaccented

Sentences = Sequence[Sequence[str]]

MOST_CELLS = 60_000_000  # a pair has one for each of its source's words with each of its target's
MOST_WORDS = 1000  # of a sentence. The HMM's time grows with their cube
LINKED = 0.4  # the least probability of a link
_ROUNDS_OF_MODEL_1, _ROUNDS_OF_HMM = 3, 4
_CHANCE_OF_NOTHING, _PULL_TO_DIAGONAL, _PULL_OF_SPELLING, _SMOOTHING = 0.15, 3.0, 20.0, 1.0
_FARTHEST_JUMP = 7  # longer ones share a count
_CELLS_AT_ONCE, _NEGLIGIBLE = 200_000, 0.05
_STEM = 4  # letters


class Links(NamedTuple):
    """Words are numbered through all the sentences of their side."""

    sources: np.ndarray
    targets: np.ndarray
    probabilities: np.ndarray

    def likely(self) -> "Links":
        return Links(*(column[self.probabilities >= LINKED] for column in self))


class _Batch(NamedTuple):
    """Pairs of like lengths. The numbers of their words [pairs, places] are padded with -1."""

    sources: np.ndarray
    targets: np.ndarray


def numbered(sentences: Sentences, numbers: dict[str, int]) -> Ragged:
    """New words are added to `numbers`."""
    return Ragged.of([[numbers.setdefault(word, len(numbers)) for word in sentence] for sentence in sentences])


def _batches(sources: Ragged, targets: Ragged) -> Iterator[_Batch]:
    def padded(side: Ragged, rows: np.ndarray) -> np.ndarray:
        places = np.arange(side.lengths[rows].max())
        return np.where(places < side.lengths[rows, None], side.starts[rows, None] + places, -1)

    rows = np.flatnonzero(sources.lengths * targets.lengths)
    sizes = np.log2([sources.lengths[rows], targets.lengths[rows]]) // 0.5
    _, groups = np.unique(sizes, axis=1, return_inverse=True)
    for group in np.unique(groups):
        alike = rows[groups == group]
        cells = sources.lengths[alike] @ targets.lengths[alike]
        for part in np.array_split(alike, min(1 + cells // _CELLS_AT_ONCE, len(alike))):
            yield _Batch(padded(sources, part), padded(targets, part))


class _Lexicon:
    """How often each source word is linked to each target word, in one view of the words."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray, batches: Sequence[_Batch]) -> None:
        self.sources, self.targets = sources, targets
        cells = [sources[b.sources][:, :, None].astype(np.int64) << 32 | targets[b.targets][:, None] for b in batches]
        pairs, entries = np.unique(np.concatenate([of_batch.ravel() for of_batch in cells]), return_inverse=True)
        parts = np.split(entries.astype(np.int32), np.cumsum([of_batch.size for of_batch in cells])[:-1])
        self.entries = [part.reshape(of_batch.shape) for part, of_batch in zip(parts, cells, strict=True)]
        self._words = pairs >> 32, pairs & 0xFFFFFFFF
        self._frequencies = [np.bincount(side) for side in (sources, targets)]
        self.odds = np.ones((2, len(pairs)), np.float32)

    def learn(self, agreed: Sequence[np.ndarray]) -> None:
        """`odds` is how much likelier a word is beside its partner than anywhere, onward and back."""
        entries, weights = (np.concatenate([part.ravel() for part in parts]) for parts in (self.entries, agreed))
        counts = np.bincount(entries, weights, self.odds.shape[1])
        for given, made in ((0, 1), (1, 0)):
            totals = np.bincount(self._words[given], counts)[self._words[given]]
            usual = self._frequencies[made][self._words[made]] / self._frequencies[made].sum()
            self.odds[given] = (counts / usual + _SMOOTHING) / (totals + _SMOOTHING)


def _by_diagonal(odds: np.ndarray, is_given: np.ndarray, is_made: np.ndarray) -> np.ndarray:
    """For each word that is made, the probability of each given word. `odds` is [pairs, given, made]."""
    given, made = ((np.arange(side.shape[1]) + 0.5) / side.sum(1, keepdims=True) for side in (is_given, is_made))
    prior = np.exp(-_PULL_TO_DIAGONAL * np.abs(given[:, :, None] - made[:, None])) * is_given[:, :, None]
    chances = (1 - _CHANCE_OF_NOTHING) * odds * prior / prior.sum(1, keepdims=True)
    return chances / (chances.sum(1, keepdims=True) + _CHANCE_OF_NOTHING) * is_made[:, None]


def by_hmm(
    odds: np.ndarray, is_given: np.ndarray, is_made: np.ndarray, jumps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same by forward-backward, and the expected count of each jump. A word without a partner keeps the place."""
    pairs, given, made = odds.shape
    places = np.arange(given)
    kinds = (places - places[:, None]).clip(-_FARTHEST_JUMP, _FARTHEST_JUMP) + _FARTHEST_JUMP  # [from, to]
    sharing = np.stack([np.bincount(row)[row] for row in kinds])
    moves = jumps[kinds] / sharing
    totals = is_given @ moves.T
    emitted = (1 - _CHANCE_OF_NOTHING) * (odds * is_given[:, :, None] * is_made[:, None]).transpose(2, 0, 1)

    forward, linked, scales = (
        np.empty((made + 1, pairs, given)),
        np.empty((made, pairs, given)),
        np.empty((made, pairs, 1)),
    )
    forward[0] = places == 0
    for at in range(made):
        linked[at] = (forward[at] / totals) @ moves * emitted[at]
        both = linked[at] + _CHANCE_OF_NOTHING * forward[at]
        scales[at] = both.sum(1, keepdims=True)
        forward[at + 1] = both / scales[at]

    backward, taken = np.ones((pairs, given)), np.zeros((given, given))
    for at in reversed(range(made)):
        backward /= scales[at]
        linked[at] *= backward
        ahead = emitted[at] * backward
        taken += (forward[at] / totals).T @ ahead
        backward = ahead @ moves.T / totals + _CHANCE_OF_NOTHING * backward
    return linked.transpose(1, 2, 0), np.bincount(kinds.ravel(), (taken * moves).ravel(), len(jumps))


def align(sources: Sentences, targets: Sentences) -> Links:
    """All the links that are not negligible."""
    numbers: dict[str, int] = {}
    source, target = numbered(sources, numbers), numbered(targets, numbers)
    if not (batches := list(_batches(source, target))):
        return Links(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    spellings = [unaccented(word.lower()) for word in numbers]
    views = [numbered([view], {}).tokens for view in (spellings, [word[:_STEM] for word in spellings])]
    words, stems = (_Lexicon(view[source.tokens], view[target.tokens], batches) for view in views)
    jumps = np.tile(np.exp(-0.5 * np.abs(np.arange(-_FARTHEST_JUMP, _FARTHEST_JUMP + 1) - 1)), (2, 1))

    for round_number in range(_ROUNDS_OF_MODEL_1 + _ROUNDS_OF_HMM):
        agreed, means, jumped = [], [], np.ones_like(jumps)
        for index, batch in enumerate(batches):
            is_alike = stems.sources[batch.sources][:, :, None] == stems.targets[batch.targets][:, None]
            odds = np.sqrt(words.odds[:, words.entries[index]] * stems.odds[:, stems.entries[index]])
            odds[:, is_alike] *= _PULL_OF_SPELLING
            is_source, is_target = batch.sources >= 0, batch.targets >= 0
            found = []
            for way, given in enumerate(((odds[0], is_source, is_target), (odds[1].mT, is_target, is_source))):
                if round_number < _ROUNDS_OF_MODEL_1:
                    found.append(_by_diagonal(*given))
                else:
                    chances, counts = by_hmm(*given, jumps[way])
                    found.append(chances)
                    jumped[way] += counts
            agreed.append(np.sqrt(found[0] * found[1].mT).astype(np.float32))
            means.append(((found[0] + found[1].mT) / 2).astype(np.float32))
        words.learn(agreed)
        stems.learn(agreed)
        if round_number >= _ROUNDS_OF_MODEL_1:
            jumps = jumped

    links = []
    for batch, mean in zip(batches, means, strict=True):
        pair, i, j = np.nonzero(mean > _NEGLIGIBLE)
        links.append((batch.sources[pair, i], batch.targets[pair, j], mean[pair, i, j]))
    return Links(*map(np.concatenate, zip(*links, strict=True)))


def links_by_pair(sources: Sentences, targets: Sentences) -> list[list[tuple[int, int]]]:
    """Each likely link, as a source word's place and a target word's."""
    links, source, target = align(sources, targets).likely(), numbered(sources, {}), numbered(targets, {})
    pairs = np.arange(len(source)).repeat(source.lengths)[links.sources]
    found: list[list[tuple[int, int]]] = [[] for _ in sources]
    for pair, i, j in np.stack([pairs, source.positions[links.sources], target.positions[links.targets]], 1).tolist():
        found[pair].append((i, j))
    return found
