"""Search in 8-bit integers on CPUs, through oneDNN."""

from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor, nn

from polymt.models.head import Head
from polymt.models.kernels import cpu
from polymt.models.layers.parts import Linear
from polymt.models.model import Model
from polymt.models.transformer.fused import PanelLinear

LARGEST_WEIGHT = 63  # with 127, sums of two products overflow on CPUs without VNNI, which cost a small model 1 BLEU
_ZERO = 128  # inputs are unsigned
_ROW_MULTIPLE = 16  # oneDNN compiles a kernel for each shape


def quantized_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and for each row the factor by which it was multiplied."""
    factors = LARGEST_WEIGHT / weight.abs().amax(1).clamp(min=1e-12)
    return (weight * factors[:, None]).round().to(torch.int8), factors


def _quantized_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row has its own unit, so that no sentence's precision depends on its neighbours."""
    whole = torch.empty(len(x) + -len(x) % _ROW_MULTIPLE, x.shape[1], dtype=torch.uint8)
    if cpu.library():
        cpu.call("quantize", x.contiguous(), *x.shape, whole, units := x.new_empty(len(x), 1))
    else:
        units = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        whole[: len(x)] = (x / units).round() + _ZERO
    return whole, units


class Int8Linear(nn.Module):
    """For inference only."""

    precision = torch.float32  # of what it takes and gives

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        whole, factors = quantized_weight(weight)
        self._packed = torch.ops.onednn.qlinear_prepack(whole, None)
        self._units, self._zeros = 1 / factors, torch.zeros(len(weight), dtype=torch.int64)
        self._bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        whole, units = _quantized_rows(x)
        product = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, _ZERO, self._packed, self._units, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )[: len(x)]
        return product.mul_(units) if self._bias is None else torch.addcmul(self._bias, product, units, out=product)


class _Int8Head(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    @cached_property
    def _whole(self) -> Int8Linear:
        return Int8Linear(self.weight, self.bias)

    def predictor(self, shortlist: Tensor | None = None) -> Int8Linear:
        if shortlist is None:
            return self._whole
        return Int8Linear(self.weight[shortlist], None if self.bias is None else self.bias[shortlist])


def quantize(model: Model) -> Model:
    """A copy that multiplies in int8, and shares its other weights with `model`."""
    replaced: dict[int, object] = {id(weight): weight for weight in model.parameters()}
    linears = [module for module in model.modules() if isinstance(module, Linear | PanelLinear)]
    replaced |= {id(module): Int8Linear(module.weight, module.bias) for module in linears}
    replaced |= {id(stack.fused): None for stack in (model.encoder, model.decoder)}
    return deepcopy(model, replaced | {id(model.head): _Int8Head(model.head)})
