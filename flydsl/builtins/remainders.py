"""The remainder of one float by another, which is always exact. It is worked out on their significands."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.builtins.operands import constant
from flydsl.dtypes import f32, f64, i64, u64
from flydsl.ir import ops
from flydsl.tile import Tile, emit

_STEP = 40  # the bits that fit above an f32's significand in a u64


def exact_remainder(a: Tile, b: Tile) -> Tile:
    """Of two f32 or two f64, where `a` is finite and `a >= b > 0`. It is arbitrary for any others."""
    form = a.dtype.format
    assert form is not None
    significand, exponent = _parts(a, form.mantissa_bits)
    divisor, divisor_exponent = _parts(b, form.mantissa_bits)
    shift = (exponent - divisor_exponent) % (2 * form.bias + 2)
    rest = (_by_long_division if a.dtype is f32 else _by_squaring)(significand, shift, divisor)
    unit = (divisor_exponent << form.mantissa_bits).to(dtypes.UNSIGNED[a.dtype.bits]).view(a.dtype)
    return rest.to(a.dtype) * 2.0**-form.mantissa_bits * unit


def _limited(kind: ops.BinaryKind, x: Tile, limit: int) -> Tile:
    """`arithmetic`, which has `minimum` and `maximum`, builds on this module."""
    return emit(ops.Binary(kind, x._value, constant(limit, x.dtype)._value))


def _parts(x: Tile, mantissa_bits: int) -> tuple[Tile, Tile]:
    """A subnormal has the least normal exponent, and no leading one."""
    bits = x.view(dtypes.UNSIGNED[x.dtype.bits]).to(u64)
    exponent = _limited("max", bits >> mantissa_bits, 1)
    return bits - (exponent - 1 << mantissa_bits), exponent


def _by_long_division(rest: Tile, shift: Tile, divisor: Tile) -> Tile:
    """`(rest << shift) % divisor`, for a shift below 256."""
    for _ in range(7):
        step = _limited("min", shift, _STEP)
        rest = (rest << step) % divisor
        shift = shift - step
    return rest


def _by_squaring(significand: Tile, shift: Tile, divisor: Tile) -> Tile:
    """The same for a shift below 2048, by way of `2 ** shift % divisor`."""
    modulus = divisor.view(i64)
    power = (1 << (shift >> 6)).view(i64) % modulus
    for bit in reversed(range(6)):
        power = (_product(power, power, modulus) << (shift >> bit & 1)) % modulus
    return (_product(significand.view(i64) % modulus, power, modulus) % modulus).view(u64)


def _product(a: Tile, b: Tile, modulus: Tile) -> Tile:
    """`a * b`, less so nearly the right multiple of the modulus that the difference fits, though both terms wrap."""
    quotient = (a.to(f64) * b.to(f64) / modulus.to(f64)).to(i64)
    return a * b - quotient * modulus
