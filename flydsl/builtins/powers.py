"""`fly.pow`, and the `**` operator."""

from __future__ import annotations

import math
from typing import Any

from flydsl.builtins.approximations import LN_2, format_of, log2_in_two_parts, with_logarithms_edges
from flydsl.builtins.arithmetic import arithmetic_dtype, clamp, copysign, float_dtype, fma, sqrt, trunc, where, widened
from flydsl.builtins.maths import exp2, rsqrt
from flydsl.builtins.operands import as_tile, is_literal, is_static_integer
from flydsl.errors import CompileError
from flydsl.tile import Operand, Tile

__all__ = ["pow"]

_MOST_FACTORS = 64
_HEADROOM = 64.0  # by which a large exponent is brought in, so that only the last product can overflow or be subnormal


def power(base: Operand, exponent: Any) -> Tile:
    """`base ** exponent`. A small constant exponent has a cheaper way than `pow`."""
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return sqrt(base) if exponent > 0 else rsqrt(base)
    is_whole = is_static_integer(exponent) or (isinstance(exponent, float) and exponent.is_integer())
    dtype = arithmetic_dtype([base, exponent])
    if is_whole and 1 <= exponent <= _MOST_FACTORS:
        return _product(as_tile(base).to(dtype), int(exponent))
    if not dtype.is_float:
        raise CompileError(
            f"** of integers takes a compile-time exponent from 1 to {_MOST_FACTORS}: "
            "otherwise write 1 << n, or fly.pow(x, y) for a float"
        )
    return pow(base, exponent)


def _product(x: Tile, count: int) -> Tile:
    (wide,) = widened([x], x.dtype)
    product = wide
    for _ in range(count - 1):
        product *= wide
    return product.to(x.dtype)


def pow(base: Operand, exponent: Operand) -> Tile:
    """As in C: a negative base needs a whole exponent, and the result is 1 if the base is 1 or the exponent 0."""
    dtype = float_dtype([base, exponent])
    x, y = widened([base, exponent], dtype)
    if is_literal(exponent) and exponent in (1, 2):
        return _product(x, int(exponent)).to(dtype)
    magnitude = where((abs(x) == 1) | (y == 0), 1.0, _of_size(abs(x), y))
    is_whole = trunc(y) == y
    is_odd = is_whole & (trunc(y * 0.5) != y * 0.5)
    has_no_root = (x < 0) & (x > -math.inf) & ~is_whole
    return where(has_no_root, math.nan, where(is_odd, copysign(magnitude, x), magnitude)).to(dtype)


def _of_size(x: Tile, y: Tile) -> Tile:
    """2^(y log2 x). That exponent is kept in two parts, as its error is the result's relative error."""
    high, low = log2_in_two_parts(x)
    exponent = y * with_logarithms_edges(x, high)
    form = format_of(x.dtype)
    limit = form.bias + form.mantissa_bits + 3.0
    error = where(abs(exponent) < limit, fma(y, low, fma(y, high, -exponent)), 0.0)
    outer = where(abs(exponent) > _HEADROOM, copysign(_HEADROOM, exponent), 0.0)
    scale = where(outer == 0, 1.0, where(outer > 0, 2.0**_HEADROOM, 2.0**-_HEADROOM))
    inner = exp2(clamp(exponent, -limit, limit) - outer)
    return fma(inner, error * float(LN_2), inner) * scale
