"""Turns small integers into 16-bit floats, two at a time and with no conversion instruction.

The mantissa of 1024 in f16 counts in ones. So with a 4-bit field n written into its low bits it reads 1024 + n, and
subtracting 1024 leaves n. A field that lies 4 bits higher is written into 64 instead, whose mantissa counts in
sixteenths, and so needs no shift. That power of two is the field's *base*.

Whatever is added to the field, such as a zero point, joins the subtraction. Many elements share that, so a pair costs a
byte permutation, a bitwise operation and a subtraction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context
from flydsl.lowering.thread import bit_fields, primitives
from flydsl.lowering.thread.bit_fields import BitField
from flydsl.lowering.thread.builder import Reg

_MANTISSA_BITS = {dtypes.f16: 10, dtypes.bf16: 7}


class _Half(NamedTuple):
    """An integer, as a field plus the rest."""

    field: BitField
    rest: Affine

    @property
    def place(self) -> int:
        """Of the field, once its bytes have been moved to a half of a word."""
        return self.field.shift % 8

    @property
    def sign_bit(self) -> int:
        """Flipping it adds its worth, and makes a signed field unsigned."""
        return self.field.signed << self.field.bits - 1


def from_integers(context: Context, pair: Sequence[Affine], dtype: DType) -> Reg | None:
    """Exact, or None if the integers are too large for this way, or the target gains nothing from it."""
    if f"{dtype}_pairs" not in context.schedule.target.instructions:
        return None
    mantissa = _MANTISSA_BITS[dtype]
    halves = [half for value in pair if (half := _split(context, value, mantissa))]
    if len(halves) < len(pair):
        return None
    if all(half.field.bits <= mantissa for half in halves):
        return _from_fields(context, halves, dtype)
    is_bytes = all(half.field.bits == 8 and half.field.signed == halves[0].field.signed for half in halves)
    return _from_bytes(context, halves) if is_bytes else None


def _split(context: Context, value: Affine, mantissa: int) -> _Half | None:
    """Of the fields that it adds up, the one that was made last is the least likely to be shared."""
    longest = max(mantissa, 8)
    for atom, weight in reversed(value.terms):
        found = bit_fields.locate(context.scalars, atom) if weight == 1 else None
        if found and found.bits <= longest:
            if found.shift % 8 + found.bits > max(mantissa, found.bits):
                found = found._replace(word=found.word >> found.shift % 8, shift=found.shift // 8 * 8)
            return _Half(found, value - Affine(0, ((atom, 1),)))
    bits = (value.high - value.low).bit_length()
    if not 0 < bits <= longest:
        return None
    return _Half(BitField(context.scalars.integer(value - value.low), 0, bits, signed=False), Affine(value.low))


def _from_fields(context: Context, halves: Sequence[_Half], dtype: DType) -> Reg | None:
    mantissa = _MANTISSA_BITS[dtype]
    bases = [1 << mantissa - half.place for half in halves]
    excess = [base + half.sign_bit - half.rest for base, half in zip(bases, halves)]
    if not all(each.within(-2 << mantissa, 2 << mantissa) for each in excess):
        return None
    mask = _both([(1 << half.field.bits) - 1 << half.place for half in halves])
    flips = _both([dtypes.encode(base, dtype) | half.sign_bit << half.place for base, half in zip(bases, halves)])
    raised = context.intrinsics.mask_and_flip(_gathered(halves), mask, flips)
    return raised.call(primitives.PAIRWISE, _converted(context, excess, dtype), kind="sub", dtype=dtype.name)


def _from_bytes(context: Context, halves: Sequence[_Half]) -> Reg | None:
    """bf16 has room for seven bits. The eighth lands in the exponent of 128, and doubles it."""
    rests = [half.rest + (0 if half.field.signed else 128) for half in halves]
    if not all(rest.within(-256, 256) for rest in rests):
        return None
    base = dtypes.encode(128, dtypes.bf16)
    top_flip = base if halves[0].field.signed else base | 0x80
    gathered = _gathered(halves)
    low_bits = context.intrinsics.mask_and_flip(gathered, 0x007F007F, _both([base, base]))
    top_bits = context.intrinsics.mask_and_flip(gathered, 0x00800080, _both([top_flip, top_flip]))
    signed = low_bits.call(primitives.PAIRWISE, top_bits, kind="sub", dtype="bf16")
    if rests == [Affine(), Affine()]:
        return signed
    return signed.call(primitives.PAIRWISE, _converted(context, rests, dtypes.bf16), kind="add", dtype="bf16")


def _both(bits: Sequence[int]) -> int:
    low, high = bits
    return low | high << 16


def _gathered(halves: Sequence[_Half]) -> Reg:
    """A word whose halves start with the two fields' first bytes."""
    low, high = (half.field for half in halves)
    if low.word is high.word and high.shift // 8 == low.shift // 8 + 2:
        return low.word >> low.shift // 8 * 8
    starts = low.shift // 8, 4 + high.shift // 8
    selector = sum((start | (start + 1) % 8 << 4) << 8 * index for index, start in enumerate(starts))
    return low.word.call(primitives.PERMUTE_BYTES, high.word, selector=selector)


def _converted(context: Context, pair: Sequence[Affine], dtype: DType) -> Reg:
    """The slow way, for what many pairs share."""
    builder = context.builder
    if not any(value.terms for value in pair):
        return builder.constant(_both([dtypes.encode(value.constant, dtype) for value in pair]))
    wide = [builder.pure("arith.sitofp", [context.scalars.integer(value)], "f32") for value in pair]
    return builder.pure(primitives.NARROW_PAIR, wide, "i32", dtype=dtype.name)
