"""One element of a tile as a thread holds it, and the way from symbolic integers to registers.

A bool, an f32 or an f64 is a `Reg`. An integer is an `Affine`, and so are the bits of a narrower float. An element
narrower than a word is often a *field* of the word that it was loaded in, and packing such fields again is free.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.lowering.analysis.affine import Affine, Atom
from flydsl.lowering.thread.builder import Builder, Reg, as_signed
from flydsl.lowering.thread.primitives import PERMUTE_BYTES, register_type

Element = Reg | Affine

_MAX_FACTS = 16


class Field(NamedTuple):
    word: Reg
    shift: int


def symbol(reg: Reg, low: int, high: int, divisor: int = 1) -> Affine:
    """A register as an integer in a known range. It is signed if `low` is negative."""
    if reg.constant is not None:
        return Affine(as_signed(reg.constant, reg.bits) if low < 0 else reg.constant)
    key = low, high, divisor
    if key not in reg.symbols:
        reg.symbols[key] = Affine.leaf("opaque", (reg,), low, high, divisor or 1)
    found: Affine = reg.symbols[key]
    return found


def symbol_like(reg: Reg, value: Affine) -> Affine:
    """A register as an integer with the range and the divisor of another."""
    return symbol(reg, value.low, value.high, value.divisor)


def in_every_field(number: int, bits: int) -> int:
    """A word whose fields of this many bits all hold the number."""
    ones = 0xFFFFFFFF // ((1 << bits) - 1)
    return number % (1 << bits) * ones


def field(word: Reg, shift: int, dtype: DType) -> Affine:
    low, high = dtype.integer_range
    if word.constant is not None:
        return Affine(((word.constant >> shift) - low) % (1 << dtype.bits) + low)
    key = "field", shift, low, high
    if key not in word.symbols:
        word.symbols[key] = Affine.leaf("field", (word, shift, dtype.bits), low, high)
    found: Affine = word.symbols[key]
    return found


def as_field(element: Element, bits: int) -> Field | None:
    """The word and the position whose `bits` bits are this element's, whatever its signedness."""
    atom = element.sole_atom if isinstance(element, Affine) else None
    if atom is not None and atom.kind == "wrap" and atom.arguments[1].bits >= bits:
        return as_field(atom.arguments[0], bits)
    if atom is not None and atom.kind == "field" and atom.arguments[2] >= bits:
        return Field(atom.arguments[0], atom.arguments[1])
    return None


def word_count(dtype: DType) -> int:
    """Of one element, packed by itself."""
    return max(dtype.bits // 32, 1)


def _is_plain(dtype: DType) -> bool:
    """Whether its elements are registers, and not symbolic."""
    return dtype is dtypes.bool or dtype.is_wide_float


def _is_low_word_of_product(wrap: Atom) -> bool:
    """One instruction makes both words, and LLVM narrows it again if the high one is not wanted."""
    product, dtype, is_overflow = wrap.arguments
    if is_overflow or dtype.bits != 32 or product.constant or len(product.terms) != 1:
        return False
    ((atom, weight),) = product.terms
    factors = atom.arguments if atom.kind == "mul" and weight == 1 else (Affine(0, ((atom, 1),)), Affine(weight))
    return all(factor.fits(32) for factor in factors) and not product.fits(32)


class Scalars:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def constant(self, bits: int, dtype: DType) -> Element:
        return self.builder.constant(bits, register_type(dtype)) if _is_plain(dtype) else Affine(bits)

    def register(self, element: Element, dtype: DType) -> Reg:
        return element if isinstance(element, Reg) else self.integer(element, max(dtype.bits, 32))

    def element(self, reg: Reg, dtype: DType) -> Element:
        return reg if _is_plain(dtype) else symbol(reg, *dtype.integer_range)

    def integer(self, value: Affine, bits: int = 32) -> Reg:
        """The low 32 or 64 bits of a value, computed no wider than its range requires."""
        if not value.terms:
            return self.builder.constant(value.constant, f"i{bits}")
        key = "integer", value, bits
        found: Reg | None = self.builder.known.get(key)
        if found is None:
            found = self.builder.known[key] = self._sum(value, bits)
        return found

    def _sum(self, value: Affine, bits: int) -> Reg:
        if bits == 64 and value.fits(32):
            return self.integer(value).resize(64, value.low < 0)
        if value.constant:
            return self.integer(value.variable, bits) + value.constant
        if len(value.terms) == 1:
            ((atom, weight),) = value.terms
            return self._atom(atom, bits) if weight == 1 else self.integer(Affine(0, ((atom, 1),)), bits) * weight
        # Small terms are added up in 32 bits, and then widened once.
        narrow = Affine(0, tuple(term for term in value.terms if bits == 64 and Affine(0, (term,)).fits(24)))
        part = narrow if 0 < len(narrow.terms) < len(value.terms) else Affine(0, value.terms[:-1])
        return self.integer(part, bits) + self.integer(value - part, bits)

    def exact(self, value: Affine) -> Reg:
        return self.integer(value, 32 if value.fits(32) else 64)

    def _atom(self, atom: Atom, bits: int) -> Reg:
        first, *rest = atom.arguments
        if atom.kind == "mul":
            return self.integer(first, bits) * self.integer(rest[0], bits)
        if atom.kind == "opaque":
            result: Reg = first
        elif atom.kind == "field":
            result = extract(first, rest[0], rest[1], atom.low < 0)
        elif atom.kind == "wrap" and _is_low_word_of_product(atom):
            result = self.integer(first, 64).resize(32)
        elif atom.kind == "wrap":
            width = min(rest[0].bits, bits)
            result = self.integer(first, max(width, 32))
            result = extract(result, 0, width, atom.low < 0) if width < 32 else result
        else:
            result = self._divide(first, rest[0], atom.kind == "mod")
        return result.resize(bits, atom.low < 0)

    def _divide(self, value: Affine, divisor: int, remainder: bool) -> Reg:
        signed = value.low < 0
        if divisor & (divisor - 1) == 0:
            if remainder:
                return self.integer(value, 32 if divisor <= 1 << 32 else 64) & (divisor - 1)
            x = self.exact(value)
            return x.call("arith.shrsi" if signed else "arith.shrui", min(divisor.bit_length(), x.bits) - 1)
        x = self.integer(value, 32 if value.fits(32) and divisor < 1 << 31 else 64)
        if remainder and not signed:  # LLVM would find this in the general form, but in quadratic time
            return x.call("arith.remui", divisor)
        # For a negative x, ~x is not negative, and x // d == ~(~x // d).
        sign = x.call("arith.shrsi", x.bits - 1)
        quotient = (x ^ sign).call("arith.divui", divisor) ^ sign if signed else x.call("arith.divui", divisor)
        return x - quotient * divisor if remainder else quotient

    def assume(self, nonnegative: Affine) -> None:
        """A fact for the rest of the block being built."""
        facts = (*self.builder.known.get("facts", ()), nonnegative.tightened())
        self.builder.known["facts"] = facts[-_MAX_FACTS:]

    def less(self, a: Affine, b: Affine) -> Reg:
        return self.less_equal(a, b, 1)

    def less_equal(self, a: Affine, b: Affine, margin: int = 0) -> Reg:
        """Whether `a + margin <= b`. Comparisons that must agree give the very same register."""
        slack = (b - a - margin).tightened()
        if slack.low >= 0 or slack.high < 0:
            return self.builder.truth(slack.low >= 0)
        if any((slack - fact).low >= 0 for fact in self.builder.known.get("facts", ())):
            return self.builder.truth(True)
        variable = slack.variable
        if variable.terms[0][1] < 0 and (-variable).fits(64):
            return self.exact(-variable).compare("sle" if variable.high > 0 else "ule", slack.constant)
        if variable.fits(64):
            return self.exact(variable).compare("sge" if variable.low < 0 else "uge", -slack.constant)
        return self._compare_extremes(a, b, slack)

    def _compare_extremes(self, a: Affine, b: Affine, slack: Affine) -> Reg:
        """For an index and a size at the ends of the 64-bit range, whose difference would not fit."""
        a -= a.constant % slack.step
        b -= b.constant % slack.step
        strict = (b - a).constant != slack.constant
        signed = "s" if min(a.low, b.low) < 0 else "u"
        if signed == "s" and max(a.high, b.high) >= 1 << 63:  # a u64 index, which is never negative
            huge = self.integer(a if a.high >= 1 << 63 else b, 64).compare("slt", 0)
            ordinary = self.integer(a, 64).compare("slt" if strict else "sle", self.integer(b, 64))
            return huge.select(self.builder.truth(a.high < 1 << 63), ordinary)
        return self.integer(a, 64).compare(signed + ("lt" if strict else "le"), self.integer(b, 64))

    def equal(self, a: Affine, b: Affine) -> Reg:
        gap = a - b
        if not gap.terms or not gap.low <= 0 <= gap.high or gap.constant % gap.step:
            return self.builder.truth(not gap.terms and not gap.constant)
        bits = 32 if gap.within(1 - (1 << 32), (1 << 32) - 1) else 64
        return self.integer(a.variable, bits).compare("eq", self.integer(b - a.constant, bits))

    def inside(self, index: Affine, size: Affine | int) -> Reg:
        return self.less_equal(Affine(), index) & self.less(index, Affine() + size)

    def all_of(self, conditions: Iterable[Reg]) -> Reg:
        return functools.reduce(operator.and_, conditions, self.builder.truth(True))

    def select(self, condition: Reg, a: Element, b: Element, dtype: DType) -> Element:
        if condition.constant is not None or a == b:
            return a if condition.constant else b
        if isinstance(a, Reg) or isinstance(b, Reg):
            return condition.select(self.register(a, dtype), self.register(b, dtype))
        if dtype.bits < 32 and (found := self._select_words(condition, a, b, dtype)):
            return found
        if a.terms == b.terms:
            return b + symbol(condition.resize(32), 0, 1) * (a.constant - b.constant)
        union = Affine.leaf("opaque", (), min(a.low, b.low), max(a.high, b.high))
        bits = 32 if union.fits(32) else 64
        chosen = condition.select(self.integer(a, bits), self.integer(b, bits))
        return symbol(chosen, union.low, union.high, (Affine(a.divisor) + union * b.divisor).divisor)

    def _select_words(self, condition: Reg, a: Affine, b: Affine, dtype: DType) -> Affine | None:
        """Chooses between whole words, so that fields under one condition stay packed."""
        fields = [as_field(value, dtype.bits) for value in (a, b)]
        shifts = {found.shift for found in fields if found}
        if len(shifts) != 1 or any(value.terms and not found for value, found in zip((a, b), fields)):
            return None
        words = [
            found.word if found else in_every_field(value.constant, dtype.bits) for value, found in zip((a, b), fields)
        ]
        return field(condition.select(*words), shifts.pop(), dtype)

    def pack(self, elements: Sequence[Element], dtype: DType) -> list[Reg]:
        """The elements' bits in i32 words. What a last, partial word holds beyond them is arbitrary."""
        if dtype is dtypes.bool:
            return self.pack([symbol(self.register(e, dtype).resize(32), 0, 1) for e in elements], dtypes.u8)
        if dtype.bits == 64:
            wide = [self.register(element, dtype).bitcast("i64") for element in elements]
            return [half.resize(32) for reg in wide for half in (reg, reg >> 32)]
        if dtype.bits == 32:
            return [self.register(element, dtype).bitcast("i32") for element in elements]
        count = 32 // dtype.bits
        return [self._word(elements[start : start + count], dtype) for start in range(0, len(elements), count)]

    def _word(self, elements: Sequence[Element], dtype: DType) -> Reg:
        bits = dtype.bits
        if all(isinstance(element, Affine) and not element.terms for element in elements):
            known = (int(e.constant or 0) % (1 << bits) << index * bits for index, e in enumerate(elements))
            return self.builder.constant(sum(known))
        parts = [as_field(element, bits) or (self.register(element, dtype), 0) for element in elements]
        first, start = parts[0]
        if parts == [(first, start + index * bits) for index in range(len(parts))]:
            return first >> start
        sources = list(dict.fromkeys(word for word, _ in parts))
        if bits >= 8 and len(sources) <= 2:
            picks = [4 * sources.index(word) + shift // 8 + byte for word, shift in parts for byte in range(bits // 8)]
            selector = sum(pick << 4 * index for index, pick in enumerate(picks))
            return first.call(PERMUTE_BYTES, sources[-1], selector=selector)
        placed = (extract(word, shift, bits, False) << index * bits for index, (word, shift) in enumerate(parts))
        return functools.reduce(operator.or_, placed)

    def unpack(self, words: Sequence[Reg], dtype: DType, count: int) -> list[Element]:
        if dtype is dtypes.bool:
            return [self.register(e, dtypes.u8).compare("ne", 0) for e in self.unpack(words, dtypes.u8, count)]
        if dtype.bits == 64:
            pairs = zip(words[::2], words[1::2])
            wide = (low.resize(64) | high.resize(64) << 32 for low, high in pairs)
            return [self.element(reg.bitcast(register_type(dtype)), dtype) for reg in wide]
        if dtype.bits == 32:
            return [self.element(word.bitcast(register_type(dtype)), dtype) for word in words]
        return [field(words[index * dtype.bits // 32], index * dtype.bits % 32, dtype) for index in range(count)]


def extract(word: Reg, shift: int, bits: int, signed: bool) -> Reg:
    if signed:
        return (word << (32 - shift - bits)).call("arith.shrsi", 32 - bits)
    return word >> shift if shift + bits == 32 else (word >> shift) & ((1 << bits) - 1)
