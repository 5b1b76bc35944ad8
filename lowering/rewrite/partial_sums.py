"""Makes a `dot`'s partial sums explicit, and adds them up once after a chain or a loop of dots instead of after each.

A dot that splits or folds its depth (see `dot_layouts`) leaves several partial sums for each result. This rewrites
`dot(a, b, start)` as `start + sum(dot(a, b, zeros))`, where the new dot has a leading axis of partial sums. When
`start` is itself such a total, and nothing else reads it, the new dot continues from those partial sums instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.ir import Block, Op, Program, Value
from flydsl.layouts import Shape
from flydsl.lowering.plan.dots import Plan
from flydsl.lowering.rewrite.simplify import count_uses, remove_dead


@dataclass(frozen=True)
class _Total:
    """`start + sum(last.result)`, where `first` is the dot that began the chain."""

    start: Value
    first: Op
    last: Op


def plan_dots(program: Program, plan: Callable[[Op], Plan]) -> dict[Op, Plan]:
    rewriter = _Rewriter(program, plan)
    rewriter.rewrite(program.body)
    remove_dead(program.body)
    return rewriter.plans


def _append(block: Block, like: Op, name: str, operands: Sequence[Value], shape: Shape, **attrs: Any) -> Value:
    block.ops.append(Op.make(block, like.location, name, operands, dtypes.f32, shape, **attrs))
    return block.ops[-1].result


def _zeros(block: Block, like: Op, shape: Shape) -> Value:
    return _append(block, like, "broadcast", [_append(block, like, "constant", [], (), value=0)], shape)


def _add_up(block: Block, like: Op, partial: Value, views: Sequence[Op], start: Value, result: Value) -> None:
    """Makes `result` the start plus the partial sums, seen through some reshapes and permutes."""
    total = _append(block, like, "reduce", [partial], (1, *partial.shape[1:]), axis=0, kind="add")
    total = _append(block, like, "reshape", [total], partial.shape[1:])
    for view in views:
        total = _append(block, like, view.name, [total], view.result.shape, **view.attrs)
    result.op = Op("add", [start, total], {}, like.location, [result])
    block.ops.append(result.op)


def _cancel(shape: Shape, views: Sequence[Op]) -> bool:
    original = moved = np.arange(math.prod(shape)).reshape(shape)
    for view in views:
        moved = moved.transpose(view.attrs["order"]) if view.name == "permute" else moved.reshape(view.result.shape)
    return np.array_equal(moved, original)


class _Rewriter:
    def __init__(self, program: Program, plan: Callable[[Op], Plan]) -> None:
        self.plan = plan
        self.plans: dict[Op, Plan] = {}
        self.totals: dict[Value, _Total] = {}
        self.uses = count_uses(program.body)

    def _origin(self, value: Value, block: Block) -> tuple[Value | None, list[Op]]:
        """What a value is a reshape or permute of, provided that nothing else uses any step."""
        views: list[Op] = []
        while self.uses[value] == 1 and value.block is block:
            if value.op is None or value.op.name not in ("reshape", "permute"):
                return value, views
            views.insert(0, value.op)
            value = value.op.operands[0]
        return None, views

    def rewrite(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            for inner in op.blocks:
                self.rewrite(inner)
            if op.name == "dot":
                self._dot(block, op)
            elif op.name == "loop":
                self._loop(block, op)
            else:
                block.ops.append(op)

    def _dot(self, block: Block, op: Op) -> None:
        plan = self.plans[op] = self.plan(op)
        result, start = op.result, op.operands[2]
        if len(plan.result.axes) == len(result.shape):
            block.ops.append(op)
            return
        shape = (plan.result.extents[0], *result.shape)
        origin, views = self._origin(start, block)
        earlier = self.totals.get(origin) if origin and _cancel(origin.shape, views) else None
        if earlier and self.plans[earlier.last].result == plan.result:
            total, op.operands[2] = _Total(earlier.start, earlier.first, op), earlier.last.result
        else:
            total, op.operands[2] = _Total(start, op, op), _zeros(block, op, shape)
        op.results = [Value(dtypes.f32, shape, block, op)]
        block.ops.append(op)
        _add_up(block, op, op.result, [], total.start, result)
        self.totals[result] = total

    def _loop(self, block: Block, loop: Op) -> None:
        (body,) = loop.blocks
        finished = []
        for slot, argument in enumerate(body.arguments[1:]):
            passed, outward = self._origin(body.yields[slot], body)
            if not (total := self.totals.get(passed) if passed else None):
                continue
            origin, inward = self._origin(total.start, body)
            if origin is argument and _cancel(argument.shape, inward + outward):
                shape = total.last.result.shape
                finished.append((total.last, slot, outward, loop.operands[slot + 1], loop.results[slot]))
                loop.operands.append(_zeros(block, loop, shape))
                body.arguments.append(Value(dtypes.f32, shape, body))
                total.first.operands[2] = body.arguments[-1]
                body.yields.append(total.last.result)
                loop.results.append(Value(dtypes.f32, shape, block, loop))
        block.ops.append(loop)
        for partial, (dot, slot, outward, start, result) in zip(loop.results[-len(finished) :], finished):
            loop.results[slot] = Value(result.dtype, result.shape, block, loop)  # now unused
            _add_up(block, dot, partial, outward, start, result)
