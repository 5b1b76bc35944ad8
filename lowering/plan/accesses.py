"""Layouts that suit memory: up to 16 bytes in each lane, and neighbouring lanes at neighbouring addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.ir import ops
from flydsl.layouts import Factor, Layout, Shape, cover, extent, split_at_wave
from flydsl.lowering.analysis.probe import VECTOR_BITS, Pattern, Probe
from flydsl.lowering.sizes import next_multiple
from flydsl.lowering.target import Target

_SECTOR_BITS = 256  # the unit in which caches move memory
_MAX_GATHERED_BYTES = 64 << 10
_LARGE_WRITE_BITS = 512  # in one thread
_OVERHANG = 1.25  # how much more than a tile a layout may cover, when there is a choice


class AccessPlan(NamedTuple):
    widest: int  # the most bits that one instruction may move
    pattern: Pattern | None  # which may show that it needs no barrier


class Vector(NamedTuple):
    width: int
    axis: int


class _Quality(NamedTuple):
    bits: int  # that a lane moves in one instruction
    efficiency: float  # the fraction of the sectors touched that the wave wants


def prime_factors(number: int) -> Iterator[int]:
    for prime in range(2, number + 1):
        while number % prime == 0:
            number //= prime
            yield prime


def spread(shape: Shape, threads: int, runs: Shape, distance: Callable[[int, int], float]) -> Layout:
    """Starts with `runs` in registers, and gives each digit of a thread's number to the axis of the least step."""
    axes = [[Factor(run)] for run in runs]
    stride = 1
    for prime in prime_factors(threads):
        options = {}
        for axis, size in enumerate(shape):
            covered = extent(axes[axis])
            if covered < size:
                waste = next_multiple(size, covered * prime) / size
                options[axis] = max(waste, _OVERHANG), distance(axis, covered), -axis
        if options:
            axes[min(options, key=options.__getitem__)].append(Factor(prime, stride))
        stride *= prime
    return Layout.of(cover(factors, size) for factors, size in zip(axes, shape))


def plain_layout(shape: Shape, threads: int) -> Layout:
    return spread(shape, threads, (1,) * len(shape), lambda axis, position: position * math.prod(shape[axis + 1 :]))


@dataclass(frozen=True)
class Coalescing:
    """Judges layouts for the accesses of one kernel."""

    probe: Probe
    threads: int
    target: Target
    suits_engine: Callable[[ops.Access, Layout], object]  # which then makes the access

    @property
    def wave(self) -> int:
        return self.target.wave

    def best_vector(self, access: ops.Access) -> Vector:
        options = (Vector(self.probe.vector(access, axis), axis) for axis in range(len(access.shape)))
        return max(options, default=Vector(1, 0))

    def preferred_layout(self, access: ops.Access) -> Layout:
        width, vector_axis = self.best_vector(access)
        while width > _least_run(access) and width // 2 * self.threads >= math.prod(access.shape):
            width //= 2  # to keep every thread busy

        def distance(axis: int, position: int) -> float:
            gap = self.probe.distance(access, axis, position)
            return math.inf if gap is None else abs(gap)

        runs = tuple(min(width, size) if axis == vector_axis else 1 for axis, size in enumerate(access.shape))
        return spread(access.shape, self.threads, runs, distance)

    def tolerates(self, access: ops.Access, layout: Layout) -> bool:
        """Whether it is better to access memory in this layout than to convert through shared memory."""
        if _least_run(access) > 1 and layout.run(self.best_vector(access).axis) % _least_run(access):
            return False
        held_bits = math.prod(layout.registers) * access.dtype.bits
        if access.buffer.space == "shared" or held_bits <= VECTOR_BITS or self.suits_engine(access, layout):
            return True
        bits, efficiency = self._quality(access, layout)
        # A load finds the rest of a sector in the cache a moment later. A large write is better gathered first.
        room = min(_MAX_GATHERED_BYTES, self.target.shared_bytes / _OVERHANG)  # which allows for padding
        can_be_gathered = math.prod(access.shape) * access.dtype.bits <= 8 * room
        is_large_write = not isinstance(access, ops.Load) and can_be_gathered and held_bits > _LARGE_WRITE_BITS
        enough = 1 if bits < 32 or is_large_write else 0.5
        return efficiency >= enough or efficiency >= self._quality(access, self.preferred_layout(access)).efficiency

    def instructions(self, access: ops.Access, layout: Layout) -> int:
        """That each thread takes."""
        vector = self.best_vector(access)
        return math.prod(layout.registers) // math.gcd(vector.width, layout.run(vector.axis))

    def is_ideal(self, access: ops.Access, layout: Layout) -> bool:
        """Whether it takes the widest instructions, and whole sectors."""
        return self._quality(access, layout) == _Quality(VECTOR_BITS, 1)

    def plan(self, access: ops.Access, layout: Layout) -> AccessPlan:
        is_read_by_replicas = isinstance(access, ops.Load) and layout.replicas(self.threads)
        pattern = None if is_read_by_replicas else self.probe.pattern(access)
        if pattern:
            pattern = pattern._replace(key=(pattern.key, layout))
        return AccessPlan(self.probe.widest(access), pattern)

    def _quality(self, access: ops.Access, layout: Layout) -> _Quality:
        axes = range(len(access.shape))
        vector = max(math.gcd(self.probe.vector(access, axis), layout.run(axis)) for axis in axes)
        offsets = {0}  # of the lanes' vectors
        for axis in axes:
            for position in self._lane_steps(layout, axis):
                gap = self.probe.distance(access, axis, position) if position < access.shape[axis] else None
                if gap is not None:
                    offsets |= {offset + gap for offset in offsets}
        bits = access.dtype.bits
        sectors = {offset * bits // _SECTOR_BITS for offset in offsets}
        return _Quality(vector * bits, len(offsets) * vector * bits / (len(sectors) * _SECTOR_BITS))

    def _lane_steps(self, layout: Layout, axis: int) -> Iterator[int]:
        """How far along the axis each bit of a lane's number goes."""
        worth = 1
        for factor in split_at_wave(layout.axes[axis], self.wave):
            if 0 < factor.stride < self.wave:
                yield from (worth << bit for bit in range(factor.size.bit_length() - 1))
            worth *= factor.size


def _least_run(access: ops.Access) -> int:
    """Two threads must not write the halves of one byte."""
    return max(8 // access.dtype.bits, 1) if isinstance(access, ops.Store) else 1
