"""Checks a launch's arguments, and works out what the kernel is specialised on."""

from __future__ import annotations

import inspect
import numbers
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import torch
from typing_extensions import TypeVar

from flydsl import dtypes
from flydsl.builtins.tensor import Tensor
from flydsl.dtypes import DType
from flydsl.ir import Parameter
from flydsl.runtime.calls.constants import identity
from flydsl.runtime.calls.tensors import Strided, address_of, geometry_of, span_bytes
from flydsl.runtime.calls.tuples import members_of
from flydsl.tracing.trace import SHORT_AXIS, Constant, Kind, ScalarKind, TensorKind, TupleKind

T = TypeVar("T", default=Any)
Constexpr = Annotated[T, "flydsl.Constexpr"]
"""Marks an argument as a Python value that the kernel is compiled for, as in `D: fly.Constexpr[int]`."""

Role = Literal["tensor", "tensors", "int", "float", "bool", "constant", "any"]

VECTOR_BYTES = 16  # the widest access. A kernel is specialised on whether each address is a multiple of it
INTEGER_DIVISOR = 16  # and on whether each integer argument is a multiple of this
I32_LIMIT = 1 << 31
_I64_LIMIT = 1 << 63
_STRIDE_LIMIT = 1 << 40  # in bytes, of a copy engine

_ROLES: dict[str, Role] = {"Tensor": "tensor", "int": "int", "float": "float", "bool": "bool"}  # by the annotation
_TENSORS = re.compile(r"([\w.]*\.)?(tuple|list|Tuple|List|Sequence)\[[^|]*\bTensor\b[^|]*\]")
_EXPECTED = {
    "tensor": "a torch.Tensor",
    "tensors": "a tuple or list of tensors",
    "int": "an int",
    "float": "a float",
    "bool": "a bool",
    "any": "a tensor, a tuple or list of tensors, a number or None, unless it is annotated as fly.Constexpr",
}


def role_of(parameter: inspect.Parameter) -> Role:
    """Annotations may be objects or, with postponed evaluation, their text."""
    annotation = parameter.annotation
    text = annotation.__name__ if annotation in (int, float, bool, Tensor) else str(annotation)
    if "Constexpr" in text:
        return "constant"
    text = text.replace("typing.", "")
    required = text[len("Optional[") : -1] if text.startswith("Optional[") else text.removesuffix(" | None")
    if _TENSORS.fullmatch(required):
        return "tensors"
    unqualified = required.rpartition(".")[2]
    return _ROLES.get(unqualified, "any")


def classify(roles: Mapping[str, Role], arguments: Mapping[str, Any]) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    first_at: dict[int, str] = {}  # the first argument at each address
    for name, value in arguments.items():
        role = roles[name]
        if value is None or role == "constant":
            kinds[name] = _constant(name, value)
        elif isinstance(value, torch.Tensor) and role in ("tensor", "any"):
            kinds[name] = _tensor_kind(name, value, first_at)
        elif _is_meant_as_tensors(role, value):
            kinds[name] = TupleKind(len(value))
            for member, tensor in members_of(name, value).items():
                if not isinstance(tensor, torch.Tensor):
                    raise TypeError(f"{member} must be a torch.Tensor, got {type(tensor).__name__}")
                kinds[member] = _tensor_kind(member, tensor, first_at)
        else:
            kinds[name] = _scalar_kind(name, role, value)
    return kinds


def _is_meant_as_tensors(role: Role, value: Any) -> bool:
    """A tuple of nothing but numbers is more likely a constant that lacks its annotation."""
    if not isinstance(value, tuple | list):
        return False
    has_a_tensor = any(isinstance(member, torch.Tensor) for member in value)
    return role == "tensors" or (role == "any" and (has_a_tensor or not value))


def constants_of(kinds: Mapping[str, Kind]) -> list[Any]:
    return [kind.value for kind in kinds.values() if isinstance(kind, Constant)]


def _constant(name: str, value: Any) -> Constant:
    try:
        traced = dtypes.as_dtype(value) if isinstance(value, torch.dtype) else value
        return Constant(traced, identity(value))
    except TypeError as error:
        raise TypeError(
            f"{name} is a fly.Constexpr and must be hashable, got {type(value).__name__}: {error}"
        ) from None


def _scalar_kind(name: str, role: Role, value: Any) -> ScalarKind:
    if isinstance(value, bool | np.bool_) and role in ("bool", "any"):
        return ScalarKind(dtypes.bool)
    if isinstance(value, numbers.Integral) and role in ("int", "any"):
        return integer_kind(name, int(value))
    if isinstance(value, numbers.Real) and role in ("float", "any"):
        return ScalarKind(dtypes.f32)
    raise TypeError(f"{name} must be {_EXPECTED[role]}, got {type(value).__name__}")


def integer_kind(name: str, number: Any) -> ScalarKind:
    if not -_I64_LIMIT <= number < _I64_LIMIT:
        raise ValueError(f"{name} must fit in 64 bits with a sign, got {number}")
    passed_as = dtypes.i32 if -I32_LIMIT <= number < I32_LIMIT else dtypes.i64
    divisor = INTEGER_DIVISOR if number % INTEGER_DIVISOR == 0 else 1
    return ScalarKind(passed_as, divisor)


def _element_type(name: str, tensor: torch.Tensor) -> DType:
    dtype = dtypes.BY_TORCH_NAME.get(str(tensor.dtype))
    if dtype is None:
        raise TypeError(f"{name} must have one of the types {', '.join(dtypes.BY_NAME)}, got {tensor.dtype}")
    if dtype in (dtypes.i4, dtypes.u4):
        raise TypeError(
            f"{name} is a {tensor.dtype}, which does not say how it is packed: "
            f"pass its bytes or words, and write {name}.view(fly.{dtype}) in the kernel"
        )
    return dtype


def _check_memory(name: str, tensor: torch.Tensor) -> None:
    """That a pointer, sizes and strides describe it."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{name} must be a plain strided tensor, not a sparse, nested or lazily negated one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which has no memory of its own: "
            "to use a kernel under torch.compile or with tensor subclasses, wrap its launch in @fly.op"
        )
    if tensor.dtype is torch.float4_e2m1fn_x2 and not _has_contiguous_rows(tensor):
        raise ValueError(f"{name} holds FP4 pairs, so its last axis must have stride 1, got strides {tensor.stride()}")
    if address_of(tensor) % tensor.element_size():
        raise ValueError(
            f"{name} starts at an address that is not a multiple of its {tensor.element_size()}-byte elements"
        )


def _has_contiguous_rows(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 0 and (tensor.stride(-1) == 1 or tensor.shape[-1] <= 1)


def _tensor_kind(name: str, tensor: torch.Tensor, first_at: dict[int, str]) -> TensorKind:
    dtype = _element_type(name, tensor)
    _check_memory(name, tensor)
    address = address_of(tensor)
    return TensorKind(
        dtype,
        aligned=address % VECTOR_BYTES == 0,
        aliases=first_at.setdefault(address, name) if address else name,
        **geometry_kind(tensor, dtype),
    )


def geometry_kind(tensor: Strided, dtype: DType) -> dict[str, Any]:
    """The fields of a `TensorKind` that follow from the sizes and strides."""
    sizes, strides = geometry_of(tensor)
    in_a_vector = 8 * VECTOR_BYTES // dtype.bits
    in_a_byte = max(8 // dtype.bits, 1)

    def divisor(number: int) -> int:
        return in_a_vector if number % in_a_vector == 0 else in_a_byte

    return {
        # Only along a stride of 1 can a size make or break a vector. Other sizes, such as token counts, may be any.
        "size_divisors": tuple(divisor(size) if stride == 1 else 1 for size, stride in zip(sizes, strides)),
        "stride_divisors": tuple(None if stride == 1 else divisor(stride) for stride in strides),
        "small": all(number < I32_LIMIT for number in (span_bytes(tensor), *sizes, *strides)),
        "short_axes": _has_short_axes(tensor),
    }


def _has_short_axes(tensor: Strided) -> bool:
    """Then a copy engine can describe it, however large it is in all."""
    sizes, _ = geometry_of(tensor)
    has_near_rows = all(stride * tensor.element_size() < _STRIDE_LIMIT for stride in tensor.stride())
    return has_near_rows and all(size < SHORT_AXIS for size in sizes)


def device_of(kernel: str, arguments: Mapping[str, Any]) -> torch.device:
    devices = {name: value.device for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    if not devices:
        raise ValueError(f"{kernel} needs at least one tensor argument, to say which device it runs on")
    first = next(iter(devices))
    for name, device in devices.items():
        if device != devices[first]:
            raise ValueError(
                f"{name} is on {device}, but {first} is on {devices[first]}: {kernel} needs its tensors on one device"
            )
    return devices[first]


def parameter_value(parameter: Parameter, arguments: Mapping[str, Any]) -> Any:
    """What a launch with these arguments, and their members, passes for one parameter of the compiled kernel."""
    argument = arguments[parameter.argument]
    match parameter.part:
        case "pointer":
            return argument.data_ptr()
        case "size":
            return geometry_of(argument).sizes[parameter.axis]
        case "stride":
            return geometry_of(argument).strides[parameter.axis]
        case "value":
            return float(argument) if parameter.dtype.is_float else int(argument)


def parameter_format(parameter: Parameter) -> str:
    """Its letter for `struct`. A long has 64 bits on Linux, and packs in half the time of a pointer or a long long."""
    is_wide = parameter.dtype.bits == 64
    if parameter.dtype.is_float:
        return "d" if is_wide else "f"
    return "l" if is_wide else "i"
