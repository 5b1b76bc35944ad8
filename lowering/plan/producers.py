"""Decides whether a kernel's rings are better filled by a producer. `rewrite.producer` explains what that is."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from flydsl.ir import Program, ops
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.rings import ring_room
from flydsl.lowering.rewrite import rotation

_OTHER_REGISTERS = 48  # that a consumer needs beside a dot's sums
_SMALL_BYTES = 2048


@dataclass(frozen=True)
class ProducerPlan:
    threads: int  # of the whole block
    launch_registers: int  # for each of them, until the roles part
    producer_registers: int
    consumer_registers: int


def is_small(tile: StagedTile) -> bool:
    """Such as a row of scales, which the consumers can load for themselves while they wait for a product."""
    return tile.bytes <= _SMALL_BYTES


def gains_from_producer(
    program: Program, setting: Setting, dots: Mapping[ops.Dot, DotPlan], plan: ProducerPlan
) -> bool:
    """It does if a block has a multiprocessor to itself. Otherwise the blocks hide each other's waits."""
    options = program.options
    rings = setting.rings
    if options.max_registers or plan.threads > setting.target.max_threads:
        return False
    loads = [tile.load for ring in rings for tile in ring.tiles]
    if options.dependent_launch and any(load.early or load.cache == "stream" for load in loads):
        return False  # a prologue starts on those before the wait
    if all(ring.is_whole for ring in rings) or any(ring.loop.ahead < ring.stages - 1 for ring in rings):
        return False
    size = sum(ring.bytes for ring in rings)  # none shares its place with another, as the producer runs ahead
    is_alone = options.blocks_per_sm == 1 or (not options.blocks_per_sm and 2 * size > setting.target.shared_bytes)
    sums = [math.prod(each.result.registers) for each in dots.values() if each.bypasses_threads]
    has_registers = bool(sums) and max(sums) + _OTHER_REGISTERS <= plan.consumer_registers
    return is_alone and has_registers and size <= ring_room(program, setting.target)


def overlap_iterations(setting: Setting, dots: Mapping[ops.Dot, DotPlan], plan: ProducerPlan) -> dict[ops.Dot, DotPlan]:
    """Rotates the loops that gain from it and have the registers. Returns the plans of the dots that there then are."""
    tiles_read = {dot: list(each.shared) for dot, each in dots.items() if each.accumulator is not None}
    plans = dict(dots)
    for ring in setting.rings:
        parts = None if ring.overlapped else rotation.split(ring.loop, tiles_read)
        if parts and parts.words_held // setting.threads + _OTHER_REGISTERS <= plan.consumer_registers:
            originals = rotation.rotate(ring.loop, parts)
            copied = {
                copy: op for copy, op in originals.items() if isinstance(copy, ops.Dot) and isinstance(op, ops.Dot)
            }
            plans = {dot: each for dot, each in plans.items() if dot not in copied.values()}
            plans.update((copy, dots[op]) for copy, op in copied.items())
    return plans
