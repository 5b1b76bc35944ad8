"""Masks that every wave can check whole, by itself."""

from __future__ import annotations

import math

from flydsl.ir import Value, ops

_MAX_ELEMENTS = 256
_MAX_DEPTH = 16


def is_always_true(mask: Value) -> bool:
    return isinstance(mask.op, ops.Constant) and mask.op.value == 1


def small_parts(mask: Value) -> list[Value] | None:
    """Small tiles that are all true just when the mask is, such as one for its rows and one for its columns.

    None if there are no such parts, or if they depend on more than coordinates and scalars.
    """
    if math.prod(mask.shape) <= _MAX_ELEMENTS:
        return [mask] if _is_formula(mask, 0) else None
    op = mask.op
    if isinstance(op, ops.Broadcast | ops.Reshape | ops.Permute):
        return small_parts(op.x)
    if isinstance(op, ops.Binary) and op.kind == "and":
        first = small_parts(op.a)
        second = small_parts(op.b)
        return first + second if first and second else None
    return None


def _is_formula(value: Value, depth: int) -> bool:
    op = value.op
    if not value.shape or isinstance(op, ops.Iota):
        return True
    if depth == _MAX_DEPTH or not isinstance(op, ops.Elementwise | ops.Rearrangement):
        return False
    return all(_is_formula(operand, depth + 1) for operand in op.operands)
