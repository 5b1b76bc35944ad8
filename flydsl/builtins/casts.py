"""`.to` and `.view`, and the implicit conversions."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins.operands import constant, elementwise, natural_dtype
from flydsl.dtypes import DType, f32
from flydsl.errors import CompileError
from flydsl.tile import Operand, Tile, emit


def convert(x: Operand, dtype: DType) -> Tile:
    dtype = dtypes.as_dtype(dtype)
    if not isinstance(x, Tile):
        natural_dtype(x)
        return constant(x, dtype)
    if x.dtype is dtype:
        return x
    if x.dtype.is_float and x.dtype is not f32:
        return convert(elementwise("cast", [x], f32), dtype)
    if dtype is dtypes.bool:
        return x != 0
    if dtype.is_float and dtype is not f32 and x.dtype is not f32:
        return elementwise("cast", [_to_f32_for_rounding(x)], dtype)
    return elementwise("cast", [x], dtype)


def _to_f32_for_rounding(x: Tile) -> Tile:
    """An integer as f32, rounded to odd if inexact, so that narrowing it further still rounds only once."""
    nearest = convert(x, f32)
    if x.dtype.bits <= 16:
        return nearest
    unsigned = dtypes.UNSIGNED[x.dtype.bits]
    magnitude = abs(x).view(unsigned)
    rounded = convert(abs(nearest), unsigned)
    too_large = (rounded > magnitude) | (abs(nearest) >= 2.0**unsigned.bits)
    return (nearest.view(dtypes.u32) - too_large | (too_large | (rounded != magnitude))).view(f32)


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
        return elementwise("bitcast", [x], dtype)
    *leading, last = x.shape or (1,)
    if x.dtype.bits > dtype.bits:
        parts = emit("unpack", [x.reshape(*leading, last, 1)], dtype, (*leading, last, x.dtype.bits // dtype.bits))
        return parts.reshape(*leading, -1)
    ratio = dtype.bits // x.dtype.bits
    if last % ratio:
        raise CompileError(f"to view {x.dtype} as {dtype}, the last axis must be a multiple of {ratio}, not {last}")
    whole = emit("pack", [x.reshape(*leading, -1, ratio)], dtype, (*leading, last // ratio, 1))
    return whole.reshape(*leading, -1)
