"""What `torch.compile` must know of a launch or a tuned call, worked out from its symbolic arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from flydsl.runtime.calls.descriptions import map_variables

_UNKNOWN_SIZE = 256  # stands for one that depends on data


class Effects(NamedTuple):
    written: Sequence[torch.Tensor]
    reports: bool = False  # it prints, asserts or raises, and so must run even if it writes nothing
    still_hold: Callable[[], bool] = lambda: True


class Callee(Protocol):
    """What a node of a compiled graph calls."""

    __name__: str
    _remedy: str  # for a write that its effects did not have

    def _effects(self, /, *args: Any, **kwargs: Any) -> Effects: ...

    def _run(self, /, *args: Any, **kwargs: Any) -> None: ...


def specialised(value: Any) -> Any:
    """With each symbolic integer's present value. The graph is compiled again when one of those changes."""
    return map_variables(lambda each: int(each) if isinstance(each, torch.SymInt) else each, value)


def example_of(value: Any) -> Any:
    """With meta tensors and integers like this call's. It holds the graph to nothing."""
    return map_variables(_example, value)


def _example(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return _UNKNOWN_SIZE if value.node.hint is None else int(value.node.hint)
    if not isinstance(value, torch.Tensor):
        return value
    sizes = [_example(size) for size in value.shape]
    strides = [_example(stride) for stride in value.stride()]
    offset = _example(value.storage_offset())
    room = offset + sum(size * stride for size, stride in zip(sizes, strides)) + 1
    return torch.empty(room, dtype=value.dtype, device="meta").as_strided(sizes, strides, offset)
