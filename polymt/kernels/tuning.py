"""Which fast paths are in use, and how one that fails steps aside."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from polymt.console import warn
from polymt.kernels import cpu


@dataclass(frozen=True)
class Tuning:
    kernels: bool = False  # polymt's own, in C or Triton
    compiled: bool = False  # by torch.compile; it needs `kernels`
    graphs: bool = False  # work of a fixed shape is replayed as a CUDA graph; it needs `kernels`

    def without(self, path: str) -> "Tuning":
        return PLAIN if path == "kernels" else replace(self, **{path: False})


PLAIN = Tuning()
_NAMES = {"graphs": "CUDA graphs", "compiled": "compilation", "kernels": "polymt's kernels"}


class Differs(Exception):
    """A fast path's result is not the plain one's."""


def has_kernels(device: torch.device) -> bool:
    if os.environ.get("POLYMT_PLAIN") == "1":
        return False
    if device.type == "cuda":  # Triton multiplies tiles on Ampere and later
        return find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8
    return cpu.library() is not None


def prepare_compiler() -> None:
    import torch._dynamo
    import torch.fx.experimental._config

    torch._dynamo.config.recompile_limit = 64  # each stage of a run may add a variant
    torch._dynamo.config.optimize_ddp = False  # blocks are small enough for gradients to be sent between them
    torch.fx.experimental._config.use_duck_shape = False  # two sizes may be equal by chance in the first batch


def compile_whole(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    prepare_compiler()
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def require_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, what: str) -> None:
    """Within what rounding in `dtype` explains. A model with broken weights is no fault of the fast path."""
    gap, size = float((found - expected).float().norm()), float(expected.float().norm())
    if expected.isfinite().all() and not gap <= (1e-3 if dtype == torch.float32 else 0.08) * size + 1e-6:
        raise Differs(f"{what} is {gap / max(size, 1e-30):.1%} off the plain path's")


def best_that_works(
    wanted: Tuning, check: Callable[[Tuning], None], work: str, give_up: Sequence[str] = ("graphs", "compiled")
) -> Tuning:
    """`check` compares a tuning with the plain path. Until it passes, fast paths are given up, the kernels last."""
    while wanted != PLAIN:
        try:
            check(wanted)
            break
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            path = next((path for path in give_up if getattr(wanted, path)), "kernels")
            wanted = wanted.without(path)
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            warn(f"{work} goes on without {_NAMES[path]}, and is slower: the check at start-up failed ({reason})")
    return wanted
