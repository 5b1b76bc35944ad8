"""Readies tiles in shared memory for a matrix unit that reads them itself, and waits for that unit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from flydsl.ir import Value, ops
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.analysis.staged_tiles import CopiedTile
from flydsl.lowering.emit.context import Context, array, each, single
from flydsl.lowering.emit.transfers import memory
from flydsl.lowering.emit.transfers.stages import UNTRACKED, Stages
from flydsl.lowering.emit.transfers.tiles import Tiles
from flydsl.lowering.emit.transfers.units import Destination, MatrixUnit, Units
from flydsl.lowering.plan.layout.conversions import Site
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg


class SharedOperands:
    def __init__(self, context: Context, units: Units, stages: Stages, tiles: Tiles) -> None:
        self._context = context
        self._builder = context.builder
        self._schedule = context.schedule
        self._units = units
        self._stages = stages
        self._tiles = tiles

    @property
    def _unit(self) -> MatrixUnit:
        assert self._units.matrix_unit is not None
        return self._units.matrix_unit

    def share(self, op: ring_ops.Share) -> None:
        context = self._context
        ((layout, _, _),) = self._schedule.layouts.of(op)
        tile = self._tiles.fragment(op, op.x, layout)
        order = next(plan.shared[op.tile] for plan in self._schedule.dots.values() if op.tile in plan.shared)
        buffer = self._stages.open(op.tile)
        pointer = self._stages.place(op.tile).pointer
        site = context.ordering.access(buffer, "write")
        context.note(f"copies {op.tile} to shared memory for a dot")
        if not self._unit.write(context, tile, Destination(pointer, order.offset, order.modes[0].axis), site):
            position = context.coordinates(layout)
            offsets = each(Affine().__add__, order.offset(position))
            places = memory.Places(
                memory.Memory(buffer, pointer, tile.dtype), offsets, context.inside(position, tile.shape)
            )
            memory.store(context, places, tile.elements, site, context.is_first_replica(layout))
        self._unit.see_writes(self._builder)
        if op.is_for_block:
            context.ordering.access(buffer, "read")

    def begin_dot(self, dot: ops.Dot) -> None:
        for tile in self._schedule.dots[dot].shared:
            if isinstance(tile, CopiedTile):  # a ring has barriers of its own
                self._context.ordering.access(self._stages.buffer_of(tile), "read")

    def finish_dots(self, site: Site) -> None:
        overlaps = self._schedule.overlaps
        if site not in overlaps.finishes:
            return
        dots, pending, _ = overlaps.finishes[site]
        self._unit.wait(self._builder, pending)
        scalars = self._context.scalars
        for dot in dots:
            for tile in self._schedule.dots[dot].shared:
                self._context.ordering.was_read(self._stages.buffer_of(tile))
            if dot not in overlaps.continued:
                sums = self._tiles.as_made(dot.result)
                regs = self._unit.finished(self._builder, [scalars.register(x, sums.dtype) for x in sums.elements.flat])
                elements = array((scalars.element(reg, sums.dtype) for reg in regs), sums.elements.shape)
                self._tiles.redefine(dot.result, dataclasses.replace(sums, elements=elements))

    def blank(self, op: ring_ops.Blank) -> None:
        """Every wave finds for itself whether anything is masked, so it costs a barrier only if something is."""
        context = self._context
        engine = self._units.copy_engine
        if not engine or not self._schedule.storage[op.tile].engine_copy:
            return
        is_lacking = ~context.scalars.all_of(flag for part in op.parts for flag in self._lanes_share(part))
        votes = self._builder.pure(primitives.BALLOT, [is_lacking], f"i{context.wave}")

        def clear() -> None:
            layout = op.tile.copy_layout(context.threads)
            position = context.coordinates(layout)
            mask = self._tiles.evaluate(op.mask, source_coordinates(op, op.mask, position))
            places = self._stages.elements(op.tile, position)
            masked = dataclasses.replace(places, masks=each(lambda inside, kept: inside & ~kept, places.masks, mask))
            zeros = np.broadcast_to(single(context.scalars.constant(0, op.tile.dtype)), layout.registers)
            memory.store(context, masked, zeros, UNTRACKED, context.is_first_replica(layout))
            engine.fence(self._builder)
            self._builder.barrier()

        self._builder.branch(votes.compare("ne", 0), [], clear)

    def _lanes_share(self, part: Value) -> Iterator[Reg]:
        """Some elements of a small tile, such that the lanes of each wave have all of them."""
        context = self._context
        size = math.prod(part.shape)
        for first in range(0, size, context.wave):
            index = (context.thread % context.wave + first) % size
            position = [index // math.prod(part.shape[axis + 1 :]) % length for axis, length in enumerate(part.shape)]
            yield self._tiles.evaluate(part, position).flat[0]
