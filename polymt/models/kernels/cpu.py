"""Building the C kernels once for each machine, calling them, and making a kernel one of torch's operators."""

import atexit
import ctypes
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polymt.core.files import atomic_write, fingerprint

# The loops are short and already in vectors, so a compiler's own vectors and calls to memcpy only slow them.
_FLAGS = "-O3 -fno-tree-vectorize -fno-builtin -march=native -mtune=generic -ffp-contract=fast -fopenmp -shared -fPIC"


@cache
def kernel_cache() -> Path:
    """In the temporary folder: a cluster's nodes share the home folder, and would trip over each other there."""
    folder = Path(tempfile.gettempdir()) / f"polymt-kernels-{os.getuid()}"
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700:  # or others could plant code there
            return folder
    folder = Path(tempfile.mkdtemp(prefix="polymt-kernels-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def direct_compilers_to_cache() -> None:
    os.environ.setdefault("TRITON_CACHE_DIR", str(kernel_cache() / "triton"))
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(kernel_cache() / "inductor"))


def _processor() -> str:
    """Its instructions. Machines of several kinds may share a temporary folder."""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


@cache
def library() -> ctypes.CDLL | None:
    """None without a C compiler."""
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    try:
        built = kernel_cache() / f"{fingerprint([_FLAGS, _processor(), *map(Path.read_text, sources)])}.so"
        if not built.exists():
            with atomic_write(built) as temporary:
                files = [str(path) for path in sources if path.suffix == ".c"]
                command = ["cc", *_FLAGS.split(), *files, "-o", str(temporary), "-lm"]
                subprocess.run(command, check=True, capture_output=True, start_new_session=True)  # deaf to Ctrl-C
        return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def _in_c(argument: Tensor | float | None) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


def call(function: str, *arguments: Tensor | float | None) -> None:
    """Every kernel's last argument is the number of threads, which this adds."""
    getattr(library(), function)(*map(_in_c, arguments), torch.get_num_threads())


def as_operator(function: Callable[..., Any], empty_result: Callable[..., Any], writes: Sequence[str] = ()) -> Any:
    """`empty_result` gives tensors of the result's sizes for the same arguments. `writes` names any that change."""
    name = function.__name__.lstrip("_")
    # Not `custom_op`, whose first call imports the compiler, which takes seconds.
    torch.library.define(f"polymt::{name}", torch.library.infer_schema(function, mutates_args=writes))
    torch.library.impl(f"polymt::{name}", ["cpu", "cuda"], function)
    torch.library.register_fake(f"polymt::{name}", empty_result)
    return getattr(torch.ops.polymt, name).default
