"""Replaying work on a GPU without Python, as a CUDA graph."""

from collections.abc import Callable

import torch


class Recorder:
    """Its recordings share their scratch memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            self._stream, self._memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run_and_record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # The first run compiles kernels and sets up libraries, which may not happen while recording.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the current stream, which a recording that fails would leave changed.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            work()  # recorded, and not run
        return graph


class Replay:
    """Each call does `work` once. It must read and write the same tensors every time, and no value on the host.

    On a CPU it is simply called, which lets tests cover all but the recording.
    """

    def __init__(self, work: Callable[[], None], recorder: Recorder) -> None:
        self._work, self._recorder = work, recorder
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        elif self._recorder.on_gpu:
            self._graph = self._recorder.run_and_record(self._work)
        else:
            self._work()
