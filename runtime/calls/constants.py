"""When two values of a `fly.Constexpr` are the same kernel. Python's `==` does not say: 1 equals 1.0 and True."""

from __future__ import annotations

import enum
from typing import Any

import torch

from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.objects import anatomy, holders
from flydsl.runtime.calls.symbols import Symbol

OWN_IDENTITY = frozenset({int, bool, str, type(None), DType})  # equal values of these types are the same


class _Itself:
    """Equal to another that wraps the very same object, which need not be hashable."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._value is self._value


def identity(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Equal for values that trace alike. Raises TypeError for one that cannot be a constant."""
    kind = type(value)
    if kind in OWN_IDENTITY:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if issubclass(kind, tuple) and not kind.__dictoffset__:  # first, as every warm launch asks
        return kind, *[identity(item, within) for item in value]
    if kind is Symbol:
        return int, int(value)
    if anatomy.is_value(value):
        return kind, repr(value)
    if isinstance(value, torch.Tensor):
        raise TypeError("a tensor's contents are not known at compile time")
    if id(value) in within:
        return within.index(id(value))
    within = (*within, id(value))
    if kind is list:
        return kind, *[identity(item, within) for item in value]
    if isinstance(value, list | tuple | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        return kind, *[identity(item, within) for item in items], _state(value, within)
    if hasattr(kind, "__dataclass_fields__"):
        return kind, _state(value, within)
    hash(value)
    equality: Any = kind.__eq__
    is_itself = equality is object.__eq__ or isinstance(value, type | enum.Enum)
    return (kind, value) if is_itself else (kind, value, _state(value, within), _text(value))


def _state(value: Any, within: tuple[int, ...]) -> tuple[Any, ...]:
    """Every attribute, whether or not the class compares it."""
    attributes = anatomy.attributes_of(value) or {}
    if slots := anatomy.slots_of(value):
        attributes = attributes | holders.Fields(value, "", slots).read().as_dict()
    fields = getattr(type(value), "__dataclass_fields__", ())
    found = []
    for name, item in attributes.items():
        try:
            found.append((name, identity(item, within)))
        except (TypeError, CompileError):
            if name in fields:
                raise
            found.append((name, _Itself(item)))
    return tuple(found)


def _text(value: Any) -> str | None:
    """A number that is written in C, such as a Decimal, has no attributes to tell 1.0 from 1.00."""
    return repr(value) if hasattr(type(value), "__float__") else None
