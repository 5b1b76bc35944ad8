"""Turns a `dot` round where that leaves each lane with neighbours along the last axis of its author's result.

Some matrix units give a lane several rows of one column. Stored as they are, those go an element at a time, and 16-bit
atomics become compare-and-swap loops. The transposed product costs the same.
"""

from __future__ import annotations

from flydsl import dtypes
from flydsl.ir import Block, Op, Value
from flydsl.lowering.target import Target


def orient_dots(body: Block, target: Target) -> None:
    usual = target.matrix_instructions[0]
    ops, body.ops = body.ops, []
    for op in ops:
        for inner in op.blocks:
            orient_dots(inner, target)
        # A narrow result stays as it is, where the instruction's idle columns fold the depth.
        is_wide = op.name == "dot" and 2 * op.result.shape[-1] > usual.shape[1]
        if is_wide and not op.attrs["swapped"] and usual.c_columns[0].stride:  # neighbours are in different lanes
            _swap(body, op)
        else:
            body.ops.append(op)


def _swap(body: Block, dot: Op) -> None:
    (a, b, start, *scales), result = dot.operands, dot.result
    *batch, rows, columns = result.shape
    order, shape = (*range(len(batch)), len(batch) + 1, len(batch)), (*batch, columns, rows)
    turned = Op.make(body, dot.location, "permute", [start], dtypes.f32, shape, order=order)
    dot.operands, dot.results = [b, a, turned.result, *reversed(scales)], [Value(dtypes.f32, shape, body, dot)]
    dot.attrs |= {"scaled": tuple(1 - side for side in reversed(dot.attrs["scaled"])), "swapped": True}
    result.op = Op("permute", [dot.result], {"order": order}, dot.location, [result])
    body.ops += [turned, dot, result.op]
