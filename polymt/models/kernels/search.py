"""What a step of search needs beside matmuls: attention to a cache, and ranking the vocabulary."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from polymt.models.kernels import cpu
from polymt.models.kernels.cpu import as_operator

_MOST_GATHERED = 1 << 26  # numbers, since the reference copies the keys and values for each query


class SlotMapping(NamedTuple):
    """Which slots each row sees: those listed in `slots` from its start on, for its length."""

    slots: Tensor
    starts: Tensor
    lengths: Tensor

    def within(self, window: int) -> "SlotMapping":
        """Each row's last slot, and so many before it."""
        too_far = (self.lengths - 1 - window).clamp(min=0)
        return SlotMapping(self.slots, self.starts + too_far, self.lengths - too_far)


def at_distances(position_bias: Tensor, distances: Tensor) -> Tensor:
    """[*distances, heads]. The table's middle row is for a distance of 0, and its ends stand for all beyond."""
    farthest = len(position_bias) // 2
    return position_bias[distances.clamp(-farthest, farthest) + farthest]


def dot_product_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, cap: float = 0.0) -> Tensor:
    """torch's own, unless the scores have a `cap`. Then the mask must be bool."""
    if not cap:
        return functional.scaled_dot_product_attention(query, key, value, mask)
    scores = cap * torch.tanh((query @ key.mT).float() / (cap * query.shape[-1] ** 0.5))
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1).to(value.dtype) @ value


def reference_attend_to_slots(
    queries: Tensor,
    table: Tensor,
    slots: Tensor,
    starts: Tensor,
    lengths: Tensor,
    position_bias: Tensor | None = None,
    cap: float = 0.0,
) -> Tensor:
    """Queries of [rows, heads, head width] to outputs of that size.

    `table` is [slots, key or value, heads, head width]. A query sees the slots that are listed in `slots`, an int32
    vector, from its start on and for its length. For `position_bias`, its own slot is the last of them.
    """
    places = torch.arange(int(lengths.max()), device=queries.device)
    if len(queries) > (at_once := max(_MOST_GATHERED // (len(places) * table[0].numel()), 1)):
        parts = zip(queries.split(at_once), starts.split(at_once), lengths.split(at_once), strict=True)
        return torch.cat(
            [
                reference_attend_to_slots(some, table, slots, first, count, position_bias, cap)
                for some, first, count in parts
            ]
        )
    seen = places < lengths[:, None]
    keys, values = table[slots[starts[:, None] + places * seen]].permute(2, 0, 3, 1, 4)
    mask = seen[:, None, None]
    if position_bias is not None:
        terms = at_distances(position_bias, places - lengths[:, None] + 1).permute(0, 2, 1)[:, :, None]
        mask = terms.to(queries.dtype).where(mask, -torch.inf)
    return dot_product_attention(queries[:, :, None], keys, values, mask, cap)[:, :, 0]


def _empty_output(queries: Tensor, *_: Any) -> Tensor:
    return queries.new_empty(queries.shape)


def _attend_to_slots(
    queries: Tensor, table: Tensor, slots: Tensor, starts: Tensor, lengths: Tensor, position_bias: Tensor | None = None
) -> Tensor:
    output, places = _empty_output(queries), (slots, starts.contiguous(), lengths.contiguous())
    if queries.is_cpu:
        assert queries.dtype == table.dtype == torch.float32
        distances = (None, 0) if position_bias is None else (position_bias.contiguous(), len(position_bias) // 2)
        cpu.call("attend_to_slots", queries, queries.stride(0), table, *places, *distances, *queries.shape, output)
    elif position_bias is not None:
        output.copy_(reference_attend_to_slots(queries, table, *places, position_bias))
    else:
        from polymt.models.kernels import triton_search

        triton_search.attend_to_slots(queries, table, *places, output)
    return output


def reference_best_tokens(
    logits: Tensor, penalties: Tensor, count: int, normalise: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's `count` largest sums of logit and penalty, their ids, and the row's log-sum-exp if `normalise`, or 0.

    `penalties` is float32 [vocabulary], each 0 or minus infinity.
    """
    best, ids = (logits + penalties).topk(count)
    return best, ids, logits.float().logsumexp(1) if normalise else torch.zeros_like(best[:, 0])


def _empty_ranking(logits: Tensor, penalties: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    size = logits.shape[0], count
    return penalties.new_empty(size), penalties.new_empty(size, dtype=torch.int64), penalties.new_zeros(size[0])


def _best_tokens(logits: Tensor, penalties: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    if logits.is_cpu:
        best, ids, totals = _empty_ranking(logits, penalties, count, normalise)
        logits, wanted_totals = logits.float(), totals if normalise else None
        cpu.call("best_tokens", logits, *logits.shape, logits.stride(0), penalties, count, best, ids, wanted_totals)
        return best, ids, totals
    from polymt.models.kernels import triton_search

    best, ids, totals = triton_search.best_tokens(logits, penalties, count)
    return best, ids, totals if normalise else totals.zero_()


attend_to_slots = as_operator(_attend_to_slots, _empty_output)
best_tokens = as_operator(_best_tokens, _empty_ranking)
