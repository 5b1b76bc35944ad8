"""Operators, and the other exact elementwise functions. Floats of 16 bits are computed in f32 and rounded back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from flydsl import dtypes
from flydsl.builtins.casts import convert
from flydsl.builtins.operands import aligned, as_tile, common_dtype, natural_dtype
from flydsl.builtins.remainders import exact_remainder
from flydsl.dtypes import DType, f32, f64
from flydsl.errors import CompileError
from flydsl.ir import builder, ops
from flydsl.ir.instructions import Instruction
from flydsl.tile import Operand, Tile, emit

__all__ = [
    "abs",
    "cdiv",
    "ceil",
    "clamp",
    "copysign",
    "floor",
    "fma",
    "fmax",
    "fmin",
    "isinf",
    "isnan",
    "maximum",
    "minimum",
    "round",
    "sqrt",
    "trunc",
    "where",
]

_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_ON_BOOLS: dict[ops.BinaryKind, ops.BinaryKind] = {"min": "and", "max": "or"}


def arithmetic_dtype(values: Sequence[Operand]) -> DType:
    dtype = common_dtype(values)
    if dtype.is_storage_only:
        raise CompileError(f"there is no arithmetic on {dtype}: convert first, as in .to(fly.f32)")
    return dtype


def float_dtype(values: Sequence[Operand]) -> DType:
    dtype = arithmetic_dtype(values)
    return dtype if dtype.is_float else f32


def widened(values: Sequence[Operand], dtype: DType) -> list[Tile]:
    """For a 16-bit float, f32: so a literal or an integer is not first rounded to 16 bits."""
    return [convert(value, dtypes.working(dtype)) for value in values]


def compare(kind: ops.CompareKind, a: Operand, b: Operand) -> Tile:
    dtype = arithmetic_dtype([a, b])
    # A literal is rounded like the tile, so that `x == 0.1` finds what `x[i] = 0.1` stored.
    rounded = [value if isinstance(value, Tile) else convert(value, dtype) for value in (a, b)]
    x, y = aligned(*widened(rounded, dtypes.i32 if dtype is dtypes.bool else dtype))
    return emit(ops.Compare(kind, x, y))


def binary(kind: ops.BinaryKind, a: Operand, b: Operand) -> Tile:
    if kind in ("shl", "shr"):
        return _shift(kind, a, b)
    dtype = float_dtype([a, b]) if kind == "div" else arithmetic_dtype([a, b])
    if kind in _BITWISE and dtype.is_float:
        raise CompileError(f"{_BITWISE[kind]} needs integers or bools, not {dtype}: .view(...) gives a float's bits")
    if dtype is dtypes.bool:
        kind = _ON_BOOLS.get(kind, kind)
        if kind not in _BITWISE:
            dtype = dtypes.i32
    x, y = widened([a, b], dtype)
    if dtype.is_float and kind in ("floordiv", "mod"):
        quotient, remainder = _float_divmod(x, y)
        return (remainder if kind == "mod" else quotient).to(dtype)
    return emit(ops.Binary(kind, *aligned(x, y))).to(dtype)


def _shift(kind: ops.BinaryKind, value: Operand, count: Operand) -> Tile:
    """The result has the type of the shifted value, whatever the count's."""
    if natural_dtype(value).is_float or natural_dtype(count).is_float:
        raise CompileError(f"{_BITWISE[kind]} needs integers: .view(...) gives a float's bits")
    dtype = arithmetic_dtype([value] if isinstance(value, Tile) else [value, count])
    if dtype is dtypes.bool:
        dtype = dtypes.i32
    if kind == "shl" and dtype.bits < 32:
        _warn_of_lost_bits(dtype, count)
    if not isinstance(count, Tile):
        count = count if 0 <= count < dtype.bits else dtype.bits
    elif count.dtype.bits > dtype.bits:
        count = where((count >= 0) & (count < dtype.bits), count, dtype.bits)
    return emit(ops.Binary(kind, *aligned(convert(value, dtype), convert(count, dtype))))


def _warn_of_lost_bits(dtype: DType, count: Operand) -> None:
    """torch and Triton widen a value to its count's type, so their users expect the high bits to be kept."""
    if count.dtype.bits > dtype.bits if isinstance(count, Tile) else count >= dtype.bits:
        builder.warn(
            f"a shift of {dtype} gives {dtype}, and drops the bits above {dtype.bits}: to keep them, convert the value "
            f"first with .to(fly.i32); if that is meant, convert the count with .to(fly.{dtype})"
        )


def _float_divmod(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """Python's results, with an exact remainder."""
    truncated = copysign(where(abs(a) < abs(b), a, exact_remainder(abs(a), abs(b))), a)
    truncated = where((b == 0) | isnan(b) | ~(abs(a) < float("inf")), float("nan"), truncated)
    crosses = (truncated != 0) & ((truncated < 0) != (b < 0))
    quotient = (a - truncated) / b - crosses
    whole = floor(quotient)
    whole = where(quotient == 0, copysign(0.0, a / b), whole + (quotient - whole > 0.5))
    return where(b == 0, a / b, whole), copysign(where(crosses, truncated + b, truncated), b)


def unary(kind: ops.UnaryKind, x: Operand) -> Tile:
    dtype = arithmetic_dtype([x])
    if dtype is dtypes.bool:
        raise CompileError("- and abs need a number, not a bool: ~ negates a mask")
    (wide,) = widened([x], dtype)
    return emit(ops.Unary(kind, wide._value)).to(dtype)


def invert(x: Tile) -> Tile:
    if x.dtype.is_float:
        raise CompileError(f"~ needs integers or bools, not {x.dtype}")
    if x.dtype is dtypes.bool:
        return x ^ True
    every_bit = -1 if x.dtype.kind == "int" else x.dtype.integer_range[1]
    return x ^ every_bit


def execute(instruction: Instruction, *values: Operand) -> Tile:
    """Runs a hardware instruction on each element. The values are converted to the types that it takes."""
    arguments = [convert(value, dtype) for value, dtype in zip(values, instruction.operands, strict=True)]
    return emit(ops.Execute(instruction, aligned(*arguments)))


def _on_float(kind: ops.UnaryKind, x: Operand) -> Tile:
    dtype = float_dtype([x])
    return emit(ops.Unary(kind, convert(x, dtypes.working(dtype))._value)).to(dtype)


def _rounding(kind: ops.UnaryKind, x: Operand) -> Tile:
    return _on_float(kind, x) if natural_dtype(x).is_float else as_tile(x)


def floor(x: Operand) -> Tile:
    return _rounding("floor", x)


def ceil(x: Operand) -> Tile:
    return _rounding("ceil", x)


def trunc(x: Operand) -> Tile:
    return _rounding("trunc", x)


def round(x: Operand) -> Tile:
    """To the nearest whole number, ties to even."""
    return _rounding("round", x)


def absolute(x: Operand) -> Tile:
    return unary("abs", x)


abs = absolute  # bundles know it by the longer name


def sqrt(x: Operand) -> Tile:
    """Correctly rounded."""
    return _on_float("sqrt", x)


def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """`a * b + c` with one rounding in f32 or f64. The compiler never fuses the two on its own."""
    dtype = float_dtype([a, b, c])
    return emit(ops.Fma(*aligned(*widened([a, b, c], dtype)))).to(dtype)


def minimum(a: Operand, b: Operand) -> Tile:
    """NaN if either is NaN."""
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Tile:
    """NaN if either is NaN."""
    return binary("max", a, b)


def fmin(a: Operand, b: Operand) -> Tile:
    """The other one if one is NaN."""
    return binary("fmin" if common_dtype([a, b]).is_float else "min", a, b)


def fmax(a: Operand, b: Operand) -> Tile:
    """The other one if one is NaN."""
    return binary("fmax" if common_dtype([a, b]).is_float else "max", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Tile:
    return minimum(maximum(x, low), high)


def copysign(magnitude: Operand, sign: Operand) -> Tile:
    dtype = float_dtype([magnitude, sign])
    x, y = widened([magnitude, sign], dtype)
    word = dtypes.UNSIGNED[x.dtype.bits]
    sign_bit = 1 << word.bits - 1
    return (x.view(word) & sign_bit - 1 | y.view(word) & sign_bit).view(x.dtype).to(dtype)


def _as_wide_float(x: Operand) -> Tile:
    return convert(x, f64 if natural_dtype(x) is f64 else f32)


def isnan(x: Operand) -> Tile:
    wide = _as_wide_float(x)
    return wide != wide


def isinf(x: Operand) -> Tile:
    return abs(_as_wide_float(x)) == float("inf")


def as_mask(mask: Operand, what: str) -> Tile:
    if natural_dtype(mask) is not dtypes.bool:
        raise CompileError(f"{what} must be bool, not {natural_dtype(mask)}: compare it, as in `x != 0`")
    return as_tile(mask)


def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    """`a` where the condition holds, and `b` elsewhere."""
    dtype = common_dtype([a, b])
    return emit(ops.Select(*aligned(as_mask(condition, "a condition"), convert(a, dtype), convert(b, dtype))))


@overload
def cdiv(a: int, b: int) -> int: ...  # type: ignore[overload-overlap]
@overload
def cdiv(a: Operand, b: Operand) -> Tile: ...
def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up. Also works on the host, for grids."""
    if not isinstance(a, Tile) and not isinstance(b, Tile):
        return -(-a // b)
    return a // b + (a % b != 0)
