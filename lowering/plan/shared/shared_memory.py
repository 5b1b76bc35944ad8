"""Gives an address to everything that needs shared memory: shared tiles, rings, moves, operands and stores."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from flydsl.errors import Location
from flydsl.ir import Block, Buffer, Op, Program, ops
from flydsl.lowering.analysis.staged_tiles import MAX_ALIGNMENT, CopiedTile, StagedTile
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layout.conversions import Conversions, Site
from flydsl.lowering.plan.layout.moves import Move, ThroughShared
from flydsl.lowering.plan.shared.overlaps import Overlaps
from flydsl.lowering.plan.shared.storage import Storage
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.sizes import next_multiple
from flydsl.lowering.target import Target

BARRIER_BYTES = 8
_ROOMY_BYTES = 16 << 10  # saving less shared memory than this gains nothing, unless another block then fits
_RESERVED_BYTES = 1 << 10  # by the hardware, for each block


class Barriers(NamedTuple):
    """Those of a ring, to which the copy engine reports."""

    ring: Ring


Owner = Buffer | Ring | Barriers | Move | CopiedTile | ops.Store  # the `Buffer` of a shared tile


class Allocation(NamedTuple):
    buffer: Buffer
    offset: int
    size: int
    location: Location

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class SharedMemory:
    allocations: Mapping[Owner, Allocation]

    @property
    def size(self) -> int:
        return max((each.end for each in self.allocations.values()), default=0)


@dataclass
class _Life:
    buffer: Buffer
    location: Location
    depth: int  # of the loops around its declaration
    start: int
    end: int

    @property
    def size(self) -> int:
        return next_multiple(self.buffer.max_bytes or 0, 16)


@dataclass(frozen=True)
class Needs:
    """The decisions that take shared memory."""

    conversions: Conversions
    storage: Mapping[StagedTile, Storage]
    dots: Mapping[ops.Dot, DotPlan]
    overlaps: Overlaps
    store_bytes: Mapping[ops.Store, int]


def shared_room(program: Program, target: Target) -> int:
    """The most that a block may take, if as many as the author wants are to fit a multiprocessor."""
    return (target.shared_bytes + _RESERVED_BYTES) // (program.options.blocks_per_sm or 1) - _RESERVED_BYTES


def plan_shared_memory(program: Program, needs: Needs, limit: int) -> SharedMemory:
    """Buffers that share a place need barriers between them, so they do only where that saves enough."""
    lives = _Lives(needs)
    lives.visit(program.body, program.location)
    packed = _first_fit(lives.found, reuse=True)
    apart = _first_fit(lives.found, reuse=False)

    def resident_blocks(memory: SharedMemory) -> int:
        return (limit + _RESERVED_BYTES) // (memory.size + _RESERVED_BYTES)

    saves_little = apart.size - packed.size <= _ROOMY_BYTES and resident_blocks(apart) == resident_blocks(packed)
    return apart if apart.size <= _ROOMY_BYTES or saves_little else packed


def _first_fit(lives: Mapping[Owner, _Life], reuse: bool) -> SharedMemory:
    placed: dict[Owner, Allocation] = {}
    for owner, life in sorted(lives.items(), key=lambda item: item[1].start):
        rivals = [allocation for other, allocation in placed.items() if not reuse or lives[other].end >= life.start]
        placed[owner] = Allocation(life.buffer, _lowest_gap(rivals, life), life.size, life.location)
    return SharedMemory(MappingProxyType(placed))


def _lowest_gap(rivals: Sequence[Allocation], life: _Life) -> int:
    offset = 0
    for rival in sorted(rivals, key=lambda allocation: allocation.offset):
        if offset + life.size > rival.offset:
            offset = max(offset, next_multiple(rival.end, life.buffer.alignment))
    return offset


class _Lives:
    """Walks the program in order, and notes when each buffer is declared and when it is last used."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._conversions = needs.conversions
        self._storage = needs.storage
        self._loop_start = 0  # of the outermost open loop
        self._clock = itertools.count(1)
        self._loops: list[set[Owner]] = []  # for each open loop, what must outlive it
        self._rings: dict[Op, Ring] = {}  # by loop
        self.found: dict[Owner, _Life] = {}

    def visit(self, block: Block, location: Location) -> None:
        for op in block.ops:
            location = op.location
            self._finish_dots(op)
            self._declare_moves(self._conversions.moves_before(op), location)
            self._visit_op(op)
            self._declare_moves(self._conversions.moves_within(op), location)
        self._finish_dots(block)
        self._declare_moves(self._conversions.moves_before(block), location)

    def _finish_dots(self, site: Site) -> None:
        finish = self._needs.overlaps.finishes.get(site)
        for dot in finish.dots if finish else ():
            self._read_operands(dot)

    def _read_operands(self, dot: ops.Dot) -> None:
        for tile in self._needs.dots[dot].shared:
            rings = (ring for ring in self._rings.values() if tile in ring.tiles)
            self._use(tile if isinstance(tile, CopiedTile) else next(rings))

    def _visit_op(self, op: Op) -> None:
        match op:
            case ops.View() if op.buffer.space == "shared" and op.buffer not in self.found:
                self._declare(op.buffer, op.buffer, op.location)
            case ops.Access() if op.buffer.space == "shared":
                self._use(op.buffer)
            case ring_ops.PrepareRing() if any(self._storage[tile].engine_copy for tile in op.ring.tiles):
                life = self._declare(Barriers(op.ring), self._scratch(op.ring.barriers * BARRIER_BYTES), op.location)
                life.start = 0  # they share their place with nothing
                life.end = sys.maxsize
            case ring_ops.OpenRing():
                self._declare(op.ring, self._scratch(op.ring.bytes, MAX_ALIGNMENT), op.location)
                self._rings[op.ring.loop] = op.ring
            case ring_ops.Share():
                self._declare(op.tile, self._scratch(op.tile.bytes, MAX_ALIGNMENT), op.location)
            case ops.Dot():
                self._read_operands(op)
            case ops.Store() if op in self._needs.store_bytes:
                life = self._declare(op, self._scratch(self._needs.store_bytes[op], MAX_ALIGNMENT), op.location)
                life.start = self._loop_start if self._loops else life.start
                life.end = sys.maxsize  # nothing waits for the engine before then
            case ops.If() | ring_ops.Roles():
                for block in op.blocks:
                    self.visit(block, op.location)
            case ops.Loop():
                self._loop_start = self._loop_start if self._loops else next(self._clock)
                self._loops.append(set())
                self.visit(op.body, op.location)
                for owner in self._loops.pop():
                    self.found[owner].end = next(self._clock)
                if op in self._rings:
                    self._use(self._rings[op])

    def _declare_moves(self, moves: Sequence[Move], location: Location) -> None:
        for move in moves:
            if isinstance(move.route, ThroughShared):
                self._declare(move, self._scratch(move.route.bytes), location)

    def _scratch(self, size: int, alignment: int = 16) -> Buffer:
        number = -next(self._clock)
        return Buffer("shared memory", "shared", number, number, alignment, size)

    def _declare(self, owner: Owner, buffer: Buffer, location: Location) -> _Life:
        now = next(self._clock)
        self.found[owner] = _Life(buffer, location, len(self._loops), now, now)
        return self.found[owner]

    def _use(self, owner: Owner) -> None:
        life = self.found[owner]
        life.end = next(self._clock)
        if len(self._loops) > life.depth:
            self._loops[life.depth].add(owner)
