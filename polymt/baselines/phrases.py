"""From aligned words to a table of phrase pairs (Koehn et al. 2003), or to a dictionary of single words."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile

from polymt.baselines.alignment import Links, Sentences

LONGEST_PHRASE = 5
_MOST_TRANSLATIONS = 10  # of a phrase
# Of the log-probabilities: the phrase given its source and the reverse, and the same word by word.
_WEIGHTS = 0.2, 0.2, 0.2, 0.2

Table = dict[str, list[tuple[str, float]]]  # for a source phrase in lower case, its translations and their scores


def consistent_spans(links: Links, target_length: int) -> Iterator[tuple[int, int, int, int]]:
    """The start and stop in the source, and in the target, of every pair of phrases that no link leaves."""
    targets_of, sources_of = defaultdict(list), defaultdict(list)
    for i, j in links:
        targets_of[i].append(j)
        sources_of[j].append(i)
    for start in range(max(targets_of, default=-1) + 1):
        reached: list[int] = []
        for stop in range(start + 1, start + LONGEST_PHRASE + 1):
            reached += targets_of.get(stop - 1, ())
            if not reached:
                continue
            low, high = min(reached), max(reached) + 1
            if high - low > LONGEST_PHRASE or any(
                not start <= i < stop for j in range(low, high) for i in sources_of.get(j, ())
            ):
                continue
            # Words without a link may join at either end.
            lows = [low, *takewhile(lambda j: j not in sources_of, range(low - 1, -1, -1))]
            highs = [high, *takewhile(lambda j: j - 1 not in sources_of, range(high + 1, target_length + 1))]
            yield from ((start, stop, a, b) for a in lows for b in highs if b - a <= LONGEST_PHRASE)


def _partners(words: Sequence[str], others: Sequence[str], links: Links) -> list[list[str]]:
    """Of each word. The empty word stands for none."""
    partners: list[list[str]] = [[] for _ in words]
    for own, other in links:
        partners[own].append(others[other])
    return [own or [""] for own in partners]


def _lexical_sums(sentences: Sentences, others: Sentences, links: Sequence[Links]) -> list[list[float]]:
    """For each sentence, the running sum of its words' log-probabilities, given the words that they are linked to."""
    partners, pairs, totals = list(map(_partners, sentences, others, links)), Counter[tuple[str, str]](), Counter[str]()
    for words, own in zip(sentences, partners, strict=True):
        pairs.update((word, partner) for word, its in zip(words, own, strict=True) for partner in its)
    for (_, partner), count in pairs.items():
        totals[partner] += count

    def cost(word: str, its: list[str]) -> float:
        return math.log(sum(pairs[word, partner] / totals[partner] for partner in its) / len(its))

    return [
        list(accumulate(map(cost, words, own), initial=0.0)) for words, own in zip(sentences, partners, strict=True)
    ]


def phrase_table(sources: Sentences, targets: Sentences, links: Sequence[Links]) -> Table:
    of_targets = _lexical_sums(targets, sources, [[(j, i) for i, j in own] for own in links])
    of_sources = _lexical_sums(sources, targets, links)
    counts, lexical = Counter[tuple[str, str]](), dict[tuple[str, str], float]()
    for source, target, own, onward, back in zip(sources, targets, links, of_targets, of_sources, strict=True):
        for start, stop, low, high in consistent_spans(own, len(target)):
            if stop <= len(source):
                counts[pair := (" ".join(source[start:stop]), " ".join(target[low:high]))] += 1
                score = _WEIGHTS[2] * (onward[high] - onward[low]) + _WEIGHTS[3] * (back[stop] - back[start])
                lexical[pair] = max(lexical.get(pair, score), score)

    source_counts, target_counts, table = Counter[str](), Counter[str](), defaultdict(list)
    for (phrase, translation), count in counts.items():
        source_counts[phrase] += count
        target_counts[translation] += count
    for (phrase, translation), count in counts.items():
        trusted = count - 0.75  # a pair that was seen once is often an accident of its alignment
        score = _WEIGHTS[0] * math.log(trusted / source_counts[phrase]) + _WEIGHTS[1] * math.log(
            trusted / target_counts[translation]
        )
        table[phrase].append((translation, round(score + lexical[phrase, translation], 3)))
    return {phrase: sorted(own, key=lambda each: -each[1])[:_MOST_TRANSLATIONS] for phrase, own in table.items()}


def dictionary(sources: Sentences, targets: Sentences, links: Sequence[Links]) -> dict[str, str]:
    """What each word is most often linked to, which may be several words, or none."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for source, target, own in zip(sources, targets, links, strict=True):
        for word, partners in zip(source, _partners(source, target, own), strict=True):
            counts[word][" ".join(partners)] += 1
    return {word: own.most_common(1)[0][0] for word, own in counts.items()}
