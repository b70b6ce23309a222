"""Building and calling the C kernels."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# The loops are short and already in vectors, so a compiler's own vectors and calls to memcpy only slow them.
_FLAGS = "-O3 -fno-tree-vectorize -fno-builtin -march=native -mtune=generic -ffp-contract=fast -fopenmp -shared -fPIC"


@cache
def library() -> ctypes.CDLL | None:
    """None without a C compiler. Each process builds its own in about a second, so it always suits the processor."""
    sources = sorted(Path(__file__).parent.glob("*.c"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a file that is in use
        built = f"{folder}/kernels.so"
        try:
            command = ["cc", *_FLAGS.split(), *map(str, sources), "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True, start_new_session=True)  # deaf to Ctrl-C
            return ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            return None


def _in_c(argument: Tensor | float | None) -> object:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


def call(function: str, *arguments: Tensor | float | None) -> None:
    """Every kernel's last argument is the number of threads, which this adds."""
    getattr(library(), function)(*map(_in_c, arguments), torch.get_num_threads())
