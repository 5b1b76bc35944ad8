"""Arithmetic on symbolic integers. What does not stay symbolic takes instructions, no wider than its range needs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import ops
from flydsl.lowering.analysis import integers
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Scalars, as_field, extract, field, in_every_field, symbol, symbol_like

BITWISE: dict[str, Callable[[Reg, Reg], Reg]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

# An expression beyond these is data rather than an address, and gains nothing from staying symbolic.
_MAX_TERMS = 12
_MAX_DEPTH = 8


def bounded(scalars: Scalars, value: Affine) -> Affine:
    """The same number, worked out in a register if its expression has grown too large."""
    if len(value.terms) <= _MAX_TERMS and value.depth <= _MAX_DEPTH:
        return value
    return symbol_like(scalars.exact(value), value)


def compare(scalars: Scalars, kind: ops.CompareKind, a: Affine, b: Affine) -> Reg:
    match kind:
        case "lt":
            return scalars.less(a, b)
        case "le":
            return scalars.less_equal(a, b)
        case "eq":
            return scalars.equal(a, b)
        case "ne":
            return ~scalars.equal(a, b)


def apply(scalars: Scalars, op: ops.Unary | ops.Binary, operands: Sequence[Affine]) -> Affine:
    if folded := integers.fold(op, operands):
        return bounded(scalars, folded)
    kind = op.kind
    dtype = op.result.dtype
    a = operands[0]
    b = operands[-1]
    if kind == "shr" and b.constant > 0 and b.variable.low >= 0 and b.high < dtype.bits:
        return apply(scalars, op, [a, b.variable]) // (1 << b.constant)  # the fields of a word share one shift
    if kind == "xor" and dtype.bits < 32 and not b.terms and (packed := as_field(a, dtype.bits)):
        return field(packed.word ^ in_every_field(b.constant, dtype.bits), packed.shift, dtype)
    low, high = _range(kind, dtype, a, b)
    least, most = (dtypes.i32 if min(a.low, b.low) < 0 else dtypes.u32).integer_range
    is_narrow = dtype.bits <= 32 or (least <= min(a.low, b.low, low) and max(a.high, b.high, high) <= most)
    result = _instructions(scalars, kind, a, b, 32 if is_narrow else 64)
    if dtype.bits < 32 and kind in ("shl", "abs", "floordiv"):  # which can leave the type's range
        result = extract(result, 0, dtype.bits, signed=dtype.kind == "int")
    return symbol(result, low, high, _divisor(kind, a, b))


def _range(kind: str, dtype: DType, a: Affine, b: Affine) -> tuple[int, int]:
    match kind:
        case "min":
            return min(a.low, b.low), min(a.high, b.high)
        case "max":
            return max(a.low, b.low), max(a.high, b.high)
        case "and" if max(a.low, b.low) >= 0:
            return 0, min(value.high for value in (a, b) if value.low >= 0)
        case "or" | "xor" if min(a.low, b.low) >= 0:
            return 0, (1 << max(a.high, b.high).bit_length()) - 1
        case "shr" | "floordiv" if kind == "shr" or b.low >= 0:
            return min(a.low, 0), max(a.high, 0)
        case "mod":
            return min(b.low + 1, 0), max(b.high - 1, 0)
        case "abs" if a.low > dtype.integer_range[0]:
            return 0, max(-a.low, a.high)
    return dtype.integer_range


def _divisor(kind: str, a: Affine, b: Affine) -> int:
    if kind in ("min", "max"):
        return math.gcd(a.divisor, b.divisor)
    lowest_bit = b.divisor & -b.divisor
    return lowest_bit if kind == "and" and lowest_bit else 1


def _instructions(scalars: Scalars, kind: str, a: Affine, b: Affine, bits: int) -> Reg:
    x = scalars.integer(a, bits)
    y = scalars.integer(b, bits)
    match kind:
        case "and" | "or" | "xor":
            return BITWISE[kind](x, y)
        case "min" | "max":
            return x.call(f"arith.{kind}{'si' if min(a.low, b.low) < 0 else 'ui'}", y)
        case "abs":
            return x.call("arith.maxsi", x.like(0) - x)
        case "shr" if a.low < 0:
            return x.call("arith.shrsi", y.call("arith.minui", bits - 1))
        case "shl" | "shr":
            if bits == 64 and not b.fits(32):  # NVPTX folds the test below into a shift by the count's low 32 bits
                y = y.call("arith.minui", bits)
                b = symbol(y.resize(32), 0, bits)
            return scalars.inside(b, bits).select(x << y if kind == "shl" else x >> y, 0)
    quotient, remainder = _divide(scalars, a, b, bits)
    return remainder if kind == "mod" else quotient


def _divide(scalars: Scalars, a: Affine, b: Affine, bits: int) -> tuple[Reg, Reg]:
    """Python's quotient and remainder, both 0 for a divisor of 0. Unsigned division has no other undefined case."""
    x = scalars.integer(a, bits)
    y = scalars.integer(b, bits)
    zero = x.like(0)
    x_is_negative = scalars.less(a, Affine())
    y_is_negative = scalars.less(b, Affine())
    is_by_zero = scalars.equal(b, Affine())
    x_size = x_is_negative.select(zero - x, x)
    y_size = is_by_zero.select(1, y_is_negative.select(zero - y, y))
    whole = x_size.call("arith.divui", y_size)
    signs_differ = x_is_negative.select(~y_is_negative, y_is_negative)
    is_inexact = (whole * y_size).compare("ne", x_size)
    quotient = signs_differ.select(is_inexact.select(~whole, zero - whole), whole)
    return is_by_zero.select(0, quotient), is_by_zero.select(0, x - quotient * y)
