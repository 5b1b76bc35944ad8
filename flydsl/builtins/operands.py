"""Brings literals and tiles to a common type and rank."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Value, builder, ops
from flydsl.layouts import Shape
from flydsl.tile import Operand, Tile, emit


def is_literal(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def is_static_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def static_integer(value: Any, what: str) -> int:
    if isinstance(value, Tile):
        raise CompileError(f"{what} must be known at compile time{_how_to_know(value)}")
    if not is_static_integer(value):
        raise CompileError(f"{what} must be an integer, not {value!r}")
    return int(value)


def static_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise CompileError(f"{what} must be True or False at compile time, not {value!r}")
    return value


def _how_to_know(value: Tile) -> str:
    op = value._value.op
    if isinstance(op, ops.ReadParameter):
        argument, part, _, axis = builder.current().program.parameters[op.number]
        if part == "value":
            return f": annotate the parameter {argument} as fly.Constexpr"
        if part == "size":
            return f", and {argument}.shape[{axis}] is not: pass it as a fly.Constexpr argument"
    return ": make it a fly.Constexpr argument or a literal"


def count_axes(rank: int) -> str:
    return "1 axis" if rank == 1 else f"{rank} axes"


def static_shape(shape: Any) -> Shape:
    sizes = tuple(static_integer(size, "a size") for size in (shape if isinstance(shape, Sequence) else [shape]))
    if any(size < 1 for size in sizes):
        raise CompileError(f"sizes must be at least 1, got {sizes}")
    return sizes


def static_axis(axis: Any, rank: int) -> int:
    number = static_integer(axis, "an axis")
    if not -rank <= number < rank:
        raise CompileError(f"there is no axis {number} among {count_axes(rank)}")
    return number % rank


def natural_dtype(value: object) -> DType:
    """A tile's type, or the type that a literal takes when nothing else decides."""
    if isinstance(value, Tile):
        return value.dtype
    if isinstance(value, bool | np.bool_):
        return dtypes.bool
    if isinstance(value, numbers.Integral):
        return dtypes.i32 if -(1 << 31) <= int(value) < 1 << 31 else dtypes.i64
    if isinstance(value, numbers.Real):
        return dtypes.f32
    raise CompileError(f"expected a tile or a number, got {_describe(value)}")


def is_tensor(value: object) -> bool:
    """Whether it is a `fly.Tensor`, whose module builds on this one."""
    return hasattr(value, "_view")


def _describe(value: Any) -> str:
    if is_tensor(value):
        return "a tensor, which is neither a pointer nor its elements: index it, as in x[row, cols]"
    if hasattr(value, "data_ptr"):
        return "a torch tensor from outside the kernel: pass it as an argument, and index that"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def constant(value: Any, dtype: DType) -> Tile:
    if dtype.is_float:
        return emit(ops.Constant(dtypes.encode(float(value), dtype), dtype))
    low, high = dtype.integer_range
    if natural_dtype(value).is_float or not low <= int(value) <= high:
        raise CompileError(f"{value!r} does not fit in {dtype}: convert the other value with .to(...)")
    return emit(ops.Constant(int(value), dtype))


def as_tile(value: Operand) -> Tile:
    return value if isinstance(value, Tile) else constant(value, natural_dtype(value))


def common_dtype(values: Sequence[Operand]) -> DType:
    """Literals are weak: they take the type of the tiles beside them, unless that is of a lower kind."""
    strong = [value.dtype for value in values if isinstance(value, Tile)]
    weak = [natural_dtype(value) for value in values if not isinstance(value, Tile)]
    dtype = (strong or weak)[0]
    for other in strong or weak:
        dtype = dtypes.promote(dtype, other)
    for other in weak:
        if dtype is dtypes.bool or (other.is_float and not dtype.is_float):
            dtype = other
    return dtype


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise CompileError(f"shapes {' and '.join(str(s) for s in shapes if s)} do not broadcast together") from None


def with_rank(tile: Tile, rank: int) -> Tile:
    """Adds leading axes. Scalars need none."""
    if tile.ndim in (0, rank):
        return tile
    return emit(ops.Reshape(tile._value, (1,) * (rank - tile.ndim) + tile.shape))


def aligned(*tiles: Tile) -> list[Value]:
    """As the operands of an elementwise op, which have one rank and broadcast together."""
    rank = len(broadcast_shape([tile.shape for tile in tiles]))
    return [with_rank(tile, rank)._value for tile in tiles]
