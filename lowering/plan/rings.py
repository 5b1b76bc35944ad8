"""A loop's *ring*: for each load that is staged, a few slots of shared memory, which the iterations use in turn.

A staged tile's coordinates are split into digits, its *modes*. An arrangement is an order of those modes, and a
swizzle: some bits of the address that are XORed into those that choose the bank.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flydsl.ir import Op
from flydsl.layouts import Factor, Layout, Shape, fit
from flydsl.lowering.analysis.probe import VECTOR_BITS, Probe

ROW_BITS = 1024  # of all the banks together
SLOT_ALIGNMENT = 1024  # in bytes: the hardware's swizzles repeat after eight rows


class Mode(NamedTuple):
    axis: int
    worth: int
    size: int


@dataclass(frozen=True)
class Arrangement:
    bits: int  # of an element
    modes: tuple[Mode, ...]  # least significant first
    swizzle: tuple[tuple[int, int], ...] = ()  # which bit of a byte's address flips which

    def with_rows(self, width: int) -> Arrangement:
        """With the swizzle that the hardware has for rows of 32, 64 or 128 bytes. Rows of 16 have none."""
        return dataclasses.replace(self, swizzle=((7, 4), (8, 5), (9, 6))[: (width // 16).bit_length() - 1])

    def unswizzled(self, coordinates: Sequence[Any]) -> Any:
        merged: list[Mode] = []
        for mode in self.modes:
            if merged and (mode.axis, mode.worth) == (merged[-1].axis, merged[-1].worth * merged[-1].size):
                merged[-1] = merged[-1]._replace(size=merged[-1].size * mode.size)
            else:
                merged.append(mode)
        total, stride = 0, 1
        for axis, worth, size in merged:
            total, stride = total + coordinates[axis] // worth % size * stride, stride * size
        return total

    def offset(self, coordinates: Sequence[Any]) -> Any:
        """In elements, for integers, arrays or symbolic indices."""
        total = plain = self.unswizzled(coordinates)
        for pair in self.swizzle:
            source, target = ((8 << bit) // self.bits for bit in pair)
            total = total + ((plain // source + plain // target) % 2 - plain // target % 2) * target
        return total


@dataclass(eq=False)
class StagedTile:
    load: Op
    ring: Ring
    probe: Probe
    arrangement: Arrangement = field(init=False)
    fixed: bool = False  # a dot has settled the arrangement
    read_by_unit: bool = False  # a matrix unit reads it, not the threads
    tensor_copy: Any = None  # the target's plan, if its copy engine fetches the tile
    start: int = 0  # of its first slot in the ring, in bytes

    def __post_init__(self) -> None:
        self.arrangement = Arrangement(self.load.result.dtype.bits, self._in_memory_order(self.shape))

    @property
    def shape(self) -> Shape:
        return self.load.result.shape

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.arrangement.bits // 8

    @property
    def alignment(self) -> int:
        return min(max(1 << (self.bytes - 1).bit_length(), 16), SLOT_ALIGNMENT)

    @property
    def slot_bytes(self) -> int:
        return -(-self.bytes // self.alignment) * self.alignment

    def distance(self, mode: Mode) -> int | None:
        return self.probe.distance(self.load, mode.axis, mode.worth)

    def _in_memory_order(self, shape: Shape) -> tuple[Mode, ...]:
        modes = []
        for axis, size in enumerate(shape):
            even = size & -size
            modes += [Mode(axis, 1 << bit, 2) for bit in range(even.bit_length() - 1)]
            modes += [Mode(axis, even, size // even)] * (size > even)
        return tuple(sorted(modes, key=lambda mode: (abs(self.distance(mode) or math.inf), -mode.axis, mode.worth)))

    def _contiguous(self, modes: Sequence[Mode], bits: int) -> int:
        """How many of these modes make up a stretch of memory, of `bits` at most."""
        count = 0
        for mode in modes[: (bits // self.arrangement.bits).bit_length() - 1]:
            if mode.size != 2 or self.distance(mode) != 1 << count:
                break
            count += 1
        return count

    def copy_layout(self, threads: int) -> Layout:
        """Up to 16 bytes in each thread, and neighbouring threads at neighbouring addresses."""
        modes = self._in_memory_order(tuple(1 << (size - 1).bit_length() for size in self.shape))
        across = modes[self._contiguous(modes, VECTOR_BITS) :][: (threads & -threads).bit_length() - 1]
        factors = {mode: Factor(2, 1 << across.index(mode) if mode in across else 0) for mode in sorted(modes)}
        return Layout.of(
            fit(Layout.of([[f for mode, f in factors.items() if mode.axis == axis]]).axes[0], size)
            for axis, size in enumerate(self.shape)
        )

    def in_panels(self) -> tuple[Arrangement, int] | None:
        """The arrangement in which rows are cut into panels of 16 to 128 bytes, and that width."""
        modes, bits = self._in_memory_order(self.shape), self.arrangement.bits
        if not modes:
            return None
        along = sorted(mode for mode in modes if mode.axis == modes[0].axis)
        inner = along[: self._contiguous(along, ROW_BITS)]
        width = (bits << len(inner)) // 8
        others = sorted((mode for mode in modes if mode not in along), key=lambda mode: (-mode.axis, mode.worth))
        return (Arrangement(bits, (*inner, *others, *along[len(inner) :])), width) if width >= 16 else None


@dataclass(eq=False)
class Ring:
    loop: Op
    slots: int = 0
    is_whole: bool = False  # every iteration has a slot of its own, so none is refilled
    tiles: list[StagedTile] = field(default_factory=list)
    accumulating: list[Op] = field(default_factory=list)  # dots whose result only their next iteration reads
    lagging: list[Op] = field(default_factory=list)  # those of them that may still be running by then

    @property
    def ahead(self) -> int:
        return min(self.slots if self.is_whole else self.slots - 1 - bool(self.lagging), int(self.loop.attrs["ahead"]))
