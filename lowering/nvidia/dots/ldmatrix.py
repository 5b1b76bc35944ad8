"""Dots whose operands are staged, as `mma.sync` fed by `ldmatrix`.

`ldmatrix` fills four registers in just the order that `mma.sync` takes them, and can transpose as it does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flydsl.ir import ops
from flydsl.layouts import Factor, Layout
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.emit.arithmetic import products
from flydsl.lowering.emit.context import Context, Elements, Fragment
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.emit.transfers.stages import UNTRACKED, Stages
from flydsl.lowering.nvidia import primitives
from flydsl.lowering.nvidia.dots.shared_operands import SharedOperand, staged_operand
from flydsl.lowering.plan.dots import DotPlan, Setting
from flydsl.lowering.plan.products import Product, plan_product

_STEP = (Factor(2), Factor(4, 1), Factor(2))  # the instruction's own order along its depth
_HEIGHTS = (2, 1)  # of A and of B in one `mma`, in matrices of 8 rows


@dataclass(frozen=True)
class LoadedProduct:
    product: Product
    operands: tuple[SharedOperand, SharedOperand]


def plan(dot: ops.Dot, setting: Setting) -> DotPlan | None:
    shape = dot.result.shape
    if len(shape) != 2 or shape[0] % 16 or shape[1] % 8:
        return None
    if dot.compute.bits != 16 or any(value.dtype is not dot.compute for value in dot.sides):
        return None
    a, b = (staged_operand(value, setting.rings) for value in dot.sides)
    if not a or not b:
        return None
    product = plan_product(dot, setting.target, setting.threads, _STEP)
    if any(layout.extents != value.shape for layout, value in zip(product.operands, dot.sides)):
        return None
    return DotPlan(
        f"{product.instruction.mnemonic} from ldmatrix",
        LoadedProduct(product, (a, b)),
        inputs=(None, None, *product.inputs[2:]),
        result=product.result,
        shared={a.tile: a.layout, b.tile: b.layout},
    )


def multiply(
    context: Context, stages: Stages, dot: ops.Dot, plan: LoadedProduct, inputs: Sequence[Fragment]
) -> Fragment:
    loaded = []
    for value, operand, layout, height in zip(dot.sides, plan.operands, plan.product.operands, _HEIGHTS):
        loaded.append(Fragment(value.dtype, value.shape, layout, _load(context, stages, operand, layout, height)))
    return products.multiply(context, plan.product, [*loaded, *inputs])


def _load(context: Context, stages: Stages, operand: SharedOperand, layout: Layout, height: int) -> Elements:
    """Each register is an 8 by 8 matrix. An instruction takes `height` of them down the rows, and some along."""
    rows, depth = layout.registers
    width = 4 if height == 1 and depth % 8 == 0 else 2
    count = height * width
    first_lane = context.thread // 32 * 32
    line = context.thread % 8  # each lane gives the address of one line of one matrix
    matrix = context.thread // 8 % count
    ring, start = stages.place(operand.tile)
    elements = np.empty(layout.registers, object)
    context.note("loads an operand by ldmatrix")
    for top in range(0, rows, height):
        for left in range(0, depth, 2 * width):
            down = matrix % height
            along = matrix // height * 2
            position: list[Affine | int] = [0] * len(operand.tile.shape)
            position[operand.row_axis] = layout.coordinate(0, first_lane, top) + layout.coordinate(0, 0, down)
            position[operand.depth_axis] = layout.coordinate(1, first_lane, left) + layout.coordinate(1, 0, along)
            position[operand.strided_axis] += line
            offset = start + operand.layout.offset(position) * 2
            address = Address.at(context, ring, offset)
            attributes = {**address.attributes(16, UNTRACKED), "transposed": operand.is_transposed}
            words = context.builder.effect(primitives.LDMATRIX, address.operands(), ["i32"] * count, **attributes)
            for index, word in enumerate(words):
                column = left + index // height * 2
                elements[top + index % height, column : column + 2] = context.scalars.unpack(
                    [word], operand.tile.dtype, 2
                )
    return elements
