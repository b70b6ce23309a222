"""After an update under ZeRO 1 or 2, ranks exchange their parts of the weights. Most need to travel only in bf16."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn


class HalfGather:
    """For one flat tensor of weights, of which each rank has updated an equal part."""

    def __init__(self, weights: Sequence[nn.Parameter], used_in_bf16: Sequence[Tensor]) -> None:
        rounded = set(map(id, used_in_bf16))
        exact = [weight for weight in weights if id(weight) not in rounded]
        places = [torch.arange(weight.numel()) + int(weight.storage_offset()) for weight in exact]
        self._exact = torch.cat([torch.zeros(0, dtype=torch.int64), *places]).to(weights[0].device)

    def __call__(self, flat: Tensor, group: distributed.ProcessGroup) -> None:
        size, rank = len(flat) // group.size(), group.rank()
        exact = flat[self._exact].where(self._exact // size == rank, 0)
        if len(exact):
            distributed.all_reduce(exact, group=group)
        rounded = torch.empty_like(flat, dtype=torch.bfloat16)
        distributed.all_gather_into_tensor(rounded, flat[rank * size : (rank + 1) * size].bfloat16(), group)
        flat.copy_(rounded)
        flat[self._exact] = exact
