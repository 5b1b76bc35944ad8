"""The private parts of torch that its own compiler's generated code uses, because the public ways are slow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo  # which imports the compiler only when it is called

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


@_disable_dynamo
def _untraced(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def between_graphs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `torch.compile` to trace in place of a call that it cannot."""
    torch._dynamo.graph_break(msg="a flydsl kernel is launched outside an op: wrap its launch in @fly.op")
    return _untraced(function, args, kwargs)
