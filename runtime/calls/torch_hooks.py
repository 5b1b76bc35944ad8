"""The private parts of torch that its own compiler's generated code uses, because the public ways are slow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_guards: Any = torch._C._dynamo.guards


class Extent(NamedTuple):
    """One size or stride among those of a call's tensors."""

    tensor: int
    part: str  # "size" or "stride"
    axis: int


def same_geometry(tensors: Sequence[torch.Tensor], varying: Collection[Extent] = ()) -> Callable[..., bool]:
    """Whether other tensors have these ones' classes, types, devices, dispatch keys, and all extents that do not vary.

    The keys include the thread's own, so a dispatch mode, a trace or autocast makes a difference. No tensor is kept.
    """
    identities = list(map(id, tensors))
    firsts = list(map(identities.index, identities))
    distinct = sorted(set(firsts))

    def fixed(index: int, part: str) -> list[int | None]:
        values = getattr(tensors[index], part)()
        return [None if Extent(index, part, axis) in varying else value for axis, value in enumerate(values)]

    check: Callable[..., bool] = _guards.TensorGuards(
        *(tensors[index] for index in distinct),
        dynamic_dims_sizes=[fixed(index, "size") for index in distinct] if varying else None,
        dynamic_dims_strides=[fixed(index, "stride") for index in distinct] if varying else None,
    ).check
    if len(distinct) == len(tensors):
        return check
    # torch's guard refuses a tensor that it is given twice.
    names = [f"tensor{index}" for index in range(len(tensors))]
    repeats = "".join(f"{name} is {names[first]} and " for name, first in zip(names, firsts) if name != names[first])
    once_each = ", ".join(names[index] for index in distinct)
    with_repeats: Callable[..., bool] = eval(
        f"lambda {', '.join(names)}: {repeats}check({once_each})", {"check": check}
    )
    return with_repeats


def function_modes() -> list[Any]:
    """Those that torch's functions now go through."""
    count = torch._C._len_torch_function_stack() if torch._C._is_torch_function_mode_enabled() else 0
    return list(map(torch._C._get_function_stack_at, range(count)))


@contextlib.contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    def replace(modes: Sequence[Any]) -> None:
        for _ in range(torch._C._len_torch_function_stack()):
            torch._C._pop_torch_function_stack()
        for each in modes:
            torch._C._push_on_torch_function_stack(each)

    before = list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))
    replace([each for each in before if each is not mode])
    try:
        yield
    finally:
        replace(before)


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


def guard_identity(value: object) -> None:
    """Has `torch.compile` trace again for another object. Its own guard of a function overlooks the closure."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_guard_identity)


def _guard_identity(frame: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    variable = frame.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    elif not variable.is_python_constant():
        frame.graph_break("a flydsl launch uses a function or object that the compiled code makes: make it beforehand")
