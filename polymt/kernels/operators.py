"""Making a kernel one of torch's operators, so that `torch.compile` calls it without looking inside."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def as_operator(function: Callable[..., Any], empty_result: Callable[..., Any], writes: Sequence[str] = ()) -> Any:
    """`empty_result` gives tensors of the result's sizes for the same arguments. `writes` names any that change."""
    name = function.__name__.lstrip("_")
    # Not `custom_op`, whose first call imports the compiler, which takes seconds.
    torch.library.define(f"polymt::{name}", torch.library.infer_schema(function, mutates_args=writes))
    torch.library.impl(f"polymt::{name}", ["cpu", "cuda"], function)
    torch.library.register_fake(f"polymt::{name}", empty_result)
    return getattr(torch.ops.polymt, name).default
