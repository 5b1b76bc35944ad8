"""Where in its operands an op finds the element at given coordinates: integers, arrays or symbolic indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl.ir import Op, Value
from flydsl.layouts import Layout, Shape


def numeric_coordinates(layout: Layout, threads: Any) -> list[Any]:
    """For each axis, where the registers of an array of threads lie along it."""
    return [
        layout.coordinate(axis, threads, index) for axis, index in enumerate(np.indices(layout.registers, sparse=True))
    ]


def source_coordinates(op: Op, operand: Value, coordinates: Sequence[Any]) -> list[Any]:
    """For an elementwise op or a rearrangement. An axis of size 1 may get the plain integer 0."""
    if op.name == "reshape":
        return _reshape(operand.shape, op.result.shape, coordinates)
    if op.name == "permute":
        return [coordinates[op.attrs["order"].index(axis)] for axis in range(len(coordinates))]
    if op.name == "slice":
        axis, start, step = op.attrs["axis"], op.attrs["start"], op.attrs["step"]
        return [position * step + start if index == axis else position for index, position in enumerate(coordinates)]
    return [0 if size == 1 else position for size, position in zip(operand.shape, coordinates)]


def _reshape(old: Shape, new: Shape, coordinates: Sequence[Any]) -> list[Any]:
    """Works through the smallest groups of axes with equal products, so that untouched axes stay simple."""
    found: list[Any] = [0] * len(old)
    pending = [(size, position) for size, position in zip(new, coordinates) if size > 1]
    linear, covered = 0, 1
    for axis in reversed(range(len(old))):
        while covered % old[axis]:
            size, position = pending.pop()
            linear, covered = position * covered + linear, covered * size
        if covered == old[axis]:
            found[axis], linear, covered = linear, 0, 1
        elif old[axis] > 1:
            found[axis], linear, covered = linear % old[axis], linear // old[axis], covered // old[axis]
    return found
