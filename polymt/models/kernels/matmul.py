"""Linear layers on the fastest float32 kernel that this CPU has."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polymt.models.batch import ROW_MULTIPLE

_USUAL_ROWS = 128
_FEW_SHAPES = 4  # oneDNN compiles a kernel for each number of rows


@cache
def _cpu_prefers_onednn() -> bool:
    """torch multiplies with MKL, which runs at half of oneDNN's speed on AMD processors with AVX-512."""
    name = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else ""
    return (
        "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


def _uses_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled) and _cpu_prefers_onednn()


def _widens(x: Tensor) -> bool:
    """Whether cuBLAS can give its float32 sums as they are, which saves a pass that casts or adds them."""
    return x.is_cuda and x.dtype == torch.bfloat16 and not torch.version.hip


def times_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, outside autograd."""
    if _uses_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def _transposed(x: Tensor) -> Tensor:
    """x.T.contiguous(), five times as fast: shuffling the channels of one pixel is torch's only vectorised way."""
    pixel = x.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, len(x)).reshape(x.T.shape)


def weight_gradient(output_gradient: Tensor, x: Tensor) -> Tensor:
    """output_gradient.T @ x, in float32."""
    if _widens(x):
        return torch.mm(output_gradient.T, x, out_dtype=torch.float32)
    if not _uses_onednn(x):
        return (output_gradient.T @ x).float()
    if x.shape[1] < output_gradient.shape[1]:  # oneDNN needs its first operand transposed in memory
        return _transposed(times_transposed(_transposed(x), output_gradient.T))
    return times_transposed(_transposed(output_gradient), x.T)


def add_weight_gradient(total: Tensor, output_gradient: Tensor, x: Tensor) -> None:
    """Columns of `output_gradient` beyond the rows of `total` are padding."""
    if _widens(x):
        even = len(total) // ROW_MULTIPLE * ROW_MULTIPLE  # an odd size may take cuBLAS off its fast kernels
        torch.addmm(total[:even], output_gradient.T[:even], x, out_dtype=torch.float32, out=total[:even])
        if even < len(total):
            total[even:] += weight_gradient(output_gradient[:, even:], x)[: len(total) - even]
    elif _uses_onednn(x) or x.dtype != total.dtype or output_gradient.shape[1] > len(total):
        total += weight_gradient(output_gradient, x)[: len(total)]
    else:
        total.addmm_(output_gradient.T, x)


class _OneDnnLinear(torch.autograd.Function):
    """It takes the weight transposed, as torch's own does, so that under both the bias gets its gradient first.

    ZeRO lays gradients out in the order in which they come, and one rank may have too few rows for oneDNN.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, transposed: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, transposed)
        return times_transposed(x, transposed.T, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, transposed = ctx.saved_tensors
        bias_gradient = gradient.sum(0) if ctx.needs_input_grad[2] else None
        to_transposed = weight_gradient(gradient, x).T if ctx.needs_input_grad[1] else None
        return times_transposed(gradient, transposed), to_transposed, bias_gradient


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for x of [rows, width]."""
    if torch.compiler.is_compiling() or len(x) < ROW_MULTIPLE or not _uses_onednn(x):
        return functional.linear(x, weight, bias)
    rows = len(x)
    if rows % ROW_MULTIPLE:
        return linear(functional.pad(x, (0, 0, 0, -rows % ROW_MULTIPLE)), weight, bias)[:rows]
    return _OneDnnLinear.apply(x, weight.T, bias) if torch.is_grad_enabled() else times_transposed(x, weight, bias)


def packed_matmul(weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """x @ weight.T on a CPU, for a large weight that stays as it is. MKL would rearrange it at every call."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return None
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)

    def product(x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, 0, -len(x) % _FEW_SHAPES))
        return torch.ops.mkldnn._linear_pointwise(padded, packed, None, "none", [], "")[: len(x)]

    return product
