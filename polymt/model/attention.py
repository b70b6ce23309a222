"""Attention within each sequence of a packed batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polymt.model.groups import Layout, LengthGroups, Offsets

_LONGEST_FOR_PLAIN_PRODUCTS = 96  # on CPUs, the fused kernel is slower than they are on short sequences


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


def _to_slots(x: Tensor, groups: LengthGroups) -> Tensor:
    """[rows, parts, heads, head width] to [parts, slots, head width]."""
    return _Rearrange.apply(x.flatten(0, 2), *groups.indices(x.shape[1])).unflatten(0, (x.shape[1], -1))


def _to_rows(slots: Tensor, groups: LengthGroups, heads: int) -> Tensor:
    there, back = groups.indices(len(slots))
    return _Rearrange.apply(slots.flatten(0, 1), back, there).unflatten(0, (-1, len(slots), heads))


def _operands(slots: Sequence[Tensor], queries: LengthGroups, keys: LengthGroups) -> Iterator[tuple[Tensor, ...]]:
    """Each group's query, key and value, from one tensor of three parts or from two of one and two."""
    query, key, value = (part for each in slots for part in each.unbind())
    return zip(queries.rectangles(query), keys.rectangles(key), keys.rectangles(value), strict=True)


def _like(slots: Tensor) -> Tensor:
    result = torch.empty_like(slots)
    result[:, -1] = 0  # the spare slot
    return result


class _PlainProducts(torch.autograd.Function):
    """Every product writes straight into its place, where autograd would copy and concatenate."""

    @staticmethod
    def forward(ctx: Any, queries: LengthGroups, keys: LengthGroups, causal: bool, *slots: Tensor) -> Tensor:
        output, scale, weights = _like(slots[0][:1]), slots[0].shape[2] ** -0.5, []
        groups = zip(_operands(slots, queries, keys), keys.biases(causal), queries.rectangles(output[0]), strict=True)
        for (query, key, value), bias, out in groups:
            scores = torch.baddbmm(bias, query, key.mT, alpha=scale)
            weights.append(torch.softmax(scores, 2, out=scores))
            torch.bmm(scores, value, out=out)
        ctx.layouts, ctx.inputs = (queries, keys), len(slots)
        ctx.save_for_backward(*slots, *weights)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        slots, all_weights = saved[: ctx.inputs], saved[ctx.inputs :]
        gradients, scale = list(map(_like, slots)), gradient.shape[2] ** -0.5
        inputs, results = _operands(slots, *ctx.layouts), _operands(gradients, *ctx.layouts)
        groups = zip(inputs, results, all_weights, ctx.layouts[0].rectangles(gradient[0]), strict=True)
        for (query, key, value), (to_query, to_key, to_value), weights, to_output in groups:
            torch.bmm(weights.mT, to_output, out=to_value)
            to_scores = torch._softmax_backward_data(torch.bmm(to_output, value.mT), weights, 2, weights.dtype)
            to_query.baddbmm_(to_scores, key, beta=0, alpha=scale)
            to_key.baddbmm_(to_scores.mT, query, beta=0, alpha=scale)
        return None, None, None, *gradients


def _fused(queries: LengthGroups, keys: LengthGroups, causal: bool, *slots: Tensor) -> Tensor:
    outputs = []
    for operands, mask in zip(_operands(slots, queries, keys), keys.key_masks, strict=True):
        query, key, value = (operand.unflatten(0, (len(mask), -1)) for operand in operands)
        output = functional.scaled_dot_product_attention(query, key, value, None if causal else mask, is_causal=causal)
        outputs.append(output.flatten(0, 2))
    return torch.cat([*outputs, torch.zeros_like(outputs[0][:1])])[None]


def _attend_in_groups(inputs: Sequence[Tensor], queries: LengthGroups, keys: LengthGroups, causal: bool) -> Tensor:
    slots = list(map(_to_slots, inputs, (queries, keys)))
    is_plain = slots[0].is_cpu and slots[0].dtype == torch.float32 and keys.longest <= _LONGEST_FOR_PLAIN_PRODUCTS
    output = (_PlainProducts.apply if is_plain else _fused)(queries, keys, causal, *slots)
    return _to_rows(output, queries, inputs[0].shape[2]).flatten(1)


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
    return _attend_in_groups([qkv], layout, layout, causal)


def cross_attention(query: Tensor, key_value: Tensor, queries: Layout, keys: Layout) -> Tensor:
    """[target rows, 1, heads, head width] and [source rows, 2, heads, head width] to [target rows, width]."""
    if isinstance(queries, Offsets) and isinstance(keys, Offsets):
        return _attend_by_offsets(query.unbind(1) + key_value.unbind(1), queries, keys, causal=False)
    assert isinstance(queries, LengthGroups) and isinstance(keys, LengthGroups)
    return _attend_in_groups([query, key_value], queries, keys, causal=False)
