"""Evaluates an access's indices symbolically before there are layouts, to see how it lies in memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.ir import Value, ops
from flydsl.lowering.analysis import integers
from flydsl.lowering.analysis.affine import Affine, Atom
from flydsl.lowering.analysis.coordinates import source_coordinates

VECTOR_BITS = 128
_ATOMIC_BITS = 32  # 16-bit floats go in pairs
_MAX_DEPTH = 40
_MODEST_ITERATIONS = 1 << 20
_MAX_BLOCKS = (1 << 31) - 1


class Pattern(NamedTuple):
    """Accesses with equal keys and equal layouts give each element of memory to one same thread."""

    key: Hashable
    is_fragile: bool  # it holds only within one iteration of a loop, as the start is not a whole number of tiles


class Probe:
    def __init__(self, vector_atomics: bool = False, is_exact: bool = False) -> None:
        """Unless it `is_exact`, it takes loops to be of modest length, so that their counters fit 32 bits."""
        self._most_iterations = dtypes.i64.integer_range[1] if is_exact else _MODEST_ITERATIONS
        self._vector_atomics = vector_atomics
        self._known: dict[Hashable, Affine] = {}
        self._varies: dict[Atom, bool] = {}  # whether an atom differs between the elements of a tile

    def element(self, value: Value, coordinates: Sequence[Affine | int] = (), depth: int = 0) -> Affine:
        position = tuple(Affine() + coordinate for coordinate in coordinates)
        key = value, position
        if key not in self._known:
            found = self._evaluate(value, position, depth) if depth < _MAX_DEPTH else None
            if found is None or max(found.depth, len(found.terms)) > _MAX_DEPTH:
                found = self._unknown(*value.dtype.integer_range, varies=bool(value.shape))
            self._known[key] = found
        return self._known[key]

    def _unknown(self, low: int, high: int, divisor: int = 1, varies: bool = False) -> Affine:
        made = Affine.leaf("opaque", (), low, high, divisor)
        self._varies.update((atom, varies) for atom, _ in made.terms)
        return made

    def _evaluate(self, value: Value, position: tuple[Affine, ...], depth: int) -> Affine | None:
        op = value.op
        match op:
            case None if value is value.block.arguments[0]:
                return self._unknown(0, self._most_iterations)
            case ops.Constant():
                return Affine(op.value)
            case ops.Iota():
                return position[0]
            case ops.ReadParameter():
                return self._unknown(*op.limits, op.divisor)
            case ops.BlockId():
                return self._unknown(0, _MAX_BLOCKS)
            case ops.NumBlocks():
                return self._unknown(1, _MAX_BLOCKS)
            case ops.Rearrangement() | ops.WithLayout():
                return self.element(op.x, source_coordinates(op, op.x, position), depth + 1)
            case ops.Elementwise() if all(operand.dtype.is_integer for operand in op.operands):
                operands = [
                    self.element(each, source_coordinates(op, each, position), depth + 1) for each in op.operands
                ]
                return integers.fold(op, operands)
        return None

    def indices(self, access: ops.Addressing, coordinates: Sequence[Affine | int]) -> list[Affine]:
        return [self.element(index, source_coordinates(access, index, coordinates)) for index in access.indices]

    def offset(self, access: ops.Addressing, coordinates: Sequence[Affine | int]) -> Affine:
        """In elements."""
        indices = self.indices(access, coordinates)
        total = self.element(access.memory.offset)
        for index, stride in zip(indices, access.memory.strides):
            total += index * self.element(stride)
        return total

    def distance(self, access: ops.Addressing, axis: int, position: int) -> int | None:
        """How far the element at `position` along an axis is from the first, if that is a constant."""
        gap = self.offset(access, _along(access, axis, position)) - self.offset(access, _along(access, axis, 0))
        return None if gap.terms else gap.constant

    def widest(self, access: ops.Access) -> int:
        """The most bits that one instruction of this kind moves."""
        if not isinstance(access, ops.Atomic):
            return VECTOR_BITS
        is_plain_sum = access.kind == "add" and not access.returns_old and access.dtype.is_float
        has_vectors = self._vector_atomics and access.dtype is not dtypes.f64
        is_wide = has_vectors and is_plain_sum and access.buffer.space == "global"
        return VECTOR_BITS if is_wide else _ATOMIC_BITS

    def vector(self, access: ops.Access, axis: int) -> int:
        """How many neighbours along an axis one aligned instruction can move."""
        if access.shape[axis] == 1 or self.distance(access, axis, 1) != 1:
            return 1
        width = min(self.widest(access), 8 * access.buffer.alignment) // access.dtype.bits
        for size, index in zip(access.memory.sizes, access.indices):
            if access.check and self._moves_along(access, index, axis):  # a vector must not straddle the axis's end
                width = math.gcd(width, self.element(size).divisor)
        while width > 1 and not self._has_vectors(access, axis, width):
            width //= 2
        return max(width, 1)

    def _moves_along(self, access: ops.Access, index: Value, axis: int) -> bool:
        if not index.shape or index.shape[axis] == 1:
            return False
        return self.element(index, _along(access, axis, 0)) != self.element(index, _along(access, axis, 1))

    def _has_vectors(self, access: ops.Access, axis: int, width: int) -> bool:
        """Whether every run of `width` elements along the axis is aligned and contiguous."""
        position = self.anywhere(access.shape)
        position[axis] = self._unknown(0, (access.shape[axis] - 1) // width, varies=True) * width
        start = self.offset(access, position)
        position[axis] += width - 1
        return start.divisor % width == 0 and self.offset(access, position) == start + (width - 1)

    def anywhere(self, shape: Sequence[int]) -> list[Affine]:
        """Coordinates that stand for every element of a tile."""
        return [self._unknown(0, size - 1, varies=True) for size in shape]

    def pattern(self, access: ops.Access) -> Pattern | None:
        """There is one if each axis of the tile walks an axis of the view, from a start that all threads share."""
        if access.memory.may_overlap:
            return None
        coordinates = self.anywhere(access.shape)
        unused = {axis: position for axis, position in enumerate(coordinates) if position.terms}
        walks: list[tuple[int | None, Affine | None]] = []  # the tile's axis, and its start if that is not aligned
        is_fragile = False
        for index in self.indices(access, coordinates):
            axis = next((axis for axis, position in unused.items() if not self.varies(index - position)), None)
            if axis is None:
                if self.varies(index):
                    return None
                walks.append((None, None))
                continue
            start = index - unused.pop(axis)
            is_aligned = start.divisor % access.shape[axis] == 0
            walks.append((axis, None if is_aligned else start))
            is_fragile |= not is_aligned and bool(start.terms)
        return None if unused else Pattern((access.view, access.shape, tuple(walks)), is_fragile)

    def may_meet(self, first: ops.Access, second: ops.Access) -> bool:
        """Whether two accesses by one block might touch the same element."""
        if (first.buffer.space, first.buffer.aliases) != (second.buffer.space, second.buffer.aliases):
            return False
        if first.view is not second.view or first.memory.may_overlap or not (first.check and second.check):
            return True
        indices = (self.indices(access, self.anywhere(access.shape)) for access in (first, second))
        return all((a - b).low <= 0 <= (a - b).high for a, b in zip(*indices))

    def varies(self, index: Affine) -> bool:
        for atom, _ in index.terms:
            if atom not in self._varies:
                self._varies[atom] = any(isinstance(part, Affine) and self.varies(part) for part in atom.arguments)
        return any(self._varies[atom] for atom, _ in index.terms)


def _along(access: ops.Addressing, axis: int, position: int) -> list[int]:
    coordinates = [0] * len(access.shape)
    coordinates[axis] = position
    return coordinates
