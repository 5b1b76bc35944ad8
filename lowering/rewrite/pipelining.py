"""Pipelines the loops that ask for stages.

A tile load is staged if its addresses can be worked out ahead of time: from the iteration, from values made before
the loop, and from other such loads. With `ahead` iterations under way, the loop becomes

    open_ring; copy the first `ahead` iterations, with a commit after each
    for each iteration i:
        next_slot; copy iteration i + ahead; the body, which reads `staged` tiles; commit

`prepare_ring` comes first of all, and where it can at the start of the kernel, so that no copy waits for it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir import Block, Op, Program, Value
from flydsl.lowering.analysis.accesses import buffer_of, is_global, written_buffers
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.plan.rings import Ring, StagedTile
from flydsl.lowering.rewrite.simplify import count_uses, remove_dead
from flydsl.lowering.target import Target
from flydsl.verifier import ACCESSES, EFFECTS, ELEMENTWISE, REARRANGEMENTS

_PURE = ELEMENTWISE | REARRANGEMENTS | {"constant", "iota", "block_id", "num_blocks", "pack", "unpack", "view"}
_SPARE_BYTES = 2048  # of each block's shared memory: for the hardware's own use, barriers and alignment


def _is_pure(op: Op) -> bool:
    return op.name in _PURE and (op.name != "view" or is_global(op))


def _blocks(program: Program) -> list[Block]:
    return [program.body, *(block for op in program.body.walk() for block in op.blocks)]


def find_rings(program: Program, target: Target, most_slots: int) -> list[Ring]:
    """Decides which loads are staged, and in how many slots."""
    declared = {buffer_of(op) for op in program.body.walk() if op.name == "view" and not is_global(op)}
    room = target.shared_bytes // (program.options.blocks_per_sm or 1) - _SPARE_BYTES
    room -= sum(buffer.max_bytes or 0 for buffer in declared)
    rings: list[Ring] = []
    for block in _blocks(program):
        for loop in [op for op in block.ops if op.name == "loop" and op.attrs["stages"] > 1]:
            _hoist_invariants(loop, block)
            ring, probe = Ring(loop, accumulating=_accumulating(loop.blocks[0])), Probe()
            tiles = (StagedTile(load, ring, probe) for load in _stageable(loop.blocks[0], probe))
            ring.tiles = sorted(tiles, key=lambda tile: -tile.alignment)
            # Through registers, a copy is over within its iteration, so more slots would gain nothing.
            wanted = loop.attrs["stages"] if "async_copy" in target.features else 2
            left = room - sum(_bytes(outer) for outer in rings if loop in outer.loop.blocks[0].walk())
            ring.slots = (
                min(wanted, most_slots, left // sum(tile.slot_bytes for tile in ring.tiles)) if ring.tiles else 0
            )
            trips = probe.element(loop.operands[0], ())
            if "async_copy" in target.features and not trips.terms and 0 < trips.constant <= ring.slots:
                ring.slots, ring.is_whole = trips.constant, True
            rings += [ring] * (ring.slots > 1 or ring.is_whole)
    return rings


def _accumulating(body: Block) -> list[Op]:
    uses, carried = count_uses(body), zip(body.arguments[1:], body.yields)
    dots = [(start, end.op) for start, end in carried if end.op and end.op.name == "dot" and uses[end] == 1]
    return [op for start, op in dots if op.operands[2] is start and uses[start] == 1]


def _bytes(ring: Ring) -> int:
    return ring.slots * sum(tile.slot_bytes for tile in ring.tiles)


def _hoist_invariants(loop: Op, outer: Block) -> None:
    (body,) = loop.blocks
    ops, body.ops = body.ops, []
    for op in ops:
        if _is_pure(op) and all(value.block is not body for value in op.operands):
            op.result.block = outer
            outer.ops.insert(outer.ops.index(loop), op)
        else:
            body.ops.append(op)


def _replayable(body: Block) -> list[Op]:
    """The ops that could run for another iteration."""
    written, known, found = written_buffers(body), {body.arguments[0]}, []
    if any(op.attrs.get("order") in ("acquire", "acq_rel") for op in body.walk()):  # it waits for what it loads
        return []
    for op in body.ops:
        is_steady = op.name == "load" and is_global(op) and buffer_of(op).aliases not in written
        available = all(value in known or value.block is not body for value in op.operands)
        if available and (_is_pure(op) or is_steady or op.name in ("assume", "accessible", "reduce")):
            known.update(op.results)
            found.append(op)
    return found


def _needed(values: Iterable[Value], body: Block, stop: Sequence[Op] = ()) -> set[Op]:
    """The body's ops that these values come from."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.block is body and value.op and value.op not in found:
            found.add(value.op)
            pending += [] if value.op in stop else value.op.operands
    return found


def _stageable(body: Block, probe: Probe) -> list[Op]:
    def has_whole_bytes(load: Op) -> bool:
        return load.result.dtype.bits >= 8 or any(
            size % 2 == 0 and probe.distance(load, axis, 1) == 1 for axis, size in enumerate(load.result.shape)
        )

    steady = [op for op in _replayable(body) if op.name == "load"]
    loads = [load for load in steady if load.result.shape and has_whole_bytes(load)]
    read = _read(body, loads)
    tiles = [load for load in loads if load in read]  # the others only give addresses
    # Memory answers in order, so a scalar that was loaded directly would wait behind every copy that is under way.
    scalars = [load for load in steady if not load.result.shape and load in read]
    return [*tiles, *(_as_tile(load, body) for load in scalars if tiles and load.result.dtype.bits >= 8)]


def _as_tile(load: Op, body: Block) -> Op:
    scalar = load.result
    load.attrs["shape"], load.results = (1,), [Value(scalar.dtype, (1,), body, load)]
    scalar.op = Op("reshape", [load.result], {}, load.location, [scalar])
    body.ops.insert(body.ops.index(load) + 1, scalar.op)
    return load


def _read(body: Block, fetched: Sequence[Op]) -> set[Op]:
    """The ops whose results the body needs, if these loads are made elsewhere."""
    roots = [op for op in body.ops if op.name in EFFECTS or op.blocks]
    inner = [value for op in roots for block in op.blocks for value in _uses(block)]
    return _needed([*body.yields, *inner, *(value for op in roots for value in op.operands)], body, fetched)


def _uses(block: Block) -> list[Value]:
    return [*block.yields, *(v for op in block.ops for v in (*op.operands, *(u for b in op.blocks for u in _uses(b))))]


def schedule(program: Program, rings: Sequence[Ring]) -> None:
    for ring in rings:
        earlier = itertools.takewhile(functools.partial(operator.is_not, ring.loop), program.body.walk())
        has_waited = any(
            op.name in ACCESSES | {"copy"} and is_global(op) and not op.attrs.get("early") for op in earlier
        )
        outer = next(block for block in _blocks(program) if ring.loop in block.ops)
        _schedule(ring, outer, program.options.dependent_launch and not has_waited)
        is_nested = any(ring.loop in op.blocks[0].walk() for op in program.body.walk() if op.name == "loop")
        block = outer if is_nested else program.body
        place = next(n for n, op in enumerate(block.ops) if not is_nested or op.attrs.get("ring") is ring)
        block.ops.insert(place, Op("prepare_ring", [], {"ring": ring}, ring.loop.location))
    if rings:
        remove_dead(program.body)


class _Writer:
    """Makes ops for a block, in a list of their own."""

    def __init__(self, ring: Ring, block: Block) -> None:
        self.ring, self.block = ring, block
        self.ops: list[Op] = []

    def value(self, name: str, operands: Sequence[Value], dtype: DType = dtypes.i64, **attrs: int) -> Value:
        shape = operands[0].shape if operands else ()
        self.ops.append(Op.make(self.block, self.ring.loop.location, name, operands, dtype, shape, **attrs))
        return self.ops[-1].result

    def number(self, value: int, dtype: DType = dtypes.i64) -> Value:
        return self.value("constant", [], dtype, value=value)

    def step(self, name: str) -> None:
        self.ops.append(Op(name, [], {"ring": self.ring}, self.ring.loop.location))

    def fetch(self, tiles: Sequence[StagedTile], turn: Value, slot: Value, in_loop: bool, name: str = "copy") -> None:
        """Copies the tiles of iteration `turn`, if there is one."""
        (body,), trips = self.ring.loop.blocks, self.ring.loop.operands[0]
        wanted = self.value("lt", [turn, trips], dtypes.bool)
        # In the loop, the addresses are always those of a real iteration, so all that is known of one holds.
        real = self.value("min", [turn, self.value("sub", [trips, self.number(1)])]) if in_loop else turn
        replayable, new = _replayable(body), {body.arguments[0]: real}
        facts = [op for op in replayable if op.name == "assume" and in_loop]
        needed = _needed((value for op in (*facts, *(tile.load for tile in tiles)) for value in op.operands), body)
        for op in (op for op in replayable if op in needed or op in facts):
            clone = Op(op.name, [new.get(value, value) for value in op.operands], dict(op.attrs), op.location)
            if op.name == "load":
                clone.operands[1] = self.value("and", [clone.operands[1], wanted], dtypes.bool)
            clone.results = [Value(value.dtype, value.shape, self.block, clone) for value in op.results]
            new.update(zip(op.results, clone.results))
            self.ops.append(clone)
        for tile in tiles:
            operands = [*(new.get(value, value) for value in tile.load.operands), wanted, slot]
            # A loop waits for the previous kernel before it starts, unless all its loads are early.
            early = all(each.load.attrs["early"] for each in tiles)
            self.ops.append(Op(name, operands, {**tile.load.attrs, "tile": tile, "early": early}, tile.load.location))


def _count_slots(before: _Writer, inside: _Writer, first: int) -> list[Value]:
    """Has the loop carry a slot's number, and the parity of its turns round the ring: that spares it a division."""
    loop, word = inside.ring.loop, dtypes.u32
    slot, parity = carried = [Value(word, (), inside.block) for _ in range(2)]
    wraps = inside.value("eq", [slot, inside.number(inside.ring.slots - 1, word)], dtypes.bool)
    following = inside.value("add", [slot, inside.number(1, word)], word)
    inside.block.arguments += carried
    inside.block.yields += [
        inside.value("select", [wraps, inside.number(0, word), following], word),
        inside.value("xor", [parity, inside.value("cast", [wraps], word)], word),
    ]
    loop.operands += [before.number(first, word), before.number(0, word)]
    loop.results += [Value(word, (), before.block, loop) for _ in carried]
    return carried


def _schedule(ring: Ring, outer: Block, will_wait: bool) -> None:
    (body,) = ring.loop.blocks
    before, inside = _Writer(ring, outer), _Writer(ring, body)
    before.step("open_ring")
    # Streamed tiles that must wait for the previous kernel can meanwhile come as far as the cache, which is coherent.
    streamed = [t for t in ring.tiles if t.load.attrs["cache"] == "stream" and not t.load.attrs["early"] and will_wait]
    for turn in range(ring.ahead if streamed else 0):
        before.fetch(streamed, before.number(turn), before.number(turn, dtypes.u32), in_loop=False, name="prefetch")
    for early in (True, False):  # what need not wait for the previous kernel goes first
        for turn in range(ring.ahead):
            if tiles := [tile for tile in ring.tiles if tile.load.attrs["early"] == early]:
                before.fetch(tiles, before.number(turn), before.number(turn, dtypes.u32), in_loop=False)
            if not early:
                before.step("commit")
    inside.step("next_slot")
    later = inside.value("add", [body.arguments[0], inside.number(ring.ahead)])
    if ring.is_whole:
        slot, parity, refilled = body.arguments[0], inside.number(0), later
    else:
        (slot, parity), (refilled, _) = (_count_slots(before, inside, first) for first in (0, ring.ahead))
    if ring.ahead < ring.slots:
        inside.fetch(ring.tiles, later, refilled, in_loop=True)

    staged = {tile.load: tile for tile in ring.tiles}
    for op in body.ops:
        if op in staged:
            op.result.op = op = Op("staged", [slot, parity], {"tile": staged[op]}, op.location, op.results)
        inside.ops.append(op)
    inside.step("commit")
    body.ops, ring.loop.attrs["ring"] = inside.ops, ring
    position = outer.ops.index(ring.loop)
    outer.ops[position:position] = before.ops
