"""A corpus as an endless sequence of examples, any range of which can be read at once."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from polymt.corpus.manifest import Corpus
from polymt.corpus.ragged import Ragged, starts_of
from polymt.corpus.shards import Examples, read_blocks, read_index
from polymt.seeds import generator


class CorpusReader:
    """Each epoch goes through the shards one after another. `key` seeds their order, and that of their blocks."""

    def __init__(self, corpus: Corpus, key: tuple[int | str, ...]) -> None:
        self._corpus, self._key, self._epoch_size = corpus, key, corpus.examples
        self._sizes = np.array([shard.examples for shard in corpus.shards])
        self._records = lru_cache(maxsize=2)(self._shuffled_records)
        self._last_block: dict[tuple[int, int, int], Examples] = {}  # the next range usually begins in it

    def read(self, start: int, stop: int) -> Examples:
        """Examples `start` to `stop`, counted on through the epochs. The range must not be empty."""
        return [Ragged.concatenate(column) for column in zip(*self._parts(start, stop), strict=True)]

    def _parts(self, position: int, stop: int) -> Iterator[Examples]:
        while position < stop:
            epoch, in_epoch = divmod(position, self._epoch_size)
            order = generator(*self._key, epoch).permutation(len(self._sizes))
            place, in_shard = _locate(self._sizes[order], in_epoch)
            shard = int(order[place])
            records = self._records(epoch, shard)
            sizes = records["examples"].astype(np.int64)
            first, skip = _locate(sizes, in_shard)
            last, _ = _locate(sizes, in_shard + stop - position - 1)
            for block in self._blocks(epoch, shard, range(first, last + 1)):
                count = min(len(block[0]) - skip, stop - position)
                yield [column.slice(skip, skip + count) for column in block]
                position, skip = position + count, 0

    def _shuffled_records(self, epoch: int, shard: int) -> np.ndarray:
        index = read_index(self._corpus.folder, self._corpus.shards[shard])
        return index[generator(*self._key, epoch, shard).permutation(len(index))]

    def _blocks(self, epoch: int, shard: int, numbers: range) -> list[Examples]:
        blocks = [block] if (block := self._last_block.get((epoch, shard, numbers.start))) else []
        if len(records := self._records(epoch, shard)[numbers.start + len(blocks) : numbers.stop]):
            blocks += read_blocks(self._corpus.folder, self._corpus.shards[shard], records)
        self._last_block = {(epoch, shard, numbers[-1]): blocks[-1]}
        return blocks


def _locate(sizes: np.ndarray, position: int) -> tuple[int, int]:
    """Which of the consecutive parts holds `position`, and where in it."""
    starts = starts_of(sizes)
    part = int(np.searchsorted(starts, position, "right")) - 1
    return part, position - int(starts[part])
