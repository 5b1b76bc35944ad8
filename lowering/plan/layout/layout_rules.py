"""How each op relates the layout that it runs in to those of its operands and its result.

An op runs over a *space*, which is the shape of its result unless `space` says otherwise. An op that is not named here
is elementwise, and needs no rule.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from flydsl.ir import Op, Value, ops
from flydsl.layouts import Factor, Layout, Shape, divide, fit
from flydsl.lowering.plan.dots import DotPlan
from flydsl.lowering.plan.layout.scatter import plan_scatter
from flydsl.lowering.rewrite.ring_ops import Share
from flydsl.lowering.target import Target


def space(op: Op) -> Shape:
    if isinstance(op, ops.Addressing | ops.Combining):
        return op.shape
    if isinstance(op, ops.Reduce | ops.Unpack | Share):
        return op.x.shape
    return op.result.shape if op.results else ()


@dataclass(frozen=True)
class Rules:
    threads: int
    target: Target
    dots: Mapping[ops.Dot, DotPlan]

    @property
    def wave(self) -> int:
        return self.target.wave

    def operands(self, op: Op, layout: Layout) -> tuple[Layout | None, ...]:
        """The layout that an op wants for each. None if no layout would save it from moving the elements."""
        match op:
            case ops.Dot():
                return self.dots[op].inputs
            case ops.Rearrangement():
                return (self._before(op, layout),)
            case ops.Pack():
                return (_with_whole_rows(layout, op.x.shape),)
            case ops.WithLayout() | ops.Reduce():
                return (layout,)
            case ops.Combining():
                return (layout,) * len(op.tiles) + (Layout(()),) * len(op.captured)
        return tuple(layout.project(value.shape) for value in op.operands)

    def result(self, op: Op, layout: Layout) -> Layout:
        match op:
            case ops.Reduce():
                return plan_scatter(op, layout, self.target).layout.replace(op.axis, ())
            case ops.ReduceWith():
                return layout.replace(op.axis, ())
            case ops.Unpack():
                return _with_whole_rows(layout, op.result.shape)
        return layout

    def from_operand(self, op: Op, operand: Value, layout: Layout) -> Layout | None:
        """The layout in which an op could run without moving an operand that is held like this."""
        match op:
            case ops.Rearrangement():
                return self._after(op, layout)
            case ops.Pack():
                return layout.replace(len(operand.shape) - 1, ())
        return layout if operand.shape == space(op) else None

    def from_result(self, op: Op, layout: Layout) -> Layout | None:
        """The layout in which an op would have to run to give its result like this."""
        match op:
            case ops.Unpack():
                return layout.replace(len(op.x.shape) - 1, ())
            case ops.Reduce() | ops.ReduceWith():
                return None
        return layout

    def _after(self, op: ops.Rearrangement, layout: Layout) -> Layout | None:
        match op:
            case ops.Permute():
                return layout.permute(op.order)
            case ops.Slice():
                factors = layout.axes[op.axis]
                _, kept = divide(factors, abs(op.positions.step)) or ((), factors)
                return layout.replace(op.axis, fit(kept, len(op.positions)))
        return self._reshaped(layout, op.x.shape, op.result.shape)

    def _before(self, op: ops.Rearrangement, layout: Layout) -> Layout | None:
        match op:
            case ops.Permute():
                return layout.permute([op.order.index(axis) for axis in range(len(op.order))])
            case ops.Slice():
                size = op.x.shape[op.axis]
                step = abs(op.positions.step)
                if size > step * len(op.positions):  # a small part of a tile should not dictate the layout of the whole
                    return None
                return layout.replace(op.axis, fit((Factor(step), *layout.axes[op.axis]), size))
        return self._reshaped(layout, op.result.shape, op.x.shape)

    def _reshaped(self, layout: Layout, old: Shape, new: Shape) -> Layout | None:
        reshaped = layout.reshape(old, new)
        return reshaped if reshaped and reshaped.suits(self.threads, self.wave) else None


def _with_whole_rows(layout: Layout, shape: Shape) -> Layout:
    return layout.replace(len(shape) - 1, [Factor(shape[-1])])
