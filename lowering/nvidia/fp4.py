"""Decodes FP4 for a product with integer instructions. Where a target converts it at all, that is only to f16."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.lowering.nvidia.primitives import LOP3, PIN
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.primitives import BALLOT, PAIRWISE

FP4_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # in which `tiny_pairs` gives a word's values
BOTH_EXPONENTS = 0x00800080  # one step of the exponent, in each half of a bf16 pair
_BF16_BITS = 0x81C081C0  # where a pair has the bits of two FP4 values
_F16_BITS = 0x8E008E00
_SHORTFALL = 126  # of the exponent, in a bf16 pair from `tiny_pairs`
_LARGEST_USUAL_SCALE = 254 - _SHORTFALL  # as a code: 2, which weights seldom exceed
_CHOOSE = 0xCA  # lop3's table for `b if a else c`


def tiny_pairs(word: Reg, dtype: DType) -> list[Reg]:
    """Puts the bits of FP4 values j and j + 4 into a pair, where they read 2^126 too small in bf16, or 2^14 in f16.

    That way 0.5 is a subnormal in both formats. The sign must go six places, or three, further from the magnitude than
    FP4 has it: one bitwise choice between two shifts of the word opens that gap for two values in each half, and
    a shift and a mask then pick each out.
    """
    if dtype is dtypes.f16:
        shifted = (word << 1, word << 4), (word >> 3, word)
        halves = [word.like(0x0E0E0E0E).call(LOP3, a, b, table=_CHOOSE) for a, b in shifted]
        return [(half << shift) & _F16_BITS for shift in (8, 0) for half in halves]
    shifted = (word << 2, word << 8), (word >> 6, word)
    halves = [word.like(0x01DC01DC).call(LOP3, a, b, table=_CHOOSE) for a, b in shifted]
    return [(half << shift) & _BF16_BITS for half in halves for shift in (4, 0)]


def are_usual_scales(codes: Sequence[Reg]) -> Reg:
    largest = functools.reduce(lambda a, b: a.call("arith.maxui", b), codes)
    return largest.builder.pure(BALLOT, [largest.compare("ugt", _LARGEST_USUAL_SCALE)], "i32").compare("eq", 0)


def decode_word(word: Reg, scale: Reg | None, is_usual: bool) -> list[Reg]:
    """Eight values, times their e8m0 scale, as bf16 pairs."""
    return [_scaled(pair, scale, is_usual) for pair in tiny_pairs(_kept_apart(word, scale, is_usual), dtypes.bf16)]


def decode_byte(byte: Reg, scale: Reg | None, is_usual: bool) -> Reg:
    """The same for two values. One multiply parts them, and another copies their signs upwards."""
    parted = ((_kept_apart(byte, scale, is_usual) & 0xFF) * (1 << 6 | 1 << 18)) & 0x03C003C0
    return _scaled((parted * (1 << 6 | 1)) & _BF16_BITS, scale, is_usual)


def _kept_apart(word: Reg, scale: Reg | None, is_usual: bool) -> Reg:
    """LLVM would do what both ways of decoding share ahead of the choice, and fill the registers with the results."""
    return word if is_usual or scale is None else word.builder.effect(PIN, [word], ["i32"])[0]


def _scaled(tiny: Reg, scale: Reg | None, is_usual: bool) -> Reg:
    """One multiply both makes up the shortfall and scales, unless their product would overflow."""
    if scale is not None and is_usual:
        return tiny.call(PAIRWISE, (scale + _SHORTFALL) * BOTH_EXPONENTS, kind="mul", dtype="bf16")
    pair = tiny.call(PAIRWISE, (127 + _SHORTFALL) * BOTH_EXPONENTS, kind="mul", dtype="bf16")
    if scale is None:
        return pair
    exponents = scale * BOTH_EXPONENTS
    # A top mantissa bit turns the exponent 0 into 2^-127, and 255 into NaN.
    is_special = (scale - 1).compare("uge", 254)
    return pair.call(PAIRWISE, exponents | is_special.select(scale.like(0x00400040), 0), kind="mul", dtype="bf16")
