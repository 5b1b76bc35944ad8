"""Transcendental functions, built from the hardware's exp2, log2 and reciprocals. No vendor library is linked.

They compute in f32, and hand f64 over to `doubles`. `docs/language.md` states their error bounds. The polynomials are
near-minimax fits, lowest power first, to the function and on the interval given beside each.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.builtins import doubles
from flydsl.builtins.approximations import (
    LN_2,
    LOG2_E,
    SMALLEST_NORMAL,
    anchor,
    approximation,
    format_of,
    in_quadrant,
    in_two_parts,
    polynomial,
    power_of_two,
    reciprocal,
    split_exponential,
)
from flydsl.builtins.arithmetic import clamp, copysign, execute, float_dtype, fma, maximum, minimum, where
from flydsl.builtins.casts import convert
from flydsl.dtypes import f32, f64, i64, u32, u64
from flydsl.ir.instructions import declare
from flydsl.tile import Operand, Tile

__all__ = ["cos", "erf", "exp", "exp2", "expm1", "log", "log1p", "log2", "rsqrt", "sigmoid", "sin", "softplus", "tanh"]

Function = Callable[[Tile], Tile]

_ANCHOR = anchor(f32)
_LN_2, _ = in_two_parts(LN_2, f32)  # it ends in zero bits, so its product with the anchor is exact
_HALF_PI = in_two_parts(Fraction(math.pi / 2), f32)

# log(1 + f) / f and log2(1 + f) / f on [-0.294, 0.415]. The last coefficient's sign keeps infinity positive.
_LOG = (
    *(1.0, -0.499999911, 0.333339542, -0.250017703, 0.199618921),
    *(-0.165699914, 0.149195448, -0.143123031, 0.0873619616),
)
_LOG2 = (
    *(LOG2_E, -0.721347392, 0.480909109, -0.360701799, 0.287948489),
    *(-0.238990828, 0.215511218, -0.206948265, 0.125940338),
)
# log(1 + x) / x on [0, 1]
_LOG1P = (
    *(1.0, -0.499996483, 0.33321324, -0.248571634, 0.191536531),
    *(-0.137537986, 0.0792044923, -0.0300657637, 0.00536481664),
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


EXP2 = declare("exp2", (f32,), f32, approximation(np.exp2))
LOG2 = declare("log2", (f32,), f32, approximation(np.log2))
RSQRT = declare("rsqrt", (f32,), f32, approximation(lambda x: 1 / np.sqrt(x)))


def _on_floats(in_f64: Function | None = None) -> Callable[[Function], Callable[[Operand], Tile]]:
    """The function computes in f32, and in f64 too unless another is given for that."""

    def decorate(function: Function) -> Callable[[Operand], Tile]:
        @functools.wraps(function)
        def wrapper(x: Operand) -> Tile:
            dtype = float_dtype([x])
            chosen = in_f64 if in_f64 and dtype is f64 else function
            return chosen(convert(x, dtypes.working(dtype))).to(dtype)

        return wrapper

    return decorate


def _normalised(x: Tile) -> tuple[Tile, Tile]:
    """The hardware's approximations read subnormals as zero, so those are first multiplied by 2^24."""
    tiny = abs(x) < SMALLEST_NORMAL
    return where(tiny, x * 2.0**24, x), tiny


@_on_floats(doubles.exp2)
def exp2(x: Tile) -> Tile:
    return execute(EXP2, x)


@_on_floats(doubles.exp)
def exp(x: Tile) -> Tile:
    return exp2(x * LOG2_E)


@_on_floats(doubles.rsqrt)
def rsqrt(x: Tile) -> Tile:
    normal, tiny = _normalised(x)
    return execute(RSQRT, normal) * where(tiny, 2.0**12, 1.0)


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


@_on_floats(doubles.log)
def log(x: Tile) -> Tile:
    anchored, f, is_scaled = _reduced(x)
    whole = fma(anchored, _LN_2, -_ANCHOR * _LN_2)
    return fma(f, polynomial(f, _LOG), where(is_scaled, whole - 24 * _LN_2, whole))


@_on_floats(doubles.log2)
def log2(x: Tile) -> Tile:
    anchored, f, is_scaled = _reduced(x)
    return fma(f, polynomial(f, _LOG2), anchored - where(is_scaled, _ANCHOR + 24, _ANCHOR))


@_on_floats()
def log1p(x: Tile) -> Tile:
    """log(1 + x), which keeps its accuracy near zero."""
    rounded = 1.0 + x
    lost = x - (rounded - 1.0)
    logarithm = log(rounded)
    return copysign(where(abs(lost) > 0, fma(lost, reciprocal(rounded), logarithm), logarithm), x)


@_on_floats()
def expm1(x: Tile) -> Tile:
    """exp(x) - 1, which keeps its accuracy near zero."""
    form = format_of(x.dtype)
    exponent, excess = split_exponential(clamp(x, -form.mantissa_bits, math.log(form.largest) + 0.1))
    half = power_of_two(exponent - 1, x.dtype)  # as the whole may be out of range
    return copysign(where(exponent == 0, excess, 2.0 * fma(half, excess, half - 0.5)), x)


@_on_floats()
def softplus(x: Tile) -> Tile:
    """log(1 + exp(x)), which does not overflow."""
    small = exp(-abs(x))
    if x.dtype is f64:
        return maximum(x, 0.0) + log1p(small)
    return fma(small, polynomial(small, _LOG1P), maximum(x, 0.0))


@_on_floats(doubles.sigmoid)
def sigmoid(x: Tile) -> Tile:
    return reciprocal(1.0 + exp2(x * -LOG2_E))


@_on_floats(doubles.tanh)
def tanh(x: Tile) -> Tile:
    size = abs(x)
    square = x * x
    small = fma(size * square, polynomial(square, _TANH), size)
    large = fma(reciprocal(1.0 + exp2(size * (2 * LOG2_E))), -2.0, 1.0)
    return copysign(where(size < 0.6, small, large), x)


@_on_floats(doubles.erf)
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
    return where(size < math.inf, in_quadrant(quadrant, *_near_zero(x)), math.nan)


def _near_zero(x: Tile) -> tuple[Tile, Tile]:
    """The sine and the cosine, within pi / 4 of it."""
    square = x * x
    return fma(x * square, polynomial(square, _SIN), x), fma(square, polynomial(square, _COS), 1.0)


def sine_and_cosine(angle: Tile) -> tuple[Tile, Tile]:
    """Of an f32 that is at most one turn, which makes the reduction cheap."""
    anchored = fma(angle, 2 / math.pi, _ANCHOR)
    quarters = _ANCHOR - anchored
    rest = _near_zero(fma(quarters, _HALF_PI[1], fma(quarters, _HALF_PI[0], angle)))
    quadrant = anchored.view(u32)
    return in_quadrant(quadrant, *rest), in_quadrant(quadrant + 1, *rest)


@_on_floats(doubles.sin)
def sin(x: Tile) -> Tile:
    return _sine(abs(x), 0) * copysign(1.0, x)


@_on_floats(doubles.cos)
def cos(x: Tile) -> Tile:
    return _sine(abs(x), 1)
