"""Transcendental functions, built from the hardware's exp2, log2 and reciprocals. No vendor library is linked.

All compute in f32. `docs/language.md` states their error bounds. The polynomials are near-minimax fits, lowest
power first, to the function and on the interval given beside each.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flydsl.builtins.arithmetic import (
    arithmetic_dtype,
    copysign,
    execute,
    float_dtype,
    fma,
    minimum,
    sqrt,
    where,
    widened,
)
from flydsl.builtins.casts import convert
from flydsl.builtins.operands import is_static_integer
from flydsl.builtins.polynomials import polynomial
from flydsl.dtypes import f32, i64, u32, u64
from flydsl.errors import CompileError
from flydsl.ir.instructions import declare
from flydsl.tile import Operand, Tile

__all__ = ["cos", "erf", "exp", "exp2", "log", "log2", "rsqrt", "sigmoid", "sin", "tanh"]

_LOG2_E = math.log2(math.e)
_LN_2 = float(np.float32(math.log(2)))  # it ends in zero bits, so its product with `_ANCHOR` is exact
_SMALLEST_NORMAL = 2.0**-126
_ANCHOR = 1.5 * 2**23  # adding it rounds a number to a whole one, which the low bits of the sum then hold
_HALF_PI = 1.5707963705062866, -4.371138828673793e-08  # as the sum of two f32

# log(1 + f) / f and log2(1 + f) / f on [-0.294, 0.415]. The last coefficient's sign keeps infinity positive.
_LOG = (
    *(1.0, -0.499999911, 0.333339542, -0.250017703, 0.199618921),
    *(-0.165699914, 0.149195448, -0.143123031, 0.0873619616),
)
_LOG2 = (
    *(_LOG2_E, -0.721347392, 0.480909109, -0.360701799, 0.287948489),
    *(-0.238990828, 0.215511218, -0.206948265, 0.125940338),
)
# (tanh(x) / x - 1) / x^2, in x^2, on [0, 0.6]
_TANH = (-0.333333313, 0.133329153, -0.0538739488, 0.0211109594, -0.00626911968)
# erf(x) / x, in x^2, on [0, 1]
_ERF = (1.12837911, -0.37612626, 0.112835944, -0.0268542115, 0.00518908724, -0.00080168643, 7.87587487e-05)
# log2(erfc(x)) on [1, 4]
_LOG2_ERFC = (
    *(-0.00110495696, -1.62432122, -0.922085941, -0.149003163),
    *(0.032611791, -0.00495183654, 0.00045724347, -1.91479703e-05),
)
# (sin(x) / x - 1) / x^2 and (cos(x) - 1) / x^2, in x^2, on [0, pi / 4]
_SIN = (-0.166666642, 0.00833274797, -0.000195878296)
_COS = (-0.5, 0.0416666493, -0.00138875889, 2.44637067e-05)
# 2^192 / (2 pi), in 64-bit words, lowest first
_TURNS_PER_RADIAN = (0x36D8A5664F10E410, 0x7F09D5F47D4D3770, 0x28BE60DB9391054A)


def _flushed(x: Any) -> Any:
    return np.where(np.abs(x) < _SMALLEST_NORMAL, np.copysign(np.float32(0), x), x)


def _approximation(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A model that rounds correctly, which hardware is within an ulp or two of. Both flush subnormals."""
    return lambda x: _flushed(function(_flushed(x).astype(np.float64)).astype(np.float32))


EXP2 = declare("exp2", (f32,), f32, _approximation(np.exp2))
LOG2 = declare("log2", (f32,), f32, _approximation(np.log2))
RCP = declare("rcp", (f32,), f32, _approximation(np.reciprocal))
RSQRT = declare("rsqrt", (f32,), f32, _approximation(lambda x: 1 / np.sqrt(x)))


def _in_f32(function: Callable[[Tile], Tile]) -> Callable[[Operand], Tile]:
    @functools.wraps(function)
    def wrapper(x: Operand) -> Tile:
        dtype = float_dtype([x])
        return function(convert(x, f32)).to(dtype)

    return wrapper


def _normalised(x: Tile) -> tuple[Tile, Tile]:
    """The hardware's approximations read subnormals as zero, so those are first multiplied by 2^24."""
    tiny = abs(x) < _SMALLEST_NORMAL
    return where(tiny, x * 2.0**24, x), tiny


@_in_f32
def exp2(x: Tile) -> Tile:
    return execute(EXP2, x)


@_in_f32
def exp(x: Tile) -> Tile:
    return exp2(x * _LOG2_E)


@_in_f32
def rsqrt(x: Tile) -> Tile:
    normal, tiny = _normalised(x)
    return execute(RSQRT, normal) * where(tiny, 2.0**12, 1.0)


def power(x: Tile, exponent: Any) -> Tile:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if isinstance(exponent, float) and exponent.is_integer():
        x = x.to(float_dtype([x]))
        exponent = int(exponent)
    if not is_static_integer(exponent) or not 1 <= exponent <= 64:
        raise CompileError(
            "** takes 0.5, -0.5 or a compile-time integer from 1 to 64: otherwise write "
            "1 / x ** n, or fly.exp(y * fly.log(x))"
        )
    (wide,) = widened([x], arithmetic_dtype([x]))
    product = wide
    for _ in range(exponent - 1):
        product *= wide
    return product.to(x.dtype)


class _Reduced(NamedTuple):
    """x as 2^n (1 + f), with a small f. The hardware's log2 is inaccurate near 1, but good enough to give n."""

    anchored: Tile  # n + `_ANCHOR`. It is infinite or NaN where the logarithm is
    fraction: Tile
    is_scaled: Tile  # n is too large by 24


def _reduced(x: Tile) -> _Reduced:
    normal, tiny = _normalised(x)
    anchored = execute(LOG2, normal) + _ANCHOR
    significand = (normal.view(u32) - (anchored.view(u32) << 23)).view(f32)
    return _Reduced(anchored, significand - 1.0, tiny)


@_in_f32
def log(x: Tile) -> Tile:
    anchored, f, is_scaled = _reduced(x)
    whole = fma(anchored, _LN_2, -_ANCHOR * _LN_2)
    return fma(f, polynomial(f, _LOG), where(is_scaled, whole - 24 * _LN_2, whole))


@_in_f32
def log2(x: Tile) -> Tile:
    anchored, f, is_scaled = _reduced(x)
    return fma(f, polynomial(f, _LOG2), anchored - where(is_scaled, _ANCHOR + 24, _ANCHOR))


@_in_f32
def sigmoid(x: Tile) -> Tile:
    return execute(RCP, 1.0 + exp2(x * -_LOG2_E))


@_in_f32
def tanh(x: Tile) -> Tile:
    size = abs(x)
    square = x * x
    small = fma(size * square, polynomial(square, _TANH), size)
    large = fma(execute(RCP, 1.0 + exp2(size * (2 * _LOG2_E))), -2.0, 1.0)
    return copysign(where(size < 0.6, small, large), x)


@_in_f32
def erf(x: Tile) -> Tile:
    large = 1.0 - exp2(polynomial(minimum(abs(x), 4.0), _LOG2_ERFC))
    return where(abs(x) < 1, x * polynomial(x * x, _ERF), copysign(large, x))


def _sine(size: Tile, quarter_turns: int) -> Tile:
    """sin(size + quarter_turns * pi / 2). The argument is reduced in fixed point, so that any magnitude is right."""
    bits = size.view(u32).to(u64)
    shift = 278 - (bits >> 23)
    low, middle, high = (convert(word, u64) for word in _TURNS_PER_RADIAN)
    window = where(shift < 64, low, where(shift < 128, middle, high)) >> shift % 64
    window |= where(shift < 64, middle, where(shift < 128, high, 0)) << 64 - shift % 64
    turns = (bits & 0x7FFFFF | 0x800000) * window  # in units of 2^-64, without the whole turns
    small = size < math.pi / 4
    quadrant = where(small, 0, turns + (1 << 61) >> 62).to(u32) + quarter_turns
    x = where(small, size, (turns << 2).view(i64).to(f32) * (math.pi / 2**65))
    return where(size < math.inf, _in_quadrant(quadrant, *_near_zero(x)), math.nan)


def _near_zero(x: Tile) -> tuple[Tile, Tile]:
    """The sine and the cosine, within pi / 4 of it."""
    square = x * x
    return fma(x * square, polynomial(square, _SIN), x), fma(square, polynomial(square, _COS), 1.0)


def _in_quadrant(quadrant: Tile, sine: Tile, cosine: Tile) -> Tile:
    """The sine of an angle that is this many quarter turns further on."""
    value = where(quadrant & 1 == 0, sine, cosine)
    return where(quadrant & 2 == 0, value, -value)


def sine_and_cosine(angle: Tile) -> tuple[Tile, Tile]:
    """Of an f32 that is at most one turn, which makes the reduction cheap."""
    anchored = fma(angle, 2 / math.pi, _ANCHOR)
    quarters = _ANCHOR - anchored
    rest = _near_zero(fma(quarters, _HALF_PI[1], fma(quarters, _HALF_PI[0], angle)))
    quadrant = anchored.view(u32)
    return _in_quadrant(quadrant, *rest), _in_quadrant(quadrant + 1, *rest)


@_in_f32
def sin(x: Tile) -> Tile:
    return _sine(abs(x), 0) * copysign(1.0, x)


@_in_f32
def cos(x: Tile) -> Tile:
    return _sine(abs(x), 1)
