"""Makes a `dot`'s partial sums explicit, and adds them up once after a chain or a loop of dots instead of after each.

A dot that splits or folds its depth (see `plan.products`) leaves several partial sums for each result. This rewrites
`dot(a, b, start)` as `start + sum(dot(a, b, zeros))`, where the new dot has a leading axis of partial sums. When
`start` is itself such a total, and nothing else reads it, the new dot continues from those partial sums instead.

A dot of integers with an f32 start is treated alike: its sums stay in i32 until they are added to the start.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flydsl.errors import Location
from flydsl.ir import Block, Program, Type, Value, ops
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
    is_split: bool  # along a leading axis
    reorderings: Sequence[_Reordering]
    location: Location


def expose_partial_sums(program: Program, layouts: Mapping[ops.Dot, Layout]) -> None:
    """`layouts` are those of the dots' results. One with an extra axis has partial sums."""
    _Rewriter(program, layouts).rewrite(program.body)
    remove_dead(program.body)


def _zeros(block: Block, type: Type, location: Location) -> Value:
    zero = block.add(ops.Constant(0, type.dtype), location)
    return block.add(ops.Broadcast(zero, type.shape), location)


def _add_up(block: Block, unsummed: _Unsummed, result: Value) -> None:
    start, total, is_split, reorderings, location = unsummed
    if is_split:
        total = block.add(ops.Reduce(total, axis=0, kind="add"), location)
        total = block.add(ops.Reshape(total, total.shape[1:]), location)
    if total.dtype is not start.dtype:
        total = block.add(ops.Cast(total, start.dtype), location)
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
            if isinstance(op, ops.Dot) and (self._is_split(op) or op.start.dtype is not op.sum_dtype):
                self._dot(block, op)
            elif isinstance(op, ops.Loop):
                self._loop(block, op)
            else:
                block.ops.append(op)

    def _is_split(self, dot: ops.Dot) -> bool:
        return len(self._layouts[dot].axes) > len(dot.a.shape)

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
        if earlier and self._layouts[earlier.last] == layout and earlier.last.sum_dtype is dot.sum_dtype:
            total = earlier._replace(last=dot)
            dot.start = earlier.last.result
        else:
            total = _Total(dot.start, dot, dot)
            shape = (layout.extents[0], *result.shape) if self._is_split(dot) else result.shape
            dot.start = _zeros(block, Type(dot.sum_dtype, shape), dot.location)
        partial = block.add(dot, dot.location)
        _add_up(block, _Unsummed(total.start, partial, self._is_split(dot), [], dot.location), result)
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
                sums = total.last.result
                total.first.start = Value(sums.dtype, sums.shape, loop.body)
                partial = loop.carry(_zeros(block, sums.type, loop.location), total.first.start, sums)
                is_split = self._is_split(total.last)
                pending[index] = _Unsummed(carried.initial, partial, is_split, outward, total.last.location)
        block.ops.append(loop)
        for index, unsummed in pending.items():
            result = loop.results[index]
            loop.results[index] = Value(result.dtype, result.shape, block, loop)  # which nothing uses
            _add_up(block, unsummed, result)
