"""Attention within each sequence of a packed batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polymt.model.groups import Layout, LengthGroups, Offsets
from polymt.model.short_attention import attend_short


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


def _rectangles(x: Tensor, groups: LengthGroups) -> list[list[Tensor]]:
    """[rows, parts, heads, head width] to each part's rectangles."""
    slots = _Rearrange.apply(x.flatten(0, 2), *groups.indices(x.shape[1])).unflatten(0, (x.shape[1], -1))
    return [groups.rectangles(part) for part in slots.unbind()]


def _attend_in_groups(inputs: Sequence[Tensor], queries: LengthGroups, keys: LengthGroups, causal: bool) -> Tensor:
    if inputs[0].is_cpu and torch.is_autocast_enabled("cpu"):  # half precision makes the kernel several times slower
        with torch.autocast("cpu", enabled=False):
            return _attend_in_groups([each.float() for each in inputs], queries, keys, causal)
    parts = [part for x, groups in zip(inputs, (queries, keys), strict=False) for part in _rectangles(x, groups)]
    outputs = [
        functional.scaled_dot_product_attention(query, key, value, None if causal else mask, is_causal=causal)
        for query, key, value, mask in zip(*parts, keys.key_masks, strict=True)
    ]
    slots = [output.flatten(0, 2) for output in outputs]
    there, back = queries.indices(1)
    return _Rearrange.apply(torch.cat([*slots, torch.zeros_like(slots[0][:1])]), back, there).view(len(inputs[0]), -1)


def _attend_by_offsets(inputs: Sequence[Tensor], queries: Offsets, keys: Offsets, causal: bool) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (part for each in inputs for part in each.unbind(1))
    window = (-1, 0) if causal else (-1, -1)
    output = varlen_attn(
        query, key, value, queries.bounds, keys.bounds, queries.longest, keys.longest, window_size=window
    )
    assert isinstance(output, Tensor)
    return output.flatten(1)


def _attend(inputs: Sequence[Tensor], queries: Layout, keys: Layout, causal: bool) -> Tensor:
    if isinstance(queries, Offsets) and isinstance(keys, Offsets):
        return (attend_short if inputs[0].is_cpu else _attend_by_offsets)(inputs, queries, keys, causal)
    assert isinstance(queries, LengthGroups) and isinstance(keys, LengthGroups)
    return _attend_in_groups(inputs, queries, keys, causal)


def self_attention(qkv: Tensor, layout: Layout, causal: bool) -> Tensor:
    """[rows, 3, heads, head width] to [rows, width]."""
    return _attend([qkv], layout, layout, causal)


def cross_attention(query: Tensor, key_value: Tensor, queries: Layout, keys: Layout) -> Tensor:
    """[target rows, 1, heads, head width] and [source rows, 2, heads, head width] to [target rows, width]."""
    return _attend([query, key_value], queries, keys, causal=False)
