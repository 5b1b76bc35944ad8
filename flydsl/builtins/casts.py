"""`.to` and `.view`, and the implicit conversions."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins.operands import constant, natural_dtype
from flydsl.dtypes import DType, f32, f64
from flydsl.errors import CompileError
from flydsl.ir import builder, ops
from flydsl.tile import Operand, Tile, emit


def convert(x: Operand, dtype: DType) -> Tile:
    dtype = dtypes.as_dtype(dtype)
    if not isinstance(x, Tile):
        natural_dtype(x)
        return constant(x, dtype)
    if x.dtype is dtype:
        return x
    if x.dtype.is_float and not x.dtype.is_wide_float:
        return convert(emit(ops.Cast(x._value, f32)), dtype)
    if dtype is dtypes.bool:
        return (convert(x, dtypes.i8) if x.dtype.is_storage_only else x) != 0
    if x.dtype is f64 and dtype.is_float and dtype is not f32:
        x = _rounded_to_odd(x)
    if dtype is f64 and x.dtype is f32 and isinstance(x._value.op, ops.ReadParameter):
        return _as_it_was_given(x._value.op)
    return emit(ops.Cast(x._value, dtype))


def _rounded_to_odd(x: Tile) -> Tile:
    """An f64 as an f32 whose last bit is set if it is inexact, so that narrowing it further still rounds only once."""
    nearest = convert(x, f32)
    back = convert(nearest, f64)
    truncated = nearest.view(dtypes.u32) - (abs(back) > abs(x))
    return (truncated | (back != x)).view(f32)


def _as_it_was_given(read: ops.ReadParameter) -> Tile:
    """A float argument is an f32 until it meets an f64. The launch then passes all of its bits."""
    parameters = builder.current().program.parameters
    parameters[read.number] = parameters[read.number]._replace(dtype=f64)
    return emit(ops.ReadParameter(read.number, f64))


def convert_losslessly(x: Operand, dtype: DType, destination: str) -> Tile:
    if isinstance(x, Tile) and not dtypes.holds_exactly(dtype, x.dtype):
        raise CompileError(
            f"{destination} holds {dtype}, and would lose precision of this {x.dtype} value: "
            f"convert it first with .to(fly.{dtype})"
        )
    return convert(x, dtype)


def reinterpret(x: Tile, dtype: DType) -> Tile:
    dtype = dtypes.as_dtype(dtype)
    if x.dtype is dtype:
        return x
    if dtypes.bool in (dtype, x.dtype):
        raise CompileError("bool has no bits to reinterpret: use .to(...)")
    if x.dtype.bits == dtype.bits:
        return emit(ops.Bitcast(x._value, dtype))
    *leading, last = x.shape or (1,)
    if x.dtype.bits > dtype.bits:
        parts = emit(ops.Unpack(x.reshape(*leading, last, 1)._value, dtype))
        return parts.reshape(*leading, -1)
    ratio = dtype.bits // x.dtype.bits
    if last % ratio:
        raise CompileError(f"to view {x.dtype} as {dtype}, the last axis must be a multiple of {ratio}, not {last}")
    whole = emit(ops.Pack(x.reshape(*leading, -1, ratio)._value, dtype))
    return whole.reshape(*leading, -1)
