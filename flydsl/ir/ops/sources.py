"""The ops that have no operands."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir.graph import Op, Type, require


class Constant(Op):
    """A scalar."""

    value: int  # for a float, its bits
    dtype: DType

    def result_types(self) -> list[Type]:
        low, high = self.dtype.integer_range
        require(low <= self.value <= high, "the value fits the type")
        return [Type(self.dtype)]


class Iota(Op):
    """0, 1, 2 and so on."""

    size: int

    def result_types(self) -> list[Type]:
        return [Type(dtypes.i32, (self.size,))]


class ReadParameter(Op):
    """One of the kernel's scalar parameters. Of an integer, the launch guarantees the limits and the divisor.

    A float that is passed as f64 may be read as f32 too.
    """

    number: int
    dtype: DType
    limits: tuple[int, int] = (0, 0)
    divisor: int = 1

    def result_types(self) -> list[Type]:
        return [Type(self.dtype)]


class BlockId(Op):
    """The block's position along one axis of the grid."""

    axis: int

    def result_types(self) -> list[Type]:
        return [Type(dtypes.i64)]


class NumBlocks(Op):
    """The grid's size along one axis."""

    axis: int

    def result_types(self) -> list[Type]:
        return [Type(dtypes.i64)]
