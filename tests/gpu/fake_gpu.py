"""A GPU that runs nothing, and counts what it is asked to run.

Tensors are fake: they have a size and the device `cuda`, but no values. Compiled regions go through Dynamo, AOTAutograd
and Inductor's CUDA backend, up to their Triton source. This changes torch for good, so it needs a process of its own,
and must be imported before torch.
"""

import copy
import ctypes
import subprocess
import sys
import tempfile
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace


def _register_cuda_backend():
    """torch asks only once whether it has one, and does so as it is imported."""
    assert "torch" not in sys.modules
    torch_folder = Path(find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        built, source = f"{folder}/no_device.so", Path(__file__).with_name("no_device.cpp")
        libraries = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include"]
        subprocess.run(["c++", *flags, source, "-o", built, *libraries], check=True)
        return ctypes.CDLL(built)


_BACKEND = _register_cuda_backend()

import numpy as np
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _triton
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_GPUS = {80: ("NVIDIA A100", 108, 40 << 20, 163 << 10), 90: ("NVIDIA H100", 132, 50 << 20, 227 << 10)}
_MOVE_NOTHING = ("empty", "new_empty", "detach", "lift_fresh", "_unsafe_view", "promote_types", "_local_scalar_dense")
_READ_ONLY_SOME_ROWS = ("embedding", "index_select", "index", "gather")
_ONLY_WRITE = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")


def _bytes(*values):
    """A dimension that is broadcast is read once."""
    tensors = [x for x in tree_leaves(values) if torch.is_tensor(x) and x.is_cuda]
    return sum(
        x.element_size() * int(np.prod([n for n, step in zip(x.shape, x.stride(), strict=True) if step]))
        for x in tensors
    )


def _eager_bytes(operator, arguments, options, result):
    """By Inductor's rule: a kernel reads each input once, and writes each output once."""
    name = operator.__name__.partition(".")[0]
    if operator.is_view or operator.namespace == "prim" or name.startswith(_MOVE_NOTHING):
        return 0
    if name in _READ_ONLY_SOME_ROWS:
        return 2 * _bytes(result)
    if name in ("index_add_", "index_copy_", "scatter_reduce_"):
        return 3 * _bytes(arguments[3])
    if name in _ONLY_WRITE:
        return _bytes(arguments)
    if name.endswith("_like") or name.startswith("new_"):
        return _bytes(result)
    if name == "_fused_adamw_":  # it writes the weights and both moments
        return _bytes(arguments[:4]) + 3 * _bytes(arguments[0])
    if name == "cross_entropy_in_place":
        return 2 * _bytes(arguments[0])
    written = arguments[0] if name.endswith("_") else result
    return _bytes(arguments, {key: value for key, value in options.items() if key != "out"}, written)


def _kind(name):
    return (
        "attention"
        if "attend" in name or "_attn" in name
        else "matmuls"
        if "mm" in name.split(".") or "addmm" in name
        else None
    )


class FakeGpu(FakeTensorMode):
    """`bytes` and `kernels` are keyed by the part of the work: a compiled region's name, or an eager operator's."""

    def __init__(self, capability):
        super().__init__(allow_non_fake_inputs=True)
        self.bytes, self.kernels = Counter(), Counter()
        self.compiled = []  # each region's name and source, in the order of compiling
        self.any_value = 2.0  # what the host finds in a tensor. As a gradient's norm, it calls for clipping
        self._is_counting, self._live = True, None
        _pretend_to_be(capability)
        compile_fx.compile_fx = partial(compile_fx.compile_fx, inner_compile=self._compile)

    @contextmanager
    def _not_counting(self):
        before, self._is_counting = self._is_counting, False
        try:
            yield
        finally:
            self._is_counting = before

    @contextmanager
    def peak_bytes(self):
        """Yields a list whose one entry is the most that the block's own tensors have taken."""
        self._live, self._peak = weakref.WeakSet(), [0]
        yield self._peak
        self._live = None

    def dispatch(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator is torch.ops.aten._local_scalar_dense.default and arguments[0].constant is None:
            return self.any_value
        if operator is torch.ops.aten.addmm.dtype_out:  # torch cannot fake it
            result = options["out"]
        else:
            with self._not_counting():
                result = super().dispatch(operator, types, arguments, options)
        if self._live is not None:
            self._live.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_cuda)
            self._peak[0] = max(self._peak[0], sum(memory.nbytes() for memory in self._live))
        if self._is_counting and (moved := _eager_bytes(operator, arguments, options, result)):
            part = _kind(str(operator)) or operator.__name__.partition(".")[0]
            self.bytes[part] += moved
            self.kernels[part] += 1
        return result

    def _compile(self, graph, inputs, is_backward=False, is_inference=False, **_):
        """Inductor's own steps, short of loading the kernels."""
        runnable, mode = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph)), torch._guards.detect_fake_mode(inputs)
        region = "blocks" if any(_kind(str(node.target)) for node in graph.graph.nodes) else "other regions"
        with V.set_fake_mode(mode), torch.no_grad(), DebugContext():
            compile_fx.view_to_reshape(graph)
            compile_fx.fake_tensor_prop(graph, inputs)
            compile_fx.record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference)
            lowering = GraphLowering(graph, inputs, mode.shape_env, is_backward=is_backward, is_inference=is_inference)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                source, kernels = lowering.codegen()[0].value, []
                for node in lowering.scheduler.nodes:
                    if moved := node.get_read_write_buffers_sizes():
                        kind = _kind(str(node.node.op_overload)) if node.is_extern() else None
                        kernels.append((kind or region, moved))
        self.compiled.append((f"{region}, {'backward' if is_backward else 'forward'}", source))
        first_size = []

        def run(*arguments):
            """Inductor counted for the first call's sizes. Others are scaled by their inputs'."""
            size = _bytes(arguments)
            first_size.append(size)
            for part, moved in kernels:
                self.bytes[part] += moved * size // first_size[0]
                self.kernels[part] += 1
            with self._not_counting():
                return runnable.forward(*arguments)

        return make_boxed_func(run)


def _pretend_to_be(capability):
    _BACKEND.register_again()
    name, processors, cache, shared_memory = _GPUS[capability]
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name=name,
        gcnArchName="",
        major=major,
        minor=minor,
        total_memory=80 << 30,
        L2_cache_size=cache,
        shared_memory_per_block_optin=shared_memory,
        multi_processor_count=processors,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.current_device = lambda: 0
    torch.cuda.Stream = torch.cuda.graph_pool_handle = lambda *_: None
    torch.cuda.is_bf16_supported = lambda **_: True
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = torch.cuda.get_device_properties
    CudaInterface.get_compute_capability = lambda device=None: capability
    scheduler.has_triton = _triton.has_triton = lambda: True
    _triton.triton_hash_with_backend = lambda: f"sm_{capability}"
    config.force_disable_caches = True
    config.joint_graph_constant_folding = False  # it would compute on the device
    torch.Tensor.pin_memory = lambda self: self
    FakeTensor.numpy = lambda self: np.zeros(self.shape)
    torch.autograd.set_multithreading_enabled(False)  # a GPU's thread would not be in the fake mode
