"""What the emitters share: a thread's part of a tile, and the state of the kernel being written."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flydsl.dtypes import DType
from flydsl.ir import Buffer
from flydsl.layouts import Layout, Shape
from flydsl.lowering.analysis.affine import Affine, Atom
from flydsl.lowering.plan.schedule import Schedule
from flydsl.lowering.plan.shared.shared_memory import Owner
from flydsl.lowering.plan.shared.storage import EngineCopy
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Builder, Reg
from flydsl.lowering.thread.intrinsics import Intrinsics
from flydsl.lowering.thread.ordering import Ordering
from flydsl.lowering.thread.program import Note
from flydsl.lowering.thread.scalars import Element, Scalars, symbol

Elements = NDArray[Any]  # of objects


def array(items: Iterable[Any], shape: Sequence[int]) -> Elements:
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def single(item: Any) -> Elements:
    """An array with no axes, which broadcasts to any shape."""
    return array([item], ())


def each(function: Callable[..., Any], *arrays: Any) -> Elements:
    """Applies a function elementwise, with broadcasting."""
    operands = np.broadcast_arrays(*(a if isinstance(a, np.ndarray) else single(a) for a in arrays))
    return array(map(function, *(operand.flat for operand in operands)), operands[0].shape)


@dataclass(frozen=True, eq=False)
class Fragment:
    """One thread's registers of a tile."""

    dtype: DType
    shape: Shape
    layout: Layout
    elements: Elements  # of shape `layout.registers`

    @staticmethod
    def filled(dtype: DType, shape: Shape, layout: Layout, elements: Elements) -> Fragment:
        """With elements that may need broadcasting."""
        return Fragment(dtype, shape, layout, np.broadcast_to(elements, layout.registers))

    def _with_packing_axis_last(self, elements: Elements) -> Elements:
        """That is where neighbours are most likely to share a word: a run of 4 fills words, and a run of 7 does not."""
        if not self.shape:
            return elements
        runs = [self.layout.run(axis) for axis in range(len(self.shape))]
        axis = max(range(len(runs)), key=lambda axis: (runs[axis] & -runs[axis], runs[axis], axis))
        return np.moveaxis(elements, axis, -1)

    def in_packing_order(self) -> list[Element]:
        return list(self._with_packing_axis_last(self.elements).flat)

    def refilled(self, items: Sequence[Element], dtype: DType) -> Fragment:
        """The same arrangement of other elements, which are given in packing order."""
        elements = np.empty(self.layout.registers, object)
        self._with_packing_axis_last(elements).flat[:] = array(items, [len(items)])
        return Fragment(dtype, self.shape, self.layout, elements)


class Context:
    def __init__(self, builder: Builder, schedule: Schedule, intrinsics: Intrinsics) -> None:
        self.builder = builder
        self.schedule = schedule
        self.intrinsics = intrinsics
        self.threads = schedule.threads
        self.wave = schedule.target.wave
        self.scalars = Scalars(builder)
        spans = {each.buffer: range(each.offset, each.end) for each in schedule.shared_memory.allocations.values()}
        starts_early = schedule.overlaps_neighbours and schedule.program.options.dependent_launch
        self.ordering = Ordering(builder, spans, starts_early)
        self.thread = symbol(builder.pure(primitives.THREAD_ID, [], "i32"), 0, self.threads - 1)
        self.notes: list[Note] = []
        self.common_atoms: set[Atom] = set()  # known to be the same in every thread of a block
        self._is_alone = False

    def note(self, text: str) -> None:
        """For the report on the line that is being emitted."""
        self.notes.append(Note(self.builder.source.file, self.builder.source.line, text))

    def advise(self, text: str) -> None:
        """Says once what costs speed on that line, and what to do about it."""
        note = Note.advising(self.builder.source, text)
        if note not in self.notes:
            self.notes.append(note)

    def open_shared(self, owner: Owner) -> tuple[Buffer, Reg]:
        """The shared memory that the schedule gives to something. From here on it counts as unwritten."""
        buffer, offset, size, _ = self.schedule.shared_memory.allocations[owner]
        (pointer,) = self.builder.effect(primitives.SHARED, [], ["shared"], offset=offset, bytes=size)
        return buffer, pointer

    def coordinates(self, layout: Layout) -> list[Elements]:
        """For each axis, where this thread's registers lie along it. The arrays broadcast together."""
        axes = range(len(layout.axes))
        return self.builder.once(("coordinates", layout), lambda: [self._along(layout, axis) for axis in axes])

    def _along(self, layout: Layout, axis: int) -> Elements:
        start = layout.coordinate(axis, self.thread, 0)
        shape = [count if other == axis else 1 for other, count in enumerate(layout.registers)]
        return array((start + layout.coordinate(axis, 0, register) for register in range(shape[axis])), shape)

    def inside(self, coordinates: Sequence[Any], shape: Sequence[Affine | int]) -> Elements:
        """Which registers lie inside a shape."""

        def is_inside(position: Affine | int, size: Affine | int) -> Reg:
            return self.scalars.inside(Affine() + position, size)

        mask = single(self.builder.truth(True))
        for positions, size in zip(coordinates, shape, strict=True):
            mask = each(Reg.__and__, mask, each(is_inside, positions, size))
        return mask

    def without_overhang(self, fragment: Fragment, axis: int, filler: int) -> Elements:
        """With the bits of `filler` in the registers that lie beyond the end of an axis."""
        dtype = fragment.dtype
        neutral = self.scalars.constant(filler, dtype)
        is_real = self.inside([self.coordinates(fragment.layout)[axis]], [fragment.shape[axis]])
        return each(lambda keep, x: self.scalars.select(keep, x, neutral, dtype), is_real, fragment.elements)

    def is_first_replica(self, layout: Layout) -> Reg:
        digits = (self.thread // factor.stride % factor.size for factor in layout.replicas(self.threads))
        return self.scalars.all_of(self.scalars.equal(digit, Affine()) for digit in digits)

    def in_first_thread(self, action: Callable[[], None], wanted: Reg | None = None) -> None:
        is_first = self.builder.truth(True) if self._is_alone else self.scalars.equal(self.thread, Affine())
        self.builder.branch(is_first if wanted is None else is_first & wanted, [], action)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For code that just one thread runs, which counts as the first."""
        self._is_alone = True
        yield
        self._is_alone = False

    def first_of_wave(self) -> Affine:
        """Its first thread's number. The exchange shows the assembler that the lanes agree on what follows from it."""
        wave = self.from_lane(self.scalars.integer(self.thread // self.wave), Affine())
        return symbol(wave, 0, self.threads // self.wave - 1) * self.wave

    def tensor_map(self, copy: EngineCopy | None) -> Reg:
        assert copy is not None
        first_map = len(self.schedule.program.parameters)
        return self.builder.parameters[first_map + self.schedule.tensor_maps.index(copy.map)]

    def across_lanes(self, reg: Reg, send: Callable[[Reg], Reg]) -> Reg:
        """Applies an exchange of i32 words to a register of any type."""
        if reg.constant is not None:
            return reg
        if reg.type == "f64":
            return self.across_lanes(reg.bitcast("i64"), send).bitcast("f64")
        if reg.type == "i64":
            low = send(reg.resize(32)).resize(64)
            high = send((reg >> 32).resize(32)).resize(64)
            return low | high << 32
        if reg.type == "i1":
            return send(reg.resize(32)).resize(1)
        return send(reg.bitcast("i32")).bitcast(reg.type)

    def from_lane(self, reg: Reg, lane: Affine) -> Reg:
        number = self.scalars.integer(lane % self.wave)
        return self.across_lanes(reg, lambda word: self.intrinsics.exchange(word, number))
