"""How a tile lies in shared memory.

Its coordinates are split into digits, which are its *modes*. A shared layout is an order of those modes, and a
*swizzle*: some bits of the address that are XORed into those that choose the bank.

A [4, 8] tile has the modes (axis 1, worth 1), (1, 2), (1, 4), (0, 1) and (0, 2), each of size 2. In that order it lies
row by row. With (1, 4) moved to the end it lies as two *panels*, each of four rows of four elements.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_HARDWARE_SWIZZLE = ((7, 4), (8, 5), (9, 6))


class Mode(NamedTuple):
    axis: int
    worth: int
    size: int


@dataclass(frozen=True)
class SharedLayout:
    bits: int  # of an element
    modes: tuple[Mode, ...]  # least significant first
    swizzle: tuple[tuple[int, int], ...] = ()  # which bit of a byte's address flips which

    def with_rows(self, width: int) -> SharedLayout:
        """With the swizzle that the hardware has for rows of 32, 64 or 128 bytes. Rows of 16 have none."""
        flips = (width // 16).bit_length() - 1
        return dataclasses.replace(self, swizzle=_HARDWARE_SWIZZLE[:flips])

    def _merged_modes(self) -> list[Mode]:
        merged: list[Mode] = []
        for mode in self.modes:
            if merged and mode.axis == merged[-1].axis and mode.worth == merged[-1].worth * merged[-1].size:
                merged[-1] = merged[-1]._replace(size=merged[-1].size * mode.size)
            else:
                merged.append(mode)
        return merged

    def unswizzled(self, coordinates: Sequence[Any]) -> Any:
        total = 0
        stride = 1
        for axis, worth, size in self._merged_modes():
            total = total + coordinates[axis] // worth % size * stride
            stride *= size
        return total

    def offset(self, coordinates: Sequence[Any]) -> Any:
        """In elements, for integers, arrays or symbolic indices."""
        total = plain = self.unswizzled(coordinates)
        for pair in self.swizzle:
            source, target = ((8 << bit) // self.bits for bit in pair)
            flipped = (plain // source + plain // target) % 2
            total = total + (flipped - plain // target % 2) * target
        return total

    def swizzled(self, coordinates: Sequence[Any]) -> list[Any] | None:
        """Those of the element that the swizzle puts in this one's place. None unless it flips whole modes."""
        *strides, _ = itertools.accumulate((mode.size for mode in self.modes), operator.mul, initial=1)
        modes = dict(zip(strides, self.modes))
        plain = self.unswizzled(coordinates)
        flipped = {}
        for pair in self.swizzle:
            source, target = ((8 << bit) // self.bits for bit in pair)
            if target not in modes or modes[target].size != 2:
                return None
            flipped[modes[target]] = (plain // source + plain // target) % 2
        moved = list(coordinates)
        for axis in sorted({mode.axis for mode in flipped}):
            along = (mode for mode in self.modes if mode.axis == axis)
            moved[axis] = sum(
                flipped.get(mode, coordinates[axis] // mode.worth % mode.size) * mode.worth for mode in along
            )
        return moved

    def __str__(self) -> str:
        order = ", ".join(f"{mode.size} along axis {mode.axis}" for mode in self._merged_modes()) or "one element"
        flips = "".join(f", bit {source} flips {target}" for source, target in self.swizzle)
        return order + flips
