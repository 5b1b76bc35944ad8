"""Emits the ops that work a ring.

A tile reaches its stage in one of three ways: by the copy engine, where the schedule says so; else by asynchronous
copies from every thread, where its addresses prove wide enough; else through registers, loaded as an iteration begins
and stored as it ends.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flydsl.ir import Buffer, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.emit import memory
from flydsl.lowering.emit.accesses import Accesses
from flydsl.lowering.emit.context import Context, Fragment, each, single
from flydsl.lowering.emit.stages import Stages
from flydsl.lowering.emit.tiles import Tiles
from flydsl.lowering.emit.units import AsyncCopies, Barrier, CopyEngine, MatrixUnit, Transfer, Units
from flydsl.lowering.plan.shared_memory import BARRIER_BYTES, Barriers
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.thread.builder import Reg

_RESULT_ROWS = 4  # that one matrix instruction gives a thread


@dataclass
class _Open:
    buffer: Buffer
    site: int  # of the writes to it
    stores: list[Callable[[], None]] = field(default_factory=list)  # that wait for the next commit


class _Piece(NamedTuple):
    """What one asynchronous copy takes."""

    source: Affine
    destination: Affine
    bytes: int
    mask: Reg  # where this is false, the piece is filled with zeros
    exists: Reg  # false in a layout's overhang


class Rings:
    def __init__(self, context: Context, units: Units, stages: Stages, tiles: Tiles, accesses: Accesses) -> None:
        self._context = context
        self._builder = context.builder
        self._storage = context.schedule.storage
        self._units = units
        self._stages = stages
        self._tiles = tiles
        self._accesses = accesses
        self._open: dict[Ring, _Open] = {}
        self._barriers: dict[Ring, Reg] = {}  # of the rings that the copy engine fills any part of

    @property
    def _engine(self) -> CopyEngine:
        assert self._units.copy_engine is not None
        return self._units.copy_engine

    @property
    def _matrix_unit(self) -> MatrixUnit:
        assert self._units.matrix_unit is not None
        return self._units.matrix_unit

    def _copied_by_threads(self, ring: Ring) -> list[StagedTile]:
        return [tile for tile in ring.tiles if not self._storage[tile].engine_copy]

    def _async_copies(self, ring: Ring) -> AsyncCopies | None:
        return self._units.async_copies if self._copied_by_threads(ring) else None

    def _runs_freely(self, ring: Ring) -> bool:
        """Whether waves need not wait for each other, as none writes a stage and no stage is used twice."""
        return ring.is_whole and not self._copied_by_threads(ring)

    def _barrier(self, ring: Ring, stage: Affine) -> Barrier:
        return Barrier(self._barriers[ring], self._context.scalars.integer(stage * BARRIER_BYTES))

    def _every_barrier(self, ring: Ring) -> list[Barrier]:
        return [self._barrier(ring, Affine(stage)) for stage in range(ring.stages)]

    def _tensor_map(self, tile: StagedTile) -> Reg:
        copy = self._storage[tile].engine_copy
        assert copy is not None
        schedule = self._context.schedule
        return self._builder.parameters[len(schedule.program.parameters) + schedule.tensor_maps.index(copy.map)]

    def _fence_for_engine(self) -> None:
        self._context.in_first_thread(lambda: self._engine.fence(self._builder))

    def prepare(self, ring: Ring) -> None:
        maps = [self._tensor_map(tile) for tile in ring.tiles if self._storage[tile].engine_copy]
        if not maps:
            return
        _, self._barriers[ring] = self._context.open_shared(Barriers(ring))
        self._context.in_first_thread(lambda: self._engine.prepare(self._builder, maps, self._every_barrier(ring)))
        if self._runs_freely(ring):
            self._builder.barrier()

    def open(self, ring: Ring) -> None:
        ordering = self._context.ordering
        may_be_reused = ordering.has_used_shared or ordering.in_loop
        buffer = self._stages.open(ring)
        self._open[ring] = _Open(buffer, ordering.access(buffer, "write"))
        if may_be_reused and ring in self._barriers:
            self._fence_for_engine()

    def next_stage(self, ring: Ring) -> None:
        if copies := self._async_copies(ring):
            copies.wait(self._builder, pending=ring.ahead - 1)
        threads_feed_unit = any(self._storage[tile].is_read_by_matrix_unit for tile in self._copied_by_threads(ring))
        if threads_feed_unit:
            self._matrix_unit.see_writes(self._builder)  # which also serves as the engine's fence
        if not self._runs_freely(ring):
            self._builder.barrier()
        storages = [self._storage[tile] for tile in ring.tiles]
        refills_what_threads_read = not ring.is_whole and any(s.engine_copy and s.is_read_by_threads for s in storages)
        if refills_what_threads_read and not threads_feed_unit:
            self._fence_for_engine()

    def commit(self, op: ring_ops.Commit) -> None:
        ring = op.ring
        stores = self._open[ring].stores
        if op.in_loop and ring.overlapped:
            self._matrix_unit.end_iteration(self._builder)
        if op.in_loop and stores:  # they wait for their loads, so the products go first
            products = (self._tiles.as_made(dot.result) for dot in ring.loop.body.ops if isinstance(dot, ops.Dot))
            sums = [reg for product in products for reg in _some_sums(self._context, product)]
            self._context.intrinsics.issue_now(sums)
        while stores:
            stores.pop()()
        if copies := self._async_copies(ring):
            copies.commit(self._builder)

    def finish_products(self, carried: Sequence[Reg]) -> list[Reg]:
        return self._matrix_unit.end_loop(self._builder, carried)

    def close(self, ring: Ring) -> None:
        if ring in self._barriers and self._context.ordering.in_loop:  # they will be prepared again
            self._builder.barrier()
            self._context.in_first_thread(lambda: self._engine.retire(self._builder, self._every_barrier(ring)))
        self._context.ordering.was_read(self._open[ring].buffer)

    def await_tile(self, op: ring_ops.ReadStaged) -> None:
        """The tile's users read it for themselves."""
        ring = self._context.schedule.ring_of(op.tile)
        stage = self._stages.current[op.tile] = self._tiles.scalar(op.stage)
        key = "arrived", ring
        if self._storage[op.tile].engine_copy and key not in self._builder.known:
            barrier = self._barrier(ring, stage)
            self._engine.wait(self._builder, barrier, self._context.scalars.integer(self._tiles.scalar(op.parity)))
            self._builder.known[key] = True

    def _transfer(self, op: ring_ops.Fetch) -> Transfer:
        def indices_at(corner: Sequence[int]) -> list[Affine]:
            indices = [self._tiles.evaluate(index, source_coordinates(op, index, corner)) for index in op.indices]
            memory.check_overflow(self._context, indices, single(self._builder.truth(True)))
            return [index.flat[0] for index in indices]

        return Transfer(op.tile, self._tensor_map(op.tile), self._accesses.views[op.view].sizes, indices_at)

    def prefetch(self, op: ring_ops.Prefetch) -> None:
        context = self._context
        if self._storage[op.tile].engine_copy and context.schedule.overlaps_neighbours:
            wanted = self._tiles.scalar(op.wanted)
            context.in_first_thread(lambda: self._engine.prefetch(context, self._transfer(op)), wanted)

    def copy(self, op: ring_ops.Copy) -> None:
        context = self._context
        wanted: Reg = self._tiles.scalar(op.wanted)
        if wanted.constant == 0:
            self._tiles.convert(op)  # which later ops may count on
            return
        site = context.ordering.access(op.buffer, "read", early=op.early)
        if not self._storage[op.tile].engine_copy:
            self._copy_by_threads(op, wanted, site)
            return
        self._note(op, f"by {self._engine.name}")
        stage = self._tiles.scalar(op.stage)
        place = self._stages.place(op.tile, stage)
        barrier = self._barrier(context.schedule.ring_of(op.tile), stage)
        context.in_first_thread(lambda: self._engine.copy(context, self._transfer(op), place, barrier), wanted)

    def _copy_by_threads(self, op: ring_ops.Copy, wanted: Reg, site: int) -> None:
        context = self._context
        ((layout, _, _),) = context.schedule.layouts.of(op)
        state = self._open[context.schedule.ring_of(op.tile)]
        source = self._accesses.locate(op, layout, wanted)
        destination = self._stages.elements(op.tile, context.coordinates(layout), self._tiles.scalar(op.stage))
        is_copier = wanted & context.is_first_replica(layout)
        copies = self._units.async_copies
        pieces = _pieces(source, destination, layout, op.early) if copies else None
        if not copies or not pieces:
            self._note(op, "through registers")
            source = dataclasses.replace(source, masks=each(Reg.__and__, source.masks, is_copier))
            values = memory.load(context, source, layout.registers, site, memory.Caching(op.tile.load.cache, op.early))
            context.intrinsics.issue_now()
            state.stores.append(functools.partial(memory.store, context, destination, values, state.site, is_copier))
            return

        def copy_piece(piece: _Piece) -> None:
            to = destination.address(context, piece.destination)
            copies.copy(self._builder, source.address(context, piece.source), to, piece.mask, piece.bytes, state.site)

        def copy_all() -> None:
            for piece in pieces:
                self._builder.branch(piece.exists, [], functools.partial(copy_piece, piece))

        self._note(op, f"by {copies.name}, {min(piece.bytes for piece in pieces)} at a time")
        self._builder.branch(is_copier, [], copy_all)

    def _note(self, op: ring_ops.Copy, how: str) -> None:
        self._context.note(f"stages {op.tile.bytes:,} bytes of {op.buffer.name} {how}")


def _some_sums(context: Context, product: Fragment) -> list[Reg]:
    """One of each matrix instruction's."""
    sums = product.elements[..., ::_RESULT_ROWS, :].flat
    return [context.scalars.pack([element], product.dtype)[0].bitcast("f32") for element in sums]


def _pieces(source: memory.Places, destination: memory.Places, layout: Layout, early: bool) -> list[_Piece] | None:
    """The vectors that are whole on both sides, if they are all wide enough to be copied asynchronously."""
    bits = source.memory.dtype.bits
    offsets = np.broadcast_to(destination.offsets, layout.registers).flat
    exists = np.broadcast_to(destination.masks, layout.registers).flat
    elements = sum(flag.constant != 0 for flag in exists[:])
    narrowest = 128 if early else 32  # narrower copies pass through the first-level cache
    for widest in (128, 64, 32):
        pieces = []
        for start, mask, members in source.vectors(layout.registers, widest):
            first = members[0][0]
            width = len(members)
            found = [(offsets[register], exists[register]) for registers in members for register in registers]
            is_contiguous = found == [(offsets[first] + index, exists[first]) for index in range(width)]
            if is_contiguous and offsets[first].divisor % width == 0 and width * bits >= narrowest:
                pieces.append(_Piece(start, offsets[first], width * bits // 8, mask, exists[first]))
        if 8 * sum(piece.bytes for piece in pieces) == elements * bits:
            return pieces
    return None
