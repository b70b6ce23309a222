"""The two kernels of a step of search on GPUs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64  # logits that share one maximum
BLOCKS_AT_ONCE = 32
KEYS_AT_ONCE = 16


@triton.jit
def slots_kernel(
    queries, table, slots, starts, lengths, output, query_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    in_head = tl.arange(0, PADDED) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, PADDED)
    query = tl.load(queries + row * query_stride + columns, in_head, 0.0).to(tl.float32) * SCALE
    start, length = tl.load(starts + row), tl.load(lengths + row).to(tl.int32)
    # Each of the KEYS lanes keeps a softmax of its own, and they are merged at the end.
    most = tl.full([KEYS], -1e30, tl.float32)
    total = tl.zeros([KEYS], tl.float32)
    weighted = tl.zeros([KEYS, PADDED], tl.float32)
    for at in range(0, length, KEYS):
        places = at + tl.arange(0, KEYS)
        slot = tl.load(slots + start + places, places < length, 0).to(tl.int64)
        keys = table + slot[:, None] * (2 * HEADS * WIDTH) + columns[None, :]
        exist = (places < length)[:, None] & in_head[None, :]
        scores = tl.sum(tl.load(keys, exist, 0.0).to(tl.float32) * query[None, :], 1)
        scores = tl.where(places < length, scores, -float("inf"))
        new_most = tl.maximum(most, scores)
        weights, fade = tl.exp(scores - new_most), tl.exp(most - new_most)
        values = tl.load(keys + HEADS * WIDTH, exist, 0.0).to(tl.float32)
        weighted = weighted * fade[:, None] + weights[:, None] * values
        total = total * fade + weights
        most = new_most
    shares = tl.exp(most - tl.max(most, 0))
    result = tl.sum(weighted * shares[:, None], 0) / tl.sum(total * shares, 0)
    tl.store(output + row * (HEADS * WIDTH) + columns, result.to(output.dtype.element_ty), in_head)


def attend_to_slots(
    queries: Tensor, table: Tensor, slots: Tensor, starts: Tensor, lengths: Tensor, output: Tensor
) -> None:
    rows, heads, width = queries.shape
    sizes = heads, width, triton.next_power_of_2(width), KEYS_AT_ONCE, width**-0.5
    slots_kernel[rows, heads](
        queries, table, slots, starts, lengths, output, queries.stride(0), *sizes, num_warps=1, enable_fp_fusion=True
    )


@triton.jit
def summary_kernel(
    logits, penalties, maxima, totals, width, stride, blocks, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    numbers = part * BLOCKS + tl.arange(0, BLOCKS)
    ids = numbers[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    scores = tl.load(logits + row * stride + ids, ids < width, -float("inf")).to(tl.float32)
    allowed = scores + tl.load(penalties + ids, ids < width, 0.0)
    tl.store(maxima + row * blocks + numbers, tl.max(allowed, 1), numbers < blocks)
    most = tl.maximum(tl.max(tl.max(scores, 1), 0), -1e30)
    total = tl.sum(tl.sum(tl.exp(scores - most), 1), 0)
    tl.store(totals + row * tl.num_programs(1) + part, most + tl.log(total))


def best_tokens(logits: Tensor, penalties: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """One pass gives each block's maximum and the log-sum-exp. The best blocks then hold the best tokens."""
    rows, width = logits.shape
    blocks = triton.cdiv(width, BLOCK)
    parts = triton.cdiv(blocks, BLOCKS_AT_ONCE)
    maxima, totals = (logits.new_empty(rows, size, dtype=torch.float32) for size in (blocks, parts))
    sizes = width, logits.stride(0), blocks, BLOCK, BLOCKS_AT_ONCE
    summary_kernel[rows, parts](logits, penalties, maxima, totals, *sizes, enable_fp_fusion=True)
    chosen = maxima.topk(min(count, blocks), sorted=False).indices
    ids = (chosen[:, :, None] * BLOCK + torch.arange(BLOCK, device=logits.device)).flatten(1)
    inside = ids.clamp(max=width - 1)
    best, places = (logits.gather(1, inside) + penalties[inside]).masked_fill(ids >= width, -torch.inf).topk(count)
    return best, inside.gather(1, places), totals.logsumexp(1)
