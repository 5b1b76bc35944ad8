"""Finds where in a word a small symbolic integer lies, so that it can be used there and never be shifted out."""

from __future__ import annotations

from typing import NamedTuple

from flydsl.lowering.analysis.affine import Affine, Atom
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import Scalars

_WORD_BITS = 32


class BitField(NamedTuple):
    word: Reg
    shift: int
    bits: int
    signed: bool


def locate(scalars: Scalars, atom: Atom) -> BitField | None:
    """The bits that an atom stands for, if it is made by masking, shifting or narrowing."""
    if atom.kind == "field":
        word, shift, bits = atom.arguments
        return BitField(word, shift, bits, signed=atom.low < 0)
    if atom.kind == "opaque":
        (word,) = atom.arguments
        return BitField(word, 0, _WORD_BITS, signed=atom.low < 0) if word.type == "i32" else None
    if atom.kind == "wrap":
        source, dtype, _ = atom.arguments
        return _low_bits(scalars, source, dtype.bits, signed=atom.low < 0)
    if atom.kind == "mul":
        return None
    source, divisor = atom.arguments
    if divisor.bit_count() != 1:
        return None
    count = divisor.bit_length() - 1
    if atom.kind == "mod":
        return _low_bits(scalars, source, count, signed=False)
    whole = locate(scalars, source.sole_atom) if source.sole_atom else None
    if whole is None or whole.bits <= count:
        return None
    return whole._replace(shift=whole.shift + count, bits=whole.bits - count)


def _low_bits(scalars: Scalars, source: Affine, bits: int, signed: bool) -> BitField | None:
    if bits > _WORD_BITS:
        return None
    whole = locate(scalars, source.sole_atom) if source.sole_atom else None
    if whole is None or whole.bits < bits:
        return BitField(scalars.integer(source), 0, bits, signed)
    return whole._replace(bits=bits, signed=signed)
