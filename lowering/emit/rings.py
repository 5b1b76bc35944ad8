"""Emits the ops of `lowering.staging`. A tile reaches its slot by the copy engine, by asynchronous copies from every
thread, or else through registers: loaded as an iteration begins, and stored as it ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.ir import Buffer, Op
from flydsl.layouts import Layout
from flydsl.lowering.analysis.accesses import buffer_of
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit import memory
from flydsl.lowering.emit.context import Elements, array, each
from flydsl.lowering.plan.rings import SLOT_ALIGNMENT, Ring, StagedTile
from flydsl.lowering.thread.builder import Reg

if TYPE_CHECKING:
    from flydsl.lowering.emit.kernel import KernelEmitter

_BARRIER_BYTES = 8
_RESULT_ROWS = 4  # that one matrix instruction gives a thread


@dataclass
class _Open:
    buffer: Buffer
    pointer: Reg
    writing: int  # the numbers that `Ordering` gave its accesses
    slot: Affine = field(default_factory=Affine)  # that this iteration reads
    stores: list[Callable[[], None]] = field(default_factory=list)  # that wait for the next commit
    refill_fence: Any = None
    has_readers: bool = False  # among the threads, of a tile that the copy engine fetches


class RingEmitter:
    def __init__(self, emitter: KernelEmitter) -> None:
        self.emitter, self.context, self.builder = emitter, emitter.context, emitter.context.builder
        self._open: dict[Ring, _Open] = {}
        self._barriers: dict[Ring, Reg] = {}  # one for each slot, on which the copy engine reports

    def _in_first_thread(self, action: Callable[[], None], wanted: Reg | None = None) -> None:
        first = self.context.scalars.equal(self.context.thread, Affine())
        self.builder.branch(first if wanted is None else first & wanted, [], action)

    def _is_async(self, ring: Ring) -> bool:
        return "async_copy" in self.context.target.features and not all(tile.tensor_copy for tile in ring.tiles)

    def _each_barrier(self, ring: Ring, name: str, **attrs: Any) -> None:
        for slot in range(ring.slots):
            self.builder.create(name, self._barrier(ring, Affine(slot)), **attrs)

    def _runs_freely(self, ring: Ring) -> bool:
        """Whether waves need not wait for each other, as none writes a slot and no slot is used twice."""
        return ring.is_whole and all(tile.tensor_copy for tile in ring.tiles)

    def prepare_ring(self, op: Op) -> None:
        ring, ordering = op.attrs["ring"], self.context.ordering
        if not (maps := [self.emitter.parameters[tile.tensor_copy[1]] for tile in ring.tiles if tile.tensor_copy]):
            return
        self._barriers[ring] = ordering.allocate(ordering.scratch(ring.slots * _BARRIER_BYTES), for_good=True)

        def initialise() -> None:
            for each_map in dict.fromkeys(maps):
                self.builder.create("nv.prefetch_map", [each_map])
            self._each_barrier(ring, "nv.mbarrier.init", count=len(maps))
            self.builder.create("nv.fence.proxy")

        self._in_first_thread(initialise)
        if self._runs_freely(ring):
            self.builder.create("gpu.barrier")

    def open_ring(self, op: Op) -> None:
        ring, ordering, size = op.attrs["ring"], self.context.ordering, 0
        for tile in ring.tiles:
            tile.start, size = size, size + ring.slots * tile.slot_bytes
        buffer = ordering.scratch(size, SLOT_ALIGNMENT)
        may_be_reused = ordering.has_used_shared or ordering.in_loop
        self._open[ring] = _Open(buffer, ordering.allocate(buffer), ordering.access(buffer, "write"))
        if may_be_reused and ring in self._barriers:
            self._fence_for_engine()

    def _fence_for_engine(self) -> Any:
        """A barrier orders the threads' own accesses to shared memory. The copy engine's come after them only if the
        thread that starts it has a fence in between.
        """
        branch = self.builder.create("scf.if", [self.context.scalars.equal(self.context.thread, Affine())], regions=2)
        for index in range(2):
            with self.builder.region(branch, index):
                if index == 0:
                    self.builder.create("nv.fence.proxy")
                self.builder.create("scf.yield")
        return branch

    def next_slot(self, op: Op) -> None:
        """After this, the iteration's own slot is full, and the one to be refilled has no readers left."""
        ring, builder = op.attrs["ring"], self.builder
        if self._is_async(ring):
            builder.create("nv.copy.wait", pending=ring.ahead - 1)
        is_fenced = any(tile.read_by_unit and not tile.tensor_copy for tile in ring.tiles)
        if is_fenced:
            builder.create("nv.fence.proxy")
        if not self._runs_freely(ring):
            builder.create("gpu.barrier")
        if ring in self._barriers and not ring.is_whole and not is_fenced:
            self._open[ring].refill_fence = self._fence_for_engine()

    def commit(self, op: Op) -> None:
        ring = op.attrs["ring"]
        state = self._open[ring]
        if ring.lagging and op in ring.loop.blocks[0].ops:
            self.builder.create("nv.wgmma.commit")
            self.builder.create("nv.wgmma.wait", pending=1)
        if state.stores and op in ring.loop.blocks[0].ops:  # the stores wait for their loads, so products go first
            dots = (each.result for each in ring.loop.blocks[0].ops if each.name == "dot")
            sums = (self.emitter.defined[value][0].elements[..., ::_RESULT_ROWS, :] for value in dots)
            self.context.primitives.issue_now([reg for each in sums for reg in each.flat])
        while state.stores:
            state.stores.pop()()
        if self._is_async(ring):
            self.builder.create("nv.copy.commit")

    def finish_lagging(self, carried: list[Reg]) -> list[Reg]:
        self.builder.create("nv.wgmma.wait", pending=0)
        return self.builder.effect("nv.pin", carried, [reg.type for reg in carried])

    def close(self, ring: Ring) -> None:
        state = self._open[ring]
        if state.refill_fence is not None and not state.has_readers:
            state.refill_fence.erase()
        if ring in self._barriers and self.context.ordering.in_loop:  # they will be initialised again
            self.builder.create("gpu.barrier")
            self._in_first_thread(lambda: self._each_barrier(ring, "nv.mbarrier.invalidate"))
        self.context.ordering.access(state.buffer, "read", ordered=True)

    def _barrier(self, ring: Ring, slot: Affine) -> list[Reg]:
        return [self._barriers[ring], self.context.scalars.integer(slot * _BARRIER_BYTES)]

    def staged(self, op: Op) -> None:
        tile, (slot, parity) = op.attrs["tile"], map(self.emitter.scalar, op.operands)
        self._open[tile.ring].slot, key = slot, ("arrived", tile.ring)
        if tile.tensor_copy and key not in self.builder.known:
            operands = [*self._barrier(tile.ring, slot), self.context.scalars.integer(parity)]
            self.builder.known[key] = self.builder.create("nv.mbarrier.wait", operands)

    def place(self, tile: StagedTile, slot: Affine | None = None) -> tuple[Reg, Affine]:
        """The ring, and the byte at which the tile starts in a slot: by default, this iteration's."""
        state = self._open[tile.ring]
        return state.pointer, (slot or state.slot) * tile.slot_bytes + tile.start

    def place_to_read(self, tile: StagedTile) -> tuple[Reg, Affine]:
        """The same, for the threads to read it there."""
        self._open[tile.ring].has_readers |= tile.tensor_copy is not None
        return self.place(tile)

    def _places(self, tile: StagedTile, slot: Affine, coordinates: Sequence[Elements]) -> memory.Places:
        state, dtype = self._open[tile.ring], tile.load.result.dtype
        start = array([slot * 8 // dtype.bits], ())
        offsets = each(Affine.__add__, start, tile.arrangement.offset(coordinates))
        where = memory.Memory(state.buffer, state.pointer, dtype)
        return memory.Places(where, offsets, self.context.inside(coordinates, tile.shape))

    def read(self, op: Op, coordinates: Sequence[Elements]) -> Elements:
        tile = op.attrs["tile"]
        places = self._places(tile, self.place_to_read(tile)[1], coordinates)
        return memory.load(self.context, places, np.broadcast_shapes(places.offsets.shape, places.masks.shape), 0)

    def prefetch(self, op: Op) -> None:
        if op.attrs["tile"].tensor_copy and "dependent_launch" in self.context.target.features:
            prefetch = self.context.target.module("tensor_copies").prefetch
            self._in_first_thread(lambda: prefetch(self.emitter, op), self.emitter.scalar(op.operands[-2]))

    def copy(self, op: Op) -> None:
        tile, context = op.attrs["tile"], self.context
        wanted, slot = map(self.emitter.scalar, op.operands[-2:])
        if wanted.constant == 0:
            return
        site = context.ordering.access(buffer_of(op), "read", early=op.attrs["early"])
        name = buffer_of(op).name
        if tile.tensor_copy:
            context.note(f"stages {tile.bytes:,} bytes of {name} by TMA")
            where = *self.place(tile, slot), self._barrier(tile.ring, slot)
            issue = context.target.module("tensor_copies").issue
            self._in_first_thread(lambda: issue(self.emitter, op, *where), wanted)
            return
        (layout,) = self.emitter.layouts.spaces[op]
        source = self.emitter.locate(op, layout, wanted)
        target = self._places(tile, self.place(tile, slot)[1], context.coordinates(layout))
        state, copier = self._open[tile.ring], wanted & context.is_first_replica(layout)
        if self._is_async(tile.ring) and (pieces := _pieces(source, target, layout, op.attrs["early"])):
            context.note(f"stages {tile.bytes:,} bytes of {name} by cp.async, {min(p.bytes for p in pieces)} at a time")
            self.builder.branch(copier, [], lambda: self._copy_async(source, target, pieces, state.writing))
        else:
            context.note(f"stages {tile.bytes:,} bytes of {name} through registers")
            source = memory.Places(source.memory, source.offsets, each(Reg.__and__, source.masks, copier))
            values = memory.load(context, source, layout.registers, site, memory.cache_of(op))
            context.primitives.issue_now()
            state.stores.append(functools.partial(memory.store, context, target, values, state.writing, copier))

    def _copy_async(self, source: memory.Places, target: memory.Places, pieces: Sequence[_Piece], site: int) -> None:
        def copy(piece: _Piece) -> None:
            (to, to_attrs), (start, attrs) = (
                target.address(self.context, piece.to),
                source.address(self.context, piece.at),
            )
            attrs |= {"bytes": piece.bytes, "site": site, "to": to_attrs["constant"]}
            self.builder.create("nv.copy", [*start, piece.mask, *to], **attrs)

        for piece in pieces:
            self.builder.branch(piece.exists, [], functools.partial(copy, piece))


@dataclass(frozen=True)
class _Piece:
    at: Affine
    to: Affine
    bytes: int
    mask: Reg  # where this is false, the piece is filled with zeros
    exists: Reg  # false in a layout's overhang


def _pieces(source: memory.Places, target: memory.Places, layout: Layout, early: bool) -> list[_Piece] | None:
    """The vectors that are whole on both sides, if they are all wide enough to be copied asynchronously."""
    shape, bits = layout.registers, source.memory.dtype.bits
    offsets, exists = (np.broadcast_to(part, shape).flat for part in (target.offsets, target.masks))
    least = 128 if early else 32  # narrower copies pass through the first-level cache
    for widest in (128, 64, 32):
        pieces, covered = [], 0
        for at, mask, members in source.vectors(shape, widest):
            first, registers = members[0][0], [register for each in members for register in each]
            expected = [(offsets[first] + index, exists[first]) for index in range(len(members))]
            aligned = offsets[first].divisor % len(members) == 0 and len(members) * bits >= least
            if aligned and [(offsets[register], exists[register]) for register in registers] == expected:
                pieces.append(_Piece(at, offsets[first], len(members) * bits // 8, mask, exists[first]))
                covered += len(members)
        if covered == sum(flag.constant != 0 for flag in exists[:]):
            return pieces
    return None
