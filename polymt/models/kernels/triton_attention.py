"""Attention over packed rows on GPUs.

A program takes a tile of consecutive rows, whatever sequences they belong to, and visits only the rows that these may
see. So short sentences share a tile, and the launch depends on the number of rows alone. No sum is atomic, which makes
the backward pass repeatable, and any head width up to 256 works.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

OPTIONS = {"num_stages": 2, "enable_fp_fusion": True}


@triton.jit
def _tile_at(base, rows, stride, wanted, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The addresses of this program's head in those rows, and which of them exist."""
    columns = tl.arange(0, PADDED)[None, :]
    addresses = base + rows[:, None].to(tl.int64) * stride + tl.program_id(1) * WIDTH + columns
    return addresses, wanted[:, None] & (columns < WIDTH)


@triton.jit
def _read(base, rows, stride, wanted, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    addresses, exist = _tile_at(base, rows, stride, wanted, WIDTH, PADDED)
    return tl.load(addresses, exist, 0.0)


@triton.jit
def _write(base, rows, stride, wanted, tile, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    addresses, exist = _tile_at(base, rows, stride, wanted, WIDTH, PADDED)
    tl.store(addresses, tile.to(base.dtype.element_ty), exist)


@triton.jit
def _counterparts(sequence_ids, other_cu_seqlens, rows, real):
    """For each row, the range of rows that its sequence has on the other side."""
    sequence = tl.load(sequence_ids + rows, real, 0)
    return tl.load(other_cu_seqlens + sequence, real, 0), tl.load(other_cu_seqlens + sequence + 1, real, 0)


@triton.jit
def _span(first, end):
    """The range that covers all the ranges which are not empty."""
    stop = tl.max(tl.where(first < end, end, 0), 0)
    return tl.min(tl.where(first < end, first, stop), 0), stop


@triton.jit
def _times(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _scores(block, other, first, end, other_rows, SCALE: tl.constexpr):
    seen = (other_rows[None, :] >= first[:, None]) & (other_rows[None, :] < end[:, None])
    return tl.where(seen, _times(block, tl.trans(other)) * SCALE, -float("inf"))


@triton.jit
def forward_kernel(
    queries, keys, values, output, totals, sequence_ids, key_cu_seqlens, count, query_stride, key_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = rows < count
    first, end = _counterparts(sequence_ids, key_cu_seqlens, rows, real)
    if CAUSAL:
        end = tl.minimum(end, rows + 1)
    start, stop = _span(first, end)
    query = _read(queries, rows, query_stride, real, WIDTH, PADDED)
    most = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, PADDED], tl.float32)
    for at in range(start, stop, TILE):
        key_rows = at + tl.arange(0, TILE)
        key = _read(keys, key_rows, key_stride, key_rows < stop, WIDTH, PADDED)
        value = _read(values, key_rows, key_stride, key_rows < stop, WIDTH, PADDED)
        scores = _scores(query, key, first, end, key_rows, SCALE)
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
        weighted = weighted * fade[:, None] + _times(weights, value)
        total = total * fade + tl.sum(weights, 1)
        most = new_most
    total = tl.where(first < end, total, 1.0)  # a padding row sees nothing, and comes out as zero
    _write(output, rows, HEADS * WIDTH, real, weighted / total[:, None], WIDTH, PADDED)
    tl.store(totals + rows * HEADS + tl.program_id(1), most + tl.log(total), real)


@triton.jit
def query_gradient_kernel(
    queries, keys, values, output, totals, to_output, to_queries, means, sequence_ids, key_cu_seqlens, count,
    query_stride, key_stride, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """It also leaves `means`, the expected gradient of each query's weights, for the next kernel."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = rows < count
    first, end = _counterparts(sequence_ids, key_cu_seqlens, rows, real)
    if CAUSAL:
        end = tl.minimum(end, rows + 1)
    start, stop = _span(first, end)
    query = _read(queries, rows, query_stride, real, WIDTH, PADDED)
    pull = _read(to_output, rows, HEADS * WIDTH, real, WIDTH, PADDED)
    mean = tl.sum(pull.to(tl.float32) * _read(output, rows, HEADS * WIDTH, real, WIDTH, PADDED).to(tl.float32), 1)
    tl.store(means + rows * HEADS + tl.program_id(1), mean, real)
    total = tl.load(totals + rows * HEADS + tl.program_id(1), real, 0.0)
    to_query = tl.zeros([TILE, PADDED], tl.float32)
    for at in range(start, stop, TILE):
        key_rows = at + tl.arange(0, TILE)
        key = _read(keys, key_rows, key_stride, key_rows < stop, WIDTH, PADDED)
        value = _read(values, key_rows, key_stride, key_rows < stop, WIDTH, PADDED)
        weights = tl.exp(_scores(query, key, first, end, key_rows, SCALE) - total[:, None])
        to_query += _times(weights * (_times(pull, tl.trans(value)) - mean[:, None]), key)
    _write(to_queries, rows, query_stride, real, to_query * SCALE, WIDTH, PADDED)


@triton.jit
def key_gradient_kernel(
    queries, keys, values, totals, to_output, to_keys, to_values, means, sequence_ids, query_cu_seqlens, count,
    query_stride, key_stride, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = rows < count
    first, end = _counterparts(sequence_ids, query_cu_seqlens, rows, real)
    if CAUSAL:
        first = tl.maximum(first, rows)
    start, stop = _span(first, end)
    key = _read(keys, rows, key_stride, real, WIDTH, PADDED)
    value = _read(values, rows, key_stride, real, WIDTH, PADDED)
    to_key = tl.zeros([TILE, PADDED], tl.float32)
    to_value = tl.zeros([TILE, PADDED], tl.float32)
    for at in range(start, stop, TILE):
        query_rows = at + tl.arange(0, TILE)
        query = _read(queries, query_rows, query_stride, query_rows < stop, WIDTH, PADDED)
        pull = _read(to_output, query_rows, HEADS * WIDTH, query_rows < stop, WIDTH, PADDED)
        total = tl.load(totals + query_rows * HEADS + tl.program_id(1), query_rows < stop, 0.0)
        mean = tl.load(means + query_rows * HEADS + tl.program_id(1), query_rows < stop, 0.0)
        weights = tl.exp(_scores(key, query, first, end, query_rows, SCALE) - total[None, :])
        to_value += _times(weights, pull)
        to_key += _times(weights * (_times(value, tl.trans(pull)) - mean[None, :]), query)
    _write(to_keys, rows, key_stride, real, to_key * SCALE, WIDTH, PADDED)
    _write(to_values, rows, key_stride, real, to_value, WIDTH, PADDED)


@cache
def _has_wgmma(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def constants(query: Tensor, causal: bool, has_wgmma: bool) -> dict[str, Any]:
    heads, width = query.shape[1:]
    padded = max(triton.next_power_of_2(width), 16)
    tile = min(max(8192 // (padded * query.element_size()), 16), 64)  # so that the tiles fit in shared memory
    if has_wgmma and padded * query.element_size() == 256:  # Hopper's fastest multiplication needs 64 rows
        tile = 64
    return {"HEADS": heads, "WIDTH": width, "PADDED": padded, "TILE": tile, "SCALE": width**-0.5, "CAUSAL": causal}


def _launch(kernel: Any, leading: Tensor, parts: Sequence[Tensor], tensors: Sequence[Tensor], causal: bool) -> None:
    """One program for each head and each tile of `own`'s rows."""
    settings = constants(parts[0], causal, _has_wgmma(leading.device))
    grid = triton.cdiv(len(leading), settings["TILE"]), settings["HEADS"]
    kernel[grid](*parts, *tensors, len(leading), parts[0].stride(0), parts[1].stride(0), **settings, **OPTIONS)


def forward(
    parts: Sequence[Tensor],
    output: Tensor,
    totals: Tensor,
    query_sequence_ids: Tensor,
    key_cu_seqlens: Tensor,
    causal: bool,
) -> None:
    """`parts` are the queries, keys and values."""
    _launch(forward_kernel, parts[0], parts, [output, totals, query_sequence_ids, key_cu_seqlens], causal)


def backward(
    parts: Sequence[Tensor],
    output: Tensor,
    totals: Tensor,
    to_output: Tensor,
    to_parts: Sequence[Tensor],
    places: Sequence[Tensor],
    causal: bool,
) -> None:
    """It fills `to_parts`, which have the strides of `parts`."""
    (query_cu_seqlens, query_sequence_ids, key_cu_seqlens, key_sequence_ids) = places
    means = totals.new_empty(totals.shape)
    to_queries, to_keys, to_values = to_parts
    for_queries = [output, totals, to_output, to_queries, means, query_sequence_ids, key_cu_seqlens]
    _launch(query_gradient_kernel, parts[0], parts, for_queries, causal)
    for_keys = [totals, to_output, to_keys, to_values, means, key_sequence_ids, query_cu_seqlens]
    _launch(key_gradient_kernel, parts[1], parts, for_keys, causal)
