"""Makes a `dot`'s partial sums explicit, and adds them up once after a chain or a loop of dots instead of after each.

A dot that splits or folds its depth (see `plan.dots`) leaves several partial sums for each result. This rewrites
`dot(a, b, start)` as `start + sum(dot(a, b, zeros))`, where the new dot has a leading axis of partial sums. When
`start` is itself such a total, and nothing else reads it, the new dot continues from those partial sums instead.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.errors import Location
from flydsl.ir import Block, Program, Value, ops
from flydsl.layouts import Layout, Shape
from flydsl.lowering.analysis.dataflow import count_uses
from flydsl.lowering.rewrite.dead_code import remove_dead

_Reordering = ops.Reshape | ops.Permute


class _Total(NamedTuple):
    """`start + sum(last.result)`, where `first` is the dot that began the chain."""

    start: Value
    first: ops.Dot
    last: ops.Dot


class _Unsummed(NamedTuple):
    """`start`, plus the sum of `partial` as it is after some reorderings."""

    start: Value
    partial: Value
    reorderings: Sequence[_Reordering]
    location: Location


def expose_partial_sums(program: Program, layouts: Mapping[ops.Dot, Layout]) -> None:
    """`layouts` are those of the dots' results. One with an extra axis has partial sums."""
    _Rewriter(program, layouts).rewrite(program.body)
    remove_dead(program.body)


def _zeros(block: Block, shape: Shape, location: Location) -> Value:
    zero = block.add(ops.Constant(0, dtypes.f32), location)
    return block.add(ops.Broadcast(zero, shape), location)


def _add_up(block: Block, unsummed: _Unsummed, result: Value) -> None:
    start, partial, reorderings, location = unsummed
    total = block.add(ops.Reduce(partial, axis=0, kind="add"), location)
    total = block.add(ops.Reshape(total, partial.shape[1:]), location)
    for op in reorderings:
        total = block.add(op.clone(block, {op.x: total}), location)
    block.ops.append(ops.Binary("add", start, total).take_over(result, location))


def _cancel(shape: Shape, reorderings: Sequence[_Reordering]) -> bool:
    original = moved = np.arange(math.prod(shape)).reshape(shape)
    for op in reorderings:
        moved = moved.transpose(op.order) if isinstance(op, ops.Permute) else moved.reshape(op.shape)
    return np.array_equal(moved, original)


class _Rewriter:
    def __init__(self, program: Program, layouts: Mapping[ops.Dot, Layout]) -> None:
        self._layouts = layouts
        self._totals: dict[Value, _Total] = {}
        self._uses = count_uses(program.body)

    def rewrite(self, block: Block) -> None:
        original = block.ops
        block.ops = []
        for op in original:
            for inner in op.blocks:
                self.rewrite(inner)
            if isinstance(op, ops.Dot) and len(self._layouts[op].axes) > len(op.result.shape):
                self._dot(block, op)
            elif isinstance(op, ops.Loop):
                self._loop(block, op)
            else:
                block.ops.append(op)

    def _origin(self, value: Value, block: Block) -> tuple[Value | None, list[_Reordering]]:
        """What a value is a reshape or permute of, provided that nothing else uses any step."""
        reorderings: list[_Reordering] = []
        while self._uses[value] == 1 and value.block is block:
            if not isinstance(value.op, _Reordering):
                return value, reorderings
            reorderings.insert(0, value.op)
            value = value.op.x
        return None, reorderings

    def _dot(self, block: Block, dot: ops.Dot) -> None:
        layout = self._layouts[dot]
        result = dot.result
        origin, reorderings = self._origin(dot.start, block)
        earlier = self._totals.get(origin) if origin and _cancel(origin.shape, reorderings) else None
        if earlier and self._layouts[earlier.last] == layout:
            total = earlier._replace(last=dot)
            dot.start = earlier.last.result
        else:
            total = _Total(dot.start, dot, dot)
            dot.start = _zeros(block, (layout.extents[0], *result.shape), dot.location)
        partial = block.add(dot, dot.location)
        _add_up(block, _Unsummed(total.start, partial, [], dot.location), result)
        self._totals[result] = total

    def _loop(self, block: Block, loop: ops.Loop) -> None:
        """Has the loop carry partial sums in place of each total that only its dots touch."""
        pending: dict[int, _Unsummed] = {}
        for index, carried in enumerate(loop.carried):
            passed, outward = self._origin(carried.passed, loop.body)
            total = self._totals.get(passed) if passed else None
            if total is None:
                continue
            origin, inward = self._origin(total.start, loop.body)
            if origin is carried.argument and _cancel(origin.shape, inward + outward):
                shape = total.last.result.shape
                total.first.start = Value(dtypes.f32, shape, loop.body)
                partial = loop.carry(_zeros(block, shape, loop.location), total.first.start, total.last.result)
                pending[index] = _Unsummed(carried.initial, partial, outward, total.last.location)
        block.ops.append(loop)
        for index, unsummed in pending.items():
            result = loop.results[index]
            loop.results[index] = Value(result.dtype, result.shape, block, loop)  # which nothing uses
            _add_up(block, unsummed, result)
