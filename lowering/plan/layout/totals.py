"""How the waves that share the axis of a scan, or of a reduction in order, get to see each other's totals.

Each wave combines the *stretches* of neighbours that it holds. The totals of all the stretches then go through shared
memory, once, and every wave gets all of them. A tuple's values travel as the words of one tile, behind one barrier.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from flydsl import dtypes
from flydsl.ir import ops
from flydsl.layouts import Factor, Layout, extent, fit, split_at_wave
from flydsl.lowering.analysis.lanes import lane_factors
from flydsl.lowering.plan.layout.moves import Held, Request
from flydsl.lowering.sizes import cdiv
from flydsl.lowering.thread.scalars import word_count

_FEW_TOTALS = 8  # each thread combines this many by itself. More are shared out among the lanes


def gather_totals(op: ops.Combining, layout: Layout, threads: int, wave: int) -> Iterator[Request]:
    """The tile that moves has the op's other axes, then the stretches, and then the words."""
    factors = split_at_wave(layout.axes[op.axis], wave)
    first = next((index for index, factor in enumerate(factors) if factor.stride >= wave), None)
    if first is None:
        return
    stretches = cdiv(op.shape[op.axis], extent(factors[:first]))
    words = sum(word_count(tile.dtype) for tile in op.tiles)
    shape = (*op.shape[: op.axis], *op.shape[op.axis + 1 :], stretches, words)
    others = Layout((*layout.axes[: op.axis], *layout.axes[op.axis + 1 :]))
    is_few = stretches * math.prod(others.registers) <= _FEW_TOTALS or stretches <= 2
    lanes = () if is_few else lane_factors(others.replicas(threads), wave)
    scattered = Layout.of([*others.axes, factors[first:], [Factor(words)]])
    gathered = Layout.of([*others.axes, fit(lanes, stretches), [Factor(words)]])
    yield Request(dtypes.u32, Held(shape, scattered), Held(shape, gathered))
