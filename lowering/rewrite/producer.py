"""Gives the rings' copies to a *producer*: a wave of their own, beside the author's threads, which are the *consumers*.

The producer runs a second copy of the kernel, with all taken out but the control flow and the addresses:

    producer                                consumers
    for each iteration:                     for each iteration:
        await_room; copy                        read_staged; the rest of the body; release the stage

Each tile of each stage has a barrier for when it is full, and one for when it is empty. So no consumer waits for
another, and one's arithmetic overlaps the others' products. Both sides count their way round a ring across the loops
that enclose it, so the producer fills it for the next round of an outer loop while the consumers finish this one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.dtypes import u32
from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.dataflow import uses, written_buffers
from flydsl.lowering.rewrite import ring_ops
from flydsl.lowering.rewrite.dead_code import remove_dead
from flydsl.lowering.rewrite.pipelining import Position, Writer, count_stages, read_stages
from flydsl.lowering.rewrite.ring_ops import Ring


def producer_for(program: Program, rings: Sequence[Ring]) -> Block | None:
    """None if the copies depend on more than scalars that the producer can work out for itself."""
    if not all(map(_keeps_no_order, program.body.walk())):
        return None
    copies: dict[Value, Value] = {}
    producer = program.body.clone(copies)
    for ring in rings:
        _fill(producer, ring, copies)
    _drop_effects(producer)
    remove_dead(producer)
    kept = set(producer.walk())
    written = written_buffers(program.body)
    is_whole = all(value.op is None or value.op in kept for value in uses(producer))
    return producer if is_whole and all(_one_thread_can_run(op, written) for op in kept) else None


def split_roles(program: Program, rings: Sequence[Ring], producer: Block) -> None:
    consumers = program.body
    for ring in rings:
        inside = Writer(ring, ring.loop.body)
        read_stages(inside, _count_throughout(consumers, inside))
    remove_dead(consumers)
    program.body = Block()
    steps = [step(ring) for ring in rings for step in (ring_ops.PrepareRing, ring_ops.OpenRing)]
    program.body.ops = [op.place(program.body, op.ring.loop.location) for op in steps]
    program.body.ops.append(ring_ops.Roles(producer, consumers).place(program.body, rings[0].loop.location))


def _keeps_no_order(op: Op) -> bool:
    """Whether it leaves the producer free to run ahead of it."""
    if isinstance(op, ops.Atomic):
        return op.order == "relaxed"
    is_hint = isinstance(op, ops.Assume | ops.PrefetchRun | ops.ReleaseDependents)
    return not op.has_effects or is_hint or isinstance(op, ops.Store | ring_ops.Share)


def _fill(producer: Block, ring: Ring, copies: dict[Value, Value]) -> None:
    loop = copies[ring.loop.results[0]].op
    assert isinstance(loop, ops.Loop)
    inside = Writer(dataclasses.replace(ring, loop=loop), loop.body)
    stage, parity = _count_throughout(producer, inside)
    always = inside.number(1, dtypes.bool)
    staged = {copies[tile.load.result].op: tile for tile in ring.tiles}
    for op in loop.body.ops:
        if isinstance(op, ops.Load) and op in staged:
            copy = ring_ops.Copy(op.view, always, op.indices, op.shape, op.check, always, staged[op], stage, op.early)
            steps = ring_ops.AwaitRoom(stage, parity, staged[op]), copy
            inside.ops += [step.place(loop.body, op.location) for step in steps]
        else:
            inside.ops.append(op)
    loop.body.ops = inside.ops


def _drop_effects(block: Block) -> None:
    block.ops = [op for op in block.ops if not op.has_effects or isinstance(op, ring_ops.Copy | ring_ops.AwaitRoom)]
    for op in block.ops:
        for inner in op.blocks:
            _drop_effects(inner)


def _one_thread_can_run(op: Op, written: set[int]) -> bool:
    if isinstance(op, ops.Access | ring_ops.Copy) and (op.buffer.space == "shared" or op.buffer.aliases in written):
        return False
    is_formula = isinstance(op, ops.Elementwise | ops.Rearrangement | ops.Iota)
    return is_formula or not any(value.shape for value in op.results)


def _count_throughout(body: Block, inside: Writer) -> Position:
    """Has the ring's loop count stages, from where it left off the last time that it ran."""
    location = inside.ring.loop.location
    zero = ops.Constant(0, u32).place(body, location)
    body.ops.insert(0, zero)
    current, _ = _carry_into(body, inside, Position(zero.result, zero.result))
    return current


def _carry_into(block: Block, inside: Writer, start: Position) -> tuple[Position, Position]:
    """The position in the ring's loop, and the one at the end of a block that holds it."""
    loop = inside.ring.loop
    if loop in block.ops:
        return count_stages(inside, start), Position(*loop.results[-2:])
    outer, inner = next((op, each) for op in block.ops for each in op.blocks if loop in each.walk())
    if isinstance(outer, ops.Loop):
        arguments = Position(Value(u32, (), inner), Value(u32, (), inner))
        current, passed = _carry_into(inner, inside, arguments)
        return current, Position(*map(outer.carry, start, arguments, passed))
    current, passed = _carry_into(inner, inside, start)
    for arm in outer.blocks:
        arm.yields += passed if arm is inner else start
    outer.results += [Value(u32, (), block, outer) for _ in start]
    return current, Position(*outer.results[-2:])
