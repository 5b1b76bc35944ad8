"""The sizes in an op's signature, such as `cdiv(N, 2) + 1`."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}


class Operation(NamedTuple):
    name: str  # "cdiv", or a function of Python's `operator`
    left: Size
    right: Size


Size = int | str | Operation  # a string is a name


def evaluate(size: Size, known: Mapping[str, Any]) -> Any:
    """What is known may be torch's symbolic integers."""
    if isinstance(size, str):
        return known[size]
    if not isinstance(size, Operation):
        return size
    left = evaluate(size.left, known)
    right = evaluate(size.right, known)
    if size.name in ("cdiv", "floordiv") and right == 0:
        raise ValueError(f"the size {describe(size)} divides by zero")
    if size.name == "cdiv":
        rounding = right - 1 if right > 0 else right + 1
        return (left + rounding) // right
    return getattr(operator, size.name)(left, right)


def describe(size: Size, nested: bool = False) -> str:
    if not isinstance(size, Operation):
        return str(size)
    if size.name == "cdiv":
        return f"cdiv({describe(size.left)}, {describe(size.right)})"
    text = f"{describe(size.left, nested=True)} {_SYMBOLS[size.name]} {describe(size.right, nested=True)}"
    return f"({text})" if nested else text


def names_in(size: Size) -> set[str]:
    if isinstance(size, Operation):
        return names_in(size.left) | names_in(size.right)
    return {size} if isinstance(size, str) else set()
