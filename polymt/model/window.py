"""Self-attention within a window, whose cost grows linearly with the length of a text."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_SMALLEST_BLOCK = 16


class WindowedAttention(NamedTuple):
    """The packed rows are cut into blocks as long as the window. A block's queries need only it and its neighbours."""

    owners: Tensor  # [rows], each one's sequence
    window: int
    causal: bool

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, by_distance: Tensor | None = None
    ) -> Tensor:
        assert keys_and_values is None and by_distance is None
        rows, block = len(queries), max(self.window, _SMALLEST_BLOCK)
        spare, after = -rows % block, 0 if self.causal else block

        def in_blocks(x: Tensor, before: int, after: int, filler: int = 0) -> Tensor:
            """[rows, ...] to [blocks, ..., a block's rows, with so many before and after them]."""
            padded = functional.pad(x, (*[0, 0] * (x.dim() - 1), before, spare + after), value=filler)
            return padded.unfold(0, before + block + after, block)

        query, key, value = (queries.float() if queries.is_cpu else queries).unbind(1)
        places = torch.arange(-block, block + after, device=queries.device)
        distances = places[block : 2 * block, None] - places  # [queries, keys]
        is_near = (distances <= self.window) & (distances >= (0 if self.causal else -self.window))
        is_own = in_blocks(self.owners, 0, 0, -1)[:, :, None] == in_blocks(self.owners, block, after, -1)[:, None]
        attended = functional.scaled_dot_product_attention(
            in_blocks(query, 0, 0).mT,
            in_blocks(key, block, after).mT,
            in_blocks(value, block, after).mT,
            (is_near & is_own)[:, None],
        )
        return attended.transpose(1, 2).flatten(0, 1).flatten(1)[:rows]
