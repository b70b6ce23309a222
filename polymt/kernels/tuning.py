"""Which fast paths are in use, and how one that fails steps aside."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from polymt.console import warn
from polymt.kernels import cpu


@dataclass(frozen=True)
class Tuning:
    kernels: bool = False  # polymt's own, in C or Triton
    compiled: bool = False  # by torch.compile; it needs `kernels`
    graphs: bool = False  # work of a fixed shape is replayed as a CUDA graph; it needs `kernels`

    def without_last(self) -> tuple[str, "Tuning"]:
        """The name of the most delicate fast path, and what is left without it."""
        if self.graphs:
            return "CUDA graphs", replace(self, graphs=False)
        return ("compilation", replace(self, compiled=False)) if self.compiled else ("polymt's kernels", PLAIN)


PLAIN = Tuning()


class Differs(Exception):
    """A fast path's result is not the plain one's."""


def has_kernels(device: torch.device) -> bool:
    if device.type == "cuda":  # Triton multiplies tiles on Ampere and later
        return find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8
    return cpu.library() is not None


def require_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, what: str) -> None:
    """Within what rounding in `dtype` explains. A model with broken weights is no fault of the fast path."""
    gap, size = float((found - expected).float().norm()), float(expected.float().norm())
    if expected.isfinite().all() and not gap <= (1e-3 if dtype == torch.float32 else 0.08) * size + 1e-6:
        raise Differs(f"{what} is {gap / max(size, 1e-30):.1%} off the plain path's")


def best_that_works(wanted: Tuning, check: Callable[[Tuning], None], work: str) -> Tuning:
    """`check` compares a tuning with the plain path. Fast paths are given up one by one until it passes."""
    while wanted != PLAIN:
        try:
            check(wanted)
            break
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers fail in many ways
            name, wanted = wanted.without_last()
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            warn(f"{work} goes on without {name}, and is slower: the check at start-up failed ({reason})")
    return wanted
