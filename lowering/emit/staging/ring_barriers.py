"""The barriers in shared memory that say when a ring's stages are full, and with a producer, when they are empty."""

from __future__ import annotations

from collections.abc import Iterator

from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.transfers.units import Barrier, CopyEngine
from flydsl.lowering.plan.shared.shared_memory import BARRIER_BYTES, Barriers
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.thread.builder import Reg


class RingBarriers:
    def __init__(self, context: Context, engine: CopyEngine, ring: Ring) -> None:
        self._context = context
        self._builder = context.builder
        self._storage = context.schedule.storage
        self._engine = engine
        self._ring = ring
        self._tiles = [tile for tile in ring.tiles if self._storage[tile].engine_copy]
        _, self._pointer = context.open_shared(Barriers(ring))

    def _at(self, row: int, stage: Affine) -> Barrier:
        number = stage + row * self._ring.stages
        return Barrier(self._pointer, self._context.scalars.integer(number * BARRIER_BYTES))

    def full(self, tile: StagedTile, stage: Affine) -> Barrier:
        """With no producer, a stage's tiles share one."""
        return self._at(2 * self._tiles.index(tile) if self._ring.has_producer else 0, stage)

    def empty(self, tile: StagedTile, stage: Affine) -> Barrier:
        return self._at(2 * self._tiles.index(tile) + 1, stage)

    def _every_one(self) -> Iterator[tuple[Barrier, int]]:
        """With the number of arrivals that it waits for."""
        threads = self._context.threads
        for stage in map(Affine, range(self._ring.stages)):
            if not self._ring.has_producer:
                yield self._at(0, stage), len(self._tiles)
                continue
            for tile in self._tiles:
                readers = threads if self._storage[tile].is_read_by_threads else threads // self._context.wave
                yield self.full(tile, stage), 1
                yield self.empty(tile, stage), readers * self._context.schedule.cluster.sharing(tile)

    def prepare(self) -> None:
        """For one thread to run."""
        maps = [self._context.tensor_map(self._storage[tile].engine_copy) for tile in self._tiles]
        self._engine.prepare(self._builder, maps, list(self._every_one()))

    def retire(self) -> None:
        self._engine.retire(self._builder, [barrier for barrier, _ in self._every_one()])

    def release(self, tile: StagedTile, stage: Affine, is_wanted: Reg) -> None:
        """Each thread vouches for its own reads, or one lane for those that the matrix unit made for its wave."""
        context = self._context
        barrier = self.empty(tile, stage)
        lane = context.thread % context.wave
        blocks = context.schedule.cluster.sharing(tile)
        if self._storage[tile].is_read_by_threads:
            self._engine.fence(self._builder)
            self._engine.arrive(self._builder, barrier, is_wanted)
        elif blocks == 1:
            self._engine.arrive(self._builder, barrier, is_wanted & context.scalars.equal(lane, Affine()))
        else:  # a lane for each block
            is_wanted &= context.scalars.less(lane, Affine(blocks))
            self._engine.arrive_at(self._builder, barrier, is_wanted, context.scalars.integer(lane))
