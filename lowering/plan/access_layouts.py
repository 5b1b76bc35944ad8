"""Layouts that suit memory: up to 16 bytes in each lane, and neighbouring lanes at neighbouring addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from flydsl.ir import Op
from flydsl.layouts import Factor, Layout, Shape, cover, extent, split_at_wave
from flydsl.lowering.analysis.accesses import buffer_of, shape_of
from flydsl.lowering.analysis.probe import Probe

_SECTOR_BITS = 256  # the unit in which caches move memory
_MAX_GATHERED_BYTES = 64 << 10
_OVERHANG = 1.25  # how much more than a tile a layout may cover, when there is a choice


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
        options = []
        for axis, size in enumerate(shape):
            if (covered := extent(axes[axis])) < size:
                waste = -(-size // (covered * prime)) * covered * prime / size
                options.append((max(waste, _OVERHANG), distance(axis, covered), -axis))
        if options:
            axes[-min(options)[-1]].append(Factor(prime, stride))
        stride *= prime
    return Layout.of(cover(factors, size) for factors, size in zip(axes, shape))


def plain_layout(shape: Shape, threads: int) -> Layout:
    return spread(shape, threads, (1,) * len(shape), lambda axis, position: position * math.prod(shape[axis + 1 :]))


def best_vector(probe: Probe, access: Op) -> tuple[int, int]:
    """The widest vector, and its axis."""
    return max(((probe.vector(access, axis), axis) for axis in range(len(shape_of(access)))), default=(1, 0))


def _least_run(access: Op) -> int:
    """Two threads must not write the halves of one byte."""
    return max(8 // access.operands[0].dtype.bits, 1) if access.name == "store" else 1


def preferred_layout(probe: Probe, access: Op, threads: int) -> Layout:
    shape = shape_of(access)
    width, vector_axis = best_vector(probe, access)
    while width > _least_run(access) and width // 2 * threads >= math.prod(shape):  # keep every thread busy
        width //= 2

    def distance(axis: int, position: int) -> float:
        gap = probe.distance(access, axis, position)
        return math.inf if gap is None else abs(gap)

    runs = tuple(min(width, size) if axis == vector_axis else 1 for axis, size in enumerate(shape))
    return spread(shape, threads, runs, distance)


def _quality(probe: Probe, access: Op, layout: Layout, wave: int) -> tuple[int, float]:
    """The bits that a lane moves in one instruction, and the fraction of the sectors touched that the wave wants."""
    shape = shape_of(access)
    vector = max(math.gcd(probe.vector(access, axis), layout.run(axis)) for axis in range(len(shape)))
    bits = access.operands[0].dtype.bits
    offsets = {0}
    for axis, factors in enumerate(layout.axes):
        worth = 1
        for factor in split_at_wave(factors, wave):
            for bit in range(factor.size.bit_length() - 1 if 0 < factor.stride < wave else 0):
                if worth << bit < shape[axis] and (gap := probe.distance(access, axis, worth << bit)) is not None:
                    offsets |= {offset + gap for offset in offsets}
            worth *= factor.size
    sectors = {offset * bits // _SECTOR_BITS for offset in offsets}
    return vector * bits, len(offsets) * vector * bits / (len(sectors) * _SECTOR_BITS)


def tolerates(probe: Probe, access: Op, layout: Layout, threads: int, wave: int) -> bool:
    """Whether it is better to access memory in this layout than to convert through shared memory."""
    bits = access.operands[0].dtype.bits
    if _least_run(access) > 1 and layout.run(best_vector(probe, access)[1]) % _least_run(access):
        return False
    if buffer_of(access).space == "shared" or math.prod(layout.registers) * bits <= 128:
        return True
    width, efficiency = _quality(probe, access, layout, wave)
    # A load finds the rest of a sector in the cache a moment later. A large write is better gathered first.
    is_gathered = access.name != "load" and math.prod(shape_of(access)) * bits <= 8 * _MAX_GATHERED_BYTES
    if efficiency >= (0.5 if width >= 32 and not (is_gathered and math.prod(layout.registers) * bits > 512) else 1):
        return True
    return efficiency >= _quality(probe, access, preferred_layout(probe, access, threads), wave)[1]
