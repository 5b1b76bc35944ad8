"""Writes the copies of each ring into its loop, and into a prologue.

With `ahead` iterations under way, the loop becomes

    prepare_ring; open_ring
    copy the first `ahead` iterations, with a commit after each
    for each iteration i:
        next_stage; copy iteration i + ahead; the body, with read_staged in place of its loads; commit
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType, u32
from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import all_blocks, is_global_access
from flydsl.lowering.analysis.masks import is_always_true, small_parts
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.dead_code import remove_dead
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.rewrite.stageable import producers, replayable


def pipeline_loops(program: Program, rings: Sequence[Ring]) -> None:
    for ring in rings:
        outer = next(block for block in all_blocks(program.body) if ring.loop in block.ops)
        will_wait = program.options.dependent_launch and not _has_waited(program, ring.loop)
        prologue = _prologue(ring, outer, will_wait)
        _rewrite_body(ring, prologue)
        position = outer.ops.index(ring.loop)
        outer.ops[position:position] = prologue.ops

        is_nested = any(ring.loop in loop.body.walk() for loop in program.body.find(ops.Loop))
        block = outer if is_nested else program.body
        block.ops.insert(position if is_nested else 0, ring_ops.PrepareRing(ring).place(block, ring.loop.location))
    if rings:
        remove_dead(program.body)


def _has_waited(program: Program, loop: ops.Loop) -> bool:
    """Whether something before the loop needs the previous kernel to have finished."""
    for op in program.body.walk():
        if op is loop:
            break
        is_early = isinstance(op, ops.Load | ring_ops.Copy) and op.early
        if not is_early and (is_global_access(op) or isinstance(op, ring_ops.Copy)):
            return True
    return False


class Writer:
    """Makes ops for a block, in a list of their own."""

    def __init__(self, ring: Ring, block: Block) -> None:
        self.ring = ring
        self.block = block
        self.ops: list[Op] = []

    def append(self, op: Op) -> None:
        self.ops.append(op.place(self.block, self.ring.loop.location))

    def value(self, op: Op) -> Value:
        self.append(op)
        return op.result

    def number(self, value: int, dtype: DType = dtypes.i64) -> Value:
        return self.value(ops.Constant(value, dtype))

    def fetch(self, tiles: Sequence[StagedTile], iteration: Value, stage: Value | None) -> None:
        """Copies an iteration's tiles, if there is such an iteration. With no stage for them, it prefetches."""
        wanted = self.value(ops.Compare("lt", iteration, self.ring.loop.trips))
        copies = self._replay_addresses(tiles, iteration, wanted)
        # A loop waits for the previous kernel before it starts, unless all its loads are early.
        early = all(tile.load.early for tile in tiles)
        for tile in tiles:
            load = tile.load.clone(self.block, copies.copy())
            address = load.view, load.mask, load.indices, load.shape, load.check
            if stage is None:
                op: Op = ring_ops.Prefetch(*address, wanted, tile)
            else:
                op = ring_ops.Copy(*address, wanted, tile, stage, early)
            self.ops.append(op.place(self.block, load.location))

    def load_held(self, iteration: Value) -> list[Value]:
        """An iteration's held tiles, or zeros if there is no such iteration."""
        wanted = self.value(ops.Compare("lt", iteration, self.ring.loop.trips))
        copies = self._replay_addresses(self.ring.held, iteration, wanted)
        loads = [tile.load.clone(self.block, copies.copy()) for tile in self.ring.held]
        for load in loads:
            load.mask = self.value(ops.Binary("and", load.mask, wanted))
            self.ops.append(load)
        return [load.result for load in loads]

    def _replay_addresses(self, tiles: Sequence[StagedTile], iteration: Value, wanted: Value) -> dict[Value, Value]:
        """Repeats, for another iteration, the ops that the loads' operands come from. Returns each value's copy."""
        loop = self.ring.loop
        candidates = replayable(loop)
        facts: list[Op] = []
        if self.block is loop.body:
            # Its addresses are kept to those of a real iteration, so what is known of one holds.
            last = self.value(ops.Binary("sub", loop.trips, self.number(1)))
            iteration = self.value(ops.Binary("min", iteration, last))
            facts = [op for op in candidates if isinstance(op, ops.Assume)]
        users = [*facts, *(tile.load for tile in tiles)]
        needed = producers((value for op in users for value in op.operands), loop.body).union(facts)
        copies = {loop.iteration: iteration}
        for op in candidates:
            if op in needed:
                clone = op.clone(self.block, copies)
                if isinstance(clone, ops.Load):
                    clone.mask = self.value(ops.Binary("and", clone.mask, wanted))
                self.ops.append(clone)
        return copies


def _prologue(ring: Ring, outer: Block, will_wait: bool) -> Writer:
    writer = Writer(ring, outer)
    writer.append(ring_ops.OpenRing(ring))
    early = [tile for tile in ring.tiles if tile.load.early]
    late = [tile for tile in ring.tiles if not tile.load.early]
    # Streamed tiles that must wait for the previous kernel can meanwhile come as far as the cache, which is coherent.
    streamed = [tile for tile in late if tile.load.cache == "stream"]
    if will_wait and streamed:
        for iteration in range(ring.ahead):
            writer.fetch(streamed, writer.number(iteration), stage=None)
    if early:  # these go first, as they need not wait
        for iteration in range(ring.ahead):
            writer.fetch(early, writer.number(iteration), writer.number(iteration, u32))
    for iteration in range(ring.ahead):
        if late:
            writer.fetch(late, writer.number(iteration), writer.number(iteration, u32))
        writer.append(ring_ops.Commit(ring, in_loop=False))
    return writer


class Position(NamedTuple):
    stage: Value
    parity: Value


def count_stages(inside: Writer, start: Position) -> Position:
    """Has the loop carry a stage's number, and the parity of its turns round the ring: that spares it a division."""
    ring = inside.ring
    stage = Value(u32, (), inside.block)
    parity = Value(u32, (), inside.block)
    wraps = inside.value(ops.Compare("eq", stage, inside.number(ring.stages - 1, u32)))
    following = inside.value(ops.Binary("add", stage, inside.number(1, u32)))
    next_stage = inside.value(ops.Select(wraps, inside.number(0, u32), following))
    next_parity = inside.value(ops.Binary("xor", parity, inside.value(ops.Cast(wraps, u32))))
    ring.loop.carry(start.stage, stage, next_stage)
    ring.loop.carry(start.parity, parity, next_parity)
    return Position(stage, parity)


def _rewrite_body(ring: Ring, prologue: Writer) -> None:
    loop = ring.loop
    inside = Writer(ring, loop.body)
    inside.append(ring_ops.NextStage(ring))
    held = _load_held(inside, prologue) if ring.held else {}
    later = inside.value(ops.Binary("add", loop.iteration, inside.number(ring.ahead)))
    if ring.always_copies and ring.stages.bit_count() == 1:  # for which a remainder is one instruction
        stage, refilled = (
            inside.value(ops.Binary("mod", each, inside.number(ring.stages))) for each in (loop.iteration, later)
        )
        reading = Position(stage, inside.number(0))
    elif ring.is_whole:
        reading = Position(loop.iteration, inside.number(0))
        refilled = later
    else:
        zero = prologue.number(0, u32)
        reading = count_stages(inside, Position(zero, zero))
        first_refilled = prologue.number(ring.ahead, u32)
        if ring.always_copies and ring.ahead == ring.stages - 1:  # it is the one that was read last
            refilled = Value(u32, (), inside.block)
            loop.carry(first_refilled, refilled, reading.stage)
        else:
            refilled = count_stages(inside, Position(first_refilled, zero)).stage
    if ring.ahead < ring.stages or not ring.is_whole:
        inside.fetch(ring.tiles, later, refilled)
    loop.body.ops = [held[op].take_over(op.result, op.location) if op in held else op for op in loop.body.ops]
    read_stages(inside, reading)


def _load_held(inside: Writer, prologue: Writer) -> dict[Op, Op]:
    """Has the loop carry its held tiles, and returns the op that is to stand for each one's load.

    They go before the copies. Memory answers in order, so waiting for them then leaves the copies under way.
    """
    ring = inside.ring
    first = prologue.load_held(prologue.number(0))
    following = inside.load_held(inside.value(ops.Binary("add", ring.loop.iteration, inside.number(1))))
    replacements: dict[Op, Op] = {}
    for tile, initial, passed in zip(ring.held, first, following, strict=True):
        argument = Value(tile.dtype, tile.shape, inside.block)
        ring.loop.carry(initial, argument, passed)
        replacements[tile.load] = ops.Reshape(argument, tile.shape)
    return replacements


def read_stages(inside: Writer, position: Position) -> None:
    """Makes the loop's body of the writer's ops so far and then its own, which now find their tiles in the ring."""
    ring = inside.ring
    staged: dict[Op, StagedTile] = {tile.load: tile for tile in ring.tiles}
    for op in ring.loop.body.ops:
        if not isinstance(op, ops.Load) or op not in staged:
            inside.ops.append(op)
            continue
        inside.ops.append(ring_ops.ReadStaged(*position, staged[op]).take_over(op.result, op.location))
        if not is_always_true(op.mask) and (parts := small_parts(op.mask)):
            inside.ops.append(ring_ops.Blank(op.result, op.mask, parts, staged[op]).place(inside.block, op.location))
    inside.append(ring_ops.Commit(ring, in_loop=True))
    ring.loop.body.ops = inside.ops
