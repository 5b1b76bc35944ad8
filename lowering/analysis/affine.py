"""Symbolic integers: a constant plus multiples of atoms, each with a known range and divisor.

Every integer that a thread holds is one of these until an instruction needs it. That one representation proves
that addresses are neighbours, that they are aligned, that a bounds check is idle and that 32 bits are enough.

Atoms are interned, so equal expressions are equal objects. The rule that makes vectors is *dropping the residue*:
if V is a multiple of 8, then V + 0 ... V + 7 have the same quotient by 32, and pass the same test against a
multiple of 8.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

_serials = itertools.count()


class Atom:
    """A leaf ("opaque", or "field": some bits of a word), or a function of Affines ("mul", "div", "mod", "wrap")."""

    __slots__ = ("arguments", "depth", "derived", "divisor", "high", "kind", "low", "serial")

    def __init__(self, kind: str, arguments: tuple[Any, ...], low: int, high: int, divisor: int = 1) -> None:
        self.kind, self.arguments, self.divisor = kind, arguments, divisor
        self.low, self.high = low + -low % divisor, high - high % divisor
        self.serial = next(_serials)
        self.depth: int = max((a.depth + 1 for a in arguments if isinstance(a, Affine)), default=0)
        self.derived: dict[Any, Affine] = {}


Terms = tuple[tuple[Atom, int], ...]


class Affine:
    __slots__ = ("constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: Terms = ()) -> None:
        self.constant, self.terms = constant, terms
        low = high = constant
        for atom, weight in terms:
            low += weight * (atom.low if weight > 0 else atom.high)
            high += weight * (atom.high if weight > 0 else atom.low)
        self.low, self.high = low, high

    @staticmethod
    def leaf(kind: str, arguments: tuple[Any, ...], low: int, high: int, divisor: int = 1) -> Affine:
        atom = Atom(kind, arguments, low, high, divisor)
        return Affine(atom.low) if atom.low >= atom.high else Affine(0, ((atom, 1),))

    def derive(self, kind: str, others: tuple[Any, ...], low: int, high: int, divisor: int = 1) -> Affine:
        """The atom that is `kind` of this and other arguments."""
        known, key = self.terms[0][0].derived, (kind, self, others)
        if key not in known:
            known[key] = Affine.leaf(kind, (self, *others), low, high, divisor)
        return known[key]

    def __hash__(self) -> int:
        return hash((self.constant, self.terms))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.constant == other.constant and self.terms == other.terms

    @property
    def variable(self) -> Affine:
        return Affine(0, self.terms)

    @property
    def step(self) -> int:
        """The largest number known to divide the variable part; 0 if there is none."""
        return math.gcd(*(weight * atom.divisor for atom, weight in self.terms))

    @property
    def divisor(self) -> int:
        return math.gcd(self.step, self.constant)

    @property
    def depth(self) -> int:
        return max((atom.depth for atom, _ in self.terms), default=0)

    @property
    def sole_atom(self) -> Atom | None:
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def fits(self, bits: int) -> bool:
        """As a signed or an unsigned integer."""
        return self.within(-(1 << bits - 1), (1 << bits - 1) - 1) or self.within(0, (1 << bits) - 1)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, np.ndarray):
            return NotImplemented
        if not isinstance(other, Affine):
            return Affine(self.constant + int(other), self.terms) if other else self
        if not (self.terms and other.terms):
            return Affine(self.constant + other.constant, self.terms or other.terms)
        weights = dict(self.terms)
        for atom, weight in other.terms:
            weights[atom] = weights.get(atom, 0) + weight
        terms = sorted((term for term in weights.items() if term[1]), key=lambda term: term[0].serial)
        return Affine(self.constant + other.constant, tuple(terms))

    __radd__ = __add__

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        return self + -other

    def __rsub__(self, other: int) -> Affine:
        return -self + other

    def __mul__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            factor = int(other)
            if factor == 1:
                return self
            return Affine(self.constant * factor, tuple((a, w * factor) for a, w in self.terms) if factor else ())
        if not (self.terms and other.terms):
            return other * self.constant if other.terms else self * other.constant
        a, b = self.variable, other.variable
        corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        product = a.derive("mul", (b,), min(corners), max(corners), a.step * b.step)
        return product + a * other.constant + other * self.constant

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Affine:
        return self.divide(divisor, False)

    def __mod__(self, divisor: int) -> Affine:
        return self.divide(divisor, True)

    def divide(self, divisor: int, remainder: bool) -> Affine:
        """Python's quotient or remainder, by a positive constant."""
        whole = Affine(self.constant // divisor, tuple((a, w // divisor) for a, w in self.terms if w % divisor == 0))
        rest = Affine(self.constant % divisor, tuple((a, w) for a, w in self.terms if w % divisor))
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor if remainder else whole + rest.low // divisor
        if not rest.fits(64) and self.fits(64):
            whole, rest = Affine(), self
        coarse, residue, unit = rest.without_residue(divisor)
        if not remainder:
            exact = coarse.divisor // divisor if coarse.divisor % divisor == 0 else 1
            return whole + coarse.derive("div", (divisor,), coarse.low // divisor, coarse.high // divisor, exact)
        return coarse.derive("mod", (divisor,), 0, divisor - 1, unit) + residue

    def without_residue(self, modulus: int) -> tuple[Affine, Affine, int]:
        """Splits this into a multiple of `unit`, which divides `modulus`, and a residue below `unit`."""
        steps = [weight * atom.divisor for atom, weight in self.terms]
        for unit in sorted({math.gcd(step, modulus) for step in steps} | {math.gcd(*steps, modulus)}, reverse=True):
            residue = Affine(self.constant % unit, tuple(t for t, step in zip(self.terms, steps) if step % unit))
            if residue.within(0, unit - 1):
                return self - residue, residue, unit
        raise AssertionError("the last unit divides every term")

    def tightened(self) -> Affine:
        """The smallest constant for which `>= 0` means the same."""
        return self - self.constant % self.step if self.terms else self
