"""Finds the stageable tiles that gain nothing from shared memory, as each element has just one reader.

Those are a dot's operands that no two waves share, such as the weights beside a few rows of activations. If they lie in
memory as the lanes want them, they are *held*: loaded an iteration ahead, straight into the dot's registers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from flydsl.ir import Op, Value, ops
from flydsl.layouts import Layout
from flydsl.lowering.analysis.dataflow import count_uses
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.plan.accesses import Coalescing
from flydsl.lowering.plan.layout.layout_rules import Rules

_FEW_ROWS = 64  # a dot with more is busy for long enough to want deeper stages, and needs its registers
_MOST_REGISTERS = 64  # for one iteration's held tiles


def plan_held_loads(
    stageable: Mapping[ops.Loop, Sequence[StagedTile]], rules: Rules, coalescing: Coalescing
) -> frozenset[StagedTile]:
    held: list[StagedTile] = []
    for loop, tiles in stageable.items():
        # Over 2 GiB, masked loads are branches, which no wait can count. A held tile would wait for them all.
        if any(tile.load.buffer.max_bytes is None for tile in tiles):
            continue
        wanted = _sole_layouts(loop, rules)
        room = 32 * _MOST_REGISTERS
        for tile in tiles:
            layout = wanted.get(tile.load)
            if not layout or layout.replicas(rules.threads) or not coalescing.is_ideal(tile.load, layout):
                continue
            bits = math.prod(layout.registers) * tile.dtype.bits
            if bits <= room:
                held.append(tile)
                room -= bits
    return frozenset(held)


def _sole_layouts(loop: ops.Loop, rules: Rules) -> dict[Op, Layout]:
    """For each load that leads to a dot and nowhere else, the layout that would need no conversion on the way."""
    uses = count_uses(loop.body)
    pending: list[tuple[Value, Layout | None]] = []
    for dot in loop.body.ops:
        if isinstance(dot, ops.Dot) and min(dot.result.shape[-2:]) <= _FEW_ROWS:
            pending += zip(dot.sides, rules.dots[dot].inputs)
    found: dict[Op, Layout] = {}
    while pending:
        value, layout = pending.pop()
        op = value.op
        if layout is None or uses[value] > 1 or value.block is not loop.body:
            continue
        if isinstance(op, ops.Load):
            found[op] = layout
        elif isinstance(op, ops.Elementwise | ops.Rearrangement):
            pending += zip(op.operands, rules.operands(op, layout))
    return found
