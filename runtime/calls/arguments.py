"""Checks a launch's arguments, and works out what the kernel is specialised on."""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch

from flydsl import dtypes
from flydsl.builtins.tensor import Tensor
from flydsl.dtypes import DType
from flydsl.ir import Parameter
from flydsl.lowering.target import Target
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.constants import identity
from flydsl.tracing.trace import Constant, Kind, ScalarKind, TensorKind

T = TypeVar("T")
Constexpr = Annotated[T, "flydsl.Constexpr"]
"""Marks an argument as a Python value that the kernel is compiled for, as in `D: fly.Constexpr[int]`."""

Role = Literal["tensor", "int", "float", "bool", "constant", "any"]
Grid = tuple[int, int, int]

_EXPECTED = {"tensor": "a torch.Tensor", "int": "an int", "float": "a float", "bool": "a bool"}

# For keywords that are given to a launch, or as options, out of Triton's habit.
HINTS = {
    "num_warps": "set the block's size with @fly.kernel(threads=N) or kernel.options(threads=N), at 32 to a warp",
    "num_stages": "each loop has its own, as in fly.range(n, stages=3)",
    "maxnreg": "limit the registers with @fly.kernel(max_registers=N)",
    **{
        name: f"write kernel.options({name}=...)[grid](...)"
        for name in ("threads", "blocks_per_sm", "max_registers", "dependent_launch")
    },
}


def role_of(parameter: inspect.Parameter) -> Role:
    """Annotations may be objects or, with postponed evaluation, their text."""
    annotation = parameter.annotation
    text = annotation.__name__ if annotation in (int, float, bool, Tensor) else str(annotation)
    if "Constexpr" in text:
        return "constant"
    plain = text.replace("typing.", "").removeprefix("Optional[").removesuffix("]").removesuffix(" | None")
    roles: dict[str, Role] = {"Tensor": "tensor", "int": "int", "float": "float", "bool": "bool"}
    return roles.get(plain.rpartition(".")[2], "any")


def classify(roles: Mapping[str, Role], arguments: Mapping[str, Any]) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    first_at: dict[int, str] = {}
    for name, value in arguments.items():
        role = roles[name]
        if value is None or role == "constant":
            kinds[name] = _constant(name, value)
        elif isinstance(value, torch.Tensor) and role in ("tensor", "any"):
            kinds[name] = _tensor_kind(name, value, first_at)
        else:
            kinds[name] = _scalar_kind(name, role, value)
    return kinds


def constants_of(kinds: Mapping[str, Kind]) -> list[Any]:
    return [kind.value for kind in kinds.values() if isinstance(kind, Constant)]


def _constant(name: str, value: Any) -> Constant:
    try:
        return Constant(dtypes.as_dtype(value) if isinstance(value, torch.dtype) else value, identity(value))
    except TypeError as error:
        raise TypeError(
            f"{name} is a fly.Constexpr and must be hashable, got {type(value).__name__}: {error}"
        ) from None


def _scalar_kind(name: str, role: Role, value: Any) -> ScalarKind:
    if isinstance(value, bool | np.bool_) and role in ("bool", "any"):
        return ScalarKind(dtypes.bool)
    if isinstance(value, numbers.Integral) and role in ("int", "any"):
        number = int(value)
        if not -(1 << 63) <= number < 1 << 63:
            raise ValueError(f"{name} must fit in 64 bits, got {value}")
        return ScalarKind(dtypes.i32 if -(1 << 31) <= number < 1 << 31 else dtypes.i64, 1 if number % 16 else 16)
    if isinstance(value, numbers.Real) and role in ("float", "any"):
        return ScalarKind(dtypes.f32)
    expected = _EXPECTED.get(role, "a tensor, a number or None, unless it is annotated as fly.Constexpr")
    raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def _element_type(name: str, tensor: torch.Tensor) -> DType:
    if (dtype := dtypes.BY_TORCH_NAME.get(str(tensor.dtype))) is None:
        raise TypeError(f"{name} must have one of the types {', '.join(dtypes.BY_NAME)}, got {tensor.dtype}")
    return dtype


def _geometry(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Sizes and strides in elements. One of torch's FP4 elements is two of ours."""
    sizes = list(tensor.shape)
    strides = list(tensor.stride())
    if tensor.dtype is torch.float4_e2m1fn_x2:
        sizes[-1] = 2 * sizes[-1]
        strides = [*(2 * stride for stride in strides[:-1]), 1]
    return sizes, strides


def span_bytes(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _address(tensor: torch.Tensor) -> int:
    """Meta tensors all start at zero, so each of their storages is given a stretch of its own."""
    if tensor.is_meta and tensor.numel():
        return int(tensor.untyped_storage()._cdata << 64) + int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def overlaps(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory from each tensor's first element to its last have a byte in common."""
    dry_run.forbid_replay("it asks whether tensors overlap")
    (start, lower), (later, upper) = sorted([(_address(a), a), (_address(b), b)], key=lambda pair: pair[0])
    return later < start + span_bytes(lower) and upper.numel() > 0 and a.device == b.device


def _tensor_kind(name: str, tensor: torch.Tensor, first_at: dict[int, str]) -> TensorKind:
    dtype = _element_type(name, tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{name} must be a plain strided tensor, not a sparse, nested or lazily negated one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which has no memory of its own: "
            "to use a kernel under torch.compile or with tensor subclasses, wrap its launch in @fly.op"
        )
    if dtype is dtypes.f4e2m1 and (not tensor.ndim or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1)):
        raise ValueError(f"{name} holds FP4 pairs, so its last axis must have stride 1, got strides {tensor.stride()}")
    address = _address(tensor)
    if address % tensor.element_size():
        raise ValueError(
            f"{name} starts at an address that is not a multiple of its {tensor.element_size()}-byte elements"
        )
    sizes, strides = _geometry(tensor)
    vector = 128 // dtype.bits
    least = max(8 // dtype.bits, 1)

    def divisor(number: int) -> int:
        return least if number % vector else vector

    return TensorKind(
        dtype,
        # Only along a stride of 1 can a size make or break a vector. Other sizes, such as token counts, are free.
        tuple(divisor(size) if stride == 1 else 1 for size, stride in zip(sizes, strides)),
        tuple(None if stride == 1 else divisor(stride) for stride in strides),
        aligned=address % 16 == 0,
        small=max(span_bytes(tensor), *sizes, *strides, 0) < 1 << 31,
        aliases=first_at.setdefault(address, name) if address else name,
    )


def device_of(kernel: str, arguments: Mapping[str, Any]) -> torch.device:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    if not tensors:
        raise ValueError(f"{kernel} needs at least one tensor argument, to say which device it runs on")
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise ValueError(
                f"{name} is on {other}, but {first} is on {device}: {kernel} needs its tensors on one device"
            )
    return device


def slot_value(slot: Parameter, arguments: Mapping[str, Any]) -> Any:
    value = arguments[slot.argument]
    if slot.is_geometry:
        return _geometry(value)[slot.part == "stride"][slot.axis]
    return value.data_ptr() if slot.part == "pointer" else float(value) if slot.dtype.is_float else int(value)


def check_grid(grid: Any, target: Target, threads: int) -> Grid:
    if callable(grid):
        raise TypeError("the grid must be an int or a tuple of ints, not a function: work it out before the launch")
    try:
        sizes = [operator.index(size) for size in (grid if isinstance(grid, tuple | list) else [grid])]
    except TypeError:
        raise TypeError(f"the grid must be an int or a tuple of up to three ints, got {grid!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"the grid must have one to three sizes, none negative, got {grid!r}")
    x, y, z = [*sizes, 1, 1][:3]
    limits = (min(target.max_grid[0], target.max_grid_threads // threads), *target.max_grid[1:])
    if min(sizes) and any(size > limit for size, limit in zip(sizes, limits)):
        raise ValueError(f"the grid {grid!r} is past the limit of {limits} on {target.name}")
    return x, y, z
