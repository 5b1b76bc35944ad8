"""Evaluates an access's indices symbolically before there are layouts, to see how it lies in memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from flydsl.ir import Op, Value
from flydsl.lowering.analysis import integers
from flydsl.lowering.analysis.accesses import buffer_of, indices_of, shape_of, view_of, view_parts
from flydsl.lowering.analysis.affine import Affine, Atom
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.verifier import ELEMENTWISE, REARRANGEMENTS

VECTOR_BITS = 128
_ATOMIC_BITS = 32  # 16-bit floats go in pairs
_MAX_DEPTH = 40


class Probe:
    def __init__(self, vector_atomics: bool = False) -> None:
        self._vector_atomics = vector_atomics
        self._known: dict[Hashable, Affine] = {}
        self._varies: dict[Atom, bool] = {}  # whether an atom differs between the elements of a tile

    def element(self, value: Value, coordinates: Sequence[Affine | int], depth: int = 0) -> Affine:
        position = tuple(Affine() + coordinate for coordinate in coordinates)
        key = value, position
        if key not in self._known:
            found = self._evaluate(value, position, depth) if depth < _MAX_DEPTH else None
            if found is not None and max(found.depth, len(found.terms)) > _MAX_DEPTH:
                found = None
            self._known[key] = found or self._unknown(*value.dtype.integer_range, varies=bool(value.shape))
        return self._known[key]

    def _unknown(self, low: int, high: int, divisor: int = 1, varies: bool = False) -> Affine:
        made = Affine.leaf("opaque", (), low, high, divisor)
        self._varies.update((atom, varies) for atom, _ in made.terms)
        return made

    def _evaluate(self, value: Value, position: tuple[Affine, ...], depth: int) -> Affine | None:
        op = value.op
        if op is None:  # an iteration's number, taken to be modest, or a carried value
            return self._unknown(0, 1 << 20) if value is value.block.arguments[0] else None
        if op.name == "constant":
            return Affine(op.attrs["value"])
        if op.name == "iota":
            return position[0]
        if op.name == "parameter":
            return self._unknown(op.attrs["limits"][0], op.attrs["limits"][1], op.attrs["divisor"])
        if op.name in ("block_id", "num_blocks"):
            return self._unknown(0, (1 << 31) - 1)
        if op.name not in ELEMENTWISE | REARRANGEMENTS | {"with_layout"}:
            return None
        if not all(operand.dtype.is_integer for operand in op.operands):
            return None
        operands = [self.element(v, source_coordinates(op, v, position), depth + 1) for v in op.operands]
        return integers.fold(op.name, value.dtype, operands) if op.name in ELEMENTWISE - {"broadcast"} else operands[0]

    def indices(self, access: Op, coordinates: Sequence[Affine | int]) -> list[Affine]:
        return [self.element(index, source_coordinates(access, index, coordinates)) for index in indices_of(access)]

    def offset(self, access: Op, coordinates: Sequence[Affine | int]) -> Affine:
        """In elements."""
        start, _, _, strides = view_parts(view_of(access))
        steps = zip(self.indices(access, coordinates), strides)
        return sum((index * self.element(stride, ()) for index, stride in steps), self.element(start, ()))

    def distance(self, access: Op, axis: int, position: int) -> int | None:
        """How far the element at `position` along an axis is from the first, if that is a constant."""
        origin = [0] * len(shape_of(access))
        gap = self.offset(access, [*origin[:axis], position, *origin[axis + 1 :]]) - self.offset(access, origin)
        return None if gap.terms else gap.constant

    def widest(self, access: Op) -> int:
        """The most bits that one instruction of this kind moves."""
        if access.name != "atomic":
            return VECTOR_BITS
        is_plain_sum = access.attrs["kind"] == "add" and not access.attrs["used"] and access.result.dtype.is_float
        is_wide = self._vector_atomics and is_plain_sum and buffer_of(access).space == "global"
        return VECTOR_BITS if is_wide else _ATOMIC_BITS

    def vector(self, access: Op, axis: int) -> int:
        """How many neighbours along an axis one aligned instruction can move."""
        shape, bits = shape_of(access), access.operands[0].dtype.bits
        if shape[axis] == 1 or self.distance(access, axis, 1) != 1:
            return 1
        width = min(self.widest(access), 8 * buffer_of(access).alignment) // bits
        for size, index in zip(view_parts(view_of(access))[2], indices_of(access)):
            if access.attrs["check"] and index.shape and index.shape[axis] > 1:
                along = [self.element(index, [step * (a == axis) for a in range(len(shape))]) for step in (0, 1)]
                if along[0] != along[1]:  # a vector must not straddle the end of this axis
                    width = math.gcd(width, self.element(size, ()).divisor)
        while width > 1:
            first = self.anywhere(shape)
            first[axis] = self._unknown(0, (shape[axis] - 1) // width, varies=True) * width
            start = self.offset(access, first)
            first[axis] += width - 1
            if start.divisor % width == 0 and self.offset(access, first) == start + (width - 1):
                break
            width //= 2
        return max(width, 1)

    def anywhere(self, shape: Sequence[int]) -> list[Affine]:
        return [self._unknown(0, size - 1, varies=True) for size in shape]

    def pattern(self, access: Op) -> tuple[Hashable, bool] | None:
        """A key, such that accesses with equal keys and layouts give each element of memory to one same thread.

        It exists when each axis of the tile walks an axis of the view, from a start that all threads share. The flag
        says that the key holds only within one iteration of a loop, because the start is not a whole number of tiles.
        """
        shape = shape_of(access)
        coordinates = self.anywhere(shape)
        unused = {axis: position for axis, position in enumerate(coordinates) if position.terms}
        key: list[Hashable] = []
        fragile = False
        for index in self.indices(access, coordinates):
            axis = next((a for a, position in unused.items() if not self.varies(index - position)), None)
            if axis is None and self.varies(index):
                return None
            start = Affine() if axis is None else index - unused.pop(axis)
            loose = axis is not None and start.divisor % shape[axis] != 0
            key.append((axis, start if loose else None))
            fragile |= loose and bool(start.terms)
        return None if unused else ((access.operands[0], shape, tuple(key)), fragile)

    def varies(self, index: Affine) -> bool:
        for atom, _ in index.terms:
            if atom not in self._varies:
                self._varies[atom] = any(isinstance(part, Affine) and self.varies(part) for part in atom.arguments)
        return any(self._varies[atom] for atom, _ in index.terms)
