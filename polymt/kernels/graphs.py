"""Replaying work on a GPU without Python, as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Recorder:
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


class Replay:
    """Each call does `work` once. It must read and write the same tensors every time, and no value on the host.

    On a CPU it is simply called, which lets tests cover all but the recording. `work` is not kept, so an owner that
    passes its own method is freed, with its GPU memory, as soon as it is dropped.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], None]) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._recorder.records:
            self._graph = self._recorder.run_and_record(work)
        else:
            work()
