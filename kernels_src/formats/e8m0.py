"""Scales that are powers of two, worked out from the bits of an f32. In both, the *code* c means 2^(c - 127)."""

from __future__ import annotations

import flydsl as fly

BIAS = 127
ONE = BIAS  # as a code
NAN = 0xFF

# Of an f32.
FRACTION_BITS = 23
FRACTION_MASK = (1 << FRACTION_BITS) - 1
MAGNITUDE_MASK = 0x7FFFFFFF


def exponent_of(bits: fly.Tile) -> fly.Tile:
    """The code of 2^n, from the bits of a magnitude m·2^n."""
    return bits >> FRACTION_BITS


def significand_of(bits: fly.Tile) -> fly.Tile:
    """The m of m·2^n, from 1 up to 2."""
    return ((bits & FRACTION_MASK) | (ONE << FRACTION_BITS)).view(fly.f32)


def from_code(code: fly.Tile) -> fly.Tile:
    return code.to(fly.u8).view(fly.e8m0)


def reciprocal(code: fly.Tile) -> fly.Tile:
    """One over the scale, in f32."""
    return from_code(2 * BIAS - code).to(fly.f32)
