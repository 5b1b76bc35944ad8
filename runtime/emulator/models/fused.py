"""The fused multiply-add, which NumPy lacks. A sum that is first rounded to odd may be rounded again with no harm."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from flydsl.runtime.emulator.program import Lanes

_SAFE_EXPONENT = 450  # factors within this neither overflow when they are split, nor lose their product's low bits


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    if a.dtype == np.float32:  # their product is exact in f64
        return _sum_rounded_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    return _in_f64(*np.broadcast_arrays(a, b, c))


def _exact_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_rounded_to_odd(a: Lanes, b: Lanes) -> Lanes:
    total, error = _exact_sum(a, b)
    adjust = (error != 0) & np.isfinite(error) & (total.view(np.uint64) & 1 == 0)
    rounded: Lanes = np.nextafter(total, np.copysign(np.inf, error), out=total, where=adjust)
    return rounded


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    """Each has at most 26 significant bits."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _in_f64(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Boldo and Melquiond's emulation, on Dekker's exact product. Extreme operands go by way of fractions."""
    product = a * b
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _exact_sum(c, product)
    is_product_exact = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    finite_product = np.where(np.isfinite(c), total + _sum_rounded_to_odd(error, product_error), c)
    result = np.where(is_product_exact, total, finite_product)
    is_extreme = (np.maximum(abs(np.frexp(a)[1]), abs(np.frexp(b)[1])) > _SAFE_EXPONENT) | (abs(c) > 2.0**1000)
    hard = is_extreme & np.isfinite(c) & ~is_product_exact
    result[hard] = list(map(_by_fractions, a[hard], b[hard], c[hard]))
    return result


def _by_fractions(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
