"""From aligned words to a table of phrase pairs (Koehn et al. 2003), or to a dictionary of single words."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polymt.core.ragged import Ragged, ranges, starts_of
from polymt.smt.alignment import LINKED, Links, Sentences, align, links_by_pair, numbered

LONGEST_PHRASE = 5
# Log-probabilities of the translation given its source and the reverse, the same word by word, and two counts.
TABLE_FEATURES = "forward", "backward", "lexical_forward", "lexical_backward", "rare_pair", "rare_source"
_MOST_TRANSLATIONS = 16  # of a phrase


@dataclass(frozen=True)
class PhraseTable:
    """A source phrase's translations are in consecutive rows."""

    sources: list[str]  # in lower case, with spaces between the words
    source_counts: np.ndarray  # how often each was seen
    lengths: np.ndarray  # how many rows each has
    words: list[str]  # of the target language
    targets: np.ndarray  # [rows, LONGEST_PHRASE], numbers of words, padded with -1
    features: np.ndarray  # [rows, TABLE_FEATURES]
    in_order: np.ndarray  # [rows, 2]: the probability that no jump comes before the pair, and that none comes after

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {source: number for number, source in enumerate(self.sources)}

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths)


def _reach(words: np.ndarray, partners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """[words, lengths]: the first and the last partner of each span. Without any, the first is beyond the last."""
    first, last = np.full(count + LONGEST_PHRASE, np.iinfo(np.int32).max), np.full(count + LONGEST_PHRASE, -1)
    np.minimum.at(first, words, partners)
    np.maximum.at(last, words, partners)
    spans = np.arange(count)[:, None] + np.arange(LONGEST_PHRASE)
    return np.minimum.accumulate(first[spans], 1), np.maximum.accumulate(last[spans], 1)


def consistent_spans(source: Ragged, target: Ragged, links: Links) -> Iterator[np.ndarray]:
    """The start and stop in the source, and in the target, of every pair of phrases that no link leaves."""
    lows, highs = _reach(links.sources, links.targets, len(source.tokens))
    firsts, lasts = _reach(links.targets, links.sources, len(target.tokens))
    source_room, target_room = (side.lengths.repeat(side.lengths) - side.positions for side in (source, target))
    fits = (np.arange(LONGEST_PHRASE) < source_room[:, None]) & (lows <= highs) & (highs - lows < LONGEST_PHRASE)
    starts, extents = np.nonzero(fits)
    spans = np.stack([starts, starts + extents + 1, lows[fits], highs[fits] + 1])
    target_places = target.positions
    # Words without a link may join at either end.
    for before in range(LONGEST_PHRASE):
        for after in range(LONGEST_PHRASE - before):
            wider = spans[:, target_places[spans[2]] >= before] + np.array([[0], [0], [-before], [after]])
            wider = wider[:, wider[3] - wider[2] <= np.minimum(target_room[wider[2]], LONGEST_PHRASE)]
            start, stop, low, high = wider
            yield wider[:, (firsts[low, high - low - 1] >= start) & (lasts[low, high - low - 1] < stop)]


def _phrase_numbers(tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The same for spans with the same words."""
    words = np.append(tokens, [0] * LONGEST_PHRASE).astype(np.int64)
    numbers = np.zeros((LONGEST_PHRASE + 1, len(tokens)), np.int64)
    for length in range(LONGEST_PHRASE):
        keys = numbers[length] << 32 | words[length : length + len(tokens)]
        numbers[length + 1] = np.unique(keys, return_inverse=True)[1] + length * len(tokens)
    return numbers[stops - starts, starts]


def _lexical_sums(
    made: np.ndarray, given: np.ndarray, at: np.ndarray, partners: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The running sum of the `made` words' log-probabilities, given their partners; and that by each link alone."""
    _, pairs = np.unique(made[at].astype(np.int64) << 32 | given[partners], return_inverse=True)
    chances = np.bincount(pairs, weights)[pairs] / (np.bincount(given[partners], weights)[given[partners]] + 1)
    is_likely = weights >= LINKED
    count = np.bincount(at[is_likely], minlength=len(made))
    linked = np.bincount(at[is_likely], chances[is_likely], len(made)) / count.clip(1)
    alone = np.bincount(made, count == 0)[made] / max((count == 0).sum(), 1)
    return np.concatenate([[0], np.log(np.where(count > 0, linked, alone)).cumsum()]), np.log(chances)


def phrase_table(sources: Sentences, targets: Sentences) -> PhraseTable:
    words: dict[str, int] = {}
    source, target, links = numbered(sources, {}), numbered(targets, words), align(sources, targets)
    likely = links.likely()
    spans = np.concatenate(list(consistent_spans(source, target, likely)), 1)
    onward, of_link_onward = _lexical_sums(
        target.tokens, source.tokens, links.targets, links.sources, links.probabilities
    )
    back, of_link_back = _lexical_sums(source.tokens, target.tokens, *links)
    lexical = np.stack([onward[spans[3]] - onward[spans[2]], back[spans[1]] - back[spans[0]]])

    # Each link also counts as a pair of single words, so that a word has translations where no phrase was consistent.
    weights = np.concatenate([np.ones(spans.shape[1]), 0.5 * links.probabilities])
    single = np.stack([links.sources, links.sources + 1, links.targets, links.targets + 1])
    start, stop, low, high = np.concatenate([spans, single], 1)
    lexical = np.concatenate([lexical, [of_link_onward, of_link_back]], 1)

    of_source, of_target = _phrase_numbers(source.tokens, start, stop), _phrase_numbers(target.tokens, low, high)
    _, first, pairs = np.unique(of_source << 32 | of_target, return_index=True, return_inverse=True)
    counts = np.bincount(pairs, weights)
    source_counts, target_counts = (np.bincount(side, weights)[side[first]] for side in (of_source, of_target))
    best_lexical = np.full((2, len(counts)), -np.inf)
    for best, seen in zip(best_lexical, lexical, strict=True):
        np.maximum.at(best, pairs, seen)
    probabilities = np.log([counts / (source_counts + 1), counts / (target_counts + 1)])
    features = np.stack([*probabilities, *best_lexical, 1 / (counts + 1), 1 / (source_counts + 1)], 1)

    # A pair follows in order if the words before its two sides are linked, or are both the sentence's edge.
    linked, in_order = likely.sources << 32 | likely.targets, []
    is_first = [np.append(side.positions == 0, True) for side in (source, target)]
    for i, j, edge in (
        (start - 1, low - 1, is_first[0][start] & is_first[1][low]),
        (stop, high, is_first[0][stop] & is_first[1][high]),
    ):
        follows = np.isin(i << 32 | j, linked) | edge
        in_order.append(
            (np.bincount(pairs, weights * follows) + 2 * (follows.sum() + 1) / (len(follows) + 2)) / (counts + 2)
        )

    order = np.lexsort([-features[:, :4].sum(1), of_source[first]])
    _, starts, lengths = np.unique(of_source[first][order], return_index=True, return_counts=True)
    lengths = lengths.clip(max=_MOST_TRANSLATIONS)
    kept, leaders = order[ranges(starts, lengths)], order[starts]
    places = low[first[kept], None] + np.arange(LONGEST_PHRASE)
    running = [word for sentence in sources for word in sentence]
    return PhraseTable(
        sources=[
            " ".join(running[a:b])
            for a, b in zip(start[first[leaders]].tolist(), stop[first[leaders]].tolist(), strict=True)
        ],
        source_counts=source_counts[leaders].astype(np.float32),
        lengths=lengths,
        words=list(words),
        targets=np.where(places < high[first[kept], None], target.tokens.take(places, mode="clip"), -1),
        features=features[kept].astype(np.float32),
        in_order=np.stack(in_order, 1)[kept].astype(np.float32),
    )


def dictionary(sources: Sentences, targets: Sentences) -> dict[str, str]:
    """What each word is most often linked to, which may be several words, or none."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for source, target, links in zip(sources, targets, links_by_pair(sources, targets), strict=True):
        partners: list[list[str]] = [[] for _ in source]
        for i, j in links:
            partners[i].append(target[j])
        for word, of_word in zip(source, partners, strict=True):
            counts[word][" ".join(of_word)] += 1
    return {word: partners.most_common(1)[0][0] for word, partners in counts.items()}
