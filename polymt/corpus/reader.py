"""A corpus as an endless sequence of examples, any range of which can be read at once."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from polymt.corpus.manifest import Corpus
from polymt.corpus.shards import Block, Examples, Folder, Shard, read_blocks, read_index
from polymt.ragged import Ragged, starts_of
from polymt.seeds import generator


class CorpusReader:
    """Each epoch goes through the shards one after another. `key` seeds their order, and that of their blocks."""

    def __init__(
        self,
        corpus: Corpus,
        key: tuple[int | str, ...],
        columns: Sequence[int] | None = None,
        index_of: Callable[[Folder, Shard], np.ndarray] = read_index,
    ) -> None:
        """It gives those `columns`, or all. Readers may share an `index_of` that has a cache."""
        self._corpus, self._key, self._columns, self._index_of = corpus, key, columns, index_of
        self._sizes = np.array([shard.examples for shard in corpus.shards])

    def read(self, start: int, stop: int, longest: int | None = None) -> Examples:
        """Examples `start` to `stop`, counted on through the epochs. The range must not be empty.

        Those that have over `longest` tokens in any of the corpus's columns are left out.
        """
        parts = [block.examples(self._columns, rows, longest) for block, rows in self._blocks(start, stop)]
        return [Ragged.concatenate(column) for column in zip(*parts, strict=True)]

    def _blocks(self, position: int, stop: int) -> Iterator[tuple[Block, slice]]:
        while position < stop:
            epoch, in_epoch = divmod(position, int(self._sizes.sum()))
            order = generator(*self._key, epoch).permutation(len(self._sizes))
            place, in_shard = _locate(self._sizes[order], in_epoch)
            shard = self._corpus.shards[order[place]]
            index = self._index_of(self._corpus.folder, shard)
            records = index[generator(*self._key, epoch, int(order[place])).permutation(len(index))]
            sizes = records["examples"].astype(np.int64)
            first, skip = _locate(sizes, in_shard)
            last, _ = _locate(sizes, in_shard + stop - position - 1)
            for block in read_blocks(self._corpus.folder, shard, records[first : last + 1]):
                count = min(block.lengths.shape[1] - skip, stop - position)
                yield block, slice(skip, skip + count)
                position, skip = position + count, 0


def _locate(sizes: np.ndarray, position: int) -> tuple[int, int]:
    """Which of the consecutive parts holds `position`, and where in it."""
    starts = starts_of(sizes)
    part = int(np.searchsorted(starts, position, "right")) - 1
    return part, position - int(starts[part])
