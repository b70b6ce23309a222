"""Building and calling the C kernels."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from polymt.files import fingerprint, written_aside
from polymt.kernels.cache import cache_folder

# The loops are short and already in vectors, so a compiler's own vectors and calls to memcpy only slow them.
_FLAGS = "-O3 -fno-tree-vectorize -fno-builtin -march=native -mtune=generic -ffp-contract=fast -fopenmp -shared -fPIC"


def _processor() -> str:
    """Its instructions. Machines of several kinds may share a temporary folder."""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


@cache
def library() -> ctypes.CDLL | None:
    """None without a C compiler."""
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    try:
        built = cache_folder() / f"{fingerprint([_FLAGS, _processor(), *map(Path.read_text, sources)])}.so"
        if not built.exists():
            with written_aside(built) as aside:
                files = [str(path) for path in sources if path.suffix == ".c"]
                command = ["cc", *_FLAGS.split(), *files, "-o", str(aside), "-lm"]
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
