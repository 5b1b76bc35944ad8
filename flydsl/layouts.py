"""Layouts: which thread holds each element of a tile, and in which register.

Write a coordinate along one axis as a mixed-radix number. A layout says where each digit comes from: the
thread's number, or the register's. `r2 t256 r8` describes one axis with three factors, most significant first:

    factor   its digit is                     and is worth
    r2       part of the register's number    2048
    t256     thread % 256                     8
    r8       part of the register's number    1

So thread 3 holds elements 24..31 and 2072..2079. `t8@4` is the digit `thread // 4 % 8`. The 16x8 result of
NVIDIA's `mma.m16n8k16`, where lane 4g + q holds columns 2q and 2q + 1 of rows g and g + 8, is `r2 t8@4, t4@1 r2`.

Digits of the thread's number that no factor uses *replicate* the tile. A layout may cover more than its tile:
the example serves a tile of 3584 as well as one of 4096, and the *overhang* holds nothing meaningful.

Functions of coordinates use only `+`, `*`, `//` and `%`, so they take integers, arrays or symbolic indices alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Factor(NamedTuple):
    size: int
    stride: int = 0  # in the thread's number; 0 for a factor in registers

    def __str__(self) -> str:
        return f"t{self.size}@{self.stride}" if self.stride else f"r{self.size}"

    def split(self, low: int) -> tuple[Factor, Factor]:
        return Factor(low, self.stride), Factor(self.size // low, self.stride * low)


Factors = tuple[Factor, ...]  # least significant first


def extent(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def canonical(factors: Iterable[Factor]) -> Factors:
    merged: list[Factor] = []
    for factor in factors:
        if merged and factor.stride == merged[-1].stride * merged[-1].size:
            merged[-1] = Factor(merged[-1].size * factor.size, merged[-1].stride)
        elif factor.size > 1:
            merged.append(factor)
    return tuple(merged)


def divide(factors: Factors, low: int) -> tuple[Factors, Factors] | None:
    """The factors of `coordinate % low` and of `coordinate // low`, if `low` falls between digits."""
    for index, factor in enumerate(factors):
        if factor.size % low == 0:
            minor, major = factor.split(low)
            return canonical((*factors[:index], minor)), canonical((major, *factors[index + 1 :]))
        if low % factor.size:
            return None
        low //= factor.size
    return (factors, ()) if low == 1 else None


def cover(factors: Sequence[Factor], size: int) -> Factors:
    """Adds as many registers as it takes to reach `size`."""
    return canonical([*factors, Factor(-(-size // extent(factors)))])


def fit(factors: Iterable[Factor], size: int) -> Factors:
    """Drops, shrinks or adds leading factors so as to cover `size` with little overhang."""
    kept: list[Factor] = []
    for factor in factors:
        needed = -(-size // extent(kept))
        if factor.size > needed:
            # Odd parts of a thread factor count whole waves, so they go first.
            even = factor.size & -factor.size
            sizes = (n for n in range(needed, factor.size + 1) if even % n == 0 or (n % even == factor.size % n == 0))
            factor = Factor(next(sizes) if factor.stride else needed, factor.stride)
        kept.append(factor)
    return cover(kept, size)


def split_at_wave(factors: Factors, wave: int) -> Factors:
    """The same digits, with no factor spanning both lanes and waves."""
    parts = (f.split(wave // f.stride) if 0 < f.stride < wave < f.stride * f.size else (f,) for f in factors)
    return tuple(factor for part in parts for factor in part)


@dataclass(frozen=True)
class Layout:
    axes: tuple[Factors, ...]

    @staticmethod
    def of(axes: Iterable[Iterable[Factor]]) -> Layout:
        return Layout(tuple(canonical(factors) for factors in axes))

    def __str__(self) -> str:
        return ", ".join(" ".join(map(str, reversed(factors))) or "r1" for factors in self.axes)

    @property
    def extents(self) -> Shape:
        return tuple(extent(factors) for factors in self.axes)

    @property
    def registers(self) -> Shape:
        """The shape of the array of registers that each thread holds."""
        return tuple(extent(f for f in factors if not f.stride) for factors in self.axes)

    @property
    def thread_factors(self) -> list[Factor]:
        return sorted((f for factors in self.axes for f in factors if f.stride), key=lambda f: f.stride)

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` sit in one thread."""
        factors = self.axes[axis]
        return factors[0].size if factors and not factors[0].stride else 1

    def coordinate(self, axis: int, thread: Any, register: Any) -> Any:
        """Where along `axis` a thread's register lies."""
        total = 0 * thread
        worth = 1
        for factor in self.axes[axis]:
            if factor.stride:
                total = total + thread // factor.stride % factor.size * worth
            else:
                total = total + register % factor.size * worth
                register = register // factor.size
            worth *= factor.size
        return total

    def locate(self, coordinates: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """The first thread that holds an element, and its register there."""
        thread = 0
        registers = []
        for factors, rest in zip(self.axes, coordinates, strict=True):
            register = 0 * rest
            worth = 1
            for factor in factors:
                digit = rest % factor.size
                rest = rest // factor.size
                if factor.stride:
                    thread = thread + digit * factor.stride
                else:
                    register = register + digit * worth
                    worth = worth * factor.size
            registers.append(register)
        return thread, tuple(registers)

    def first_replica(self, thread: Any) -> Any:
        """The first thread that holds the same elements as `thread`."""
        return sum((thread // f.stride % f.size * f.stride for f in self.thread_factors), 0 * thread)

    def replicas(self, threads: int) -> Factors:
        """The digits of a thread's number that make no difference to what it holds."""
        unused = []
        stride = 1
        for factor in [*self.thread_factors, Factor(1, threads)]:
            unused.append(Factor(factor.stride // stride, stride))
            stride = factor.stride * factor.size
        return canonical(unused)

    def suits(self, threads: int, wave: int) -> bool:
        """Whether the thread factors are distinct digits of a thread's number, with waves on a boundary."""
        stride = 1
        for factor in [*self.thread_factors, Factor(1, threads)]:
            if factor.stride % stride:
                return False
            stride = factor.stride * factor.size
            if any(edge % wave and wave % edge for edge in (factor.stride, stride)):
                return False
        return True

    def replace(self, axis: int, factors: Iterable[Factor]) -> Layout:
        return Layout((*self.axes[:axis], canonical(factors), *self.axes[axis + 1 :]))

    def permute(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order))

    def project(self, shape: Shape) -> Layout:
        """The layout in which a tile of `shape` broadcasts to this one without moving."""
        if len(shape) == len(self.axes) and 1 not in shape:
            return self
        return Layout(tuple(() if size == 1 else factors for factors, size in zip(self.axes, shape)))

    def reshape(self, old: Shape, new: Shape) -> Layout | None:
        """The layout in which a tile of shape `old` has shape `new` without moving, if there is one."""
        axes: list[Factors] = [()] * len(new)
        sources = [axis for axis, size in enumerate(old) if size > 1]
        pending: Factors = ()
        size = 1  # of the part of the tile that `pending` covers
        for axis in reversed(range(len(new))):
            while size % new[axis]:
                if extent(pending) != size:  # overhang in the middle of an axis
                    return None
                source = sources.pop()
                pending = canonical(pending + self.axes[source])
                size = size * old[source]
            parts = (pending, ()) if size == new[axis] else divide(pending, new[axis])
            if parts is None:
                return None
            axes[axis], pending = parts
            size = size // new[axis]
        return Layout(tuple(axes))
