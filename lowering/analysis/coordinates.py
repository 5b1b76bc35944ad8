"""Where in its operands an op finds the element at given coordinates: integers, arrays or symbolic indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl.ir import Op, Value, ops
from flydsl.layouts import Layout, Shape


def numeric_coordinates(layout: Layout, threads: Any) -> list[Any]:
    """For each axis, where the registers of an array of threads lie along it."""
    registers = np.indices(layout.registers, sparse=True)
    return [layout.coordinate(axis, threads, index) for axis, index in enumerate(registers)]


def first_threads(count: int, rank: int) -> Any:
    """Their numbers, on an axis in front of those of a tile's registers."""
    return np.arange(count).reshape(-1, *[1] * rank)


def row_major(position: Sequence[Any], shape: Sequence[int]) -> Any:
    total = 0
    for coordinate, size in zip(position, shape):
        total = total * size + coordinate
    return total


def source_coordinates(op: Op, operand: Value, coordinates: Sequence[Any]) -> list[Any]:
    """For a rearrangement, or an op that broadcasts its operands. An axis of size 1 may get the plain integer 0."""
    match op:
        case ops.Reshape():
            return _reshape(operand.shape, op.shape, coordinates)
        case ops.Permute():
            return [coordinates[op.order.index(axis)] for axis in range(len(coordinates))]
        case ops.Slice():
            found = list(coordinates)
            found[op.axis] = found[op.axis] * op.positions.step + op.positions.start
            return found
    return [0 if size == 1 else position for size, position in zip(operand.shape, coordinates)]


def _reshape(old: Shape, new: Shape, coordinates: Sequence[Any]) -> list[Any]:
    """Works through the smallest groups of axes with equal products, so that untouched axes stay simple."""
    found: list[Any] = [0] * len(old)
    pending = [(size, position) for size, position in zip(new, coordinates) if size > 1]
    linear = 0  # the position within the group so far
    covered = 1  # the group's size
    for axis in reversed(range(len(old))):
        while covered % old[axis]:
            size, position = pending.pop()
            linear = position * covered + linear
            covered *= size
        if covered == old[axis]:
            found[axis] = linear
            linear = 0
            covered = 1
        elif old[axis] > 1:
            found[axis] = linear % old[axis]
            linear = linear // old[axis]
            covered //= old[axis]
    return found
