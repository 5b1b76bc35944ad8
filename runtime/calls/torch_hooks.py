"""The private parts of torch that its own compiler's generated code uses, because the public ways are slow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_guards: Any = torch._C._dynamo.guards


def same_geometry(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether distinct tensors have these ones' classes, types, devices, sizes, strides and dispatch keys.

    The keys include the thread's own, so a dispatch mode, a trace or autocast makes a difference. No tensor is kept.
    """
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Takes sizes, strides and a type, and allocates on the current device of that kind."""
    allocate: Callable[..., torch.Tensor] = getattr(_guards, f"_empty_strided_{device.type}")
    return allocate


def constant_in_graphs(function: Function) -> Function:
    """`torch.compile` runs such a function, and keeps its answer, in place of tracing it.

    This is all that `torch.compiler.assume_constant_result` does, once it has spent seconds on importing the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
