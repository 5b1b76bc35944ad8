"""Element types, their promotion rules, and the encoding of literals."""

from __future__ import annotations

import builtins
import math
import struct
import sys
from dataclasses import dataclass
from typing import Any, Literal

import torch

from flydsl.errors import CompileError


@dataclass(frozen=True)
class FloatFormat:
    mantissa_bits: int
    bias: int
    largest: float
    nan: int  # the code that NaN converts to
    infinity: int | None = None
    saturates: builtins.bool = True


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tile's or tensor's elements. It equals torch's type for them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    torch_name: str
    format: FloatFormat | None = None

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> builtins.bool:
        return other is self or other is getattr(torch, self.torch_name)

    def __hash__(self) -> int:
        return hash(getattr(torch, self.torch_name))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)  # copies stay identical to the original

    @property
    def is_integer(self) -> builtins.bool:
        return self.kind in ("int", "uint")

    @property
    def is_float(self) -> builtins.bool:
        return self.kind == "float"

    @property
    def is_storage_only(self) -> builtins.bool:
        """FP8, e8m0 and the 4-bit types have conversions but no arithmetic."""
        return self.bits <= (8 if self.is_float else 4)

    @property
    def is_wide_float(self) -> builtins.bool:
        """Arithmetic is done in f32 or f64. A thread holds the narrower floats as bits."""
        return self.is_float and self.bits >= 32

    @property
    def integer_range(self) -> tuple[int, int]:
        """The least and greatest integer, or for a float the range of its bit patterns."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1


bool = DType("bool", "bool", 8, "bool")
i4, i8, i16, i32, i64 = (DType(f"i{bits}", "int", bits, f"int{bits}") for bits in (4, 8, 16, 32, 64))
u4, u8, u16, u32, u64 = (DType(f"u{bits}", "uint", bits, f"uint{bits}") for bits in (4, 8, 16, 32, 64))
f64 = DType("f64", "float", 64, "float64", FloatFormat(52, 1023, sys.float_info.max, 0xFFF << 51, 0x7FF << 52, False))
f32 = DType("f32", "float", 32, "float32", FloatFormat(23, 127, (2 - 2**-23) * 2**127, 0x7FC00000, 0x7F800000, False))
f16 = DType("f16", "float", 16, "float16", FloatFormat(10, 15, 65504.0, 0x7FFF, 0x7C00, False))
bf16 = DType("bf16", "float", 16, "bfloat16", FloatFormat(7, 127, (2 - 2**-7) * 2**127, 0x7FFF, 0x7F80, False))
f8e4m3fn = DType("f8e4m3fn", "float", 8, "float8_e4m3fn", FloatFormat(3, 7, 448.0, 0x7F))
f8e4m3fnuz = DType("f8e4m3fnuz", "float", 8, "float8_e4m3fnuz", FloatFormat(3, 8, 240.0, 0x80))
f8e5m2 = DType("f8e5m2", "float", 8, "float8_e5m2", FloatFormat(2, 15, 57344.0, 0x7F, 0x7C))
e8m0 = DType("e8m0", "float", 8, "float8_e8m0fnu", FloatFormat(0, 127, 2.0**127, 0xFF))
f4e2m1 = DType("f4e2m1", "float", 4, "float4_e2m1fn_x2", FloatFormat(1, 1, 6.0, 0x7))

ALL = (
    *(bool, i8, i16, i32, i64, u8, u16, u32, u64, f64, f32, f16, bf16),
    *(f8e4m3fn, f8e4m3fnuz, f8e5m2, e8m0, f4e2m1, i4, u4),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_TORCH_NAME = {f"torch.{dtype.torch_name}": dtype for dtype in ALL}
SIGNED = {8: i8, 16: i16, 32: i32, 64: i64}
UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64}


def as_dtype(dtype: object) -> DType:
    """Accepts one of these types, its name, or the torch dtype that matches it."""
    if isinstance(dtype, DType):
        return dtype
    if found := BY_TORCH_NAME.get(str(dtype)) or BY_NAME.get(str(dtype)):
        return found
    raise CompileError(f"expected an element type such as fly.f32, got {dtype!r}")


def promote(a: DType, b: DType) -> DType:
    """The type in which values of two types are combined."""
    if a is b:
        return a
    if a.is_storage_only or b.is_storage_only:
        raise CompileError(f"{a} and {b} do not mix: convert first, as in .to(fly.f32)")
    if a is bool or b is bool:
        return b if a is bool else a
    if a.is_float and b.is_float:
        return f64 if f64 in (a, b) else f32
    if a.is_float or b.is_float:
        return a if a.is_float else b
    if a.kind != b.kind:
        raise CompileError(f"{a} and {b} differ in signedness: convert one of them with .to(...)")
    return a if a.bits > b.bits else b


def working(dtype: DType) -> DType:
    """The type in which arithmetic on this one is done."""
    return f32 if dtype.is_float and dtype is not f64 else dtype


def holds_exactly(wide: DType, narrow: DType) -> builtins.bool:
    """Whether every value of `narrow` is also a value of `wide`."""
    if wide is narrow:
        return True
    if wide is bool or wide.is_storage_only:
        return False
    if narrow.is_float:
        if wide.is_wide_float:
            return wide.bits > narrow.bits
        return narrow.is_storage_only and wide.is_float and (wide, narrow) != (f16, e8m0)
    low, high = narrow.integer_range
    if wide.format:
        return max(-low, high) <= 2 << wide.format.mantissa_bits
    return wide.integer_range[0] <= low and high <= wide.integer_range[1]


def encode(value: float, dtype: DType) -> int:
    """The bits of the float nearest to `value`, by the same rules as conversions at run time."""
    form = dtype.format
    assert form is not None
    if value != value:
        return form.nan
    if dtype is f64:
        return int.from_bytes(struct.pack(">d", value))
    magnitude: float = min(abs(value), form.largest if form.saturates else 2.0**128)
    exponent = math.frexp(magnitude)[1] - 1 if magnitude else -form.bias
    if dtype is e8m0:
        return max(exponent + form.bias + (magnitude >= 1.5 * 2.0**exponent), 0)
    exponent = max(exponent, 1 - form.bias)
    steps = round(math.ldexp(magnitude, form.mantissa_bits - exponent))
    code = ((exponent + form.bias - 1) << form.mantissa_bits) + steps
    if form.infinity:
        code = min(code, form.infinity)
    negative = value < 0 or (value == 0 and math.copysign(1, value) < 0)
    return code | (negative and (code != 0 or dtype is not f8e4m3fnuz)) << dtype.bits - 1
