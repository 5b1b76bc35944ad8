"""Copies a tile to its stage by loads that put a wave's lanes side by side in shared memory, and use no registers.

A lane cannot choose where its bytes land. So the swizzle goes on the other side: each lane loads whichever element
belongs in its place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import first_threads, numeric_coordinates
from flydsl.lowering.analysis.shared_layouts import SharedLayout
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.transfers.accesses import Accesses
from flydsl.lowering.emit.transfers.memory import Address, Vector
from flydsl.lowering.emit.transfers.stages import Stages
from flydsl.lowering.emit.transfers.tiles import Tiles
from flydsl.lowering.emit.transfers.units import DirectLoad, DirectLoads
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import symbol


class DirectCopies:
    """Without the unit, or in a ring whose tiles do not suit it, each step does nothing."""

    def __init__(
        self, context: Context, unit: DirectLoads | None, stages: Stages, tiles: Tiles, accesses: Accesses
    ) -> None:
        self._context = context
        self._unit = unit
        self._stages = stages
        self._tiles = tiles
        self._accesses = accesses
        self._groups: dict[Ring, list[int]] = defaultdict(lambda: [0])  # the loads in each, with the open one last

    def copy(self, op: ring_ops.Copy, wanted: Reg, site: int) -> bool:
        """Returns whether it could. A wait counts instructions, so they are made even where they are not wanted."""
        context = self._context
        ring = context.schedule.ring_of(op.tile)
        if not self._unit or ring.stages == 1:  # a lone stage is being read
            return False
        loads = self._loads(op, wanted, self._unit.sizes)
        if not loads:
            return False
        for load in loads:
            self._unit.load(context.builder, load, site)
        context.intrinsics.issue_now()
        self._groups[ring][-1] += len(loads)
        how = f"by {self._unit.name}, {loads[0].bytes} at a time"
        context.note(f"stages {op.tile.bytes:,} bytes of {op.buffer.name} {how}")
        return True

    def wait_for_stage(self, ring: Ring) -> None:
        self._wait(ring, pending=(ring.ahead - 1) * min(self._groups[ring][:-1], default=0))

    def commit(self, op: ring_ops.Commit) -> None:
        """The loop's wait went by the prologue's groups, whose addresses may have allowed other loads than its own."""
        *earlier, latest = groups = self._groups[op.ring]
        if op.in_loop and not 0 < min(earlier, default=0) <= latest:
            self._wait(op.ring, pending=0)
        groups.append(0)

    def finish(self, ring: Ring) -> None:
        """The last iterations have gone on loading, if only zeros."""
        self._wait(ring, pending=0)

    def _wait(self, ring: Ring, pending: int) -> None:
        if self._unit and any(self._groups[ring]):
            self._unit.wait(self._context.builder, pending)

    def _loads(self, op: ring_ops.Copy, wanted: Reg, sizes: Sequence[int]) -> list[DirectLoad] | None:
        """Those that each wave makes. None if the tile's addresses or its shape do not allow them."""
        context = self._context
        ((layout, _, _),) = context.schedule.layouts.of(op)
        order = context.schedule.storage[op.tile].layout
        if layout.extents != op.shape or op.buffer.max_bytes is None:
            return None
        coordinates = order.swizzled(context.coordinates(layout))
        source = self._accesses.locate_at(op, layout, coordinates, wanted) if coordinates else None
        vectors = list(source.vectors(layout.registers)) if source else []
        if not source or not vectors or not self._fill_the_stage(vectors, layout, order):
            return None
        size = len(vectors[0].members) * order.bits // 8
        if size not in sizes:
            return None
        pointer, stage_start = self._stages.place(op.tile, self._tiles.scalar(op.stage))
        loads = []
        for offset, mask, members in vectors:
            start = stage_start + order.unswizzled(self._in_first_lane(layout, members[0][0])) * order.bits // 8
            to = Address.at(context, pointer, start)
            loads.append(DirectLoad(source.address(context, offset), to, mask & wanted, size, op.tile.load.cache))
        return loads

    def _fill_the_stage(self, vectors: Sequence[Vector], layout: Layout, order: SharedLayout) -> bool:
        """Whether they are of one width and leave nothing out, and each wave's lanes belong side by side."""
        context = self._context
        width = len(vectors[0].members)
        if any(len(each.members) != width for each in vectors) or len(vectors) * width != math.prod(layout.registers):
            return False
        threads = first_threads(context.threads, len(layout.axes))
        places = order.unswizzled(numeric_coordinates(layout, threads))
        places = np.broadcast_to(places, (context.threads, *layout.registers)).reshape(context.threads, -1)
        registers = ([held[0] for held in each.members] for each in vectors)
        return all(np.all(np.diff(places[:, each].reshape(-1, context.wave * width)) == 1) for each in registers)

    def _in_first_lane(self, layout: Layout, register: int) -> list[Affine]:
        """The coordinates of a register in the wave's first lane, which are worked out in scalar registers."""
        context = self._context
        wave = context.intrinsics.uniform(context.scalars.integer(context.thread // context.wave))
        first = symbol(wave, 0, context.threads // context.wave - 1) * context.wave
        indices = np.unravel_index(register, layout.registers)
        return [layout.coordinate(axis, first, int(index)) for axis, index in enumerate(indices)]
