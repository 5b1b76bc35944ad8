"""What the maths functions are made from, in f32 and f64 alike. Each function here works in its argument's type."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.builtins.arithmetic import execute, fma, where
from flydsl.builtins.casts import convert
from flydsl.dtypes import DType, FloatFormat, f32, f64, i32
from flydsl.ir.instructions import declare
from flydsl.tile import Tile

SMALLEST_NORMAL = 2.0**-126  # of f32
LN_2 = Fraction("0.693147180559945309417232121458176568")
LOG2_E = float(1 / LN_2)

# How many terms of a Taylor series each type needs.
_EXPONENTIAL_TERMS = {f32: 7, f64: 13}
_LOGARITHM_TERMS = {f32: 6, f64: 12}


def _flushed(x: Any) -> Any:
    return np.where(np.abs(x) < SMALLEST_NORMAL, np.copysign(np.float32(0), x), x)


def approximation(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A model that rounds correctly, which hardware is within an ulp or two of. Both flush subnormals."""
    return lambda x: _flushed(function(_flushed(x).astype(np.float64)).astype(np.float32))


RCP = declare("rcp", (f32,), f32, approximation(np.reciprocal))


def reciprocal(x: Tile) -> Tile:
    """Within an ulp."""
    return execute(RCP, x) if x.dtype is f32 else 1.0 / x


def format_of(dtype: DType) -> FloatFormat:
    assert dtype.format is not None
    return dtype.format


def anchor(dtype: DType) -> float:
    """Adding it rounds a number to a whole one, which the low bits of the sum then hold."""
    return math.ldexp(1.5, format_of(dtype).mantissa_bits)


def in_two_parts(number: Fraction, dtype: DType) -> tuple[float, float]:
    """The nearest float, and what that lacks."""
    high = float(np.float32(float(number))) if dtype is f32 else float(number)
    return high, float(number - Fraction(high))


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """The lowest power's coefficient comes first."""
    total = convert(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def power_of_two(exponent: Tile, dtype: DType) -> Tile:
    """Of an integer, for which the result must be normal."""
    form = format_of(dtype)
    return ((exponent + form.bias).to(dtypes.SIGNED[dtype.bits]) << form.mantissa_bits).view(dtype)


def whole_number(anchored: Tile) -> Tile:
    """The i32 that was added to the `anchor`. It must be small."""
    return anchored.view(dtypes.SIGNED[anchored.dtype.bits]).to(dtypes.i16).to(i32)


def small_expm1(x: Tile) -> Tile:
    """Within ln(2) / 2 of zero."""
    series = [1 / math.factorial(power) for power in range(2, _EXPONENTIAL_TERMS[x.dtype] + 1)]
    return fma(x * x, polynomial(x, series), x)


def split_exponential(x: Tile) -> tuple[Tile, Tile]:
    """An integer n and a small p, for which exp(x) is 2^n (1 + p). x must be within a few thousand of zero."""
    anchored = fma(x, LOG2_E, anchor(x.dtype))
    negated = anchor(x.dtype) - anchored
    high, low = in_two_parts(LN_2, x.dtype)
    return whole_number(anchored), small_expm1(fma(negated, low, fma(negated, high, x)))


def _split_logarithm(x: Tile) -> tuple[Tile, Tile]:
    """A whole number n, and an f from sqrt(1/2) - 1 to sqrt(2) - 1, for which x is 2^n (1 + f)."""
    form = format_of(x.dtype)
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(is_subnormal, x * 2.0**form.mantissa_bits, x).view(dtypes.SIGNED[x.dtype.bits])
    exponent = bits - dtypes.encode(math.sqrt(0.5), x.dtype) >> form.mantissa_bits
    significand = (bits - (exponent << form.mantissa_bits)).view(x.dtype)
    return (exponent.to(i32) - where(is_subnormal, form.mantissa_bits, 0)).to(x.dtype), significand - 1.0


def log2_in_two_parts(x: Tile) -> tuple[Tile, Tile]:
    """Of a positive, finite number. Their sum has about six more bits than the type.

    With s = f / (2 + f), log(1 + f) is 2 (s + s^3 / 3 + s^5 / 5 + ...), of which only the first term is large.
    """
    whole, f = _split_logarithm(x)
    inverse = reciprocal(2.0 + f)
    s = f * inverse
    s_error = fma(-s, f, fma(s, -2.0, f)) * inverse
    factor, factor_error = in_two_parts(2 / LN_2, x.dtype)
    square = s * s
    series = [factor / (2 * index + 1) for index in range(1, _LOGARITHM_TERMS[x.dtype])]
    small = fma(s_error, fma(square, factor, factor), s * factor_error)
    small = fma(s * square, polynomial(square, series), small)
    large = fma(s, factor, whole)
    small += fma(s, factor, whole - large)
    total = large + small
    return total, small - (total - large)


def with_logarithms_edges(x: Tile, logarithm: Tile) -> Tile:
    """Corrects it where x is not positive and finite."""
    edge = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, edge)


def in_quadrant(quadrant: Tile, sine: Tile, cosine: Tile) -> Tile:
    """The sine of an angle that is this many quarter turns further on."""
    value = where(quadrant & 1 == 0, sine, cosine)
    return where(quadrant & 2 == 0, value, -value)
