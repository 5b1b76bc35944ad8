"""An argument that is a tuple or list of tensors. Each member counts as an argument too, with a name like `xs[0]`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from flydsl.tracing.trace import member_name


def is_tensor_tuple(value: Any) -> bool:
    """Whether it is a tuple or a list that has tensors, and nothing else."""
    if not isinstance(value, tuple | list) or not value:
        return False
    return all(isinstance(member, torch.Tensor) for member in value)


def members_of(name: str, value: Any) -> dict[str, Any]:
    """Each name is also the expression that gives the member."""
    return {member_name(name, position): member for position, member in enumerate(value)}


def with_members(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With each tuple of tensors followed by its members."""
    found = {}
    for name, value in arguments.items():
        found[name] = value
        if is_tensor_tuple(value):
            found |= members_of(name, value)
    return found


def is_record(value: Any) -> bool:
    """Whether it is an instance of a frozen dataclass that has fields."""
    options = vars(type(value)).get("__dataclass_params__")
    fields = dataclasses.fields(value) if options and options.frozen else ()
    return bool(fields) and all(hasattr(value, each.name) for each in fields)


def with_fields(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As `with_members`, and with each record followed by its fields."""
    found = {}
    for name, value in with_members(arguments).items():
        found[name] = value
        if is_record(value):
            found |= with_fields(
                {f"{name}.{each.name}": getattr(value, each.name) for each in dataclasses.fields(value)}
            )
    return found


def named_tensors(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in with_members(arguments).items() if isinstance(value, torch.Tensor)}


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those among some arguments, and the members of those that are tuples of tensors, in order."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif is_tensor_tuple(value):
            found += value
    return found
