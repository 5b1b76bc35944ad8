"""Element types, by name. A float of up to 32 bits is held as the float32 of the same value."""

import functools

import numpy as np
import torch

SIGNED = "i8", "i16", "i32", "i64"
UNSIGNED = "u8", "u16", "u32", "u64"
INTEGERS = SIGNED + UNSIGNED
FLOATS = "f32", "f16", "bf16", "f64"
STORAGE = ("f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "e8m0", "f4e2m1")
ALL = ("bool", *INTEGERS, *FLOATS, *STORAGE)  # that a tensor argument may have
NIBBLES = "i4", "u4"

# Mantissa bits, the least normal exponent, the largest value, and torch's name.
_FORMATS = {
    "f64": (52, -1022, float(np.finfo(np.float64).max), "float64"),
    "f32": (23, -126, float(np.finfo(np.float32).max), "float32"),
    "f16": (10, -14, 65504.0, "float16"),
    "bf16": (7, -126, 255 * 2.0**120, "bfloat16"),
    "f8e4m3fn": (3, -6, 448.0, "float8_e4m3fn"),
    "f8e4m3fnuz": (3, -7, 240.0, "float8_e4m3fnuz"),
    "f8e5m2": (2, -14, 57344.0, "float8_e5m2"),
    "e8m0": (0, -127, 2.0**127, "float8_e8m0fnu"),
    "f4e2m1": (1, 0, 6.0, "float4_e2m1fn_x2"),
}


def is_float(dtype):
    return dtype in _FORMATS


def bits(dtype):
    return int(dtype[1:]) if dtype[1:].isdigit() else {"bf16": 16, "f4e2m1": 4}.get(dtype, 8)


def working(dtype):
    """The type that arithmetic is done in."""
    return "f32" if is_float(dtype) and dtype != "f64" else dtype


def holder(dtype):
    dtype = working(dtype)
    return np.dtype("?" if dtype == "bool" else f"{dtype[0]}{max(bits(dtype) // 8, 1)}")


def code_type(dtype):
    return np.dtype(f"u{max(bits(dtype) // 8, 1)}")


def torch_type(dtype):
    return getattr(torch, _FORMATS[dtype][3] if is_float(dtype) else holder(dtype).name)


def convert(values, dtype):
    values = np.asarray(values)
    if is_float(dtype):
        return _round(values.astype(np.longdouble), dtype)  # which holds any 64-bit integer
    if values.dtype.kind == "f" and dtype != "bool":
        low = -(1 << bits(dtype) - 1) if dtype[0] == "i" else 0
        values = np.clip(np.nan_to_num(values.astype(np.longdouble)), low, low + (1 << bits(dtype)) - 1)
    values = values.astype(holder(dtype))
    return np.asarray(values << 4 >> 4) if dtype in NIBBLES else values


def _round(values, dtype):
    mantissa, least, largest, _ = _FORMATS[dtype]
    if dtype == "e8m0":
        values = np.maximum(abs(values), 2.0**least)
    unit = np.maximum(np.frexp(values)[1] - 1, least) - mantissa
    rounded = np.ldexp(np.rint(np.ldexp(values, -unit)), unit)
    rounded = np.where(abs(rounded) > largest, np.copysign(largest if dtype in STORAGE else np.inf, rounded), rounded)
    if dtype == "f4e2m1":
        rounded = np.where(np.isnan(rounded), largest, rounded)
    return np.asarray(rounded + 0 if dtype == "f8e4m3fnuz" else rounded, holder(dtype))  # it has no -0


@functools.cache
def _values(dtype):
    if dtype == "f4e2m1":
        return np.float32([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    return torch.from_numpy(np.arange(1 << bits(dtype), dtype=code_type(dtype))).view(torch_type(dtype)).float().numpy()


def decode(codes, dtype):
    if dtype in NIBBLES:
        return convert(codes, dtype)
    return np.asarray(_values(dtype)[codes]) if working(dtype) != dtype else codes.view(holder(dtype))


@functools.cache
def _sorted_codes(dtype):
    order = np.argsort(_values(dtype).view(np.uint32))
    return order.astype(code_type(dtype)), _values(dtype).view(np.uint32)[order]


def encode(values, dtype):
    if dtype in NIBBLES:
        return np.asarray(values.view(np.uint8) & 15)
    if working(dtype) == dtype:
        return values.view(code_type(dtype))
    codes, patterns = _sorted_codes(dtype)
    found = codes[np.minimum(np.searchsorted(patterns, values.view(np.uint32)), len(codes) - 1)]
    return np.where(np.isnan(values), np.isnan(_values(dtype)).argmax(), found).astype(codes.dtype)


def regroup(codes, old, new):
    """The same bits along the last axis, as codes of another width. The low half of a byte comes first."""
    if bits(old) == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    codes = np.ascontiguousarray(codes).view(code_type(new))
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1) if bits(new) == 4 else codes
