"""The integer ops whose results stay symbolic."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.dtypes import DType
from flydsl.lowering.analysis.affine import Affine


def wrap(value: Affine, dtype: DType, overflow: bool) -> Affine:
    """`value` brought into the type's range. With `overflow`, needing that is a mistake if it reaches an index."""
    low, high = dtype.integer_range
    if value.within(low, high):
        return value
    modulus = 1 << dtype.bits
    if value.step % modulus == 0:
        return Affine((value.constant - low) % modulus + low)
    coarse, residue, unit = value.without_residue(modulus // 2)
    return coarse.derive("wrap", (dtype, overflow), low, high, unit) + residue


def fold(name: str, dtype: DType, operands: Sequence[Affine]) -> Affine | None:
    """The result of an elementwise op on integers, or None if it takes an instruction to know."""
    a, b = operands[0], operands[-1]
    if name in ("cast", "bitcast"):
        return wrap(a, dtype, False)
    if name in ("add", "sub", "mul", "neg"):
        return wrap(a + b if name == "add" else a - b if name == "sub" else a * b if name == "mul" else -a, dtype, True)
    if name == "abs":
        return a if a.low >= 0 else None
    if name in ("min", "max"):
        difference = b - a
        if difference.low >= 0 or difference.high <= 0:
            return a if (difference.low >= 0) == (name == "min") else b
        return None
    if name in ("and", "or", "xor") and not a.terms:
        a, b = b, a
    return None if b.terms else _with_constant(name, dtype, a, b.constant)


def _with_constant(name: str, dtype: DType, a: Affine, b: int) -> Affine | None:
    if name in ("floordiv", "mod"):
        return Affine() if b == 0 else a.divide(b, name == "mod") if b > 0 else None
    if name in ("shl", "shr"):
        power = 1 << (b if 0 <= b < dtype.bits else dtype.bits)
        return wrap(a * power, dtype, True) if name == "shl" else a // power
    if not a.terms:
        return Affine(a.constant & b if name == "and" else a.constant | b if name == "or" else a.constant ^ b)
    if name == "and":
        return a % (b + 1) if b >= 0 and b & (b + 1) == 0 else None
    return a if b == 0 else None
