"""Which device and number format to compute with."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from polymt.core.errors import GpuFailed, OutOfMemory, PolymtError, WorkersLost, is_out_of_memory

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense half-precision TFLOP/s, from NVIDIA's data sheets. The first that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}

_NO_CONTACT = ("gloo", "NCCL")
_GPU_FAULT = ("CUDA error", "CUBLAS_STATUS", "Triton Error [CUDA]", "HIP error", "Triton Error [HIP]")
_KERNEL_CRASH = ("illegal memory access", "illegal instruction", "misaligned address", "device-side assert")


def pick_device(choice: str = "auto") -> torch.device:
    if choice not in ("auto", "cpu", "cuda"):
        raise PolymtError(f"unknown device {choice!r}; choose from: auto, cpu, cuda")
    if choice == "cuda" and not torch.cuda.is_available():
        raise PolymtError("the device is set to cuda, but torch finds no GPU here")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
    return torch.device("cuda")


def pick_dtype(precision: str, device: torch.device, overflows_fp16: bool = False) -> torch.dtype:
    """T5's activations overflow fp16."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if overflows_fp16 else torch.float16


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((rate * 1e12 for model, rate in _PEAK_TFLOPS.items() if model in name), None)


def gpu_memory(device: torch.device) -> int | None:
    """All of it, not what is free now, so that the same GPU always gets the same plan."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def is_fatal(error: Exception) -> bool:
    """Whether a plainer path would fail too. After a kernel has crashed, only a new process can use the GPU."""
    return is_out_of_memory(error) or any(sign in str(error) for sign in _KERNEL_CRASH)


@contextmanager
def faults_named(can_restart: bool) -> Iterator[None]:
    """torch has types for only some of these."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        message = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if is_out_of_memory(error):
            raise OutOfMemory(message) from None
        if any(sign in str(error) for sign in _KERNEL_CRASH):
            advice = "To go on without polymt's own kernels, start again with POLYMT_PLAIN=1 in the environment"
            raise (WorkersLost if can_restart else GpuFailed)(
                f"a kernel crashed the GPU: {message}. {advice}"
            ) from None
        if isinstance(error, torch.distributed.DistError) or any(sign in str(error) for sign in _NO_CONTACT):
            raise WorkersLost(f"the ranks lost contact: {message}") from None
        if not (isinstance(error, torch.AcceleratorError) or any(sign in str(error) for sign in _GPU_FAULT)):
            raise
        if can_restart:
            raise WorkersLost(f"a GPU failed: {message}") from None
        raise GpuFailed(
            f"the GPU failed: {message}. Run the command again; a run continues where it stopped."
        ) from None


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again costs a tenth of each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for its parameters
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def upload(array: np.ndarray, device: torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
    """From pinned memory, the copy waits in the GPU's queue while the host goes on."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu" and into is None:
        return tensor
    tensor = tensor.pin_memory() if device.type == "cuda" else tensor
    return tensor.to(device, non_blocking=True) if into is None else into.copy_(tensor, non_blocking=True)
