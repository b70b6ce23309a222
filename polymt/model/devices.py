"""Which device and number format to compute with."""

import ctypes
import platform

import numpy as np
import torch

from polymt.errors import PolymtError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense half-precision TFLOP/s, from NVIDIA's data sheets. The first that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def pick_device(choice: str = "auto") -> torch.device:
    if choice not in ("auto", "cpu", "cuda"):
        raise PolymtError(f"unknown device {choice!r}; choose from: auto, cpu, cuda")
    if choice == "cuda" and not torch.cuda.is_available():
        raise PolymtError("the device is set to cuda, but torch finds no GPU here")
    return torch.device("cuda" if choice != "cpu" and torch.cuda.is_available() else "cpu")


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((rate * 1e12 for model, rate in _PEAK_TFLOPS.items() if model in name), None)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Weights, gradients and the residual stream stay in float32."""
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half, cache_enabled=False)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again costs a tenth of each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for its parameters
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """From pinned memory, the copy waits in the GPU's queue while the host goes on."""
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
