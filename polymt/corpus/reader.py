"""A corpus as an endless sequence of examples, any range of which can be read at once."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from polymt.corpus.manifest import Corpus
from polymt.corpus.ragged import Ragged, starts_of
from polymt.corpus.shards import Examples, read_block, read_index
from polymt.seeds import generator


class CorpusReader:
    """Each epoch goes through the shards one after another. `key` seeds their order, and that of their blocks."""

    def __init__(self, corpus: Corpus, key: tuple[int | str, ...]) -> None:
        self._corpus, self._key, self._epoch_size = corpus, key, corpus.examples
        self._sizes = np.array([shard.examples for shard in corpus.shards])
        self._records = lru_cache(maxsize=2)(self._shuffled_records)
        self._block = lru_cache(maxsize=1)(self._read_block)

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
            first, skip = _locate(records["examples"].astype(np.int64), in_shard)
            for number in range(first, len(records)):
                count = min(int(records["examples"][number]) - skip, stop - position)
                yield [column.slice(skip, skip + count) for column in self._block(epoch, shard, number)]
                position, skip = position + count, 0
                if position == stop:
                    return

    def _shuffled_records(self, epoch: int, shard: int) -> np.ndarray:
        index = read_index(self._corpus.folder, self._corpus.shards[shard])
        return index[generator(*self._key, epoch, shard).permutation(len(index))]

    def _read_block(self, epoch: int, shard: int, number: int) -> Examples:
        return read_block(self._corpus.folder / self._corpus.shards[shard].file, self._records(epoch, shard)[number])


def _locate(sizes: np.ndarray, position: int) -> tuple[int, int]:
    """Which of the consecutive parts holds `position`, and where in it."""
    starts = starts_of(sizes)
    part = int(np.searchsorted(starts, position, "right")) - 1
    return part, position - int(starts[part])
