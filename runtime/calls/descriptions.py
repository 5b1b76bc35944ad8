"""Describes a call's arguments in the few types that a node of `torch.compile`'s graph can take, and rebuilds them.

A description is a tensor, a number or another plain value; or a tuple of a tag and its parts.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flydsl.dtypes import DType, as_dtype
from flydsl.runtime.calls.torch_hooks import constant_in_graphs, guard_identity

_PLAIN = (torch.Tensor, torch.SymInt, torch.SymBool, int, str, type(None), torch.dtype, torch.device)
_UNCHANGING = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType)
_CAN_TRACE_VARS = torch.__version__ >= "2.12"  # before that, listing an object's attributes breaks the graph

_kept: dict[str, Any] = {}  # the objects that graphs refer to, by their names there
_names: dict[int, str] = {}


class Indescribable(Exception):
    """An object whose attributes `torch.compile` may have changed only in its own books."""


class KnownByName:
    """An object that graphs refer to.

    An older `torch.compile` passes such an object to a `constant_in_graphs` function only as its `self`.
    """

    @constant_in_graphs
    def _name_in_graphs(self) -> str:
        return _keep(self)


def describe(value: Any) -> Any:
    """`torch.compile` traces this, and so guards all that it reads."""
    if isinstance(value, DType):
        return "dtype", value.name
    if isinstance(value, _UNCHANGING):
        return by_identity(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, (float, torch.SymFloat)):
        return fixed(value)
    kind = type(value)
    if kind is dict:
        return ("dict", *[describe(pair) for pair in value.items()])
    if kind is list:
        return ("list", *[describe(item) for item in value])
    if kind is tuple or kind is torch.Size:
        return ("tuple", *[describe(item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ("named tuple", by_identity(kind), *[describe(item) for item in value])
    if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.eq:
        return ("dataclass", by_identity(kind), describe(_attributes(value)))
    raise Indescribable


def _attributes(instance: Any) -> dict[str, Any]:
    kind = type(instance)
    has_only_fields = kind.__dataclass_params__.frozen and not hasattr(kind, "__post_init__")
    if hasattr(kind, "__slots__") or (has_only_fields and not _CAN_TRACE_VARS):
        return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {name: getattr(instance, name) for name in instance.__dict__}


def by_identity(value: Any) -> tuple[str, str]:
    value = fixed(value)
    return "object", value._name_in_graphs() if isinstance(value, KnownByName) else _keep(value)


def fixed(value: Any) -> Any:
    """Has `torch.compile` guard that it is the same number, or else the same object, in each call."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) and not isinstance(value, enum.Enum):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    guard_identity(value)
    return value


@constant_in_graphs
def _keep(value: Any) -> str:
    """Its name is the same in every run of a program, so that torch's caches serve the next."""
    if id(value) not in _names:
        name = f"{getattr(value, '__qualname__', type(value).__qualname__)}#{len(_kept)}"
        _kept[name] = value
        _names[id(value)] = name
    return _names[id(value)]


def variables_in(value: Any) -> list[Any]:
    """Its tensors and symbolic integers."""
    found: list[Any] = []
    with_slots(describe(value), found)
    return found


def map_variables(function: Callable[[Any], Any], value: Any) -> Any:
    """With the function applied to each of its tensors and symbolic integers."""
    variables: list[Any] = []
    description = with_slots(describe(value), variables)
    return rebuild(description, list(map(function, variables)))


def with_slots(description: Any, values: list[Any]) -> Any:
    """Moves what changes from call to call, which is tensors and symbolic integers, to the end of `values`."""
    if isinstance(description, tuple):
        return tuple(with_slots(part, values) for part in description)
    if isinstance(description, torch.SymBool):
        return bool(description)
    if not isinstance(description, torch.Tensor | torch.SymInt):
        return description
    values.append(description)
    return "slot", len(values) - 1


def rebuild(description: Any, values: Sequence[Any]) -> Any:
    """What was described, with the `values` in its slots."""
    if type(description) is not tuple:
        return description
    tag = description[0]
    if tag == "slot":
        return values[description[1]]
    if tag == "dtype":
        return as_dtype(description[1])
    if tag == "object":
        return _kept[description[1]]
    parts = [rebuild(part, values) for part in description[1:]]
    match tag:
        case "tuple":
            return tuple(parts)
        case "list":
            return parts
        case "dict":
            return dict(parts)
        case "named tuple":
            return tuple.__new__(parts[0], parts[1:])
    kind, attributes = parts
    instance = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance
