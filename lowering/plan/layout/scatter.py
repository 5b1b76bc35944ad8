"""Lets the lanes that reduce several rows together share the rows out as they go.

To sum 16 rows over 32 lanes, each row would take 5 shuffles. Instead, two lanes that are to add up their halves of the
rows swap: one takes the first 8 rows from both, and the other the last 8. Each step halves the rows that a lane holds,
so the whole takes 16 shuffles and not 80. It leaves each total in lanes of its own, where work on it is not repeated.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from flydsl.ir import ops
from flydsl.layouts import Factor, Layout
from flydsl.lowering.analysis.lanes import lane_distances, lane_factors, wave_factors
from flydsl.lowering.target import Target

# With fewer, it saves too little to pay for bringing the totals back to every lane.
_LEAST_ROWS = 4
_LEAST_STEPS = 3


class Swap(NamedTuple):
    distance: int  # between the two lanes
    axis: int  # whose registers they share out


class Scatter(NamedTuple):
    swaps: tuple[Swap, ...]
    layout: Layout  # afterwards. The reduced axis keeps the factors that no swap has taken


def plan_scatter(op: ops.Reduce, layout: Layout, target: Target) -> Scatter:
    factors = layout.axes[op.axis]
    distances = sorted(lane_distances(lane_factors(factors, target.wave)))
    rows = math.prod(layout.replace(op.axis, ()).registers)
    is_cheap_anyway = op.x.dtype.is_integer or "fused_butterflies" in target.instructions
    if is_cheap_anyway or rows < _LEAST_ROWS or len(distances) < _LEAST_STEPS:
        return Scatter((), layout)
    swaps = []
    for axis in range(len(layout.axes)):
        while distances and axis != op.axis and (halved := _shared_out(layout, axis, distances[-1])):
            layout = halved
            swaps.append(Swap(distances.pop(), axis))
    waves = wave_factors(factors, target.wave)
    return Scatter(tuple(swaps), layout.replace(op.axis, [*(Factor(2, each) for each in distances), *waves]))


def _shared_out(layout: Layout, axis: int, distance: int) -> Layout | None:
    """With the top digit of the axis's registers in lanes instead."""
    factors = list(layout.axes[axis])
    top = max((index for index, factor in enumerate(factors) if not factor.stride), default=None)
    if top is None or factors[top].size % 2:
        return None
    factors[top : top + 1] = Factor(factors[top].size // 2), Factor(2, distance)
    return layout.replace(axis, factors)
