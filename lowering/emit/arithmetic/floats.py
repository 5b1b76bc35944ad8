"""Conversions to and from the floats that are narrower than f32, which a thread holds as bits."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl import dtypes
from flydsl.dtypes import DType, FloatFormat
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.arithmetic import halves
from flydsl.lowering.emit.context import Context
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Element, as_field, field, symbol

# Of an f32.
_SIGN = 0x80000000
_INFINITY = 0x7F800000
_NAN = 0x7FC00000
_TOP_MANTISSA_BIT = 0x400000
_MANTISSA_BITS = 23
_BIAS = 127
_KEPT_BITS = 12  # below an integer's top one: f16's ten, and two to round by

_MANY = 32  # elements in one thread


def widen(context: Context, element: Element, dtype: DType) -> Reg:
    """Exact."""
    word, shift = as_field(element, dtype.bits) or (context.scalars.register(element, dtype), 0)
    if dtype is dtypes.bf16:
        return (word & 0xFFFF0000 if shift else word << 16).bitcast("f32")
    if dtype is dtypes.f16:
        return context.builder.pure(primitives.WIDEN_F16, [word >> shift], "f32")
    if dtype is dtypes.f8e5m2:  # the top byte of an f16
        return context.builder.pure(primitives.WIDEN_F16, [word >> shift << 8], "f32")
    if dtype.bits == 8 and shift % 8 == 0 and (value := context.intrinsics.fp8_to_f32(word, shift // 8, dtype)):
        return value
    if dtype is dtypes.f8e4m3fn and (pair := context.intrinsics.widen_fp8(word >> (shift & 16))):
        return widen(context, field(pair, 2 * (shift & 8), dtypes.f16), dtypes.f16)
    if dtype is dtypes.f4e2m1 and (pair := context.intrinsics.widen_fp4(word >> (shift & 24))):
        return widen(context, field(pair, 4 * (shift & 4), dtypes.f16), dtypes.f16)
    code = context.scalars.register(element, dtype)
    return _widen_e8m0(code) if dtype is dtypes.e8m0 else _widen_in_software(code, dtype)


def _widen_e8m0(code: Reg) -> Reg:
    """A top mantissa bit turns the code 0 into the subnormal 2^-127, and 255 into NaN."""
    is_special = (code - 1).compare("uge", 254)
    return (code << _MANTISSA_BITS | is_special.select(code.like(_TOP_MANTISSA_BIT), 0)).bitcast("f32")


def _format(dtype: DType) -> FloatFormat:
    assert dtype.format is not None
    return dtype.format


def _widen_in_software(code: Reg, dtype: DType) -> Reg:
    """Lines the fields up with an f32's. Multiplying then corrects the bias, and normalises subnormals."""
    form = _format(dtype)
    magnitude = code & ((1 << (dtype.bits - 1)) - 1)
    fields = magnitude << (_MANTISSA_BITS - form.mantissa_bits)
    sign = (code << (32 - dtype.bits)) & _SIGN
    value = (fields | sign).bitcast("f32") * 2.0 ** (_BIAS - form.bias)
    if dtype is dtypes.f4e2m1:
        return value
    is_nan = (code if dtype is dtypes.f8e4m3fnuz else magnitude).compare("eq", form.nan)
    return is_nan.select(code.builder.constant(_NAN, "f32"), value)


def fp8_pair_as_f16(context: Context, word: Reg) -> Reg:
    """The two e4m3fn values in the low bytes of a word. Exact."""
    if pair := context.intrinsics.widen_fp8(word):
        return pair
    spread = word.call(primitives.PERMUTE_BYTES, word, selector=0x1100)
    magnitudes = (spread >> 1) & 0x3F803F80
    nans = (magnitudes + 0x00800080) & 0x40004000  # only NaN's code carries into the top bit of the exponent
    too_small = magnitudes | nans | (spread & 0x80008000)
    return too_small.call(primitives.PAIRWISE, 0x5C005C00, kind="mul", dtype="f16")  # by 2^8


def halved_as_fnuz(word: Reg) -> Reg:
    """Four e4m3fn values as the e4m3fnuz that are half as large, and mostly have the same bits. -0 becomes 0."""
    magnitudes = word & 0x7F7F7F7F
    nans = ((magnitudes + 0x01010101) >> 7) & 0x01010101  # adding these turns 0x7F into 0x80
    signs = (magnitudes + 0x7F7F7F7F) & word & 0x80808080
    return (magnitudes + nans) | signs


def narrow_exactly(context: Context, values: Sequence[Reg], dtype: DType) -> list[Element]:
    """Values that the type holds as they are."""
    if dtype is dtypes.bf16 and "software_bf16" in context.schedule.target.instructions:
        return [field(value.bitcast("i32"), 16, dtype) for value in values]
    return narrow(context, values, dtype)


def narrow(context: Context, values: Sequence[Reg], dtype: DType) -> list[Element]:
    """Rounds to nearest even. Neighbours in `values` end up in one word where the hardware converts pairs."""
    narrowed: list[Element] = []
    for low, high in zip(values[::2], [*values[1::2], values[-1]]):
        if dtype.bits == 16:
            word: Reg | None = context.builder.pure(primitives.NARROW_PAIR, [low, high], "i32", dtype=dtype.name)
        else:
            word = context.intrinsics.narrow_pair(low, high, dtype)
        if word is None:
            narrowed += [symbol(_narrow_in_software(value, dtype), *dtype.integer_range) for value in (low, high)]
        else:
            narrowed += [field(word, 0, dtype), field(word, dtype.bits, dtype)]
    return narrowed[: len(values)]


def narrow_integers(context: Context, values: Sequence[Affine], dtype: DType) -> list[Element]:
    """The same for integers, which are rounded only once."""
    narrowed: list[Element] = []
    for pair in zip(values[::2], [*values[1::2], values[-1]]):
        if word := halves.from_integers(context, pair, dtype):
            narrowed += [field(word, 0, dtype), field(word, dtype.bits, dtype)]
        else:
            narrowed += narrow(context, [_rounded_to_odd(context, value, dtype) for value in pair], dtype)
            if len(values) >= _MANY and f"{dtype}_pairs" in context.schedule.target.instructions:
                context.advise(f"these integers reach {dtype} by way of f32: mask them to 8 bits or fewer, if they fit")
    return narrowed[: len(values)]


def _rounded_to_odd(context: Context, value: Affine, dtype: DType) -> Reg:
    """An integer as an f32 that rounds to the narrower type as the integer itself would."""
    x = context.scalars.exact(value)
    dropped = x.like(0)  # the low bits that f32 might not hold
    for top in range(_MANTISSA_BITS + 1, x.bits, _KEPT_BITS):
        if 1 << top <= _format(dtype).largest:
            is_small = context.scalars.inside(value + (1 << top), 2 << top)
            dropped = is_small.select(dropped, (1 << top - _KEPT_BITS) - 1)
    if dropped.constant != 0:
        x = (x | (x & dropped) + dropped) & ~dropped
    return context.builder.pure("arith.sitofp" if value.low < 0 else "arith.uitofp", [x], "f32")


def _narrow_in_software(value: Reg, dtype: DType) -> Reg:
    form = _format(dtype)
    bits = value.bitcast("i32")
    magnitude = bits & (_SIGN - 1)
    size = magnitude.call("arith.minui", dtypes.encode(form.largest, dtypes.f32))
    if dtype is dtypes.e8m0:  # the nearest power of two; 1.5 * 2^-127 is a subnormal
        code = size.compare("ult", 0x600000).select(0, (size + _TOP_MANTISSA_BIT) >> _MANTISSA_BITS)
    else:
        code = _nearest_code(size, form)
        signed = code | (bits >> 31 << (dtype.bits - 1))
        code = code.compare("eq", 0).select(0, signed) if dtype is dtypes.f8e4m3fnuz else signed  # it has no -0
    return magnitude.compare("ugt", _INFINITY).select(form.nan, code)


def _nearest_code(size: Reg, form: FloatFormat) -> Reg:
    dropped = _MANTISSA_BITS - form.mantissa_bits
    almost_half = (1 << (dropped - 1)) - 1
    rounded = (size + almost_half + ((size >> dropped) & 1)) >> dropped  # a tie goes up only from an odd code
    normal = rounded - ((_BIAS - form.bias) << form.mantissa_bits)
    # Adding a power of two whose last place is one subnormal step leaves the rounded code in the low bits.
    anchor = 2.0 ** (1 - form.bias + dropped)
    subnormal = (size.bitcast("f32") + anchor).bitcast("i32") - dtypes.encode(anchor, dtypes.f32)
    smallest_normal = (_BIAS + 1 - form.bias) << _MANTISSA_BITS
    return size.compare("ult", smallest_normal).select(subnormal, normal)
