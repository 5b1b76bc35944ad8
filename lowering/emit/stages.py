"""Where the staged and the copied tiles are in shared memory, and how threads read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flydsl.ir import Buffer
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.staged_tiles import CopiedTile, SharedTile, StagedTile
from flydsl.lowering.emit import memory
from flydsl.lowering.emit.context import Context, Elements, each
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.thread.builder import Reg

UNTRACKED = 0  # the site of a read that a ring's own barriers order


class Place(NamedTuple):
    pointer: Reg
    start: Affine  # in bytes


class Stages:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: dict[Ring | SharedTile, tuple[Buffer, Reg]] = {}
        self.current: dict[StagedTile, Affine] = {}  # the stage from which this iteration reads each tile

    def open(self, owner: Ring | CopiedTile) -> Buffer:
        buffer, _ = self._open[owner] = self._context.open_shared(owner)
        return buffer

    def buffer_of(self, tile: SharedTile) -> Buffer:
        owner = self._context.schedule.ring_of(tile) if isinstance(tile, StagedTile) else tile
        return self._open[owner][0]

    def place(self, tile: SharedTile, stage: Affine | None = None) -> Place:
        """By default, in this iteration's stage."""
        if isinstance(tile, CopiedTile):
            return Place(self._open[tile][1], Affine())
        assert isinstance(tile, StagedTile)
        ring = self._context.schedule.ring_of(tile)
        _, pointer = self._open[ring]
        return Place(pointer, (stage or self.current[tile]) * tile.stage_bytes + ring.start_of(tile))

    def elements(self, tile: StagedTile, coordinates: Sequence[Elements], stage: Affine | None = None) -> memory.Places:
        schedule = self._context.schedule
        buffer, pointer = self._open[schedule.ring_of(tile)]
        first = self.place(tile, stage).start * 8 // tile.dtype.bits
        offsets = each(Affine.__add__, first, schedule.storage[tile].layout.offset(coordinates))
        is_inside = self._context.inside(coordinates, tile.shape)
        return memory.Places(memory.Memory(buffer, pointer, tile.dtype), offsets, is_inside)

    def read(self, tile: StagedTile, coordinates: Sequence[Elements]) -> Elements:
        places = self.elements(tile, coordinates)
        shape = np.broadcast_shapes(places.offsets.shape, places.masks.shape)
        return memory.load(self._context, places, shape, UNTRACKED)
