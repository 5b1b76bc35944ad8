"""Copies a tile to its stage by loads that put a wave's lanes side by side in shared memory, and use no registers.

A lane cannot choose where its bytes land. So the swizzle goes on the other side: each lane loads whichever element
belongs in its place.
"""

from __future__ import annotations

import math

import numpy as np

from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import first_threads, numeric_coordinates
from flydsl.lowering.emit.accesses import Accesses
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.memory import Address
from flydsl.lowering.emit.stages import Place
from flydsl.lowering.emit.units import DirectLoad, DirectLoads
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import symbol


def first_of_wave(context: Context) -> Affine:
    """Its first thread's number, in a scalar register."""
    wave = context.intrinsics.uniform(context.scalars.integer(context.thread // context.wave))
    return symbol(wave, 0, context.threads // context.wave - 1) * context.wave


def loads_for(
    context: Context, unit: DirectLoads, accesses: Accesses, op: ring_ops.Copy, wanted: Reg, place: Place
) -> list[DirectLoad] | None:
    """Those that each wave makes. None if the tile's addresses or its shape do not allow them."""
    ((layout, _, _),) = context.schedule.layouts.of(op)
    order = context.schedule.storage[op.tile].layout
    if layout.extents != op.shape or op.buffer.max_bytes is None:
        return None
    coordinates = order.swizzled(context.coordinates(layout))
    source = accesses.locate_at(op, layout, coordinates, wanted) if coordinates else None
    if source is None:
        return None
    bits = op.tile.dtype.bits
    threads = first_threads(context.threads, len(op.shape))
    positions = order.unswizzled(numeric_coordinates(layout, threads)) + 0 * threads
    positions = np.broadcast_to(positions, (context.threads, *layout.registers)).reshape(context.threads, -1)
    vectors = list(source.vectors(layout.registers))
    width = len(vectors[0].members) if vectors else 0
    size = width * bits // 8
    if size not in unit.sizes or len(vectors) * width != math.prod(layout.registers):
        return None
    loads = []
    for offset, mask, members in vectors:
        registers = [held[0] for held in members]
        by_wave = positions[:, registers].reshape(-1, context.wave * len(registers))
        if len(registers) != width or np.any(np.diff(by_wave) != 1):
            return None
        start = place.start + order.unswizzled(_in_first_lane(context, layout, registers[0])) * bits // 8
        to = Address(place.pointer, context.scalars.integer(start.variable), start.constant, signed=True)
        loads.append(DirectLoad(source.address(context, offset), to, mask & wanted, size, op.tile.load.cache))
    return loads


def _in_first_lane(context: Context, layout: Layout, register: int) -> list[Affine]:
    indices = np.unravel_index(register, layout.registers)
    return [layout.coordinate(axis, first_of_wave(context), int(index)) for axis, index in enumerate(indices)]
