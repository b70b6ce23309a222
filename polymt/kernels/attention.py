"""Attention within sequences that lie end to end, without padding. The plain twin is `LengthGroups`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymt.kernels import cpu, varlen
from polymt.kernels.operators import as_operator

LONGEST_ON_CPU = 256  # on longer sequences, the fused kernel of torch catches up
LONG_ON_GPU = 512  # beyond it, flash attention's large tiles are full, and it multiplies less in the backward pass
_SCRATCH_MATRICES, _WIDEST_VECTOR = 8, 16


class Sequences(NamedTuple):
    """Where they lie. Both sizes follow from the number of rows alone, so any batch of so many rows has one shape."""

    bounds: Tensor  # int32: sequence n has the rows from bounds[n] to bounds[n + 1]; the surplus ones are empty
    owners: Tensor  # int32 [rows]: each row's sequence. Filler rows name an empty one

    def for_varlen(self, count: int) -> "Sequences":
        """Flash attention starts work for every sequence, and writes no other row. So the filler is the last one."""
        bounds = self.bounds.new_full([count + 6], len(self.owners))[4:]  # at an offset of 0 it would be compiled anew
        bounds[:-1] = self.bounds[: count + 1]
        return Sequences(bounds.detach(), self.owners)


class PackedAttention(NamedTuple):
    """The queries of each sequence see the keys of the sequence with the same number."""

    queries: Sequences
    keys: Sequences
    causal: bool = False
    # On the host: each side's longest length, to use flash attention (see `for_varlen`), or else zeros. Compiled code
    # does not look into a tensor, so it serves both.
    longest: Tensor | None = None

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, by_distance: Tensor | None = None
    ) -> Tensor:
        assert by_distance is None
        if queries.is_cpu:  # the C kernel has only float32
            queries, keys_and_values = queries.float(), None if keys_and_values is None else keys_and_values.float()
        places = *self.queries, *self.keys, self.longest
        return _attend_operator(queries, keys_and_values, *places, self.causal)[0].flatten(1)


def _parts(queries: Tensor, keys_and_values: Tensor | None) -> list[Tensor]:
    """The query, key and value, each a view of [rows, heads, head width]."""
    return [part for each in (queries, keys_and_values) if each is not None for part in each.contiguous().unbind(1)]


def _run_on_cpu(parts: list[Tensor], query_bounds: Tensor, key_bounds: Tensor, causal: bool) -> None:
    """`parts` are in the kernel's order. It leaves the results' filler rows as they are."""
    (heads, width), sides = parts[0].shape[1:], [bounds.numpy() for bounds in (query_bounds, key_bounds)]
    count = max(int(bounds.argmax()) for bounds in sides)
    longest = max(width, *(int((bounds[1:] - bounds[:-1]).max()) for bounds in sides))
    room = (longest + _WIDEST_VECTOR) ** 2 // _WIDEST_VECTOR * _WIDEST_VECTOR
    scratch = torch.zeros(torch.get_num_threads() * _SCRATCH_MATRICES * room, dtype=torch.float32)
    addresses = torch.tensor([(part.data_ptr(), part.stride(0)) for part in parts])
    cpu.call("attend", addresses, len(parts) > 4, query_bounds, key_bounds, count, heads, width, causal, scratch, room)


def _empty_output(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, _parts_count, heads, width = queries.shape
    return queries.new_empty(rows, heads, width), queries.new_empty(rows, heads, dtype=torch.float32)


def _attend(
    queries: Tensor,
    keys_and_values: Tensor | None,
    query_bounds: Tensor,
    query_owners: Tensor,
    key_bounds: Tensor,
    key_owners: Tensor,
    longest: Tensor | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and on GPUs each softmax's log-sum-exp, which their backward pass needs."""
    parts = _parts(queries, keys_and_values)
    if longest is not None and any(lengths := longest.tolist()):
        return varlen.forward(parts, (query_bounds, key_bounds), lengths, causal)
    output, totals = _empty_output(queries)
    if queries.is_cpu:
        _run_on_cpu([*parts, output], query_bounds, key_bounds, causal)
        output[int(query_bounds[-1]) :] = 0
    else:
        from polymt.kernels import triton_attention

        triton_attention.forward(parts, output, totals, query_owners, key_bounds, causal)
    return output, totals


def _empty_gradients(queries: Tensor, keys_and_values: Tensor | None, *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (queries, keys_and_values) if each is not None]


def _attend_backward(
    queries: Tensor,
    keys_and_values: Tensor | None,
    query_bounds: Tensor,
    query_owners: Tensor,
    key_bounds: Tensor,
    key_owners: Tensor,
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
        found = varlen.backward(parts, output, totals, to_output, (query_bounds, key_bounds), lengths, causal)
        for to_part, gradient in zip(to_parts, found, strict=True):
            to_part.copy_(gradient)
    elif queries.is_cpu:
        _run_on_cpu([*parts, to_output, *to_parts], query_bounds, key_bounds, causal)
        for gradient, bounds in zip(gradients, (query_bounds, key_bounds), strict=False):
            gradient[int(bounds[-1]) :] = 0
    else:
        from polymt.kernels import triton_attention

        places = query_bounds, query_owners, key_bounds, key_owners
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
