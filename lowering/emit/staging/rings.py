"""Emits the ops that work a ring.

A tile reaches its stage in one of three ways: by the copy engine, where the schedule says so; else by asynchronous
copies or direct loads from every thread, where its addresses prove wide enough; else through registers, loaded as an
iteration begins and stored as it ends.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.ir import Buffer, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.emit.context import Context, Fragment, each
from flydsl.lowering.emit.staging.direct_loads import DirectCopies
from flydsl.lowering.emit.staging.ring_barriers import RingBarriers
from flydsl.lowering.emit.transfers import memory
from flydsl.lowering.emit.transfers.accesses import Accesses
from flydsl.lowering.emit.transfers.stages import Stages
from flydsl.lowering.emit.transfers.tiles import Tiles
from flydsl.lowering.emit.transfers.units import AsyncCopies, CopyEngine, MatrixUnit, Transfer, Units
from flydsl.lowering.plan.layout.conversions import Site
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.scalars import symbol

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
        self._direct = DirectCopies(context, units.direct_loads, stages, tiles, accesses)
        self._open: dict[Ring, _Open] = {}
        self._barriers: dict[Ring, RingBarriers] = {}  # of the rings that the copy engine fills any part of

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
        """Whether waves need not wait for each other, as none writes a stage and none refills one."""
        return ring.has_producer or (ring.is_whole and not self._copied_by_threads(ring))

    def _fence_for_engine(self) -> None:
        self._context.in_first_thread(lambda: self._engine.fence(self._builder))

    def prepare(self, ring: Ring) -> None:
        if len(self._copied_by_threads(ring)) == len(ring.tiles):
            return
        self._barriers[ring] = RingBarriers(self._context, self._engine, ring)
        self._context.in_first_thread(self._barriers[ring].prepare)
        if self._runs_freely(ring) and not ring.has_producer:  # for which `Roles` has a barrier
            self._builder.barrier()

    def open(self, ring: Ring) -> None:
        ordering = self._context.ordering
        may_be_reused = ordering.has_used_shared or ordering.in_loop
        buffer = self._stages.open(ring)
        self._open[ring] = _Open(buffer, ordering.access(buffer, "write"))
        if may_be_reused and ring in self._barriers and not ring.has_producer:
            self._fence_for_engine()

    def next_stage(self, ring: Ring) -> None:
        if copies := self._async_copies(ring):
            copies.wait(self._builder, pending=ring.ahead - 1)
        self._direct.wait_for_stage(ring)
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
            self._matrix_unit.wait(self._builder, pending=len(ring.overlapped))  # for the last iteration's
        if op.in_loop and stores:  # they wait for their loads, so the products go first
            dots = [dot for dot in ring.loop.body.ops if isinstance(dot, ops.Dot)]
            products = (self._tiles.as_made(dot.result) for dot in dots if dot in ring.accumulating or dot is dots[-1])
            sums = [reg for product in products for reg in _some_sums(self._context, product)]
            self._context.intrinsics.issue_now(sums)
        if op.in_loop and ring.stages == 1 and stores:
            self._builder.barrier()
        self._direct.commit(op)
        while stores:
            stores.pop()()
        if copies := self._async_copies(ring):
            copies.commit(self._builder)

    def release(self, site: Site, is_first_iteration: Reg | None = None) -> None:
        """Tells the producer which tiles this thread is done with."""
        overlaps = self._context.schedule.overlaps
        for read in overlaps.releases.get(site, ()):
            stage = self._tiles.scalar(read.stage)
            if read in overlaps.released_late:
                assert is_first_iteration is not None
                self._release_previous(read.tile, stage, ~is_first_iteration)
            else:
                self._barriers_of(read.tile).release(read.tile, stage, self._builder.truth(True))

    def _release_previous(self, tile: StagedTile, stage: Affine, is_wanted: Reg) -> None:
        scalars = self._context.scalars
        last = Affine(self._context.schedule.ring_of(tile).stages - 1)
        previous = scalars.select(scalars.equal(stage, Affine()), last, stage - 1, dtypes.i64)
        assert isinstance(previous, Affine)
        self._barriers_of(tile).release(tile, previous, is_wanted)

    def _barriers_of(self, tile: StagedTile) -> RingBarriers:
        return self._barriers[self._context.schedule.ring_of(tile)]

    def finish_products(self, carried: Sequence[Reg]) -> list[Reg]:
        self._matrix_unit.wait(self._builder, pending=0)
        return self._matrix_unit.finished(self._builder, carried)

    def close(self, ring: Ring, has_run: Reg) -> None:
        self._direct.finish(ring)
        if ring.has_producer:
            self._release_last(ring, has_run)
        elif ring in self._barriers and self._context.ordering.in_loop:  # they will be prepared again
            self._builder.barrier()
            self._context.in_first_thread(self._barriers[ring].retire)
        self._context.ordering.was_read(self._open[ring].buffer)

    def _release_last(self, ring: Ring, has_run: Reg) -> None:
        """The stages that the loop's last products have read."""
        results = {each.argument: each.result for each in ring.loop.carried}
        for op in ring.loop.body.ops:
            if isinstance(op, ring_ops.ReadStaged) and op in self._context.schedule.overlaps.released_late:
                self._release_previous(op.tile, self._tiles.scalar(results[op.stage]), has_run)

    def await_room(self, op: ring_ops.AwaitRoom) -> None:
        """A barrier that is new counts as having just finished a turn of odd parity."""
        barrier = self._barriers_of(op.tile).empty(op.tile, self._tiles.scalar(op.stage))
        self._engine.wait(self._builder, barrier, self._context.scalars.integer(self._tiles.scalar(op.parity)) ^ 1)

    def await_tile(self, op: ring_ops.ReadStaged) -> None:
        """The tile's users read it for themselves."""
        stage = self._stages.current[op.tile] = self._tiles.scalar(op.stage)
        if not self._storage[op.tile].engine_copy:
            return
        if self._context.schedule.producer:  # so that the consumers, too, wait for the previous kernel by now
            self._context.ordering.access(op.tile.load.buffer, "read")
        barrier = self._barriers_of(op.tile).full(op.tile, stage)
        parity = self._context.scalars.integer(self._tiles.scalar(op.parity))
        key = "arrived", barrier, op.stage
        if key not in self._builder.known:
            self._engine.wait(self._builder, barrier, parity)
        self._builder.known[key] = self._builder.known["awaited", op.tile] = barrier, parity

    def hold_back_wait(self, site: Site) -> None:
        """Keeps the wait for a dot behind the arithmetic that is to overlap it.

        The assembler moves that wait to the top of its stretch of straight code. Awaiting the dot's tile once more
        takes no time, but is a loop, and so starts a new stretch.
        """
        schedule = self._context.schedule
        finish = schedule.overlaps.finishes.get(site)
        if finish and finish.follows_work:
            awaited = (self._builder.known.get(("awaited", tile)) for tile in schedule.dots[finish.dots[-1]].shared)
            if found := next(filter(None, awaited), None):
                self._engine.wait(self._builder, *found)

    def _transfer(self, op: ring_ops.Fetch) -> Transfer:
        return self._accesses.transfer(op, op.tile, self._storage[op.tile].engine_copy)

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
        ring = context.schedule.ring_of(op.tile)
        if ring.always_copies:
            wanted = context.intrinsics.uniform(wanted)
        if not self._storage[op.tile].engine_copy:
            if not self._direct.copy(op, wanted, self._open[ring].site):
                self._copy_by_threads(op, wanted, site)
            return
        blocks = context.schedule.cluster.sharing(op.tile)
        self._note(op, f"by {self._engine.name}" + (f", for {blocks} blocks at once" if blocks > 1 else ""))
        context.in_first_thread(lambda: self._copy_by_engine(op, blocks), wanted)

    def _copy_by_engine(self, op: ring_ops.Copy, blocks: int) -> None:
        """Where blocks share the tile, they take the stages in turn."""
        context = self._context
        stage = self._tiles.scalar(op.stage)
        place = self._stages.place(op.tile, stage)
        barrier = self._barriers_of(op.tile).full(op.tile, stage)
        self._engine.expect(self._builder, barrier, op.tile.bytes)
        is_turn = self._builder.truth(True)
        if blocks > 1:
            block = self._builder.pure(primitives.BLOCK_ID, [], "i32", axis=0)
            is_turn = context.scalars.equal(stage % blocks, symbol(block, 0, (1 << 31) - 1) % blocks)
        self._builder.branch(is_turn, [], lambda: self._engine.copy(context, self._transfer(op), place, barrier))

    def _copy_by_threads(self, op: ring_ops.Copy, wanted: Reg, site: int) -> None:
        context = self._context
        ((layout, _, _),) = context.schedule.layouts.of(op)
        ring = context.schedule.ring_of(op.tile)
        state = self._open[ring]
        source = self._accesses.locate(op, layout, wanted)
        destination = self._stages.elements(op.tile, context.coordinates(layout), self._tiles.scalar(op.stage))
        is_copier = wanted & context.is_first_replica(layout)
        copies = self._units.async_copies
        pieces = _pieces(source, destination, layout, op.early) if copies else None
        if not copies or not pieces:
            self._note(op, "through registers")
            # Where it always copies, so do replicas: LLVM would wait for a skipped store's load in the next iteration.
            is_loader, writer = (wanted, self._builder.truth(True)) if ring.always_copies else (is_copier, is_copier)
            source = dataclasses.replace(source, masks=each(Reg.__and__, source.masks, is_loader))
            values = memory.load(context, source, layout.registers, site, memory.Caching(op.tile.load.cache, op.early))
            context.intrinsics.issue_now()
            state.stores.append(functools.partial(memory.store, context, destination, values, state.site, writer))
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
