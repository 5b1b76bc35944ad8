"""The tiles that pass through shared memory, and how each lies in the place that it comes from or goes to."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.dtypes import DType
from flydsl.ir import Value, ops
from flydsl.layouts import Factor, Layout, Shape, fit
from flydsl.lowering.analysis.probe import VECTOR_BITS, Probe
from flydsl.lowering.analysis.shared_layouts import Mode, SharedLayout
from flydsl.lowering.sizes import next_multiple, next_power_of_two

MAX_ALIGNMENT = 1024  # in bytes: the hardware's swizzles repeat after eight rows
_ROW_BITS = 1024  # of all the banks together
_TURNED_BITS = 64  # that a thread writes at once, of a turned tile
_WORD_BITS = 32


class Panels(NamedTuple):
    layout: SharedLayout
    width: int  # in bytes


class SharedTile(ABC):
    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def _distance(self, mode: Mode) -> int | None:
        """In elements, of one step of the mode, if that is a constant."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    @property
    def alignment(self) -> int:
        return min(max(next_power_of_two(self.bytes), 16), MAX_ALIGNMENT)

    @property
    def stage_bytes(self) -> int:
        return next_multiple(self.bytes, self.alignment)

    def as_in_memory(self) -> SharedLayout:
        return SharedLayout(self.dtype.bits, self._modes(self.shape))

    def in_panels(self) -> Panels | None:
        """With its rows cut into panels of 16 to 128 bytes, if they have that many together in memory."""
        modes = self._modes(self.shape)
        if not modes:
            return None
        along = sorted(mode for mode in modes if mode.axis == modes[0].axis)
        across = sorted((mode for mode in modes if mode not in along), key=lambda mode: (-mode.axis, mode.worth))
        inner = self._contiguous(along, _ROW_BITS)
        width = (self.dtype.bits << inner) // 8
        if width < 16:
            return None
        return Panels(SharedLayout(self.dtype.bits, (*along[:inner], *across, *along[inner:])), width)

    def copy_layout(self, threads: int) -> Layout:
        """Up to 16 bytes in each thread, and neighbouring threads at neighbouring addresses."""
        modes = self._modes(tuple(map(next_power_of_two, self.shape)))
        thread_bits = (threads & -threads).bit_length() - 1
        spread = self._among_threads(modes[self._contiguous(modes, VECTOR_BITS) :], thread_bits)
        strides = {mode: 1 << bit for bit, mode in enumerate(spread)}
        axes = []
        for axis, size in enumerate(self.shape):
            factors = [Factor(2, strides.get(mode, 0)) for mode in sorted(modes) if mode.axis == axis]
            axes.append(fit(Layout.of([factors]).axes[0], size))
        return Layout.of(axes)

    def _among_threads(self, modes: Sequence[Mode], thread_bits: int) -> Sequence[Mode]:
        """Those of the modes beyond a vector that a copy spreads over the threads."""
        return modes[:thread_bits]

    def _modes(self, shape: Shape) -> tuple[Mode, ...]:
        """One for each factor of 2, and one for what is left of an axis, with the shortest step in memory first."""
        modes = []
        for axis, size in enumerate(shape):
            even = size & -size
            modes += [Mode(axis, 1 << bit, 2) for bit in range(even.bit_length() - 1)]
            if size > even:
                modes.append(Mode(axis, even, size // even))
        return tuple(sorted(modes, key=lambda mode: (abs(self._distance(mode) or math.inf), -mode.axis, mode.worth)))

    def _contiguous(self, modes: Sequence[Mode], bits: int) -> int:
        """How many of these modes make up a stretch of memory, of `bits` at most."""
        count = 0
        for mode in modes[: (bits // self.dtype.bits).bit_length() - 1]:
            if mode.size != 2 or self._distance(mode) != 1 << count:
                break
            count += 1
        return count


@dataclass(frozen=True, eq=False)
class AccessedTile(SharedTile):
    access: ops.Access  # as the author wrote it
    probe: Probe

    def __str__(self) -> str:
        return self.access.buffer.name

    @property
    def dtype(self) -> DType:
        return self.access.dtype

    @property
    def shape(self) -> Shape:
        return self.access.shape

    def _distance(self, mode: Mode) -> int | None:
        return self.probe.distance(self.access, mode.axis, mode.worth)


@dataclass(frozen=True, eq=False)
class StagedTile(AccessedTile):
    """One that a pipelined loop loads.

    It is *turned* if its readers want neighbours along another axis than memory has them. Each thread then copies a few
    rows, and transposes them in its registers.
    """

    turned_axis: int | None = None

    def orders(self) -> list[SharedLayout]:
        """The ways in which it might lie in its stage, before any swizzle."""
        modes = self._modes(self.shape)
        if self.turned_axis is None:
            return [SharedLayout(self.dtype.bits, modes)]
        runs = (self._run(modes, bits) for bits in (VECTOR_BITS, _TURNED_BITS))
        return [SharedLayout(self.dtype.bits, (*run, *(mode for mode in modes if mode not in run))) for run in runs]

    def _run(self, modes: Sequence[Mode], bits: int) -> list[Mode]:
        """The modes of this many bits of neighbours along the turned axis."""
        along = (mode for mode in modes if mode.axis == self.turned_axis and mode.size == 2)
        return sorted(mode for mode in along if mode.worth * self.dtype.bits < bits)

    def _among_threads(self, modes: Sequence[Mode], thread_bits: int) -> Sequence[Mode]:
        is_large = len(modes) - len(self._run(modes, _TURNED_BITS)) >= thread_bits
        held = self._run(modes, _TURNED_BITS if is_large else _WORD_BITS)
        return [mode for mode in modes if mode not in held][:thread_bits]

    @property
    def load(self) -> ops.Load:
        assert isinstance(self.access, ops.Load)
        return self.access


@dataclass(frozen=True)
class CopiedTile(SharedTile):
    """One that the threads hold, and copy there for a matrix unit."""

    value: Value
    inner_axis: int  # whose neighbours are to be neighbours there

    def __str__(self) -> str:
        return str(self.value.type)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def _distance(self, mode: Mode) -> int | None:
        return mode.worth if mode.axis == self.inner_axis else None
