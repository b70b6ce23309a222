"""Attention on CPUs without padding, by `short_attention.c`. On sentences it is twice as fast as torch."""

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polymt.model.groups import Offsets

LONGEST = 256  # on longer sequences, the fused kernel of torch catches up
_SCRATCH_MATRICES, _WIDEST_VECTOR = 8, 16
# The loops are short and already in vectors, so a compiler's own vectors and calls to memcpy only slow them.
_FLAGS = "-O3 -fno-tree-vectorize -fno-builtin -march=native -mtune=generic -ffp-contract=fast -fopenmp -shared -fPIC"


@cache
def kernel() -> ctypes.CDLL | None:
    """None without a C compiler. Each process builds its own in under a second, so it always suits the processor."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a file that is in use
        library = f"{folder}/short_attention.so"
        try:
            command = ["cc", *_FLAGS.split(), str(Path(__file__).with_suffix(".c")), "-o", library, "-lm"]
            subprocess.run(command, check=True, capture_output=True, start_new_session=True)  # deaf to Ctrl-C
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError):
            return None


def _call(function: str, *arguments: Tensor | int) -> None:
    getattr(kernel(), function)(
        *(ctypes.c_void_p(each.data_ptr()) if isinstance(each, Tensor) else each for each in arguments)
    )


def _run(tensors: Sequence[Tensor], queries: Offsets, keys: Offsets, causal: bool, backward: bool) -> None:
    """Each tensor is contiguous float32 [rows, parts, heads, head width]. Their parts are in the kernel's order."""
    (heads, width), threads = tensors[0].shape[2:], torch.get_num_threads()
    parts = torch.tensor([(part.data_ptr(), part.stride(0)) for tensor in tensors for part in tensor.unbind(1)])
    room = (max(queries.longest, keys.longest, width) + _WIDEST_VECTOR) ** 2 // _WIDEST_VECTOR * _WIDEST_VECTOR
    scratch = torch.zeros(threads * _SCRATCH_MATRICES * room, dtype=torch.float32)
    arguments = parts, backward, queries.bounds, keys.bounds, len(keys.bounds) - 1, heads, width, causal
    _call("attend", *arguments, scratch, room, threads)


class _ShortAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Offsets, keys: Offsets, causal: bool, *inputs: Tensor) -> Tensor:
        output = inputs[0].new_empty(inputs[0][:, :1].shape)
        _run([*inputs, output], queries, keys, causal, backward=False)
        ctx.settings = queries, keys, causal
        ctx.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (queries, keys, causal) = ctx.saved_tensors, ctx.settings
        gradients = list(map(torch.empty_like, inputs))
        _run([*inputs, gradient.contiguous(), *gradients], queries, keys, causal, backward=True)
        return None, None, None, *gradients


def attend_short(inputs: Sequence[Tensor], queries: Offsets, keys: Offsets, causal: bool) -> Tensor:
    assert len(queries.bounds) == len(keys.bounds)
    return _ShortAttention.apply(queries, keys, causal, *(each.float().contiguous() for each in inputs)).flatten(1)


class SlotTables:
    """For decoding: at each position, a table of [slots, key or value, heads, head width]."""

    def __init__(self, table: Tensor, positions: int = 1) -> None:
        self._tables = [table.float().contiguous()]  # they must outlive their addresses
        self._addresses = torch.full((positions,), self._tables[0].data_ptr())

    def append(self, table: Tensor) -> None:
        self._tables.append(table.float().contiguous())
        self._addresses = functional.pad(self._addresses, (0, 1))
        self._addresses[-1] = self._tables[-1].data_ptr()

    def attend(self, queries: Tensor, slots: Tensor) -> Tensor:
        """[rows, heads, head width] to [rows, width]. `slots` is int64 [rows, positions], padded with -1."""
        assert slots.shape == (len(queries), len(self._addresses))
        queries, output = queries.float().contiguous(), torch.empty(queries.shape, dtype=torch.float32)
        sizes = *slots.shape, *queries.shape[1:]
        _call("attend_to_slots", queries, self._addresses, slots.contiguous(), *sizes, output, torch.get_num_threads())
        return output.flatten(1)
