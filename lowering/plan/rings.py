"""Gives each pipelined loop as many stages as it asks for and shared memory can hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from flydsl.ir import Program, ops
from flydsl.lowering.analysis.dataflow import count_uses
from flydsl.lowering.analysis.probe import VECTOR_BITS, Probe
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.rewrite.ring_ops import Ring
from flydsl.lowering.target import Target

_SPARE_BYTES = 2048  # of each block's shared memory: for the hardware's own use, barriers and alignment


def plan_rings(
    program: Program,
    stageable: Mapping[ops.Loop, Sequence[StagedTile]],
    target: Target,
    most_stages: int | None,
    held: Collection[StagedTile],
) -> tuple[Ring, ...]:
    """A loop with nothing to stage, or with no room for the fewest stages, gets no ring."""
    room = ring_room(program, target)
    is_asynchronous = "async_copy" in target.features
    always_copies = "buffer_loads" in target.instructions
    fewest = 1 if always_copies else 2  # a lone stage's successor waits in registers
    rings: list[Ring] = []
    for loop, candidates in stageable.items():
        tiles = [tile for tile in candidates if tile not in held] or candidates  # a ring needs one
        if not tiles:
            continue
        # Through registers, a copy is over within its iteration, so more than two stages would gain nothing.
        wanted = loop.stages if is_asynchronous or _loads_directly(tiles, target) else 2
        left = room - sum(outer.bytes for outer in rings if loop in outer.loop.body.walk())
        if most_stages is not None:
            wanted = min(wanted, most_stages)
        stages = min(wanted, left // sum(tile.stage_bytes for tile in tiles))
        trips = Probe(is_exact=True).element(loop.trips)
        is_whole = is_asynchronous and not trips.terms and 0 < trips.constant <= stages
        if is_whole or stages >= fewest:
            in_order = tuple(sorted(tiles, key=lambda tile: -tile.alignment))
            stages = trips.constant if is_whole else stages
            ring = Ring(loop, in_order, stages, is_whole, _accumulating(loop), always_copies=always_copies)
            rings.append(dataclasses.replace(ring, held=tuple(tile for tile in candidates if tile not in tiles)))
    return tuple(rings)


def _loads_directly(tiles: Sequence[StagedTile], target: Target) -> bool:
    """Whether the largest is likely to."""
    tile = max(tiles, key=lambda tile: tile.bytes)
    widest = max(tile.probe.vector(tile.load, axis) for axis in range(len(tile.shape)))
    is_wide = widest * tile.dtype.bits == VECTOR_BITS and tile.load.buffer.max_bytes is not None
    return "direct_loads" in target.features and is_wide and tile.turned_axis is None


def ring_room(program: Program, target: Target) -> int:
    """The bytes of a block's shared memory that the author's own tiles leave."""
    shared_tiles = {op.buffer for op in program.body.find(ops.View) if op.buffer.space == "shared"}
    room = target.shared_bytes // (program.options.blocks_per_sm or 1) - _SPARE_BYTES
    return room - sum(buffer.max_bytes or 0 for buffer in shared_tiles)


def with_overlaps(rings: Sequence[Ring], overlapping: Sequence[ops.Dot]) -> tuple[Ring, ...]:
    """The same rings, once it is known which dots run on into the next iteration, and so hold a stage for longer."""
    return tuple(
        dataclasses.replace(ring, overlapped=tuple(dot for dot in ring.accumulating if dot in overlapping))
        for ring in rings
    )


def _accumulating(loop: ops.Loop) -> tuple[ops.Dot, ...]:
    uses = count_uses(loop.body)
    found = []
    for carried in loop.carried:
        dot = carried.passed.op
        is_private = uses[carried.argument] == uses[carried.passed] == 1
        if isinstance(dot, ops.Dot) and dot.start is carried.argument and is_private:
            found.append(dot)
    return tuple(found)
