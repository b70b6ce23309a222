"""The embedding's gradient across ranks, in two parts.

The loss's part covers every row, but is ready as the backward pass begins, so the engine sends it while that pass runs.
The lookups' part comes last, with nothing left to overlap it, but covers only the rows of the step's tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, distributed

from polymt.core.devices import upload
from polymt.models.batch import PackedBatch
from polymt.models.layers.parts import add_rows
from polymt.training.module import TrainModule


class LookupGradient:
    """One step's, for the tokens that any rank has."""

    def __init__(self, train_module: TrainModule, batches: Sequence[PackedBatch]) -> None:
        self._train_module, config = train_module, train_module.model.config
        is_used = np.zeros(config.vocab_size, np.uint8)
        for batch in batches:
            is_used[batch.source.ids.numpy()] = is_used[batch.target.ids.numpy()] = 1
        distributed.all_reduce(on_any_rank := upload(is_used, train_module.device), distributed.ReduceOp.MAX)
        self._ids, self._row_of_id = on_any_rank.nonzero()[:, 0], on_any_rank.cumsum(0) - 1
        self._rows = torch.zeros(len(self._ids), config.width, device=train_module.device)

    def collect(self) -> None:
        """After each backward pass."""
        for tokens, gradient in self._train_module.lookup_gradients():
            add_rows(self._rows, self._row_of_id[tokens], gradient)

    def average(self, communication: str) -> None:
        rows = self._rows.div_(distributed.get_world_size())
        distributed.all_reduce(sent := rows.bfloat16() if communication == "bf16" else rows)
        self._rows = sent.float()

    def add_to(self, entries: Tensor, start: int) -> None:
        """`entries` is a stretch of the flattened gradient, which may begin and end within a row."""
        width, stop = self._rows.shape[1], start + len(entries)
        first, last = -(-start // width), stop // width  # of the rows that lie wholly within it
        if first < last:
            is_inside = (first <= self._ids) & (self._ids < last)
            whole_rows = entries[first * width - start : last * width - start].view(-1, width)
            whole_rows.index_add_(0, self._ids[is_inside] - first, self._rows[is_inside])
        for cut in {place // width for place in (start, stop) if place % width}:
            row, offset = self._rows[self._ids == cut].sum(0), cut * width
            begin, end = max(start, offset), min(stop, offset + width)
            entries[begin - start : end - start] += row[begin - offset : end - offset]
