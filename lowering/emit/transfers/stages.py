"""Where the staged and the copied tiles are in shared memory, and how threads read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flydsl.ir import Buffer
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.banks import QUAD
from flydsl.lowering.analysis.staged_tiles import CopiedTile, SharedTile, StagedTile
from flydsl.lowering.emit.context import Context, Elements, array, each
from flydsl.lowering.emit.transfers import memory, transposed_reads
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.thread.builder import Builder, Reg

UNTRACKED = 0  # the site of a read that a ring's own barriers order

TransposingRead = Callable[[Builder, memory.Address, int], list[Reg]]  # see `transposed_reads`. It is given a site


class Place(NamedTuple):
    pointer: Reg
    start: Affine  # in bytes


class Stages:
    def __init__(self, context: Context, read_transposed: TransposingRead | None) -> None:
        self._context = context
        self._read_transposed = read_transposed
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
        start = (stage or self.current[tile]) * tile.stage_bytes + ring.start_of(tile)
        return Place(pointer, start)

    def elements(self, tile: StagedTile, coordinates: Sequence[Elements], stage: Affine | None = None) -> memory.Places:
        schedule = self._context.schedule
        ring = schedule.ring_of(tile)
        buffer, pointer = self._open[ring]
        first = self.place(tile, stage).start * 8 // tile.dtype.bits
        common = first if first.terms and ring.always_copies else None
        offsets = each(Affine.__add__, Affine() if common else first, schedule.storage[tile].layout.offset(coordinates))
        is_inside = self._context.inside(coordinates, tile.shape)
        return memory.Places(memory.Memory(buffer, pointer, tile.dtype), offsets, is_inside, common)

    def read(self, tile: StagedTile, coordinates: Sequence[Elements]) -> Elements:
        places = self.elements(tile, coordinates)
        shape = np.broadcast_shapes(places.offsets.shape, places.masks.shape)
        is_whole = all(mask.constant == 1 for mask in places.masks.flat)
        if is_whole and (found := self._transposed(tile, coordinates)) is not None:
            return found
        return memory.load(self._context, places, shape, UNTRACKED)

    def _transposed(self, tile: StagedTile, coordinates: Sequence[Elements]) -> Elements | None:
        context = self._context
        if not self._read_transposed or tile.dtype.bits != 16:
            return None
        way = transposed_reads.addressed_coordinates(context, context.schedule.storage[tile].layout, coordinates)
        if way is None:
            return None
        axis, addressed = way
        places = self.elements(tile, addressed)
        context.note("reads a staged tile transposed")
        items = []
        for offset in places.offsets.flat:
            words = self._read_transposed(context.builder, places.address(context, offset), UNTRACKED)
            items += context.scalars.unpack(words, tile.dtype, QUAD)
        *others, reads = places.offsets.shape
        return np.moveaxis(array(items, (*others, reads * QUAD)), -1, axis)
