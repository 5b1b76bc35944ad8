"""The integer ops whose results stay symbolic."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.dtypes import DType
from flydsl.ir import ops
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


def fold(op: ops.Elementwise, operands: Sequence[Affine]) -> Affine | None:
    """The result of an op on integers, or None if it takes an instruction to know."""
    dtype = op.result.dtype
    first = operands[0]
    match op:
        case ops.Broadcast():
            return first
        case ops.Cast() | ops.Bitcast():
            return wrap(first, dtype, overflow=False)
        case ops.Unary(kind="neg"):
            return wrap(-first, dtype, overflow=True)
        case ops.Unary(kind="abs") if first.low >= 0:
            return first
        case ops.Binary():
            return _binary(op.kind, dtype, *operands)
    return None


def _binary(kind: ops.BinaryKind, dtype: DType, a: Affine, b: Affine) -> Affine | None:
    match kind:
        case "add":
            return wrap(a + b, dtype, overflow=True)
        case "sub":
            return wrap(a - b, dtype, overflow=True)
        case "mul":
            return wrap(a * b, dtype, overflow=True)
        case "min" | "max":
            return _extreme(kind, a, b)
        case "and" | "or" | "xor" if not a.terms:
            return _with_constant(kind, dtype, b, a.constant)
    return None if b.terms else _with_constant(kind, dtype, a, b.constant)


def _extreme(kind: ops.BinaryKind, a: Affine, b: Affine) -> Affine | None:
    difference = b - a
    if difference.low >= 0:
        return a if kind == "min" else b
    if difference.high <= 0:
        return b if kind == "min" else a
    return None


def _with_constant(kind: ops.BinaryKind, dtype: DType, a: Affine, b: int) -> Affine | None:
    match kind:
        case "floordiv" | "mod" if b == 0:
            return Affine()
        case "floordiv" | "mod":
            return a.divide(b, remainder=kind == "mod") if b > 0 else None
        case "shl" | "shr":
            power = 1 << (b if 0 <= b < dtype.bits else dtype.bits)
            return wrap(a * power, dtype, overflow=True) if kind == "shl" else a // power
        case "and" if not a.terms:
            return Affine(a.constant & b)
        case "or" if not a.terms:
            return Affine(a.constant | b)
        case "xor" if not a.terms:
            return Affine(a.constant ^ b)
        case "and":
            keeps_low_bits = b >= 0 and b & (b + 1) == 0
            return a % (b + 1) if keeps_low_bits else None
    return a if b == 0 else None
