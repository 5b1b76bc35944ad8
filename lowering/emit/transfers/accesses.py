"""Emits the ops that go through a view: from their operands to places in memory, in program order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from flydsl import dtypes
from flydsl.ir import Value, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.analysis.dataflow import written_buffers
from flydsl.lowering.analysis.staged_tiles import AccessedTile
from flydsl.lowering.emit.context import Context, Elements, Fragment, each, single
from flydsl.lowering.emit.transfers import memory, moves
from flydsl.lowering.emit.transfers.tiles import Tiles
from flydsl.lowering.emit.transfers.units import CopyEngine, Transfer
from flydsl.lowering.plan.layout.layouts import SCALAR
from flydsl.lowering.plan.shared.storage import EngineCopy
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.dead_code import hint_loads
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg


class Accesses:
    def __init__(self, context: Context, tiles: Tiles) -> None:
        self._context = context
        self._tiles = tiles
        self._written = written_buffers(context.schedule.program.body)
        self._sees_others = ops.synchronises(context.schedule.program.body)  # whose writes may come at any time
        self._hints = hint_loads(context.schedule.program.body)
        self.views: dict[Value, memory.View] = {}

    def define_view(self, op: ops.View) -> None:
        scalar = self._tiles.scalar
        self.views[op.result] = memory.View(
            memory.Memory(op.buffer, self._pointer(op), op.dtype),
            offset=scalar(op.offset),
            limit=scalar(op.limit) if op.limit else None,
            sizes=[scalar(size) for size in op.sizes],
            strides=[scalar(stride) for stride in op.strides],
        )

    def _pointer(self, op: ops.View) -> Reg:
        builder = self._context.builder
        if op.buffer.space == "shared":
            _, pointer = builder.once(op.buffer, lambda: self._context.open_shared(op.buffer))
            return pointer
        pointers = [builder.parameters[argument.number] for argument in op.buffer.candidates]
        return self._chosen(self._tiles.scalar(op.choice), pointers) if op.choice else pointers[0]

    def _chosen(self, position: Affine, pointers: Sequence[Reg], bit: int = 1) -> Reg:
        """A tree of selects, with a level for each bit of the position. Any position gives one of the pointers."""
        if len(pointers) == 1:
            return pointers[0]
        is_odd = (self._context.scalars.integer(position) & bit).compare("ne", 0)
        even = self._chosen(position, pointers[0::2], 2 * bit)
        odd = self._chosen(position, pointers[1::2], 2 * bit)
        return is_odd.select(odd, even)

    def emit(self, op: ops.Addressing, layout: Layout) -> Fragment | None:
        places = self.locate(op, layout)
        match op:
            case ops.Load():
                return self._load(op, layout, places)
            case ops.Store():
                values = self.operand(op, op.value, layout)
                site = self._site(op, layout, "write")
                memory.store(self._context, places, values, site, self._context.is_first_replica(layout), op.cache)
                return None
            case ops.Atomic():
                return self._atomic(op, layout, places)
        return Fragment.filled(dtypes.bool, op.shape, layout, places.masks)

    def locate(self, op: ops.Addressing, layout: Layout, is_made: Reg | None = None) -> memory.Places:
        """Where an access goes. It `is_made` under that condition, or else always."""
        context = self._context
        mask, *indices = (
            self._tiles.fragment(op, value, layout.project(value.shape)).elements for value in (op.mask, *op.indices)
        )
        mask = each(Reg.__and__, context.inside(context.coordinates(layout), op.shape), mask)
        if not isinstance(op, ops.Accessible):
            memory.check_overflow(context, indices, mask if is_made is None else each(Reg.__and__, mask, is_made))
        return self._in_view(op, indices, mask)

    def _in_view(self, op: ops.Addressing, indices: Sequence[Elements], mask: Elements) -> memory.Places:
        context = self._context
        view = self.views[op.view]
        load = op.tile.load if isinstance(op, ring_ops.Copy) else op
        is_plain_load = isinstance(load, ops.Load) and load.cache != "l2" and load.buffer.space == "global"
        is_repeated = bool(op.shape) and context.ordering.in_loop
        if is_plain_load and is_repeated and "buffer_loads" in context.schedule.target.instructions:
            return view.locate_in_parts(context, indices, mask, op.check)
        return view.locate(context, indices, mask, op.check)

    def locate_at(
        self, op: ops.Addressing, layout: Layout, coordinates: Sequence[Elements], is_made: Reg
    ) -> memory.Places | None:
        """As `locate`, for other elements than the layout gives this thread. None if it lacks their indices."""
        context = self._context
        own = context.coordinates(layout)
        moved = [axis for axis, along in enumerate(coordinates) if np.any(along != own[axis])]
        position = [coordinates[axis] if axis in moved else along for axis, along in enumerate(own)]
        operands = []
        for value in (op.mask, *op.indices):
            if value in context.schedule.layouts.rematerialised:
                operands.append(self._tiles.evaluate(value, source_coordinates(op, value, position)))
            elif not value.shape or all(value.shape[axis] == 1 for axis in moved):
                operands.append(self._tiles.fragment(op, value, layout.project(value.shape)).elements)
            else:
                return None
        mask, *indices = operands
        memory.check_overflow(context, indices, each(Reg.__and__, mask, is_made))
        return self._in_view(op, indices, mask)

    def prefetch(self, op: ops.PrefetchRun, engine: CopyEngine | None) -> None:
        """It is in no order with any access, as it changes nothing that one could see."""
        if engine is None or op.buffer.space != "global":
            return
        context = self._context
        places = self.locate(op, SCALAR)
        size: Affine = self._tiles.scalar(op.length) * op.dtype.bits // 8
        start = places.address(context, places.offsets.flat[0])
        is_wanted = places.masks.flat[0] & context.scalars.less(Affine(), size)
        context.note(f"prefetches {op.buffer.name} by {engine.name}")
        context.in_first_thread(
            lambda: engine.prefetch_run(context.builder, start, context.scalars.integer(size)), is_wanted
        )

    def transfer(self, op: ops.Addressing, tile: AccessedTile, copy: EngineCopy | None) -> Transfer:
        """Where an access goes, as the copy engine is told it."""
        assert copy is not None
        context = self._context

        def indices_at(corner: Sequence[Affine | int]) -> list[Affine]:
            indices = [self._tiles.evaluate(index, source_coordinates(op, index, corner)) for index in op.indices]
            memory.check_overflow(context, indices, single(context.builder.truth(True)))
            return [index.flat[0] for index in indices]

        return Transfer(tile, copy, context.tensor_map(copy), self.views[op.view].sizes, indices_at)

    def operand(self, op: ops.Access, value: Value, layout: Layout) -> Elements:
        fragment = self._tiles.fragment(op, value, layout.project(value.shape))
        return np.broadcast_to(fragment.elements, layout.registers)

    def _site(self, op: ops.Access, layout: Layout, kind: str) -> int:
        pattern = self._context.schedule.accesses[op, layout].pattern
        return self._context.ordering.access(op.buffer, kind, pattern, early=isinstance(op, ops.Load) and op.early)

    def _load(self, op: ops.Load, layout: Layout, places: memory.Places) -> Fragment:
        site = self._site(op, layout, "read")
        is_fixed = not op.shape and op.buffer.space == "global" and op.buffer.aliases not in self._written
        caching = memory.Caching(op.cache, op.early, is_fixed and not self._sees_others, hint=op in self._hints)
        loaded = memory.load(self._context, places, layout.registers, site, caching)
        is_global_tile = op.buffer.space == "global" and bool(op.shape)
        is_guarded = is_global_tile and any(mask.constant != 1 for mask in places.masks.flat)
        # A stream comes from far, so as much as possible should be under way. A load that is masked with no branch
        # would be put off until it is needed, or moved into the branch of a store.
        if op.cache == "stream" or is_guarded:
            self._context.intrinsics.issue_now()
        return Fragment(op.dtype, op.shape, layout, loaded)

    def _atomic(self, op: ops.Atomic, layout: Layout, places: memory.Places) -> Fragment | None:
        context = self._context
        values = [self.operand(op, value, layout) for value in op.values]
        commutes = not op.returns_old and op.kind not in ("exchange", "cas", "store")
        kind = f"{op.kind} {op.dtype}" if commutes else "write"
        site = self._site(op, layout, kind if op.writes else "read")
        # An ordering covers the whole block's accesses, so it takes a barrier as well as a fence.
        if op.releases:
            context.intrinsics.release(op.scope)
        once = dataclasses.replace(places, masks=each(Reg.__and__, places.masks, context.is_first_replica(layout)))
        update = memory.Update(op, layout.registers, context.schedule.accesses[op, layout].widest, site)
        found = memory.atomic(context, once, values, update)
        if op.acquires:
            context.builder.create(primitives.FENCE, scope=op.scope, order="acquire")
            context.builder.barrier()
        if not op.returns_old:
            return None
        (to_replicas,) = context.schedule.conversions.within[op][layout]
        return moves.move(context, Fragment(op.dtype, op.shape, layout, found), to_replicas)
