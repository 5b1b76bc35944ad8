"""The maths functions in f64, for which hardware has only arithmetic. `flydsl.builtins.maths` hands over to these."""

from __future__ import annotations

import itertools
import math

from flydsl.builtins.approximations import (
    LN_2,
    anchor,
    in_quadrant,
    in_two_parts,
    log2_in_two_parts,
    polynomial,
    power_of_two,
    small_expm1,
    split_exponential,
    whole_number,
    with_logarithms_edges,
)
from flydsl.builtins.arithmetic import clamp, copysign, fma, minimum, sqrt, where
from flydsl.builtins.casts import convert
from flydsl.dtypes import f64, i64, u32, u64
from flydsl.tile import Tile

_BEYOND = 1100.0  # an exponent, of 2 or of e, at which a result is zero or infinite

# Taylor series in x^2, on [0, 1]: of erf(x) / x, (sin(x) / x - 1) / x^2 and cos(x).
_ERF = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(10)]
# A Chebyshev interpolant of erfc(x) exp(x^2), in (x - 3) / (x + 3), for x in [1, 6].
_SCALED_ERFC = (
    *(0.17900115118138996, -0.32623356004303716, 0.24560380171233195, -0.15011593650078744),
    *(0.07166583719774874, -0.024392499318273194, 0.004269136347508256, 0.0007077464443901538),
    *(-0.0005970623517093284, 4.525472635483354e-05, 6.406182073530546e-05, -1.284889451252353e-05),
    *(-8.008021319412685e-06, 2.023603179641757e-06, 1.2801900862962662e-06),
)
# 2^1216 / (2 pi)
_TURNS_PER_RADIAN = int(
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba827464873f877ac72c4a69cf"
    "ba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603fbcbc462d6829b47db4d9fb3c9f2c26d"
    "d3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e357421580cc11bf1edaea",
    16,
)
_LARGEST_EXPONENT = 2046  # as it is stored


def _scaled(exponent: Tile, excess: Tile) -> Tile:
    """2^exponent (1 + excess). The power comes in two halves, as by itself it may be out of range."""
    half = exponent >> 1
    first = power_of_two(half, f64)
    return fma(excess, first, first) * power_of_two(exponent - half, f64)


def exp2(x: Tile) -> Tile:
    x = clamp(x, -_BEYOND, _BEYOND)
    anchored = x + anchor(f64)
    fraction = x - (anchored - anchor(f64))
    return _scaled(whole_number(anchored), small_expm1(fraction * float(LN_2)))


def exp(x: Tile) -> Tile:
    return _scaled(*split_exponential(clamp(x, -_BEYOND, _BEYOND)))


def rsqrt(x: Tile) -> Tile:
    return 1.0 / sqrt(x)


def log2(x: Tile) -> Tile:
    return with_logarithms_edges(x, log2_in_two_parts(x)[0])


def log(x: Tile) -> Tile:
    high, low = log2_in_two_parts(x)
    factor, factor_error = in_two_parts(LN_2, f64)
    return with_logarithms_edges(x, fma(high, factor, fma(low, factor, high * factor_error)))


def sigmoid(x: Tile) -> Tile:
    small = exp(-abs(x))
    return where(x < 0, small, 1.0) / (1.0 + small)


def tanh(x: Tile) -> Tile:
    exponent, excess = split_exponential(2.0 * minimum(abs(x), 20.0))
    scale = power_of_two(exponent, f64)
    growth = fma(scale, excess, scale - 1.0)
    return copysign(growth / (growth + 2.0), x)


def erf(x: Tile) -> Tile:
    size = minimum(abs(x), 6.0)
    large = fma(-exp(-size * size), polynomial((size - 3.0) / (size + 3.0), _SCALED_ERFC), 1.0)
    return where(size < 1, x * polynomial(x * x, _ERF), copysign(large, x))


def _window(shift: Tile) -> list[Tile]:
    """192 bits of the turns in a radian, from `shift` places above those that the largest f64 needs. Lowest first."""
    table = _TURNS_PER_RADIAN >> 53
    words = [convert(table >> 64 * index & (1 << 64) - 1, u64) for index in range(19)]
    for step in (8, 4, 2, 1):
        is_further = shift & 64 * step != 0
        words = [where(is_further, far, near) for near, far in zip(words, words[step:])]
    rest = shift & 63
    return [low >> rest | high << 64 - rest for low, high in itertools.pairwise(words)]


def _high_word(a: Tile, b: Tile) -> Tile:
    """Of the product of two u64."""
    a_low, a_high = a & 0xFFFFFFFF, a >> 32
    b_low, b_high = b & 0xFFFFFFFF, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)


def _turns(size: Tile) -> tuple[Tile, Tile]:
    """The first and the second 64 bits of an angle's fraction of a turn. The angle must be at least 1."""
    bits = size.view(u64)
    significand = bits & (1 << 52) - 1 | 1 << 52
    low, middle, high = _window(_LARGEST_EXPONENT - (bits >> 52).to(u32))
    part = significand * middle
    second = part + _high_word(significand, low)
    return significand * high + _high_word(significand, middle) + (second < part), second


def _sine(size: Tile, quarter_turns: int) -> Tile:
    """sin(size + quarter_turns * pi / 2). The argument is reduced in fixed point, so that any magnitude is right."""
    first, second = _turns(size)
    is_small = size < 1
    quadrant = where(is_small, 0, first + (1 << 61) >> 62).to(u32) + quarter_turns
    rest = fma((second << 2).to(f64), 2.0**-64, (first << 2 | second >> 62).view(i64).to(f64))
    x = where(is_small, size, rest * (math.pi / 2**65))
    square = x * x
    sine = fma(x * square, polynomial(square, _SIN), x)
    return where(size < math.inf, in_quadrant(quadrant, sine, polynomial(square, _COS)), math.nan)


def sin(x: Tile) -> Tile:
    return _sine(abs(x), 0) * copysign(1.0, x)


def cos(x: Tile) -> Tile:
    return _sine(abs(x), 1)
