"""The ops that move a tile's elements about, or combine them."""

from __future__ import annotations

import math
from typing import Literal

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir.function import Function
from flydsl.ir.graph import Op, Type, Value, require
from flydsl.ir.ops.elementwise import common_shape
from flydsl.layouts import Layout, Shape

Combiner = Literal["add", "mul", "min", "max", "fmin", "fmax"]
Precision = Literal["exact", "tf32"]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    require(0 <= axis < len(shape), "the tile has that axis")
    return (*shape[:axis], size, *shape[axis + 1 :])


def _accumulated(x: Value) -> DType:
    require(x.dtype.bits >= 32, "the elements have at least 32 bits")
    return x.dtype


class Rearrangement(Op):
    """Each element of the result is one of the operand's."""

    x: Value


class Reshape(Rearrangement):
    """The elements keep their row-major order."""

    shape: Shape

    def result_types(self) -> list[Type]:
        require(math.prod(self.shape) == math.prod(self.x.shape), "the number of elements stays")
        return [Type(self.x.dtype, self.shape)]


class Permute(Rearrangement):
    """Axis i of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    def result_types(self) -> list[Type]:
        require(sorted(self.order) == list(range(len(self.x.shape))), "the order names each axis once")
        return [Type(self.x.dtype, tuple(self.x.shape[axis] for axis in self.order))]


class Slice(Rearrangement):
    """The elements at some positions along an axis. Where those lie outside the operand, the result is arbitrary."""

    axis: int
    positions: range

    def result_types(self) -> list[Type]:
        return [Type(self.x.dtype, _resized(self.x.shape, self.axis, len(self.positions)))]


class Pack(Op):
    """The bits along the last axis become one element."""

    x: Value
    dtype: DType

    def result_types(self) -> list[Type]:
        require(self.x.shape and self.x.shape[-1] * self.x.dtype.bits == self.dtype.bits, "a row fills one element")
        return [Type(self.dtype, (*self.x.shape[:-1], 1))]


class Unpack(Op):
    """The one element on the last axis becomes several."""

    x: Value
    dtype: DType

    def result_types(self) -> list[Type]:
        require(self.x.shape[-1:] == (1,), "the last axis has one element")
        return [Type(self.dtype, (*self.x.shape[:-1], self.x.dtype.bits // self.dtype.bits))]


class WithLayout(Op):
    """The same tile, held as the author says."""

    x: Value
    layout: Layout

    def result_types(self) -> list[Type]:
        require(len(self.layout.axes) == len(self.x.shape), "the layout has the tile's rank")
        return [self.x.type]


class Reduce(Op):
    """The axis stays, with size 1."""

    x: Value
    axis: int
    kind: Combiner

    def result_types(self) -> list[Type]:
        return [Type(_accumulated(self.x), _resized(self.x.shape, self.axis, 1))]


class Combining(Op):
    """Combines tiles of one shape along an axis, in order, with a function that is associative."""

    tiles: list[Value]
    captured: list[Value]
    axis: int
    combine: Function  # of an element of each tile from the left, one of each from the right, and what is captured

    @property
    def shape(self) -> Shape:
        return self.tiles[0].shape

    def result_types(self) -> list[Type]:
        types = [tile.dtype for tile in self.tiles]
        require(all(tile.shape == self.shape for tile in self.tiles), "the tiles have one shape")
        require(0 <= self.axis < len(self.shape), "the tiles have that axis")
        require(not any(value.shape for value in self.captured), "only scalars are captured")
        arguments = [*types, *types, *(value.dtype for value in self.captured)]
        require(self.combine.argument_dtypes == arguments, "the function takes two elements of each tile")
        require(self.combine.result_dtypes == types, "the function gives one element of each tile")
        return [tile.type for tile in self.tiles]


class ReduceWith(Combining):
    """The axis stays, with size 1."""

    def result_types(self) -> list[Type]:
        return [Type(dtype, _resized(shape, self.axis, 1)) for dtype, shape in super().result_types()]


class Scan(Combining):
    """Each result includes its own element."""

    reverse: bool  # it runs from the last position to the first, which is then the rightmost


class Dot(Op):
    """`start + a @ b.T`, where both operands are [..., rows, depth]. Side 0 is `a`, and side 1 is `b`.

    A scale is [..., rows, groups]. Once it is planned, `start` may have one more axis in front, of partial sums.
    """

    a: Value
    b: Value
    start: Value
    a_scale: Value | None
    b_scale: Value | None
    compute: DType  # in which the products are exact; i8 for bytes of either sign
    swapped: bool = False  # the author sees the transpose of the result
    precision: Precision = "exact"

    @property
    def sum_dtype(self) -> DType:
        return dtypes.i32 if self.compute.is_integer else dtypes.working(self.compute)

    @property
    def sides(self) -> tuple[Value, Value]:
        return self.a, self.b

    @property
    def depth(self) -> int:
        return self.a.shape[-1]

    @property
    def scales(self) -> dict[int, Value]:
        """By side, for those that have one."""
        return {side: scale for side, scale in enumerate((self.a_scale, self.b_scale)) if scale is not None}

    @property
    def groups(self) -> dict[int, int]:
        """How many elements share a scale, for the same sides."""
        return {side: self.depth // scale.shape[-1] for side, scale in self.scales.items()}

    def result_types(self) -> list[Type]:
        a, b = self.a.shape, self.b.shape
        require(len(a) == len(b) >= 2 and a[-1] == b[-1], "the operands have one rank and one depth")
        product = (*common_shape([a[:-2], b[:-2]]), a[-2], b[-2])
        require(product in (self.start.shape, self.start.shape[1:]), "the start has the product's shape")
        require(self.start.dtype in (dtypes.f32, self.sum_dtype), "the start is f32, or of the sums' type")
        for side, scale in self.scales.items():
            require(scale.shape[:-1] == self.sides[side].shape[:-1], "a scale has its operand's rows")
            require(self.depth % scale.shape[-1] == 0, "its groups divide the depth")
        return [self.start.type]
