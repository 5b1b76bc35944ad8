"""Reductions with a function that may not commute, and so may only ever join neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.ir import ops
from flydsl.layouts import Factor, Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.context import Context, Fragment
from flydsl.lowering.emit.reducing.combining import Combiner, Item, Row
from flydsl.lowering.sizes import cdiv


def emit(context: Context, op: ops.ReduceWith, inputs: Sequence[Fragment]) -> list[Fragment]:
    combiner = Combiner(context, op, inputs)
    return combiner.results([_reduce(combiner, combiner.row)], inputs[0].layout.replace(op.axis, ()))


def _reduce(combiner: Combiner, row: Row) -> Item:
    """Of the lanes that share a stretch, only the first has its total, until the very end."""
    context = combiner.context
    lanes = Layout((tuple(factor for factor in row.factors if factor.stride),))
    while row.factors:
        factor = row.factors[0]
        if factor.stride >= context.wave:
            return _reduce(combiner, combiner.gather(row.items))
        items = _join_lanes(combiner, row) if factor.stride else _join_registers(combiner, row)
        row = Row(items, row.factors[1:], cdiv(row.size, factor.size))
    (total,) = row.items
    if not lanes.thread_factors:
        return total
    return combiner.from_lane(total, context.thread - lanes.first_replica(context.thread))


def _start(context: Context, row: Row, number: int) -> Affine:
    """The position of the first of the items that are joined into one."""
    start: Affine = Layout((row.factors[1:],)).coordinate(0, context.thread, number)
    return start * row.factors[0].size


def _join_registers(combiner: Combiner, row: Row) -> list[Item]:
    context = combiner.context

    def tree(items: Sequence[Item], start: Affine) -> Item:
        half = len(items) // 2
        if not half:
            return items[0]
        left = tree(items[:half], start)
        is_real = context.scalars.less(start + half, Affine(row.size))
        return left if is_real.constant == 0 else combiner.join(left, tree(items[half:], start + half), is_real, left)

    size = row.factors[0].size
    runs = (row.items[first : first + size] for first in range(0, len(row.items), size))
    return [tree(run, _start(context, row, number)) for number, run in enumerate(runs)]


def _join_lanes(combiner: Combiner, row: Row) -> list[Item]:
    context = combiner.context
    factor: Factor = row.factors[0]
    digit = context.thread // factor.stride % factor.size
    totals = []
    for number, total in enumerate(row.items):
        own = _start(context, row, number) + digit
        for bit in range(factor.size.bit_length() - 1):
            # Only the lanes that come first among twice this many matter, and it is they whose neighbour must be real.
            distance = 1 << bit
            is_real = context.scalars.less(own // (2 * distance) * (2 * distance) + distance, Affine(row.size))
            if is_real.constant != 0:
                total = combiner.join(total, combiner.butterfly(total, distance * factor.stride), is_real, total)
        totals.append(total)
    return totals
