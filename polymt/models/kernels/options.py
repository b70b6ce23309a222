"""Which fast paths are in use, how one that fails steps aside, and CUDA graphs."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from polymt.core.console import warn
from polymt.core.devices import is_fatal
from polymt.models.kernels import cpu
from polymt.models.kernels.cpu import direct_compilers_to_cache


@dataclass(frozen=True)
class KernelOptions:
    kernels: bool = False  # polymt's own, in C or Triton
    compiled: bool = False  # by torch.compile; it needs `kernels`
    graphs: bool = False  # work of a fixed shape is replayed as a CUDA graph; it needs `kernels`
    varlen: bool = False  # torch's flash attention: for long sequences, and without `kernels` for all

    def without(self, path: str) -> "KernelOptions":
        return KernelOptions(varlen=self.varlen) if path == "kernels" else replace(self, **{path: False})


REFERENCE = KernelOptions()
_NAMES = {
    "graphs": "CUDA graphs",
    "compiled": "compilation",
    "kernels": "polymt's kernels",
    "varlen": "flash attention",
}
# The tests compile the kernels for these: NVIDIA's from Ampere to Blackwell, and AMD's MI200 and MI300.
NVIDIA_GENERATIONS, AMD_ARCHITECTURES = (8, 9, 10, 12), ("gfx90a", "gfx942")


class Differs(Exception):
    """A fast path's result is not the reference's."""


def _is_turned_off() -> bool:
    return os.environ.get("POLYMT_PLAIN") == "1"


@cache
def _kernels_cover(gpu: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(gpu)
    if torch.version.hip:
        is_known = properties.gcnArchName.partition(":")[0] in AMD_ARCHITECTURES
    else:
        is_known = properties.major in NVIDIA_GENERATIONS
    if is_known and find_spec("triton"):
        return True
    reason = "Triton is not installed" if is_known else f"they do not cover the {properties.name}"
    warn(f"torch's slower operators stand in for polymt's kernels, because {reason}")
    return False


def has_kernels(device: torch.device) -> bool:
    if device.type == "cpu":
        return not _is_turned_off() and cpu.library() is not None
    direct_compilers_to_cache()
    return not _is_turned_off() and _kernels_cover(device)


def has_varlen(device: torch.device, precision: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or torch.version.hip or _is_turned_off():
        return False
    suits_heads = head_width % 8 == 0 and head_width <= 256
    return suits_heads and precision != torch.float32 and torch.cuda.get_device_properties(device).major >= 8


def prepare_compiler() -> None:
    direct_compilers_to_cache()
    import torch._dynamo
    import torch._inductor.config
    import torch.fx.experimental._config

    torch._dynamo.config.recompile_limit = 64  # each stage of a run may add a variant
    torch._dynamo.config.optimize_ddp = False  # blocks are small enough for gradients to be sent between them
    torch.fx.experimental._config.use_duck_shape = False  # two sizes may be equal by chance in the first batch
    # Otherwise Inductor compiles other kernels for many rows than for few, after the check at start-up has passed.
    torch._inductor.config.triton.mix_order_reduction_non_strict_mode = True


def compile_whole(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    prepare_compiler()
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def require_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, what: str, slack: int = 1) -> None:
    """Within what rounding in `dtype` explains. A model with broken weights is no fault of the fast path."""
    gap, size = float((found - expected).float().norm()), float(expected.float().norm())
    if expected.isfinite().all() and not gap <= (1e-3 if dtype == torch.float32 else 0.08) * slack * size + 1e-6:
        raise Differs(f"{what} is {gap / max(size, 1e-30):.1%} off the reference")


def best_that_works(
    wanted: KernelOptions,
    check: Callable[[KernelOptions], None],
    work: str,
    give_up: Sequence[str] = ("graphs", "compiled"),
) -> KernelOptions:
    """`check` compares some options with the reference. Until it passes, fast paths are given up in that order."""
    while wanted != REFERENCE:
        try:
            check(wanted)
            break
        except Exception as error:  # compilers and drivers fail in many ways
            if is_fatal(error):
                raise
            path = next(path for path in (*give_up, "kernels", "varlen") if getattr(wanted, path))
            wanted = wanted.without(path)
            cause = getattr(error, "inner_exception", error)  # the compiler's own first line says nothing
            reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
            warn(f"{work} goes on without {_NAMES[path]}, and is slower: the check at start-up failed ({reason})")
    return wanted


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphRecorder:
    """Its recordings share their scratch memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self.records = has_graphs(device)
        if device.type == "cuda":
            self._stream, self._memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run_and_record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # The first run compiles kernels and sets up libraries, which may not happen while recording.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # The middle block restores the current stream, which a recording that fails would leave changed.
        with (
            _nothing_freed_or_borrowed(),
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            work()  # recorded, and not run
        return graph


@contextmanager
def _nothing_freed_or_borrowed() -> Iterator[None]:
    """Freeing an old graph would spoil the recording. And cuBLAS's scratch memory must be the graph's own."""
    was_enabled = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_enabled:
            gc.enable()


class CudaGraph:
    """Each call does `work` once. It must read and write the same tensors every time, and no value on the host.

    On a CPU it is simply called, which lets tests cover all but the recording. `work` is not kept, so an owner that
    passes its own method is freed, with its GPU memory, as soon as it is dropped.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self._recorder = recorder
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], None]) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._recorder.records:
            self._graph = self._recorder.run_and_record(work)
        else:
            work()
