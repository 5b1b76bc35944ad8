"""Finds the loads that a pipelined loop can make ahead of time, and readies the loop for that.

A tile load is *stageable* if its addresses can be worked out early: from the iteration, from values made before the
loop, and from other such loads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.banks import reads_can_transpose
from flydsl.lowering.analysis.dataflow import all_blocks, uses, written_buffers
from flydsl.lowering.analysis.origins import depth_axes
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.target import Target

_Pure = ops.Elementwise | ops.Rearrangement | ops.Pack | ops.Unpack
_Source = ops.Constant | ops.Iota | ops.BlockId | ops.NumBlocks


def expose_stageable_tiles(program: Program, target: Target) -> dict[ops.Loop, list[StagedTile]]:
    """For each loop that asks for stages, with outer loops first."""
    found = {}
    for block in all_blocks(program.body):
        for loop in [op for op in block.ops if isinstance(op, ops.Loop) and op.stages > 1]:
            _hoist_invariants(loop, block)
            probe = Probe()
            loads = _stageable_loads(loop, probe)
            found[loop] = [StagedTile(load, probe, _turned_axis(load, loop, probe, target)) for load in loads]
    return found


def _turned_axis(load: ops.Load, loop: ops.Loop, probe: Probe, target: Target) -> int | None:
    """The depth of the dots that read a tile, if its rows run across that, and no read can transpose them."""
    bits = load.dtype.bits
    if "turned_stages" not in target.instructions or bits not in (8, 16) or reads_can_transpose(bits, target):
        return None
    depths = {axis for dot in loop.body.find(ops.Dot) for side in dot.sides for axis in depth_axes(side, load)}
    if len(depths) != 1:
        return None
    (depth,) = depths
    vectors = [probe.vector(load, axis) * bits for axis in range(len(load.shape))]
    return depth if vectors[depth] == bits and max(vectors) >= 32 and load.shape[depth] % 8 == 0 else None


def replayable(loop: ops.Loop) -> list[Op]:
    """The ops of the body that could run for another iteration."""
    body = loop.body
    if ops.synchronises(body):  # it waits for what it loads
        return []
    written = written_buffers(body)
    known = {loop.iteration}
    found = []
    for op in body.ops:
        is_steady = isinstance(op, ops.Load) and op.buffer.space == "global" and op.buffer.aliases not in written
        is_harmless = is_pure(op) or isinstance(op, ops.Assume | ops.Accessible | ops.Reduce | ops.ReduceWith)
        has_operands = all(value in known or value.block is not body for value in op.operands)
        if has_operands and (is_steady or is_harmless):
            known.update(op.results)
            found.append(op)
    return found


def producers(values: Iterable[Value], body: Block, stop: Collection[Op] = ()) -> set[Op]:
    """The body's ops that these values come from, as far back as those in `stop`."""
    found: set[Op] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.block is body and value.op and value.op not in found:
            found.add(value.op)
            if value.op not in stop:
                pending += value.op.operands
    return found


def is_pure(op: Op) -> bool:
    if isinstance(op, ops.View):
        return op.buffer.space == "global"
    return isinstance(op, _Pure | _Source)


def _hoist_invariants(loop: ops.Loop, outer: Block) -> None:
    body = loop.body
    original = body.ops
    body.ops = []
    for op in original:
        if is_pure(op) and all(value.block is not body for value in op.operands):
            op.result.block = outer
            outer.ops.insert(outer.ops.index(loop), op)
        else:
            body.ops.append(op)


def _stageable_loads(loop: ops.Loop, probe: Probe) -> list[ops.Load]:
    steady = [op for op in replayable(loop) if isinstance(op, ops.Load)]
    candidates = [load for load in steady if load.shape and _has_whole_bytes(load, probe)]
    needed = _still_needed(loop.body, candidates)
    tiles = [load for load in candidates if load in needed]  # the others only give addresses
    if not tiles:
        return []
    # Memory answers in order, so a scalar that was loaded directly would wait behind every copy that is under way.
    scalars = [load for load in steady if not load.shape and load in needed and load.dtype.bits >= 8]
    for load in scalars:
        _make_tile(load, loop.body)
    return [*tiles, *scalars]


def _has_whole_bytes(load: ops.Load, probe: Probe) -> bool:
    if load.dtype.bits >= 8:
        return True
    return any(size % 2 == 0 and probe.distance(load, axis, 1) == 1 for axis, size in enumerate(load.shape))


def _make_tile(load: ops.Load, body: Block) -> None:
    scalar = load.result
    load.shape = (1,)
    load.place(body, load.location)
    body.ops.insert(body.ops.index(load) + 1, ops.Reshape(load.result, ()).take_over(scalar, load.location))


def _still_needed(body: Block, fetched: Collection[Op]) -> set[Op]:
    """The ops whose results the body needs, if these loads are made elsewhere."""
    wanted = list(body.yields)
    for op in body.ops:
        if op.has_effects or op.blocks:
            wanted += op.operands
        for block in op.blocks:
            wanted += uses(block)
    return producers(wanted, body, stop=fetched)
