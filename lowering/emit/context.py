"""What the emitters share: a thread's part of a tile, and the state of the kernel being written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from flydsl.dtypes import DType
from flydsl.layouts import Layout, Shape
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.target import Target
from flydsl.lowering.thread.builder import Builder, Reg
from flydsl.lowering.thread.ordering import Ordering
from flydsl.lowering.thread.program import Note
from flydsl.lowering.thread.scalars import Element, Scalars, symbol

Elements = NDArray[Any]  # of objects


class Primitives(Protocol):
    """What differs between vendors while a kernel is emitted. Each op that these build has a model in the emulator."""

    fp4_order: Sequence[int]  # which of a word's eight values the decoder puts first, second, ...

    def exchange(self, word: Reg, lane: Reg) -> Reg:
        """Another lane's i32."""

    def butterfly(self, word: Reg, distance: int) -> Reg:
        """The i32 of lane `own ^ distance`, for a power of two."""

    def reduce_wave(self, kind: str, word: Reg, signed: bool) -> Reg | None:
        """The reduction of an i32 over the wave, if one instruction does it."""

    def uniform(self, reg: Reg) -> Reg:
        """An integer or a truth that every lane has alike, in a form on which a whole wave branches."""

    def release(self, scope: str) -> None:
        """Orders all of the block's accesses so far before any thread's next atomic."""

    def issue_now(self, values: Sequence[Reg] = ()) -> None:
        """Keeps the loads so far, and whatever makes these values, from being put off until they are needed."""

    def narrow_to_fp8(self, low: Reg, high: Reg, dtype: DType) -> Reg | None:
        """Two f32 as the low bytes of a word, if the hardware converts them by the language's rules."""

    def widen_fp8(self, word: Reg) -> Reg | None:
        """The two e4m3fn values in the low bytes of a word as an f16 pair, if the hardware converts them."""

    def decode_fp4(self, word: Reg, scale: Reg | None) -> list[Reg]:
        """A word of eight FP4 values, times their e8m0 scale, as four words of bf16 pairs."""


def array(items: Iterable[Any], shape: Sequence[int]) -> Elements:
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def each(function: Callable[..., Any], *arrays: Any) -> Elements:
    """Applies a function elementwise, with broadcasting."""
    operands = np.broadcast_arrays(*(a if isinstance(a, np.ndarray) else array([a], ()) for a in arrays))
    return array(map(function, *(operand.flat for operand in operands)), operands[0].shape)


@dataclass(frozen=True, eq=False)
class Fragment:
    """One thread's registers of a tile."""

    dtype: DType
    shape: Shape
    layout: Layout
    elements: Elements  # of shape `layout.registers`

    @property
    def packing_axis(self) -> int:
        """Where neighbours are most likely to share a word: a run of 4 fills words, and a run of 7 does not."""
        runs = [self.layout.run(axis) for axis in range(len(self.shape))]
        return max(range(len(runs)), key=lambda axis: (runs[axis] & -runs[axis], runs[axis], axis), default=0)

    def in_packing_order(self) -> list[Element]:
        return list((np.moveaxis(self.elements, self.packing_axis, -1) if self.shape else self.elements).flat)

    def refilled(self, items: Sequence[Element], dtype: DType) -> Fragment:
        """The same arrangement of other elements, which are given in packing order."""
        elements = np.empty(self.layout.registers, object)
        (np.moveaxis(elements, self.packing_axis, -1) if self.shape else elements).flat[:] = array(items, [len(items)])
        return Fragment(dtype, self.shape, self.layout, elements)


class Context:
    def __init__(self, builder: Builder, target: Target, threads: int, dependent_launch: bool) -> None:
        self.builder, self.target, self.threads, self.wave = builder, target, threads, target.wave
        self.scalars = Scalars(builder)
        self.primitives: Primitives = target.module("primitives").Primitives(builder, target)
        self.ordering = Ordering(builder, dependent_launch)
        self.thread = symbol(builder.pure("fly.thread_id", [], "i32"), 0, threads - 1)
        self.notes: list[Note] = []

    def note(self, text: str) -> None:
        """For the report on the line that is being emitted."""
        self.notes.append(Note(*self.builder.source[:2], text))

    def coordinates(self, layout: Layout) -> list[Elements]:
        """For each axis, where this thread's registers lie along it. The arrays broadcast together."""
        key, rank = ("coordinates", layout), len(layout.axes)
        if key not in self.builder.known:
            self.builder.known[key] = [
                array(
                    (start + layout.coordinate(axis, 0, register) for register in range(count)),
                    [count if other == axis else 1 for other in range(rank)],
                )
                for axis, count in enumerate(layout.registers)
                for start in [layout.coordinate(axis, self.thread, 0)]
            ]
        found: list[Elements] = self.builder.known[key]
        return found

    def inside(self, coordinates: Sequence[Any], shape: Sequence[Affine | int]) -> Elements:
        """Which registers lie inside a shape."""
        mask = array([self.builder.truth(True)], ())
        for positions, size in zip(coordinates, shape, strict=True):
            mask = each(Reg.__and__, mask, each(lambda p, n: self.scalars.inside(Affine() + p, n), positions, size))
        return mask

    def without_overhang(self, fragment: Fragment, axis: int, filler: Element) -> Elements:
        real = self.inside([self.coordinates(fragment.layout)[axis]], [fragment.shape[axis]])
        return each(lambda keep, x: self.scalars.select(keep, x, filler, fragment.dtype), real, fragment.elements)

    def is_first_replica(self, layout: Layout) -> Reg:
        digits = (self.thread // factor.stride % factor.size for factor in layout.replicas(self.threads))
        return self.scalars.all_of(self.scalars.equal(digit, Affine()) for digit in digits)

    def across_lanes(self, reg: Reg, send: Callable[[Reg], Reg]) -> Reg:
        """Applies an exchange of i32 words to a register of any type."""
        if reg.constant is not None:
            return reg
        if reg.type == "i64":
            return send(reg.resize(32)).resize(64) | send((reg >> 32).resize(32)).resize(64) << 32
        return send(reg.resize(32)).resize(1) if reg.type == "i1" else send(reg.bitcast("i32")).bitcast(reg.type)

    def from_lane(self, reg: Reg, lane: Affine) -> Reg:
        number = self.scalars.integer(lane % self.wave)
        return self.across_lanes(reg, lambda word: self.primitives.exchange(word, number))
