"""Dots whose operands are staged, as `mma.sync` fed by `ldmatrix`.

`ldmatrix` fills four registers in just the order that `mma.sync` takes them, and can transpose as it does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from flydsl.ir import Op, Value
from flydsl.layouts import Factor, Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit import matrix
from flydsl.lowering.emit.context import Fragment
from flydsl.lowering.nvidia.shared_operands import SharedOperand, shared_operand
from flydsl.lowering.plan.dots import DotPlan, Plan, plan_dot
from flydsl.lowering.plan.rings import Ring
from flydsl.lowering.target import Target

if TYPE_CHECKING:
    from flydsl.lowering.emit.kernel import KernelEmitter

_STEP = (Factor(2), Factor(4, 1), Factor(2))  # the instruction's own order along its depth


@dataclass(frozen=True)
class _LoadedPlan:
    product: DotPlan
    operands: tuple[SharedOperand, SharedOperand]

    @property
    def result(self) -> Layout:
        return self.product.result

    @property
    def inputs(self) -> list[Layout | None]:
        return [None, None, *self.product.inputs[2:]]


def plan(op: Op, target: Target, threads: int, rings: Sequence[Ring]) -> Plan | None:
    values, compute = op.operands[:2], op.attrs["compute"]
    if len(op.result.shape) != 2 or compute.bits != 16 or any(value.dtype is not compute for value in values):
        return None
    (a, b), product = (shared_operand(value, rings) for value in values), plan_dot(op, target, threads, _STEP)
    exact = all(layout.extents == value.shape for layout, value in zip(product.operands, values))
    if not a or not b or not exact or op.result.shape[0] % 16 or op.result.shape[1] % 8:
        return None
    a.claim()
    b.claim()
    return _LoadedPlan(product, (a, b))


def emit(emitter: KernelEmitter, op: Op, plan: Plan, inputs: Sequence[Fragment]) -> Fragment:
    assert isinstance(plan, _LoadedPlan)
    sides = zip(op.operands, plan.operands, plan.product.operands, (2, 1))
    return matrix.dot(emitter.context, plan.product, op.result.shape, [*(_load(emitter, *s) for s in sides), *inputs])


def _load(emitter: KernelEmitter, value: Value, operand: SharedOperand, layout: Layout, height: int) -> Fragment:
    """Each register is an 8 by 8 matrix. An instruction takes `height` of them down the rows, and some along."""
    context, tile, (rows, depth) = emitter.context, operand.tile, layout.registers
    width = 4 if height == 1 and depth % 8 == 0 else 2
    wave, lane, number = context.thread // 32 * 32, context.thread % 8, context.thread // 8 % (height * width)
    ring, start = emitter.rings.place_to_read(tile)
    elements = np.empty(layout.registers, object)
    context.note("loads an operand by ldmatrix")
    for row, pair in np.ndindex(rows // height, depth // 2 // width):
        registers, digits = (row * height, 2 * pair * width), (number % height, number // height * 2)
        corner: list[Affine | int] = [0] * len(tile.shape)
        for side, axis in enumerate((operand.row_axis, operand.depth_axis)):
            corner[axis] = layout.coordinate(side, wave, registers[side]) + layout.coordinate(side, 0, digits[side])
        corner[operand.depth_axis if operand.is_transposed else operand.row_axis] += lane
        offset = start + tile.arrangement.offset(corner) * 2
        attrs = {"constant": offset.constant, "signed": 1, "bytes": 16, "site": 0, "transposed": operand.is_transposed}
        operands = [ring, context.scalars.integer(offset.variable)]
        for index, word in enumerate(
            context.builder.effect("nv.ldmatrix", operands, ["i32"] * (height * width), **attrs)
        ):
            first = registers[1] + index // height * 2
            elements[registers[0] + index % height, first : first + 2] = context.scalars.unpack([word], value.dtype, 2)
    return Fragment(value.dtype, value.shape, layout, elements)
