"""Attention within sequences that lie end to end, without padding. `GroupedAttention` is the reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymt.models.kernels import cpu, varlen
from polymt.models.kernels.cpu import as_operator

LONGEST_ON_CPU = 256  # on longer sequences, the fused kernel of torch catches up
LONG_ON_GPU = 512  # beyond it, flash attention's large tiles are full, and it multiplies less in the backward pass
_SCRATCH_MATRICES, _WIDEST_VECTOR = 8, 16


class Sequences(NamedTuple):
    """Where they lie. Both sizes follow from the number of rows alone, so any batch of so many rows has one shape."""

    cu_seqlens: (
        Tensor  # int32: sequence n has the rows from cu_seqlens[n] to cu_seqlens[n + 1]; the surplus ones are empty
    )
    sequence_ids: Tensor  # int32 [rows]: each row's sequence. Padding rows name an empty one

    def for_varlen(self, count: int) -> "Sequences":
        """Flash attention starts work for every sequence, and writes no other row. So the padding is the last one."""
        cu_seqlens = self.cu_seqlens.new_full([count + 6], len(self.sequence_ids))[
            4:
        ]  # at an offset of 0 it would be compiled anew
        cu_seqlens[:-1] = self.cu_seqlens[: count + 1]
        return Sequences(cu_seqlens.detach(), self.sequence_ids)


class PackedAttention(NamedTuple):
    """The queries of each sequence see the keys of the sequence with the same number."""

    queries: Sequences
    keys: Sequences
    causal: bool = False
    # On the host: each side's longest length, to use flash attention (see `for_varlen`), or else zeros. Compiled code
    # does not look into a tensor, so it serves both.
    longest: Tensor | None = None

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        assert position_bias is None
        if queries.is_cpu:  # the C kernel has only float32
            queries, keys_and_values = queries.float(), None if keys_and_values is None else keys_and_values.float()
        places = *self.queries, *self.keys, self.longest
        return _attend_operator(queries, keys_and_values, *places, self.causal)[0].flatten(1)


def _parts(queries: Tensor, keys_and_values: Tensor | None) -> list[Tensor]:
    """The query, key and value, each a view of [rows, heads, head width]."""
    return [
        part for tensor in (queries, keys_and_values) if tensor is not None for part in tensor.contiguous().unbind(1)
    ]


def _run_on_cpu(parts: list[Tensor], query_cu_seqlens: Tensor, key_cu_seqlens: Tensor, causal: bool) -> None:
    """`parts` are in the kernel's order. It leaves the results' padding rows as they are."""
    (heads, width) = parts[0].shape[1:]
    sides = [cu_seqlens.numpy() for cu_seqlens in (query_cu_seqlens, key_cu_seqlens)]
    count = max(int(cu_seqlens.argmax()) for cu_seqlens in sides)
    longest = max(width, *(int((cu_seqlens[1:] - cu_seqlens[:-1]).max()) for cu_seqlens in sides))
    capacity = (longest + _WIDEST_VECTOR) ** 2 // _WIDEST_VECTOR * _WIDEST_VECTOR
    scratch = torch.zeros(torch.get_num_threads() * _SCRATCH_MATRICES * capacity, dtype=torch.float32)
    addresses = torch.tensor([(part.data_ptr(), part.stride(0)) for part in parts])
    cpu.call(
        "attend",
        addresses,
        len(parts) > 4,
        query_cu_seqlens,
        key_cu_seqlens,
        count,
        heads,
        width,
        causal,
        scratch,
        capacity,
    )


def _empty_output(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, _parts_count, heads, width = queries.shape
    return queries.new_empty(rows, heads, width), queries.new_empty(rows, heads, dtype=torch.float32)


def _attend(
    queries: Tensor,
    keys_and_values: Tensor | None,
    query_cu_seqlens: Tensor,
    query_sequence_ids: Tensor,
    key_cu_seqlens: Tensor,
    key_sequence_ids: Tensor,
    longest: Tensor | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and on GPUs each softmax's log-sum-exp, which their backward pass needs."""
    parts = _parts(queries, keys_and_values)
    if longest is not None and any(lengths := longest.tolist()):
        return varlen.forward(parts, (query_cu_seqlens, key_cu_seqlens), lengths, causal)
    output, totals = _empty_output(queries)
    if queries.is_cpu:
        _run_on_cpu([*parts, output], query_cu_seqlens, key_cu_seqlens, causal)
        output[int(query_cu_seqlens[-1]) :] = 0
    else:
        from polymt.models.kernels import triton_attention

        triton_attention.forward(parts, output, totals, query_sequence_ids, key_cu_seqlens, causal)
    return output, totals


def _empty_gradients(queries: Tensor, keys_and_values: Tensor | None, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (queries, keys_and_values) if tensor is not None]


def _attend_backward(
    queries: Tensor,
    keys_and_values: Tensor | None,
    query_cu_seqlens: Tensor,
    query_sequence_ids: Tensor,
    key_cu_seqlens: Tensor,
    key_sequence_ids: Tensor,
    longest: Tensor | None,
    output: Tensor,
    totals: Tensor,
    to_output: Tensor,
    causal: bool,
) -> list[Tensor]:
    gradients = _empty_gradients(queries, keys_and_values)
    parts, to_output = _parts(queries, keys_and_values), to_output.contiguous()
    to_parts = [part for gradient in gradients for part in gradient.unbind(1)]
    if longest is not None and any(lengths := longest.tolist()):
        found = varlen.backward(parts, output, totals, to_output, (query_cu_seqlens, key_cu_seqlens), lengths, causal)
        for to_part, gradient in zip(to_parts, found, strict=True):
            to_part.copy_(gradient)
    elif queries.is_cpu:
        _run_on_cpu([*parts, to_output, *to_parts], query_cu_seqlens, key_cu_seqlens, causal)
        for gradient, cu_seqlens in zip(gradients, (query_cu_seqlens, key_cu_seqlens), strict=False):
            gradient[int(cu_seqlens[-1]) :] = 0
    else:
        from polymt.models.kernels import triton_attention

        places = query_cu_seqlens, query_sequence_ids, key_cu_seqlens, key_sequence_ids
        triton_attention.backward(parts, output, totals, to_output, to_parts, places, causal)
    return gradients


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, to_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = _backward_operator(*ctx.saved_tensors, to_output, ctx.causal)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attend_operator = as_operator(_attend, _empty_output)
_backward_operator = as_operator(_attend_backward, _empty_gradients)
torch.library.register_autograd(_attend_operator, _backward, setup_context=_keep_for_backward)
