"""Cross-entropy on GPUs. A program takes one row of logits, and leaves its gradient there."""

import triton
import triton.language as tl
from torch import Tensor

LARGEST_BLOCK = 8192


@triton.jit
def _block_of(row, number, vocab_size, stride, BLOCK: tl.constexpr):
    """The load is bounded by the stride, which is even enough for whole vectors where the vocabulary is not."""
    ids = number * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, ids < stride, 0.0).to(tl.float32)
    return ids, tl.where(ids < vocab_size, logits, -float("inf"))


@triton.jit
def cross_entropy_kernel(logits, labels, losses, vocab_size, stride, on_label, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * stride
    label = tl.load(labels + tl.program_id(0)).to(tl.int32)
    of_label = tl.load(row + label).to(tl.float32)
    blocks = tl.cdiv(vocab_size, BLOCK)
    most, total = -1e30, 0.0
    for number in range(blocks):
        _, scores = _block_of(row, number, vocab_size, stride, BLOCK)
        new_most = tl.maximum(most, tl.max(scores, 0))
        total = total * tl.exp(most - new_most) + tl.sum(tl.exp(scores - new_most), 0)
        most = new_most
    log_total = most + tl.log(total)
    tl.store(losses + tl.program_id(0), log_total - on_label * of_label)
    tl.debug_barrier()  # every thread has read the label's logit
    for number in range(blocks):  # backwards, because the end of the row is likeliest to be still in the cache
        ids, scores = _block_of(row, blocks - 1 - number, vocab_size, stride, BLOCK)
        gradient = tl.exp(scores - log_total) - tl.where(ids == label, on_label, 0.0)
        tl.store(row + ids, gradient.to(logits.dtype.element_ty), ids < stride)


def cross_entropy(logits: Tensor, vocab_size: int, labels: Tensor, on_label: float, losses: Tensor) -> None:
    block = min(triton.next_power_of_2(vocab_size), LARGEST_BLOCK)
    sizes = vocab_size, logits.stride(0), float(on_label), block
    cross_entropy_kernel[(len(logits),)](logits, labels, losses, *sizes, num_warps=max(block // 512, 1))
