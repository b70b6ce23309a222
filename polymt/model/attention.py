"""Attention within each sequence of a packed batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polymt.model.packing import LengthGroups, Offsets

Layout = Offsets | LengthGroups

_LONGEST_FOR_PLAIN_PRODUCTS = 64  # on CPUs, the fused kernel is slower than they are on short sequences


class _Rearrange(torch.autograd.Function):
    """A gather whose backward pass is a gather too, not a slow scatter.

    That is exact because only filler rows and padding slots are repeated or left out, and their gradient is zero.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def _rectangles(x: Tensor, groups: LengthGroups) -> list[tuple[Tensor, ...]]:
    """[rows, parts, heads, head width] to each group's parts, of [sequences, heads, length, head width]."""
    slots = _Rearrange.apply(x, groups.row_of_slot, groups.slot_of_row)
    *runs, _spare = slots.split([*(mask.numel() for mask in groups.key_masks), 1])
    return [
        tuple(part.transpose(1, 2) for part in run.unflatten(0, (len(mask), -1)).unbind(2))
        for run, mask in zip(runs, groups.key_masks, strict=True)
    ]


def _attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor, causal: bool) -> Tensor:
    """Padding comes last, so the causal mask already hides it."""
    if not query.is_cpu or key.shape[2] > _LONGEST_FOR_PLAIN_PRODUCTS:
        return functional.scaled_dot_product_attention(
            query, key, value, None if causal else key_mask, is_causal=causal
        )
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril() if causal else key_mask
    scores = torch.add(torch.where(visible, 0.0, -torch.inf), query @ key.contiguous().mT, alpha=query.shape[3] ** -0.5)
    return scores.softmax(3) @ value


def _attend_in_groups(
    inputs: list[tuple[Tensor, ...]], queries: LengthGroups, keys: LengthGroups, causal: bool
) -> Tensor:
    outputs = [
        _attend(query, key, value, mask, causal).transpose(1, 2).flatten(2).flatten(0, 1)
        for (query, key, value), mask in zip(inputs, keys.key_masks, strict=True)
    ]
    slots = torch.cat([*outputs, torch.zeros_like(outputs[0][:1])])
    return _Rearrange.apply(slots, queries.slot_of_row, queries.row_of_slot)


def _attend_by_offsets(parts: tuple[Tensor, ...], queries: Offsets, keys: Offsets, causal: bool) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = parts
    window = (-1, 0) if causal else (-1, -1)
    output = varlen_attn(
        query, key, value, queries.bounds, keys.bounds, queries.longest, keys.longest, window_size=window
    )
    assert isinstance(output, Tensor)
    return output.flatten(1)


def self_attention(qkv: Tensor, layout: Layout, causal: bool) -> Tensor:
    """[rows, 3, heads, head width] to [rows, width]."""
    if isinstance(layout, Offsets):
        return _attend_by_offsets(qkv.unbind(1), layout, layout, causal)
    return _attend_in_groups(_rectangles(qkv, layout), layout, layout, causal)


def cross_attention(query: Tensor, key_value: Tensor, queries: Layout, keys: Layout) -> Tensor:
    """[target rows, 1, heads, head width] and [source rows, 2, heads, head width] to [target rows, width]."""
    if isinstance(queries, Offsets) and isinstance(keys, Offsets):
        return _attend_by_offsets(query.unbind(1) + key_value.unbind(1), queries, keys, causal=False)
    assert isinstance(queries, LengthGroups) and isinstance(keys, LengthGroups)
    inputs = [q + kv for q, kv in zip(_rectangles(query, queries), _rectangles(key_value, keys), strict=True)]
    return _attend_in_groups(inputs, queries, keys, causal=False)
