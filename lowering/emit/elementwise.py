"""Elementwise ops on one thread's elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Op
from flydsl.lowering.analysis import integers
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Elements, array, each
from flydsl.lowering.emit.conversions import fp8_pair_as_f16, narrow, widen
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, extract, symbol
from flydsl.verifier import COMPARISONS

_FLOAT_OPS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: f"llvm.intr.{name}" for name in ("fma", "sqrt", "floor", "ceil", "trunc")},
    **{name: f"fly.{name}" for name in ("exp2", "log2", "rcp", "rsqrt")},
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "abs": "llvm.intr.fabs",
    "round": "llvm.intr.roundeven",
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

# An expression beyond these is data rather than an address, and gains nothing from staying symbolic.
_MAX_TERMS, _MAX_DEPTH = 12, 8


def is_paired(op: Op) -> bool:
    """Whether `lowering.pairs` made it."""
    is_half = op.result.dtype in (dtypes.f16, dtypes.bf16)
    return is_half and op.name in ("cast", "mul") and op.operands[0].dtype is not dtypes.f32


def apply(context: Context, op: Op, operands: Sequence[Elements]) -> Elements:
    dtype = op.result.dtype
    if is_paired(op):
        return _in_pairs(context, op, np.broadcast_arrays(*operands))
    if op.name == "cast" and dtype.is_float and dtype is not dtypes.f32:
        return array(narrow(context, list(operands[0].flat), dtype), operands[0].shape)
    return each(functools.partial(_element, context, op.name, op.operands[-1].dtype, dtype), *operands)


def _in_pairs(context: Context, op: Op, operands: Sequence[Elements]) -> Elements:
    dtype, columns = op.result.dtype, [list(operand.flat) for operand in operands]
    results: list[Element] = []
    for start in range(0, operands[0].size, 2):
        a, *b = (context.scalars.pack(column[start : start + 2], op.operands[0].dtype)[0] for column in columns)
        word = a.call("fly.multiply_pairs", *b, dtype=dtype.name) if b else fp8_pair_as_f16(context, a)
        results += context.scalars.unpack([word], dtype, 2)
    return array(results[: operands[0].size], operands[0].shape)


def _element(context: Context, name: str, source: DType, dtype: DType, *operands: Element) -> Element:
    scalars = context.scalars
    if name == "broadcast":
        return operands[0]
    if name == "select":
        return scalars.select(scalars.register(operands[0], dtypes.bool), operands[1], operands[2], dtype)
    if name == "cast":
        return _cast(context, operands[0], source, dtype)
    if name == "bitcast" and dtypes.f32 in (source, dtype):
        return scalars.unpack(scalars.pack(operands, source), dtype, 1)[0]
    symbolic = [operand for operand in operands if isinstance(operand, Affine)]
    if symbolic:
        return _compare(context, name, *symbolic) if name in COMPARISONS else _integer(context, name, dtype, symbolic)
    first, *others = (scalars.register(operand, source) for operand in operands)
    if name in COMPARISONS:
        return first.compare(name, others[0])
    if source is dtypes.bool:
        logical: Reg = ~first if name == "xor" and others[0].constant else _LOGIC[name](first, *others)
        return logical
    return first.call(_FLOAT_OPS[name], *others)


def _cast(context: Context, element: Element, source: DType, dtype: DType) -> Element:
    scalars, builder = context.scalars, context.builder
    if source is dtypes.bool:
        element = symbol(scalars.register(element, source).resize(32), 0, 1)
    if source.is_float and source is not dtypes.f32:
        return widen(context, element, source)
    if isinstance(element, Reg):  # from f32: towards zero, saturating, and 0 for NaN
        signed, bits = dtype.kind == "int", max(dtype.bits, 32)
        whole = builder.pure("fly.to_integer", [element], f"i{bits}", key=bits, signed=int(signed))
        if dtype.bits < 32:
            low, high = dtype.integer_range
            whole = (
                whole.call("arith.minsi", high).call("arith.maxsi", low) if signed else whole.call("arith.minui", high)
            )
        return scalars.element(whole, dtype)
    if dtype.is_integer:
        return integers.wrap(element, dtype, False)
    return builder.pure("arith.sitofp" if element.low < 0 else "arith.uitofp", [scalars.exact(element)], "f32")


def _compare(context: Context, name: str, a: Affine, b: Affine) -> Reg:
    if name in ("lt", "le"):
        return context.scalars.less_equal(a, b, int(name == "lt"))
    return context.scalars.equal(a, b) if name == "eq" else ~context.scalars.equal(a, b)


def _integer(context: Context, name: str, dtype: DType, operands: Sequence[Affine]) -> Affine:
    scalars = context.scalars
    if folded := integers.fold(name, dtype, operands):
        if len(folded.terms) <= _MAX_TERMS and folded.depth <= _MAX_DEPTH:
            return folded
        return symbol(scalars.exact(folded), folded.low, folded.high, folded.divisor)
    a, b = operands[0], operands[-1]
    low, high = _range(name, dtype, a, b)
    signed = min(a.low, b.low) < 0
    narrow_limits = (dtypes.i32 if signed else dtypes.u32).integer_range
    everything = (a.low, a.high, b.low, b.high, low, high)
    bits = 32 if dtype.bits <= 32 or narrow_limits[0] <= min(everything) <= max(everything) <= narrow_limits[1] else 64
    x, y = scalars.integer(a, bits), scalars.integer(b, bits)
    if name in _LOGIC:
        result = _LOGIC[name](x, y)
    elif name in ("min", "max"):
        return symbol(x.call(f"arith.{name}{'si' if signed else 'ui'}", y), low, high, math.gcd(a.divisor, b.divisor))
    elif name == "abs":
        result = x.call("arith.maxsi", x.like(0) - x)
    elif name == "shr" and a.low < 0:
        result = x.call("arith.shrsi", y.call("arith.minui", bits - 1))
    elif name in ("shl", "shr"):
        if bits == 64 and not b.fits(32):  # NVPTX folds the test below into a shift by the count's low 32 bits
            y = y.call("arith.minui", bits)
            b = symbol(y.resize(32), 0, bits)
        result = scalars.inside(b, bits).select(x << y if name == "shl" else x >> y, 0)
    else:
        result = _divide(context, x, y, a, b)[name == "mod"]
    if dtype.bits < 32 and name in ("shl", "abs", "floordiv"):
        result = extract(result, 0, dtype.bits, dtype.kind == "int")
    return symbol(result, low, high, (b.divisor & -b.divisor if name == "and" else 1) or 1)


def _range(name: str, dtype: DType, a: Affine, b: Affine) -> tuple[int, int]:
    if name in ("min", "max"):
        pick = min if name == "min" else max
        return pick(a.low, b.low), pick(a.high, b.high)
    if name == "and" and max(a.low, b.low) >= 0:
        return 0, min(value.high for value in (a, b) if value.low >= 0)
    if name in _LOGIC and min(a.low, b.low) >= 0:
        return 0, (1 << max(a.high, b.high).bit_length()) - 1
    if name == "shr" or (name == "floordiv" and b.low >= 0):
        return min(a.low, 0), max(a.high, 0)
    if name == "mod":
        return min(b.low + 1, 0), max(b.high - 1, 0)
    if name == "abs" and a.low > dtype.integer_range[0]:
        return 0, max(-a.low, a.high)
    return dtype.integer_range


def _divide(context: Context, x: Reg, y: Reg, a: Affine, b: Affine) -> tuple[Reg, Reg]:
    """Python's quotient and remainder, both 0 for a divisor of 0. Unsigned division has no other undefined case."""
    scalars, zero = context.scalars, x.like(0)
    x_negative, y_negative, by_zero = scalars.less(a, Affine()), scalars.less(b, Affine()), scalars.equal(b, Affine())
    x_size, y_size = x_negative.select(zero - x, x), by_zero.select(1, y_negative.select(zero - y, y))
    whole = x_size.call("arith.divui", y_size)
    opposite = x_negative.select(~y_negative, y_negative)
    inexact = (whole * y_size).compare("ne", x_size)
    quotient = opposite.select(inexact.select(~whole, zero - whole), whole)
    return by_zero.select(0, quotient), by_zero.select(0, x - quotient * y)
